"""The arithmetic of attribution patching, which both runners share.

It estimates a patch's effect on the metric without running it, as the change of the activation
times the metric's gradient there. Users call this *screening*: `patch(screen=k)` estimates every
patch, and runs only the k strongest. The runners (`reference.py` and `engine/fast`) take the
gradients.

A `Job` here is a list of passes over one `Item` (a tokenized prompt), each with one patch or
some token edits to estimate. For integrated gradients its `path` is the patch that turns the
prompt's embeddings into those of the pair's other prompt. "Unedited" means without patches.
"""

from collections.abc import Callable, Iterator, Mapping
from itertools import product

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from tomlens.edits.sites import NEURON
from tomlens.engine.model.view import SiteLayer
from tomlens.engine.runners.jobs import Copy, Item, Job, Pass, Patch, Scores, Values, fit_keys
from tomlens.errors import TomlensError

# Returns an item's unedited values at a hook point, for each prompt position.
Lookup = Callable[[Item, SiteLayer], Values]


def along_path(job: Job, steps: int, values: Lookup) -> Iterator[Pass]:
    """Yield the passes in which gradients are taken.

    With one step, or no path, that is the unedited run. With more steps, as in integrated
    gradients, the passes are evenly spaced between the item and the other prompt.
    """
    item, path = job.passes[0].item, job.path
    if path is None or steps == 1:
        yield Pass(item)
        return
    own, change = _difference(item, path, values)
    for step in range(steps):
        between = own + change * ((step + 0.5) / steps)
        yield Pass(item, (Patch(path.site, path.layer, None, path.positions, between),))


def require_gradients(work: str) -> None:
    """Raise an error inside `torch.inference_mode`. `work` names what needs the gradients."""
    if torch.is_inference_mode_enabled():
        raise TomlensError(f"{work} needs gradients. Call it outside torch.inference_mode().")


def score_gradients(score: Float[Tensor, ""], inputs: list[Tensor]) -> list[Tensor]:
    """Return the gradient of a score by each input, with zeros for those that it does not use."""
    require_gradients("Screening")
    if not score.requires_grad:
        raise TomlensError(
            "The metric has no gradient, so it cannot be screened. Leave out screen."
        )
    return list(torch.autograd.grad(score, inputs, materialize_grads=True))


def first_order(job: Job, gradients: Mapping[SiteLayer, Values], values: Lookup) -> Scores:
    """Return the estimated change of the metric for each pass.

    A patch has an estimate for each head or neuron of its site, and a pass's edits have one in all.
    """
    found = []
    for run in job.passes:
        if not run.patches:
            found.append(torch.tensor([_of_edits(run, gradients, values)], device="cpu"))
            continue
        (patch,) = run.patches
        gradient = gradients[patch.site, patch.layer][list(patch.positions)].float()
        change = _difference(run.item, patch, values)[1]
        change = fit_keys(change, gradient.shape[-1]) if patch.site == "pattern" else change
        axes = (0,) if patch.site == NEURON else (0, -1)
        found.append((change.float() * gradient).sum(axes).reshape(-1).cpu())
    return np.stack(found)


def _of_edits(run: Pass, gradients: Mapping[SiteLayer, Values], values: Lookup) -> float:
    """Return the estimated effect of what a pass's edits do to the prompt's tokens."""
    total = 0.0
    for key in dict.fromkeys(key for key, _ in run.edited_places()):
        own = values(run.item, key)
        new = own.clone()
        for edits, positions, _ in run.edits:
            rows = sorted(positions)
            # Each token of an attention pattern has its own number of keys.
            parts = [([row], row + 1) for row in rows] if key[0] == "pattern" else [(rows, None)]
            for edit, (some, width) in product(edits, parts):
                if some and (edit.site, edit.layer) == key:
                    edit.apply(picked := new[some][..., :width])
                    new[some, ..., :width] = picked
        change = fit_keys(new - own, gradients[key].shape[-1])
        total += float((change.float() * gradients[key].float()).sum())
    return total


def _difference(item: Item, patch: Patch, values: Lookup) -> tuple[Values, Values]:
    """Return the item's own values where a patch acts, and by how much it would change them."""
    key, new = (patch.site, patch.layer), patch.new
    own = values(item, key)[list(patch.positions)]
    if isinstance(new, Copy):
        new = values(new.item, key)[list(new.positions)]
    if isinstance(new, Tensor):
        new = (fit_keys(new, own.shape[-1]) if patch.site == "pattern" else new).to(own)
    assert isinstance(new, Tensor | float), "a knockout has no gradient"
    return own, new - own
