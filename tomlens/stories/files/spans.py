"""Reading spans that a table gives in columns of their own, and not by marks in the prompt.

A column `span_<name>` holds the words of the span `<name>`, as does any column that the user maps
to the field "spans". Its name may say that it is for one side of a pair, as `clean_span_cue` does.
The column `spans` may instead hold all of a row's spans as JSON.
"""

import re
from collections.abc import Sequence
from typing import Any

from tomlens.errors import counted
from tomlens.stories.conversation import Text, without_roles
from tomlens.stories.files.layouts import SPAN_NAME, Fields, split_side
from tomlens.stories.files.marks import MarkedPrompt, read_prompt
from tomlens.stories.files.rows import EXACT, EXACT_BUT_LISTS, Row, columns_of
from tomlens.stories.pair import Range
from tomlens.stories.sentences import UNSPACED

_LETTER = rf"[^\W{UNSPACED}]"


def take_json_column(rows: Sequence[Row], fields: Fields) -> str | None:
    """Return the column that holds spans as JSON, if any, and make the rows that use it exact.

    Those spans may be ranges of characters, so the prompts must be taken as they stand.
    """
    columns = fields.find("spans", columns_of(rows))
    using = [row for row in rows if len(columns) == 1 and str(row.value(columns[0]))[0] == "{"]
    for row in using:
        if not row.is_exact:
            row.cells[EXACT] = EXACT_BUT_LISTS
    return columns[0] if using else None


def json_spans(row: Row, column: str | None) -> dict[str, Any]:
    """Return the spans in a cell of JSON, with tuples in place of its lists."""

    def as_tuples(part: Any) -> Any:
        return tuple(map(as_tuples, part)) if isinstance(part, list) else part

    spans = row.nested(column, dict) or {}
    return {name: as_tuples(part) for name, part in spans.items() if part is not None}


def word_columns(
    rows: Sequence[Row], fields: Fields, prompt: Sequence[str], side: str = ""
) -> dict[str, str]:
    """Return the column that holds the words of each span, for the prompt in the columns `prompt`.

    A column such as `span_length`, which holds no words of the prompts, is no span.
    """

    def has_words(column: str) -> bool:
        cells = [(row, words) for row in rows[:200] if (words := str(row.value(column) or ""))]
        told = [(words, " ".join(map(row.text, prompt))) for row, words in cells]
        return any(re.search(r"[^\W\d]", w) and w.casefold() in t.casefold() for w, t in told)

    names = columns_of(rows)
    if fields.is_mapped("spans"):
        columns = fields.find("spans", names)
    else:
        columns = [n for n in names if SPAN_NAME.fullmatch(split_side(n)[1]) and has_words(n)]
    found = {}
    for column in sorted(columns, key=lambda name: bool(split_side(name)[0])):
        of_side, name = split_side(column)
        if of_side in ("", side):
            found[name.removeprefix("span_").removesuffix("_span")] = column
    return found


def read_with_spans(row: Row, prompt: Sequence[str], columns: dict[str, str]) -> MarkedPrompt:
    """Read a prompt, with the spans that it marks and those whose words are in `columns`."""
    marked = read_prompt(row, *prompt)
    for name, column in columns.items():
        if words := row.text(column):
            if name in marked.spans:
                raise row.error(column, f"the prompt marks the span {name!r} too. Remove one.")
            marked.spans[name] = _locate(row, column, name, words, marked.text)
    return marked


def _locate(row: Row, column: str, name: str, words: str, prompt: Text) -> Range:
    """Return where these words are in a prompt. "Al" is not found inside "Also"."""
    text = without_roles(prompt)
    starts = [found.start() for found in re.finditer(f"(?={re.escape(words)})", text)]
    whole = [
        start
        for start in starts
        if not any(
            re.fullmatch(_LETTER * 2, text[max(edge - 1, 0) : edge + 1])
            for edge in (start, start + len(words))
        )
    ]
    if len(whole) != 1:
        raise row.error(
            column,
            f"{words!r} is in the prompt {counted(len(whole), 'time')}, as whole words. Give words "
            f"that are there once, or mark the place as [[{name}: {words}]]. If the column is no "
            "span, give columns={'spans': None}.",
        )
    return whole[0], whole[0] + len(words)


def join_spans(
    clean: MarkedPrompt, corrupt: MarkedPrompt
) -> dict[str, tuple[Range | str, Range | str]]:
    """Return each span's place in the clean prompt and in the corrupt one, as `Pair` takes them.

    If only one prompt has a span, its place in the other is given as the same words.
    """
    return {
        name: (
            clean.spans.get(name) or str(corrupt.text)[slice(*corrupt.spans[name])],
            corrupt.spans.get(name) or str(clean.text)[slice(*clean.spans[name])],
        )
        for name in clean.spans | corrupt.spans
    }
