"""Helpers with which the behavioural tests in this folder write their stories and pairs.

A *scenario* is one draw of words, its *cast*, for the roles in a story's template. Each role has a
*pool* of words to draw from. A scenario's questions share a `group`, a name by which statistics
keep them together. A *pair* is a clean and a corrupt prompt for patching, and a *span* is a named
part of both.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from tomlens.stories.generate.casting import Cast, Pools, draw_casts
from tomlens.stories.pair import Pair

# Plain text, or a span's name with its text in the clean and in the corrupt prompt.
Part = str | tuple[str, str, str]


def scenarios(name: str, pools: Pools, n: int, seed: int) -> list[tuple[int, str, Cast]]:
    """Draw n scenarios. Each has a number, a group's name, and the words that fill its roles.

    Tests rotate their orders and conditions by the number.
    """
    casts = draw_casts(pools, n, seed)
    return [(index, f"{name}-{seed}-{index:03}", cast) for index, cast in enumerate(casts)]


def rotated(options: Sequence[str], turn: int) -> list[str]:
    """The options, with the first `turn` of them moved to the end."""
    turn %= len(options)
    return [*options[turn:], *options[:turn]]


def pair_of(
    parts: Sequence[Part], stem: str, answers: Iterable[Any], group: str, **meta: str
) -> Pair:
    """Join the parts and the sentence to finish into a pair, which differs only in the named parts.

    `answers` are the right answers to the clean and to the corrupt prompt.
    """
    clean, corrupt, spans = "", "", dict[str, Any]()
    named: list[Part] = [*parts, "" if parts[-1] == "\n" else " ", ("question", stem, stem)]
    for part in named:
        name, left, right = ("", part, part) if isinstance(part, str) else part
        if name:
            spans[name] = (len(clean), len(clean + left)), (len(corrupt), len(corrupt + right))
        clean, corrupt = clean + left, corrupt + right
    answer, foil = answers
    return Pair(clean, corrupt, answer, foil, spans, group, meta)
