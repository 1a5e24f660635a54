"""Replacing parts of a text, and following a range of it through that."""

from collections.abc import Sequence

from tomlens.stories.pair import Range

# Start, end and the new text. A text's changes come in order, and do not overlap.
TokenEdit = tuple[int, int, str]


def rewrite(text: str, changes: Sequence[TokenEdit]) -> str:
    for start, end, new in reversed(changes):
        text = text[:start] + new + text[end:]
    return text


def moved(span: Range, changes: Sequence[TokenEdit]) -> Range:
    """A range takes in all of a change that it touches, but no insertion at its edge."""
    first, last = span
    for start, end, new in reversed(changes):
        growth = len(new) - (end - start)
        first = first + growth if first >= end else min(first, start)
        last = max(last, end) + growth if last > start else last
    return first, last
