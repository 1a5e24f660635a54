"""Attribution patching: what an edit would do to the metric, from the metric's gradient."""

from collections.abc import Callable, Iterator, Mapping

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from tomlens.engine.runners.jobs import Copy, Item, Job, Pass, Patch, Scores, Values, fit_keys
from tomlens.errors import TomlensError

Key = tuple[str, int]
# An item's unedited values at each prompt position.
Lookup = Callable[[Item, Key], Values]


def keys_of(job: Job) -> list[Key]:
    return list(dict.fromkeys((run.edits[0].site, run.edits[0].layer) for run in job.passes))


def along_path(job: Job, steps: int, values: Lookup) -> Iterator[Pass]:
    """Where gradients are taken: at the item, or at midpoints on the way to the other prompt."""
    item, path = job.passes[0].item, job.path
    if path is None or steps == 1:
        yield Pass(item)
        return
    own, change = _difference(item, path, values)
    for step in range(steps):
        between = own + change * ((step + 0.5) / steps)
        yield Pass(item, (Patch(path.site, path.layer, None, path.positions, between),))


def require_gradients(work: str) -> None:
    if torch.is_inference_mode_enabled():
        raise TomlensError(f"{work} needs gradients. Call it outside torch.inference_mode().")


def gradients(score: Float[Tensor, ""], inputs: list[Tensor]) -> list[Tensor]:
    require_gradients("Screening")
    if not score.requires_grad:
        raise TomlensError(
            "The metric has no gradient, so it cannot be screened. Leave out screen."
        )
    return list(torch.autograd.grad(score, inputs, materialize_grads=True))


def first_order(job: Job, slopes: Mapping[Key, Values], values: Lookup) -> Scores:
    """The estimated change of the metric for each pass, and each head of its site."""
    found = []
    for run in job.passes:
        (edit,) = run.edits
        slope = slopes[edit.site, edit.layer][list(edit.positions)].float()
        change = _difference(run.item, edit, values)[1]
        change = fit_keys(change, slope.shape[-1]) if edit.site == "pattern" else change
        found.append((change.float() * slope).sum((0, -1)).reshape(-1).cpu())
    return np.stack(found)


def _difference(item: Item, edit: Patch, values: Lookup) -> tuple[Values, Values]:
    key, new = (edit.site, edit.layer), edit.new
    own = values(item, key)[list(edit.positions)]
    if isinstance(new, Copy):
        new = values(new.item, key)[list(new.positions)]
    if isinstance(new, Tensor):
        new = (fit_keys(new, own.shape[-1]) if edit.site == "pattern" else new).to(own)
    assert isinstance(new, Tensor | float), "a knockout has no gradient"
    return own, new - own
