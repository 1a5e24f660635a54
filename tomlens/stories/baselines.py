"""Answers that need no belief: the option that the prompt mentions first, or last."""

import re

from tomlens.stories.pair import Pair, split_shared_words


def mention_margins(pair: Pair, *, last: bool) -> tuple[int, int]:
    """For clean and corrupt: 1 where the rule picks the answer, -1 the foil, 0 neither."""
    _, options = split_shared_words(pair.answer, pair.foil)
    answer, foil = (re.escape(option.strip().rstrip(".!?") or option) for option in options)
    # The longer option first, in case it begins with the other.
    both = [f"(?P<answer>{answer})", foil][:: 1 if len(answer) >= len(foil) else -1]
    pattern = re.compile(rf"(?<!\w)(?:{'|'.join(both)})(?!\w)", re.IGNORECASE)

    def margin(prompt: str) -> int:
        picks = [1 if found["answer"] else -1 for found in pattern.finditer(prompt)]
        return picks[-1 if last else 0] if picks else 0

    return margin(pair.clean), margin(pair.corrupt)
