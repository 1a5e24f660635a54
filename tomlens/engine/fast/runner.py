"""Cuts jobs into pieces that fill the matrix kernels and fit the memory budget, and scores them."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TypeVar

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from tomlens.engine.adapter import Adapter
from tomlens.engine.edits import (
    Copy,
    Item,
    Job,
    Pass,
    Positions,
    Progress,
    Scores,
    Values,
    shared_length,
)
from tomlens.engine.fast.batch import Batch
from tomlens.engine.fast.cells import Cell, needs, plan
from tomlens.engine.fast.decode import decode
from tomlens.engine.fast.parts import Parts
from tomlens.engine.fast.tree import TokenTree
from tomlens.engine.fast.unedited import Trunk, Unedited
from tomlens.engine.metrics import Metric, Readout, answer_logprobs, measure
from tomlens.engine.sampling import Continuations

T = TypeVar("T")


class FastRunner:
    name = "fast"

    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        self.parts = Parts(adapter)
        # A CPU's kernels are full at a few hundred rows, and larger batches leave its cache.
        on_cpu = adapter.device.type == "cpu"
        self.max_nodes, self.max_rows = (192, 1536) if on_cpu else (4096, 16384)
        # Numbers that each of the unedited run, a batch and the logits may hold.
        self.budget = 2**26 if on_cpu else 2**28

    def score(
        self, jobs: Iterable[Job], metrics: Sequence[Metric], progress: Progress
    ) -> list[Scores]:
        scores, trunk = [], Trunk()
        with self.adapter.inference():
            for chunk, tree in self._chunks(jobs, _items, lambda job: len(job.passes)):
                scored, trunk = self._score_chunk(chunk, tree, trunk, metrics, progress)
                scores += scored
        return scores

    def read(
        self,
        items: Sequence[Item],
        site: str,
        layers: Sequence[int],
        receive: Callable[[int, Float[Tensor, "layer pos *site"]], object],
        positions: Sequence[Positions] | None = None,
    ) -> None:
        prompts = [replace(item, answers=()) for item in items]
        wanted = [(site, layer) for layer in layers]
        with self.adapter.inference():
            families, trunk = _families(prompts, 4 * self.max_nodes), Trunk()
            for chunk, tree in self._chunks(families, lambda family: (prompts[i] for i in family)):
                unedited = Unedited(self.parts, tree, wanted, trunk)
                values, trunk = unedited.values, unedited.trunk
                for index in (index for family in chunk for index in family):
                    nodes = tree.slots[prompts[index]]
                    rows = self.adapter.indices(
                        [nodes[p] for p in positions[index]] if positions else nodes
                    )
                    stacked = torch.stack([values[key][rows] for key in wanted])
                    receive(index, stacked[..., : len(nodes)] if site == "pattern" else stacked)

    def record(
        self, passes: Sequence[Pass], keys: Sequence[tuple[str, int]], positions: Positions
    ) -> list[dict[tuple[str, int], Values]]:
        tree, n_layers = TokenTree(), self.adapter.n_layers
        found: dict[Cell, dict[tuple[str, int], Values]] = {}
        for item in _items(Job(passes[0].item, passes)):
            tree.add(item)
        cells = [plan(run, tree, n_layers) for run in passes]
        with self.adapter.inference():
            unedited = Unedited(self.parts, tree, {*keys, *needs(cells, n_layers)})
            for batch in self._batches(cells, tree):
                found |= Batch(self.parts, unedited, batch).record(keys, positions)
        return [found[cell] for cell in cells]

    def generate(
        self, items: Sequence[Item], continuations: Continuations, progress: Progress
    ) -> None:
        adapter = self.adapter
        per_token = 2 * adapter.n_layers * adapter.n_kv_heads * adapter.cfg.d_head
        longest = max(len(item.prompt) for item in items) + continuations.max_new_tokens
        # Each step reads all weights for one row of each text, so batches are worth more memory.
        size = max(1, min(self.max_rows // 8, 4 * self.budget // (per_token * longest)))
        order = sorted(range(len(items)), key=lambda index: items[index].prompt)
        with adapter.inference():
            for start in range(0, len(items), size):
                decode(self.parts, items, order[start : start + size], continuations, progress)

    def values(self, item: Item, site: str, layer: int) -> Values:
        return self._at([item], (site, layer), 0)

    def logprobs(self, items: Sequence[Item]) -> Float[Tensor, " token"]:
        resid = self._at(items, ("resid_post", self.adapter.n_layers - 1), None)
        logits = self.parts.logits(self.parts.final_norm(resid), None)
        return answer_logprobs(logits, [item.answers[0] for item in items])

    def _at(self, items: Sequence[Item], key: tuple[str, int], start: int | None) -> Values:
        """Each item's values from `start`, or from its last prompt token, on."""
        tree = TokenTree()
        for item in items:
            tree.add(item)
        rows = [
            n for item in items for n in tree.slots[item][item.last if start is None else start :]
        ]
        return Unedited(self.parts, tree, [key]).values[key][rows]

    def _chunks(
        self,
        work: Iterable[T],
        items_of: Callable[[T], Iterable[Item]],
        passes_of: Callable[[T], int] | None = None,
    ) -> Iterator[tuple[list[T], TokenTree]]:
        stored_per_node = 5 * self.adapter.n_layers * self.adapter.cfg.d_model
        chunk, tree = [], TokenTree()
        for piece in work:
            chunk.append(piece)
            for item in items_of(piece):
                tree.add(item)
            # Few passes would leave the kernels of the edited run empty.
            is_thin = passes_of is not None and sum(map(passes_of, chunk)) < self.max_nodes
            full = min(self.max_nodes * (1 + is_thin), self.budget // stored_per_node)
            if len(tree) - len(tree.trunk) >= full:
                yield chunk, tree
                chunk, tree = [], TokenTree()
        if chunk:
            yield chunk, tree

    def _score_chunk(
        self,
        jobs: list[Job],
        tree: TokenTree,
        trunk: Trunk,
        metrics: Sequence[Metric],
        progress: Progress,
    ) -> tuple[list[Scores], Trunk]:
        n_layers = self.adapter.n_layers
        # Each cell, with its job and its place in the job.
        homes = {
            plan(run, tree, n_layers): (job, index)
            for job in jobs
            for index, run in enumerate(job.passes)
        }
        cells, final = list(homes), ("resid_post", n_layers - 1)
        unedited = Unedited(self.parts, tree, {final, *needs(cells, n_layers)}, trunk)

        def clean_logits(job: Job) -> Float[Tensor, " vocab"]:
            resid = unedited.values[final][None, tree.slots[job.clean][job.clean.last]]
            return self.parts.logits(self.parts.final_norm(resid), None)[0]

        scores = {job: np.empty((len(job.passes), len(metrics)), np.float32) for job in jobs}
        for batch in self._batches(cells, tree):
            normed = Batch(self.parts, unedited, batch).run()
            together = defaultdict(list)
            for cell in batch:
                together[homes[cell][0], cell.item].append(cell)
            for (job, item), members in together.items():
                rows = torch.stack([normed[cell] for cell in members])
                measured = self._measure(item, rows, metrics, partial(clean_logits, job))
                scores[job][[homes[cell][1] for cell in members]] = measured
            progress(len(batch))
        return [scores[job] for job in jobs], unedited.trunk

    def _batches(self, cells: list[Cell], tree: TokenTree) -> Iterator[list[Cell]]:
        """Cells that share a prefix stay together, so that a batch has few attention groups."""
        cfg = self.adapter.cfg
        longest = max(map(len, tree.slots.values()))
        per_row = 8 * cfg.d_model + 4 * (cfg.d_mlp or 4 * cfg.d_model) + 3 * cfg.n_heads * longest
        full = min(self.max_rows, self.budget // per_row)
        order = {item: index for index, item in enumerate(tree.slots)}
        batch: list[Cell] = []
        rows = 0
        for cell in sorted(cells, key=lambda cell: (order[cell.item], cell.start, cell.entry)):
            size = len(tree.slots[cell.item]) - cell.start
            if batch and rows + size > full:
                yield batch
                batch, rows = [], 0
            batch.append(cell)
            rows += size
        yield batch

    def _measure(
        self,
        item: Item,
        normed: Float[Tensor, "cell place d_model"],
        metrics: Sequence[Metric],
        clean_logits: Callable[[], Float[Tensor, " vocab"]],
    ) -> Scores:
        def logits_at(rows: Tensor, places: slice, tokens: list[int] | None) -> Tensor:
            return self.parts.logits(rows[:, places], tokens)

        # A metric may hold a few tensors as large as the logits.
        step = max(1, self.budget // (4 * normed.shape[1] * self.parts.vocab))
        pieces = [
            measure(
                metrics, Readout(item.answers, partial(logits_at, rows), clean_logits), len(rows)
            )
            for rows in normed.split(step)
        ]
        return np.concatenate(pieces)


def _families(prompts: Sequence[Item], most_tokens: int) -> Iterator[list[int]]:
    """Runs of prompts that mostly share their beginning, which a chunk's end should not part."""
    family: list[int] = []
    tokens, last = 0, prompts[0].prompt
    for index in sorted(range(len(prompts)), key=lambda index: prompts[index].prompt):
        prompt = prompts[index].prompt
        shared = shared_length(last, prompt)
        if family and (3 * shared < len(prompt) or tokens >= most_tokens):
            yield family
            family, tokens = [], 0
        tokens += len(prompt) - (shared if family else 0)
        family.append(index)
        last = prompt
    yield family


def _items(job: Job) -> Iterator[Item]:
    yield job.clean
    for run in job.passes:
        yield run.item
        yield from (edit.new.item for edit in run.edits if isinstance(edit.new, Copy))
