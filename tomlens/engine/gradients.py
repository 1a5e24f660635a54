"""A pass whose copies go through a function of the live values, so that a mask can be learnt."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from tomlens.engine.adapter import Adapter, Hook
from tomlens.engine.edits import Copy, Edit, Item, Pass
from tomlens.engine.reference import ReferenceRunner

# From the difference that a copy would make, to the part of it that is made.
Filter = Callable[[Float[Tensor, "pos unit"]], Float[Tensor, "pos unit"]]


def filtered_logits(
    adapter: Adapter,
    item: Item,
    edits: Sequence[tuple[Edit, Filter | None]],
) -> Float[Tensor, " vocab"]:
    """At the last token. Gradients reach the filters, and no further back than the first edit."""
    reference, by_key = ReferenceRunner(adapter), defaultdict(list)
    with adapter.inference():
        sources = reference.sources([Pass(item, tuple(edit for edit, _ in edits))])
    for edit, keep in edits:
        by_key[edit.site, edit.layer].append((edit, keep))
    tracks = torch.is_grad_enabled()

    def write(key: tuple[str, int], activation: Tensor) -> Tensor:
        # From here on only, so that no graph is kept of the layers below.
        torch.set_grad_enabled(tracks)
        edited = activation.clone(memory_format=torch.contiguous_format)
        live, view = (
            adapter.by_position(key[0], values, 1)[0].flatten(1) for values in (activation, edited)
        )
        for edit, keep in by_key[key]:
            assert isinstance(edit.new, Copy), "only copies are filtered"
            rows, new = (
                list(edit.positions),
                sources[edit.new.item][key][list(edit.new.positions)].flatten(1),
            )
            view[rows] = (
                new.to(view)
                if keep is None
                else (live[rows] + keep((new - live[rows]).float())).to(view)
            )
        return edited

    hooks: dict[tuple[str, int], Hook] = {key: partial(write, key) for key in by_key}
    with adapter.inference(), reference.changed(item), adapter.hooked(hooks):
        return adapter.run(adapter.indices([item.prompt]))[0, -1].float()
