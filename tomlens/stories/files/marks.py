"""What a prompt's cell may hold besides its text: marked spans, and a blank for the answer."""

import re
from typing import NamedTuple

from tomlens.stories.files.rows import Row, tidy
from tomlens.stories.pair import Range

_MARK = re.compile(r"\[\[ *([^\W\d][\w -]{0,40}?) *: *|\]\]")
_BLANK = re.compile(r"\[mask\]|<mask>|\[blank\]|_{3,}", re.IGNORECASE)


class Marked(NamedTuple):
    text: str
    spans: dict[str, Range]
    # Words after the blank, which a model that reads from left to right cannot use.
    rest: str = ""


def is_plain(text: str) -> bool:
    """Whether a cell with this text would be read as just this text."""
    return text == tidy(text) and "[[" not in text and not _BLANK.search(text)


def read_prompt(row: Row, column: str, *more: str) -> Marked:
    """The text of further columns follows that of the first."""
    source = " ".join(filter(None, [row.text(column, needed=True), *map(row.text, more)]))
    text, spans = _take_marks(row, column, source)
    blanks = list(_BLANK.finditer(text))
    if not blanks:
        return Marked(text, spans)
    if len(blanks) > 1:
        raise row.fault(column, f"it has {len(blanks)} blanks. Keep the one for the answer.")
    prompt, rest = text[: blanks[0].start()].rstrip(" "), text[blanks[0].end() :]
    if not prompt.strip():
        raise row.fault(column, "it begins with the blank. Put the story before it.")
    if late := [name for name, (start, _) in spans.items() if start >= len(prompt)]:
        raise row.fault(column, f"the span {late[0]!r} lies after the blank. Move or remove it.")
    spans = {name: (start, min(end, len(prompt))) for name, (start, end) in spans.items()}
    return Marked(prompt, spans, rest.strip() if re.search(r"\w", rest) else "")


def _take_marks(row: Row, column: str, source: str) -> tuple[str, dict[str, Range]]:
    text, done = "", 0
    spans: dict[str, Range] = {}
    opened: list[str] = []
    for mark in _MARK.finditer(source):
        if not (mark[1] or opened):
            continue
        text, done = text + source[done : mark.start()], mark.end()
        if not mark[1]:
            name = opened.pop()
            spans[name] = spans[name][0], len(text)
        elif mark[1] in spans:
            raise row.fault(column, f"the span {mark[1]!r} is marked twice. Rename one.")
        else:
            opened.append(mark[1])
            spans[mark[1]] = len(text), len(text)
    if opened:
        raise row.fault(column, f"the span {opened[-1]!r} is not closed. End it with ]].")
    return text + source[done:], spans


def join_spans(clean: Marked, corrupt: Marked) -> dict[str, tuple[Range | str, Range | str]]:
    """A span that is marked in one prompt is looked for in the other by its words."""
    return {
        name: (
            clean.spans.get(name) or corrupt.text[slice(*corrupt.spans[name])],
            corrupt.spans.get(name) or clean.text[slice(*clean.spans[name])],
        )
        for name in clean.spans | corrupt.spans
    }
