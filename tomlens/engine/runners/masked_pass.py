"""A pass whose copies go through a function of the live values, so that a mask can be learnt."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from tomlens.engine.model.view import Hook, ModelView
from tomlens.engine.runners.jobs import Copy, Item, Pass, Patch
from tomlens.engine.runners.reference import ReferenceRunner

# From the difference that a copy would make, to the part of it that is made.
Filter = Callable[[Float[Tensor, "pos unit"]], Float[Tensor, "pos unit"]]


def filtered_logits(
    view: ModelView,
    item: Item,
    edits: Sequence[tuple[Patch, Filter | None]],
) -> Float[Tensor, " vocab"]:
    """At the last token. Gradients reach the filters, and no further back than the first edit."""
    reference, by_key = ReferenceRunner(view), defaultdict(list)
    with view.inference():
        sources = reference.sources([Pass(item, tuple(edit for edit, _ in edits))])
    for edit, keep in edits:
        by_key[edit.site, edit.layer].append((edit, keep))
    tracks = torch.is_grad_enabled()

    def write(key: tuple[str, int], activation: Tensor) -> Tensor:
        # From here on only, so that no graph is kept of the layers below.
        torch.set_grad_enabled(tracks)
        edited = activation.clone(memory_format=torch.contiguous_format)
        live, by_token = (
            view.by_position(key[0], values, 1)[0].flatten(1) for values in (activation, edited)
        )
        for edit, keep in by_key[key]:
            assert isinstance(edit.new, Copy), "only copies are filtered"
            rows, new = (
                list(edit.positions),
                sources[edit.new.item][key][list(edit.new.positions)].flatten(1),
            )
            by_token[rows] = (
                new.to(by_token)
                if keep is None
                else (live[rows] + keep((new - live[rows]).float())).to(by_token)
            )
        return edited

    hooks: dict[tuple[str, int], Hook] = {key: partial(write, key) for key in by_key}
    with view.inference(), reference.changed(item), view.hooked(hooks):
        return view.run(view.indices([item.prompt]))[0, -1].float()
