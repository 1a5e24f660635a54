"""Reading a prompt from a cell that may mark spans, as `[[name: words]]`, and have a blank.

A *span* is a named stretch of a prompt, at which a method can patch or read. The *blank*, such as
`___` or `[MASK]`, is where the answer goes, so the prompt ends there. A row that is marked *exact*
is taken as it stands, with neither. The readers of pairs, statements and questions use this module.
"""

import re
from collections.abc import Sequence
from functools import reduce
from typing import Any, NamedTuple

from tomlens.errors import counted, warn
from tomlens.stories.files.rows import Row, tidy
from tomlens.stories.pair import Range
from tomlens.stories.sentences import join

# The opening of a span, with its name as group 1, or else the "]]" that closes one.
_MARK = re.compile(r"\[\[ *([^\W\d][\w -]{0,40}?) *[:：] *|\]\]")
BLANK = re.compile(r"[\[［【](?:mask|blank)[\]］】]|<mask>|[_＿]{3,}|＿＿", re.IGNORECASE)


class MarkedPrompt(NamedTuple):
    """A prompt as read from a cell, with the marks removed.

    Attributes:
        text: The prompt, up to its blank if it has one.
        spans: The range of characters of each marked span.
        rest: The words after the blank, which a model that reads from left to right cannot use.
    """

    text: str
    spans: dict[str, Range]
    rest: str = ""


def is_plain(text: str) -> bool:
    """Whether a cell with this text would be read back unchanged, with no marks or blanks."""
    return text == tidy(text) and "[[" not in text and not BLANK.search(text)


def read_prompt(row: Row, column: str, *more: str, has_spans: bool = True) -> MarkedPrompt:
    """Read the prompt that is in `column`, followed by the text of any `more` columns."""
    row.text(column, needed=True)
    source = read_joined(row, [column, *more])
    if row.is_exact:
        return MarkedPrompt(source, {})
    text, spans = _take_marks(row, column, source) if has_spans else (source, {})
    blanks = list(BLANK.finditer(text))
    if not blanks:
        return MarkedPrompt(text, spans)
    if len(blanks) > 1:
        remedy = "Keep the one for the answer, or give exact=True if they are text."
        raise row.error(column, f"it has {len(blanks)} blanks. {remedy}")
    prompt, rest = text[: blanks[0].start()].rstrip(" "), text[blanks[0].end() :]
    if not prompt.strip():
        raise row.error(column, "it begins with the blank. Put the story before it.")
    if late := [name for name, (start, _) in spans.items() if start >= len(prompt)]:
        raise row.error(column, f"the span {late[0]!r} lies after the blank. Move or remove it.")
    spans = {name: (start, min(end, len(prompt))) for name, (start, end) in spans.items()}
    return MarkedPrompt(prompt, spans, rest.strip() if re.search(r"\w", rest) else "")


def read_joined(row: Row, columns: Sequence[str]) -> str:
    """Return the text of these columns, one after the other."""
    read = row.exact if row.is_exact else row.text
    return reduce(join, (read(name) for name in columns if row.text(name)), "")


def after_blank(*prompts: MarkedPrompt) -> dict[str, str]:
    """Return the entry of meta that keeps the words after these prompts' blanks, if any."""
    rests = dict.fromkeys(prompt.rest for prompt in prompts)
    return {"after_blank": " / ".join(rests)} if any(rests) else {}


def warn_after_blank(items: Sequence[Any]) -> None:
    """Warn if any item had words after its blank, which the model will not see."""
    if cut := [item for item in items if "after_blank" in (item.meta or {})]:
        warn(
            f"In {counted(len(cut), type(cut[0]).__name__.lower())}, words follow the blank, as in "
            f"{cut[0].meta['after_blank']!r}. The model does not see them; meta keeps them."
        )


def _take_marks(row: Row, column: str, source: str) -> tuple[str, dict[str, Range]]:
    """Return the text without its span marks, and the range of each span. Spans may be nested."""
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
            raise row.error(column, f"the span {mark[1]!r} is marked twice. Rename one.")
        else:
            opened.append(mark[1])
            spans[mark[1]] = len(text), len(text)
    if opened:
        raise row.error(column, f"the span {opened[-1]!r} is not closed. End it with ]].")
    return text + source[done:], spans


def join_spans(
    clean: MarkedPrompt, corrupt: MarkedPrompt
) -> dict[str, tuple[Range | str, Range | str]]:
    """Return each span's place in the clean prompt and in the corrupt one, as `Pair` takes them.

    If only one prompt marks a span, its place in the other is given as the same words.
    """
    return {
        name: (
            clean.spans.get(name) or corrupt.text[slice(*corrupt.spans[name])],
            corrupt.spans.get(name) or clean.text[slice(*clean.spans[name])],
        )
        for name in clean.spans | corrupt.spans
    }
