"""Which token of the clean prompt stands for which token of the corrupt one."""

from collections.abc import Sequence
from dataclasses import dataclass
from difflib import SequenceMatcher
from operator import eq

from tomlens.engine.text.tokens import TokenPair

Link = tuple[int, int]  # clean position, corrupt position
# Fewer tokens in a row than this are shared by chance.
_SHARED_RUN = 3


@dataclass(frozen=True)
class Alignment:
    links: list[Link]
    # What has tokens left over, in words; empty where every token has a partner.
    unequal: list[str]
    # Whether shared text was matched with other words, because shifts in it happen to cancel.
    shifted: bool


def match_ends(clean: Sequence[int], corrupt: Sequence[int]) -> list[Link]:
    return list(zip(reversed(clean), reversed(corrupt), strict=False))[::-1]


def align(pair: TokenPair) -> Alignment:
    """The last tokens match, then the named spans, then whatever lies between them."""
    clean, corrupt = pair.clean, pair.corrupt
    free = set(range(len(clean) - 1)), set(range(len(corrupt) - 1))
    links = [(len(clean) - 1, len(corrupt) - 1)]
    unequal = []

    def match(what: str, left: Sequence[int], right: Sequence[int]) -> None:
        left, right = [p for p in left if p in free[0]], [p for p in right if p in free[1]]
        links.extend(match_ends(left, right))
        free[0].difference_update(left)
        free[1].difference_update(right)
        if len(left) != len(right):
            unequal.append(f"{what} has {len(left)} tokens in clean and {len(right)} in corrupt")

    # Shortest first, so that a span inside another keeps its own partner.
    spans = pair.spans
    for name in sorted(spans, key=lambda name: len(spans[name][0])):
        match(f"span {name!r}", *spans[name])

    shifted = False
    for left, right in _gaps(sorted(links), free):
        tokens = [clean.item.prompt[p] for p in left], [corrupt.item.prompt[p] for p in right]
        diff = SequenceMatcher(None, *tokens, autojunk=False)
        # Stretches of one length match in order, as they do in plain position-wise patching.
        if len(left) == len(right):
            match("", left, right)
            blocks = diff.get_matching_blocks()
            gain = sum(block.size for block in blocks) - sum(map(eq, *tokens))
            shifted |= gain >= _SHARED_RUN and any(
                a != b and n >= _SHARED_RUN for a, b, n in blocks
            )
            continue
        for _, a, b, c, d in diff.get_opcodes():
            match("a stretch that differs", left[a:b], right[c:d])
    return Alignment(sorted(links), unequal, shifted)


def _gaps(links: list[Link], free: tuple[set[int], set[int]]) -> list[tuple[list[int], list[int]]]:
    """The free tokens before each link. Where spans change places, all of them are one gap."""
    left, right = sorted(free[0]), sorted(free[1])
    if [b for _, b in links] != sorted(b for _, b in links):
        return [(left, right)]
    gaps, (a0, b0) = [], (-1, -1)
    for a, b in links:
        gaps.append((list(range(a0 + 1, a)), list(range(b0 + 1, b))))
        a0, b0 = a, b
    return [([p for p in a if p in free[0]], [p for p in b if p in free[1]]) for a, b in gaps]
