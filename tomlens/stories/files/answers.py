"""Reading the cells of answers that are not one plain text.

A cell may list several acceptable answers, or name the column that holds the answer, as "start"
does in a table with the columns `start` and `end`. Either could also be the answer's own text, so
only a JSON list is read without the user's word.
"""

import re
from collections.abc import Collection, Sequence

from tomlens.errors import TomlensError, warn
from tomlens.stories.answers import Answer, as_answer
from tomlens.stories.files.marks import SLOT
from tomlens.stories.files.rows import TEXT_LIST, Row
from tomlens.stories.items import column_name

# Words with a bar between them, unlike a special token such as "<|end|>".
_BARRED = re.compile(r"[^\W_][.!?]? *\| *[^\W_]")
_LISTED = re.compile(r"\[?[^\W\d_]{2,}(?: *([/;,]) *[^\W\d_]{2,})+\]?")


def is_plain_answer(text: str) -> bool:
    """Whether a cell with this answer would be read as that one text, with no doubt."""
    return not (SLOT.search(text) or _BARRED.search(text) or _LISTED.fullmatch(text))


def follow_columns(rows: Sequence[Row], answers: Collection[str], spare: Collection[str]) -> None:
    """Replace each cell of the columns `answers` by that of the `spare` column which it names."""
    for row in rows:
        for column in filter(row.text, answers):
            if (name := column_name(row.text(column))) not in spare:
                cause = f"{name!r} names no spare column. Write one of: {', '.join(spare)}."
                raise row.error(column, cause)
            if row.value(name) is None:
                raise row.error(name, f"it is empty, though {column!r} names it. Fill it in.")
            row.cells[column] = row.cells[name]


def check_no_columns_named(
    rows: Sequence[Row], answers: Collection[str], prompts: Sequence[str], spare: Collection[str]
) -> None:
    """Raise if most cells of the columns `answers` could as well name one of the `spare` ones."""
    cells = [(row, c) for row in rows[:200] for c in answers if isinstance(row.value(c), str)]
    doubts = [
        (row, column, name)
        for row, column in cells
        # A single letter is the label of an option, which the model is to write.
        if len(name := column_name(row.text(column))) > 1
        and name in spare
        and not (row.is_exact or _is_answer_itself(row, column, name, prompts))
    ]
    if 2 * len(doubts) > len(cells):
        row, column, name = doubts[0]
        raise row.error(
            column,
            f"{row.text(column)!r} is ambiguous: it may be the answer, or name the column that "
            f"holds {row.value(name)!r}. Give key='column' or key='text' (--key).",
        )


def _is_answer_itself(row: Row, column: str, name: str, prompts: Sequence[str]) -> bool:
    """Whether an answer that has the name of a column clearly does not refer to it.

    The prompt then lacks what that column holds, and either has the answer's own words, or the
    column holds a number, such as how many people gave that answer.
    """
    told, held = " ".join(map(row.text, prompts)), str(row.value(name) or "")

    def is_told(words: str) -> bool:
        return bool(words and re.search(rf"(?<!\w){re.escape(words)}(?!\w)", told, re.IGNORECASE))

    return not is_told(held) and (is_told(row.text(column)) or not re.search(r"[^\W\d]", held))


def split_answers(rows: Sequence[Row], answers: Collection[str], separator: str | None) -> None:
    """Replace each cell that lists several answers, as JSON or with `separator`, by the list."""
    if separator is not None and not (isinstance(separator, str) and separator):
        raise TomlensError(f"answer_separator is {separator!r}. Give a text such as '|'.")
    doubt = None
    for row in rows:
        for column in answers:
            if not isinstance(text := row.value(column), str):
                continue
            if TEXT_LIST.match(text) and row.has_json_lists:
                try:
                    row.cells[column] = row.nested(column, list)
                except TomlensError:
                    raise row.error(
                        column,
                        f"{text!r} looks like a list, and is not JSON. Write several answers as "
                        '["box", "crate"], with straight double quotes, or give exact=True.',
                    ) from None
            elif separator and separator in text:
                row.cells[column] = text.split(separator)
            elif separator is None and not row.is_exact:
                if _BARRED.search(text):
                    raise row.error(
                        column,
                        f"{text!r} is ambiguous: it may be one answer or several. Give "
                        "answer_separator='|' (--answer-separator) for several, or exact=True.",
                    )
                doubt = doubt or _LISTED.fullmatch(text)
    if doubt:
        warn(
            f"{doubt[0]!r} is read as one answer. If it lists several, give "
            f"answer_separator={doubt[1]!r} (--answer-separator), and write no brackets."
        )


def read_answer(row: Row, column: str) -> Answer:
    """Return a cell's answer, or its several acceptable answers."""
    if type(listed := row.cells.get(column)) not in (list, tuple):
        return row.text(column, needed=True)
    texts = [row.as_text(column, text) for text in listed or ()]
    if not texts or not all(texts):
        raise row.error(column, f"its answers are {texts}. Give each some text.")
    return as_answer(texts)
