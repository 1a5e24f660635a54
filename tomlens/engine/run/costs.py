"""The arithmetic and the memory that jobs need, counted without running them."""

from collections.abc import Iterable
from typing import NamedTuple

import torch

from tomlens.engine.fast.attribution_patching import first_change
from tomlens.engine.fast.budget import Budget
from tomlens.engine.fast.cells import AFTER_HEADS, BLOCK_START, Cell, last_block_nodes, plan
from tomlens.engine.fast.kernels import MOST_PACKED, choose_kernel, cpu_rates, rate
from tomlens.engine.model.view import ModelView
from tomlens.engine.runners.jobs import Item, Job


class Load(NamedTuple):
    flops: float
    # The most bytes at one time, beside the model.
    memory: float

    def then(self, other: "Load") -> "Load":
        return Load(self.flops + other.flops, max(self.memory, other.memory))


class Counter:
    """Counts matrix products only, at two operations for each weight and token."""

    def __init__(self, view: ModelView, whole_vocabulary: bool) -> None:
        self._view, self._budget, cfg = view, Budget(view), view.cfg
        width, self._layers = view.n_heads * cfg.d_head, view.n_layers
        self._before = 2 * cfg.d_model * (width + 2 * view.n_kv_heads * cfg.d_head)
        mlp = (cfg.d_mlp or 4 * cfg.d_model) * (3 if cfg.gated_mlp else 2)
        self._after = 2 * cfg.d_model * (width + mlp)
        self._per_key, self._unembed = 4 * width, 2 * cfg.d_model * cfg.d_vocab
        self._whole_vocabulary = whole_vocabulary

    def fast(self, jobs: Iterable[Job], gradient_steps: int = 0) -> Load:
        """Of scoring the jobs or, with `gradient_steps`, of estimating them."""
        budget, flops, numbers, known = self._budget, 0.0, 0.0, 0
        for chunk, tree in budget.chunks(jobs, Job.items, lambda job: len(job.passes)):
            if gradient_steps:
                starts = [(j.passes[0].item, first_change(j, tree, gradient_steps)) for j in chunk]
                cells = [Cell(item, [], start, (0, BLOCK_START)) for item, start in starts]
                cells *= gradient_steps
            else:
                cells = [plan(run, tree, self._layers) for job in chunk for run in job.passes]
            new = tree.positions[min(known, len(tree.trunk)) :]
            known = len(tree.trunk)
            flops += self._layers * (len(new) * self._before + self._per_key * sum(new))
            flops += self._after * ((self._layers - 1) * len(new))
            flops += self._after * len(last_block_nodes(cells, tree, self._layers))
            # Going back costs as much as going forward, since no weight takes a gradient.
            forward = sum(self._cell(cell, len(tree.slots[cell.item])) for cell in cells)
            flops += forward * (2 if gradient_steps else 1)

            longest = max(map(len, tree.slots.values()))
            per_row = budget.per_row(longest, bool(gradient_steps)) * (4 if gradient_steps else 1)
            rows = max(
                sum(len(tree.slots[cell.item]) - cell.start for cell in batch)
                for batch in budget.batches(cells, tree, bool(gradient_steps))
            )
            numbers = max(numbers, len(tree) * budget.per_node + max(rows, len(tree)) * per_row)
        return Load(flops, numbers * self._view.dtype.itemsize + self._packed())

    def reference(self, jobs: Iterable[Job], gradient_steps: int = 0) -> Load:
        flops, longest = 0.0, 0
        for job in jobs:
            runs = [job.passes[0]] * (3 + 2 * gradient_steps) if gradient_steps else job.passes
            for length in (n for run in runs for n in _lengths(run.item)):
                block = self._before + self._after + self._per_key * length
                flops += length * (self._layers * block + self._unembed)
                longest = max(longest, length)
        per_token = self._budget.per_row(longest, bool(gradient_steps)) + self._budget.per_node
        return Load(flops, 4 * longest * (per_token + 2 * self._view.cfg.d_vocab))

    def _cell(self, cell: Cell, slots: int) -> float:
        rows, scored = slots - cell.start, slots - cell.item.last
        layer, stage = cell.entry
        whole = self._layers - layer - (stage != BLOCK_START)
        halves = whole + (stage == AFTER_HEADS)
        flops = whole * rows * (self._before + self._per_key * (cell.start + rows / 2))
        flops += self._after * (max(halves - 1, 0) * rows + min(halves, 1) * scored)
        return flops + self._unembed * (scored - (not self._whole_vocabulary))

    def _packed(self) -> float:
        """Weights that are copied into another layout."""
        view = self._view
        if not (view.is_bridge and _is_plain_cpu(view)):
            return 0
        is_transposed = view.architecture == "GPT2LMHeadModel"
        weights = 2 * self._layers * (self._before + self._after)
        return min(weights, MOST_PACKED) * (choose_kernel(is_transposed, may_pack=True) == "packed")


def matmul_rate(view: ModelView) -> float:
    """FLOP/s of the fastest kernel on the model's device, in its dtype."""
    if _is_plain_cpu(view):
        return max(cpu_rates(False, torch.get_num_threads()).values())
    size = 512 if view.device.type == "cpu" else 4096
    matrix = torch.ones(size, size, dtype=view.dtype, device=view.device)
    return rate(lambda: (matrix @ matrix)[0, 0].item(), 2 * size**3)


def _is_plain_cpu(view: ModelView) -> bool:
    return view.device.type == "cpu" and view.dtype == torch.float32


def _lengths(item: Item) -> list[int]:
    return [len(item.prompt) + n for n in [len(a) - 1 for a in item.answers if a[1:]] or [0]]
