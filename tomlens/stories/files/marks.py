"""What a prompt's cell may hold besides its text: marked spans, and a blank for the answer."""

import re
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

from tomlens.errors import counted, warn
from tomlens.stories.files.rows import Row, tidy
from tomlens.stories.pair import Range
from tomlens.stories.sentences import join

_MARK = re.compile(r"\[\[ *([^\W\d][\w -]{0,40}?) *[:：] *|\]\]")
BLANK = re.compile(r"[\[［【](?:mask|blank)[\]］】]|<mask>|[_＿]{3,}|＿＿", re.IGNORECASE)


class Marked(NamedTuple):
    text: str
    spans: dict[str, Range]
    # Words after the blank, which a model that reads from left to right cannot use.
    rest: str = ""


def is_plain(text: str) -> bool:
    """Whether a cell with this text would be read as just this text."""
    return text == tidy(text) and "[[" not in text and not BLANK.search(text)


def read_prompt(row: Row, column: str, *more: str, has_spans: bool = True) -> Marked:
    """The text of further columns follows that of the first."""
    row.text(column, needed=True)
    source = read_joined(row, [column, *more])
    if row.is_exact:
        return Marked(source, {})
    text, spans = _take_marks(row, column, source) if has_spans else (source, {})
    blanks = list(BLANK.finditer(text))
    if not blanks:
        return Marked(text, spans)
    if len(blanks) > 1:
        raise row.fault(
            column,
            f"it has {len(blanks)} blanks. Keep the one for the answer, or give "
            "exact=True if they are text.",
        )
    prompt, rest = text[: blanks[0].start()].rstrip(" "), text[blanks[0].end() :]
    if not prompt.strip():
        raise row.fault(column, "it begins with the blank. Put the story before it.")
    if late := [name for name, (start, _) in spans.items() if start >= len(prompt)]:
        raise row.fault(column, f"the span {late[0]!r} lies after the blank. Move or remove it.")
    spans = {name: (start, min(end, len(prompt))) for name, (start, end) in spans.items()}
    return Marked(prompt, spans, rest.strip() if re.search(r"\w", rest) else "")


def read_joined(row: Row, columns: Sequence[str]) -> str:
    """The text of these columns, one after the other."""
    texts = (
        row.exact(name) if row.is_exact else row.text(name) for name in columns if row.text(name)
    )
    return reduce(join, texts, "")


def warn_of_words_after_blanks(items: Sequence[Any]) -> None:
    if cut := [item for item in items if "after_blank" in (item.meta or {})]:
        warn(
            f"In {counted(len(cut), type(cut[0]).__name__.lower())}, words follow the blank, as in "
            f"{cut[0].meta['after_blank']!r}. The model does not see them; meta keeps them."
        )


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
