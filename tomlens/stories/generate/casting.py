"""Drawing casts, evenly and without repeats. A cast is a word for each slot of a template.

The story generators use this to fill templates such as "{name1} puts the {thing} in the {state1}."
Each word comes about equally often in each slot, so that no word predicts the answer.
"""

import math
import random
from collections.abc import Iterator, Mapping, Sequence

from tomlens.errors import TomlensError, check_count

Cast = dict[str, str]
# Maps the slots that share a word list to that list. Such slots never hold the same word.
Pools = Mapping[tuple[str, ...], Sequence[str]]


def count_casts(pools: Pools) -> int:
    """Return how many different casts the word lists make."""
    return math.prod(math.perm(len(words), len(slots)) for slots, words in pools.items())


def draw_casts(pools: Pools, n: int, seed: int) -> list[Cast]:
    """Draw `n` different casts, in which all words occur about equally often in each slot."""
    check_count("n", n)
    check_count("seed", seed, minimum=0)
    if n > count_casts(pools):
        raise TomlensError(
            f"n is {n}, but the word lists make only {count_casts(pools)} different stories. "
            "Lower n, or add words."
        )
    rng = random.Random(int(seed))
    streams = [_deal_evenly(slots, words, rng) for slots, words in pools.items()]
    casts: dict[tuple[str, ...], Cast] = {}
    while len(casts) < n:
        cast = {slot: word for stream in streams for slot, word in next(stream).items()}
        casts.setdefault(tuple(cast.values()), cast)
    return list(casts.values())


def _deal_evenly(slots: Sequence[str], words: Sequence[str], rng: random.Random) -> Iterator[Cast]:
    """Yield words for the slots of one list, in rounds in which each word takes each slot once."""
    while True:
        deck = rng.sample(list(words), len(words))
        shifts = dict(zip(slots, rng.sample(range(len(deck)), len(slots)), strict=True))
        for turn in range(len(deck)):
            yield {slot: deck[(turn + shift) % len(deck)] for slot, shift in shifts.items()}


def name_group(cast: Cast, pools: Pools) -> str:
    """Return the `group` of a cast's story: the scenario that splits and statistics keep together.

    The name is made of the cast's words, so the seed and the phrasing do not change it. Casts in
    which the words of one list only change places get the same name.
    """
    return "-".join(word for slots in pools for word in sorted(cast[slot] for slot in slots))
