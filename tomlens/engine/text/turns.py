"""Finds where the words of a turn stand in the text that a chat template wrote for it.

Most templates copy a turn, or trim it. Some rewrite it, as those do that remove the thinking from
earlier replies. `Renderer` (`chat.py`) needs to know where each part went, in order to find spans.
"""

import re
from difflib import SequenceMatcher
from itertools import accumulate
from typing import NamedTuple

from tomlens.engine.runners.jobs import shared_length
from tomlens.errors import warn
from tomlens.stories.pair import Range

_PIECE = re.compile(r"\w+|\s+|\S")


class Segment(NamedTuple):
    """A stretch of the prompt, and where it is in the rendered text.

    The prompt's characters from `start` to `end` stand `shift` places later in the rendered text.
    If the template wrote other characters in their place, `rewritten` is how many.
    """

    start: int
    end: int
    shift: int
    rewritten: int | None = None

    def locate(self, start: int, end: int) -> Range:
        """Return where the part of a range that lies in this segment is. It may be empty."""
        if self.rewritten is None:
            return max(start, self.start) + self.shift, min(end, self.end) + self.shift
        first = self.start + self.shift
        return first, first + self.rewritten if start < self.end and self.start < end else first


def find_turn(content: str, offset: int, text: str, before: str, after: str) -> list[Segment]:
    """Return the segments of one turn.

    Args:
        content: The words of the turn.
        offset: Where they begin in the prompt.
        text: The rendered conversation.
        before: What the template writes before the turn when it holds a stand-in word. The turn is
            sought only after that, since other turns and the template may have the same words.
        after: What it writes after that word.
    """
    start = shared_length(before, text)
    end = len(text) - shared_length(after[::-1], text[start:][::-1])
    for words in (content, content.strip()):
        if (at := text.find(words, start, end)) >= 0:
            first = offset + content.index(words)
            return [Segment(first, first + len(words), at - first)]

    if "".join(content.split()) not in "".join(text[:end].split()):
        warn(
            "The chat template rewrites or removes part of a turn, as some do with the thinking in "
            "earlier replies. tomlens.show_alignment shows what the model reads."
        )
    # They are compared from their ends, so that a reply is not matched with the thinking before it.
    ours, theirs = (_PIECE.findall(one)[::-1] for one in (content, text[start:end]))
    old = [offset + len(content) - n for n in accumulate(map(len, ours), initial=0)]
    new = [end - n for n in accumulate(map(len, theirs), initial=0)]
    changes = SequenceMatcher(None, ours, theirs, autojunk=False).get_opcodes()
    return [
        Segment(old[b], old[a], new[d] - old[b], None if kind == "equal" else new[c] - new[d])
        for kind, a, b, c, d in reversed(changes)
    ]
