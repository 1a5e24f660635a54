"""A file's items, of whichever kind its columns show."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tomlens.errors import TomlensError
from tomlens.stories.files.grids import MissingColumns
from tomlens.stories.files.labelled import read_questions, read_statements
from tomlens.stories.files.layouts import BY_CONDITION, BY_PAIR, QUESTIONS, STATEMENTS, Columns
from tomlens.stories.files.pairs import read_pairs


def read_items(
    source: Any, columns: Columns, conditions: Sequence[str] | None, **options: Any
) -> list[Any]:
    readers: list[tuple[Callable[..., list[Any]], Sequence[str]]] = [
        (read_questions, QUESTIONS.fields),
        (partial(read_pairs, conditions=conditions), BY_PAIR.fields + BY_CONDITION.fields),
        (read_statements, STATEMENTS.fields),
    ]
    errors = []
    for read, fields in readers[1:2] if conditions else readers:
        if set(columns) <= set(fields):
            try:
                return read(source, columns, **options)
            except MissingColumns as error:
                errors.append(error)
    if not errors:
        known = ", ".join(dict.fromkeys(field for _, fields in readers for field in fields))
        raise TomlensError(f"No kind of item has the fields {list(columns)}. Fields are: {known}.")
    # Where no kind comes closer than another, pairs are the likeliest.
    raise max(errors, key=lambda error: (error.found, "'clean'" in str(error)))
