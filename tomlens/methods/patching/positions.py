"""A prompt with its tokens at other positions, for models that add a position embedding.

In prompts of unequal length, the same word stands at two positions. Its residual stream then
differs by the position embedding, and patching that would show an effect where no word differs.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from torch import Tensor

from tomlens.engine.model.view import ModelView
from tomlens.engine.runners.jobs import Item, Placed, TokenEdit


def at_positions(view: ModelView, item: Item, places: Mapping[int, int]) -> Item:
    """The item with the token at each key of `places` embedded as if it stood at the value."""
    moved = {own: other for own, other in places.items() if own != other}
    if not moved:
        return item
    with view.inference():
        # One token throughout, so that two rows differ by their positions alone.
        (rows,) = view.embed([item.prompt[-1:] * (max(*moved, *moved.values()) + 1)])

    def add(shift: Tensor, values: Tensor) -> Tensor:
        return values + shift.to(values)

    changes = (
        Placed(
            (TokenEdit("resid", 0, None, partial(add, rows[other] - rows[own])),),
            frozenset([own]),
            False,
        )
        for own, other in moved.items()
    )
    return replace(item, changes=(*changes, *item.changes))
