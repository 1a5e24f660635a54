"""Gradients of the metric at every cell, back only to the first token that an edit changes."""

from collections.abc import Collection, Sequence
from functools import partial

import torch
from torch import Tensor

from tomlens.engine.fast.batch import Batch
from tomlens.engine.fast.block import KEYS
from tomlens.engine.fast.budget import Budget
from tomlens.engine.fast.cells import BLOCK_START, Cell, changed_positions
from tomlens.engine.fast.parts import Parts
from tomlens.engine.fast.tree import TokenTree
from tomlens.engine.fast.unedited import Unedited
from tomlens.engine.runners.attribution_patching import (
    Key,
    along_path,
    first_order,
    gradients,
    keys_of,
)
from tomlens.engine.runners.jobs import Item, Job, Progress, Scores, Values
from tomlens.engine.runners.metrics import Metric, Readout, evaluated


class _Sloped(Batch):
    """Adds a zero to each wanted site, whose gradient is then the site's."""

    def __init__(
        self, parts: Parts, unedited: Unedited, cells: Sequence[Cell], keys: Collection[Key]
    ) -> None:
        super().__init__(parts, unedited, cells)
        self._keys = keys
        self.zeros: dict[Key, Tensor] = {}

    def wants(self, site: str, layer: int) -> bool:
        return (site, layer) in self._keys or super().wants(site, layer)

    def __call__(self, site: str, layer: int, values: Tensor) -> Tensor:
        is_edited = values.requires_grad and super().wants(site, layer)
        values = super().__call__(site, layer, values.clone() if is_edited else values)
        if (site, layer) not in self._keys:
            return values
        self.zeros[site, layer] = torch.zeros_like(values, requires_grad=True)
        return values + self.zeros[site, layer]

    def at_prompt(self, index: int, key: Key, rows: Tensor) -> Values:
        """A cell's rows at their prompt positions, with zeros where it computes none."""
        cell = self.cells[index]
        start, offset = self.first_row(index, key)
        placed = rows.new_zeros(len(cell.item.prompt), *rows.shape[1:])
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
    n_layers, keys = len(parts.blocks), set(keys_of(jobs[0]))
    first = 0 if steps > 1 else min(layer for _, layer in keys)
    attended = {(site, layer) for site in (KEYS, "v") for layer in range(first, n_layers)}
    unedited = Unedited(
        parts, tree, {*keys, *attended, ("resid", first), ("resid_post", n_layers - 1)}
    )

    def values(item: Item, key: Key) -> Values:
        return unedited.values[key][tree.slots[item][: len(item.prompt)]]

    homes = {}
    for job in jobs:
        start = first_change(job, tree, steps)
        for run in along_path(job, steps, values):
            edits = [edit.within(range(start, len(run.item.prompt))) for edit in run.edits]
            homes[Cell(run.item, edits, start, (first, BLOCK_START))] = job

    slopes: dict[Job, dict[Key, Values]] = {job: {} for job in jobs}
    for cells in budget.batches(list(homes), tree, with_graph=True):
        batch = _Sloped(parts, unedited, cells, keys)
        with parts.view.differentiable():
            scores = []
            for cell, normed in batch.run().items():
                clean = partial(unedited.logits, homes[cell].clean)
                out = Readout(cell.item.answers, partial(parts.logits_at, normed[None]), clean)
                scores.append(evaluated(metric, out, 1))
            found = gradients(torch.cat(scores).sum() / steps, list(batch.zeros.values()))
        for index, cell in enumerate(batch.cells):
            total = slopes[homes[cell]]
            for key, rows in zip(batch.zeros, found, strict=True):
                placed = batch.at_prompt(index, key, rows)
                placed = placed[..., : len(placed)] if key[0] == "pattern" else placed
                total[key] = placed + total.get(key, 0)
        progress(len(cells))
    return [first_order(job, slopes[job], values) for job in jobs]


def first_change(job: Job, tree: TokenTree, steps: int) -> int:
    item = job.passes[0].item
    edits = [run.edits[0] for run in job.passes] + [job.path] * (steps > 1)
    changed = (p for edit in edits if edit for p in changed_positions(edit, item, tree))
    return min(changed, default=item.last)
