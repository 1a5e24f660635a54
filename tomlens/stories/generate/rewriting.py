"""Replacing parts of a text, and finding where a span of it lies afterwards.

A span is a stretch of a prompt, given as a `(start, end)` range of characters. When `variations.py`
changes the words of a story, each span must still cover the same part of it.
"""

from collections.abc import Sequence

from tomlens.stories.conversation import Conversation, Text
from tomlens.stories.pair import Range

# Start, end and the new text. The replacements in a text come in order, and do not overlap.
Replacement = tuple[int, int, str]


def rewrite(text: Text, changes: Sequence[Replacement]) -> Text:
    """Return the text with the replacements made. In a conversation, each lies within one turn."""
    if isinstance(text, Conversation):
        contents = []
        for message, (first, last) in zip(text, text.ranges, strict=True):
            own = [(a - first, b - first, new) for a, b, new in changes if first <= a <= b <= last]
            contents.append(rewrite(message["content"], own))
        return text.with_contents(contents)
    for start, end, new in reversed(changes):
        text = text[:start] + new + text[end:]
    return text


def shift_span(span: Range, changes: Sequence[Replacement]) -> Range:
    """Return a span's range after the replacements.

    It grows to cover any replacement that overlaps it, but not an insertion at its edge.
    """
    first, last = span
    for start, end, new in reversed(changes):
        growth = len(new) - (end - start)
        first = first + growth if first >= end else min(first, start)
        last = max(last, end) + growth if last > start else last
    return first, last
