"""A patched forward pass that gradients can flow through, by which `find_subspace` learns masks.

`find_subspace` (`methods/causal/subspace.py`) looks for the few directions of an activation through
which a patch has its effect. It learns a *mask* that keeps or drops each direction.

An ordinary patch replaces an activation with one from another prompt. Here a patch may have a
filter, and writes `live + filter(new - live)`, where `live` is this run's activation and `new` is
the other prompt's. `find_subspace` filters by projecting onto the directions that its mask keeps.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from tomlens.engine.model.view import ModelView, SiteLayer, hooks_at
from tomlens.engine.runners.jobs import Copy, Item, Pass, Patch
from tomlens.engine.runners.reference import ReferenceRunner

# A filter takes the change that a full patch would make, and returns the part of it to apply.
Filter = Callable[[Float[Tensor, "pos unit"]], Float[Tensor, "pos unit"]]


def filtered_logits(
    view: ModelView, item: Item, patches: Sequence[tuple[Patch, Filter | None]]
) -> Float[Tensor, " vocab"]:
    """Run a prompt under patches, each with an optional filter. Return its last token's logits.

    Gradients reach the filters, and go no further back than the first patch.
    """
    reference, by_key = ReferenceRunner(view), defaultdict(list)
    with view.inference():
        sources = reference.sources([Pass(item, tuple(patch for patch, _ in patches))])
    for patch, keep in patches:
        by_key[patch.site, patch.layer].append((patch, keep))
    tracks = torch.is_grad_enabled()

    def write(key: SiteLayer, activation: Tensor) -> Tensor:
        # Gradients are tracked only from here on, so that no graph is kept of the layers below.
        torch.set_grad_enabled(tracks)
        edited = activation.clone(memory_format=torch.contiguous_format)
        live = view.by_position(key[0], activation, 1)[0].flatten(1)
        by_token = view.by_position(key[0], edited, 1)[0].flatten(1)
        for patch, keep in by_key[key]:
            assert isinstance(patch.new, Copy), "only copies are filtered"
            rows = list(patch.positions)
            new = sources[patch.new.item][key][list(patch.new.positions)].flatten(1)
            if keep is not None:
                new = live[rows] + keep((new - live[rows]).float())
            by_token[rows] = new.to(by_token)
        return edited

    with view.inference(), reference.item_edits_applied(item), view.hooked(hooks_at(by_key, write)):
        return view.run(view.indices([item.prompt]))[0, -1].float()
