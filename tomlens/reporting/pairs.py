"""Defaults that the report, the `patch` command and the explorer choose by looking at the pairs.

A `Pair` is a clean and a corrupt prompt, with the right continuation of each: `answer` and `foil`.
It may also have *spans*, which are named parts of its prompts, and *controls*, which are named
variants of it. `MINDLESS` names the controls whose stories involve no belief.
"""

from collections.abc import Sequence

from tomlens.results.sides import side_names
from tomlens.stories.generate.generators import MINDLESS
from tomlens.stories.pair import Pair
from tomlens.stories.views import is_built_in


def non_mental_control(pairs: Sequence[Pair]) -> str | None:
    """The name of a control story with no mind in it, if all the pairs have the same one."""
    return next((name for name in MINDLESS if all(name in (p.controls or {}) for p in pairs)), None)


def positions_to_sweep(pairs: Sequence[Pair]) -> str | None:
    """The argument `at` of `tomlens.patch`, which says at which tokens to patch.

    It is "spans" (one span at a time) if all pairs name the same spans, and else None, the default.
    """
    return "spans" if len({frozenset(pair.spans or ()) for pair in pairs}) == 1 else None


def belief_label(pairs: Sequence[Pair]) -> str:
    """The label for a probe to predict, once `stories.statements` has made texts of the pairs.

    Built-in stories have "protagonist": whether the character believes the statement. Other pairs
    have only "correct": whether the prompt is followed by its right answer.
    """
    return "protagonist" if all(map(is_built_in, pairs)) else "correct"


def quote_first_pair(pairs: Sequence[Pair]) -> list[str]:
    """Two paragraphs for the top of a page: the first pair's prompts, with their answers."""
    pair, names = pairs[0], side_names(pairs[:1])
    after_corrupt = pair.answer if pair.same_answer else pair.foil
    return [
        f"First pair, {names['clean']}: {pair.clean} → {pair.answer}",
        f"First pair, {names['corrupt']}: {pair.corrupt} → {after_corrupt}",
    ]
