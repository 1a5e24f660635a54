"""Attribution patching on the fast engine.

Attribution patching estimates a patch's effect as the change of the activation times the metric's
gradient there. This file takes the gradients for `FastRunner.estimate`, and
`engine/runners/attribution_patching.py` does the rest. A `Job` lists the patches to estimate on one
prompt, and its `path` leads to the pair's other prompt, for integrated gradients.

The prompts first run with no patches and no gradients (the *unedited run*), merged into a prefix
tree. The forward and backward passes then cover only the tokens from the first that any patch would
change. Such a partial pass is a *rerun*, and has one row for each of its tokens.
"""

from collections.abc import Collection, Sequence
from functools import lru_cache, partial

import torch
from torch import Tensor

from tomlens.engine.fast.batch import Batch
from tomlens.engine.fast.block import keys_and_values
from tomlens.engine.fast.budget import Budget
from tomlens.engine.fast.parts import Parts
from tomlens.engine.fast.reruns import BLOCK_START, Rerun, changed_positions
from tomlens.engine.fast.tree import TokenTree
from tomlens.engine.fast.unedited import UneditedRun
from tomlens.engine.model.view import SiteLayer
from tomlens.engine.runners.attribution_patching import along_path, first_order, score_gradients
from tomlens.engine.runners.jobs import Item, Job, Progress, Scores, Values
from tomlens.engine.runners.metrics import Metric, Readout, evaluated


class _GradientBatch(Batch):
    """A batch that adds a zero at each of the given hook points, to get the gradient there.

    Attributes:
        zeros: The added zeros. A score's gradient with respect to each is the same as with respect
            to the activation that it was added to.
    """

    def __init__(
        self,
        parts: Parts,
        unedited: UneditedRun,
        reruns: Sequence[Rerun],
        keys: Collection[SiteLayer],
    ) -> None:
        super().__init__(parts, unedited, reruns)
        self._keys = keys
        self.zeros: dict[SiteLayer, Tensor] = {}

    def wants(self, site: str, layer: int) -> bool:
        return (site, layer) in self._keys or super().wants(site, layer)

    def __call__(self, site: str, layer: int, values: Tensor) -> Tensor:
        is_edited = values.requires_grad and super().wants(site, layer)
        values = super().__call__(site, layer, values.clone() if is_edited else values)
        if (site, layer) not in self._keys:
            return values
        self.zeros[site, layer] = torch.zeros_like(values, requires_grad=True)
        return values + self.zeros[site, layer]

    def at_prompt(self, index: int, key: SiteLayer, rows: Tensor) -> Values:
        """Lay out one rerun's rows by prompt position, with zeros before its start."""
        rerun = self.reruns[index]
        start, offset = self.first_row(index, key)
        placed = rows.new_zeros(len(rerun.item.prompt), *rows.shape[1:])
        placed[start:] = rows[offset : offset + len(placed) - start]
        return placed


def estimate_chunk(
    parts: Parts,
    budget: Budget,
    metric: Metric,
    steps: int,
    jobs: list[Job],
    tree: TokenTree,
    progress: Progress,
) -> list[Scores]:
    """Estimate the effects of the passes of these jobs, as `Runner.estimate` describes."""
    n_layers, keys = len(parts.blocks), {key for job in jobs for key in job.patched_sites()}
    first = 0 if steps > 1 else min(layer for _, layer in keys)
    wanted = {*keys, ("resid", first), ("resid_post", n_layers - 1)}
    unedited = UneditedRun(parts, tree, wanted | keys_and_values(range(first, n_layers)))

    @lru_cache(maxsize=4)
    def values(item: Item, key: SiteLayer) -> Values:
        return unedited.values[key][tree.nodes_of[item][: len(item.prompt)]]

    job_of = {}
    for job in jobs:
        start = first_changed_position(job, tree, steps)
        for run in along_path(job, steps, values):
            patches = [patch.within(range(start, len(run.item.prompt))) for patch in run.patches]
            job_of[Rerun(run.item, patches, start, (first, BLOCK_START))] = job

    gradients: dict[Job, dict[SiteLayer, Values]] = {job: {} for job in jobs}
    for reruns in budget.batches(list(job_of), tree, with_graph=True):
        batch = _GradientBatch(parts, unedited, reruns, keys)
        with parts.view.differentiable():
            scores = []
            states = batch.run().tensor_split(batch.scored_offsets[1:-1])
            for rerun, normed in zip(batch.reruns, states, strict=True):
                clean = partial(unedited.logits, job_of[rerun].clean)
                logits_at = partial(parts.logits_at, normed[None])
                out = Readout(rerun.item, logits_at, clean)
                scores.append(evaluated(metric, out, 1))
            found = score_gradients(torch.cat(scores).sum() / steps, list(batch.zeros.values()))
        for index, rerun in enumerate(batch.reruns):
            total = gradients[job_of[rerun]]
            for key, rows in zip(batch.zeros, found, strict=True):
                placed = batch.at_prompt(index, key, rows)
                placed = placed[..., : len(placed)] if key[0] == "pattern" else placed
                total[key] = placed + total.get(key, 0)
        progress(len(reruns))
    return [first_order(job, gradients[job], values) for job in jobs]


def first_changed_position(job: Job, tree: TokenTree, steps: int) -> int:
    """Return the first prompt position that any pass of the job, or its path, changes."""
    item = job.passes[0].item
    patches = [*(p for run in job.passes for p in run.patches), job.path if steps > 1 else None]
    changed = {p for patch in patches if patch for p in changed_positions(patch, item, tree)}
    changed.update(*(positions for run in job.passes for _, positions in run.edited_places()))
    return min(changed, default=item.last)
