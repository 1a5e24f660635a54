"""Answers that need no belief: the option that the prompt mentions first, or last."""

import re
from collections.abc import Sequence

from tomlens.stories.pair import Pair, split_shared_words


def find_words(options: Sequence[str], text: str) -> list[re.Match[str]]:
    """Where any of them stands as whole words, in any case. A match's last group is its number."""
    # The longer first, in case it begins with another.
    order = sorted(range(len(options)), key=lambda number: -len(options[number]))
    either = "|".join(f"(?P<n{number}>{re.escape(options[number])})" for number in order)
    return list(re.finditer(rf"(?<!\w)(?:{either})(?!\w)", text, re.IGNORECASE))


def mentions(options: Sequence[str], text: str) -> list[str]:
    return [options[int(str(found.lastgroup)[1:])] for found in find_words(options, text)]


def mention_margins(pair: Pair, *, last: bool) -> tuple[int, int]:
    """For clean and corrupt: 1 where the rule picks the answer, -1 the foil, 0 neither."""
    _, rests = split_shared_words(pair.answer, pair.foil)
    options = [rest.strip().rstrip(".!?") or rest for rest in rests]

    def margin(prompt: str) -> int:
        picks = [1 if found == options[0] else -1 for found in mentions(options, prompt)]
        return picks[-1 if last else 0] if picks else 0

    return margin(pair.clean), margin(pair.corrupt)
