"""Reading a file whose kind of item is not known in advance, as the command line must.

An item is a multiple-choice question, a pair of prompts, or a labelled statement for probes. The
reader of each kind is tried in turn, until one finds the columns that it needs.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tomlens.errors import TomlensError
from tomlens.stories.files.grids import MissingColumnsError
from tomlens.stories.files.layouts import (
    BY_CONDITION,
    BY_PAIR,
    QUESTIONS,
    STATEMENTS,
    Columns,
    is_turn_field,
)
from tomlens.stories.files.pairs import read_pairs
from tomlens.stories.files.questions import read_questions
from tomlens.stories.files.statements import read_statements


def read_items(
    source: Any,
    columns: Columns,
    conditions: Sequence[str] | None,
    key: str | None = None,
    answer_separator: str | None = None,
    **options: Any,
) -> list[Any]:
    """Read questions, pairs or statements: the first of these that the columns allow.

    `columns` maps fields to the file's own column names. `conditions` names the clean and the
    corrupt condition, and allows only pairs, as `answer_separator` does. `key` says how a cell
    names the right answer, as in `read_questions`.
    """
    for_pairs: dict[str, Any] = {"conditions": conditions, "answer_separator": answer_separator}
    for_pairs["key"] = key if key in ("text", "column") else None
    readers: list[tuple[Callable[..., list[Any]], Sequence[str]]] = [
        (partial(read_questions, key=key), QUESTIONS.fields),
        (partial(read_pairs, **for_pairs), BY_PAIR.fields + BY_CONDITION.fields),
        (read_statements, STATEMENTS.fields),
    ]
    errors = []
    for read, fields in readers[1:2] if conditions or answer_separator else readers:
        if all(field in fields or is_turn_field(field) for field in columns):
            try:
                return read(source, columns, **options)
            except MissingColumnsError as error:
                errors.append(error)
    if not errors:
        known = ", ".join(dict.fromkeys(field for _, fields in readers for field in fields))
        raise TomlensError(f"No kind of item has the fields {list(columns)}. Fields are: {known}.")
    # Report the kind with the most columns present. In a tie, pairs are the likeliest.
    raise max(errors, key=lambda error: (error.n_found, "clean" in error.missing))
