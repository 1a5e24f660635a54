"""What the report, the `patch` command and the explorer choose for a user by looking at pairs."""

from collections.abc import Sequence

from tomlens.stories.generate.generators import MINDLESS
from tomlens.stories.pair import Pair
from tomlens.stories.views import is_built_in


def non_mental_control(pairs: Sequence[Pair]) -> str | None:
    """The name of a control story with no mind in it, if all the pairs have the same one."""
    return next((name for name in MINDLESS if all(name in (p.controls or {}) for p in pairs)), None)


def positions_to_sweep(pairs: Sequence[Pair]) -> str | None:
    """The `at` for a sweep: "spans" if all pairs name the same ones, or else `patch`'s default."""
    return "spans" if len({frozenset(pair.spans or ()) for pair in pairs}) == 1 else None


def belief_label(pairs: Sequence[Pair]) -> str:
    """The label that `stories.statements` gives to what is believed."""
    return "protagonist" if all(map(is_built_in, pairs)) else "correct"


def quote_first_pair(pairs: Sequence[Pair]) -> list[str]:
    """Two paragraphs for the top of a page: the first pair's prompts, with their answers."""
    pair = pairs[0]
    return [
        f"First pair, clean: {pair.clean} → {pair.answer}",
        f"First pair, corrupt: {pair.corrupt} → {pair.answer if pair.same_answer else pair.foil}",
    ]
