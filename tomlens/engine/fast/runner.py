"""Runs jobs in pieces that fill the matrix kernels and fit the memory budget."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice, product

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from tomlens.engine.fast.attention import pattern
from tomlens.engine.fast.attribution_patching import estimate_chunk
from tomlens.engine.fast.batch import Batch
from tomlens.engine.fast.block import KEYS, QUERIES
from tomlens.engine.fast.budget import Budget
from tomlens.engine.fast.cells import Cell, last_block_nodes, needs, plan
from tomlens.engine.fast.decode import decode
from tomlens.engine.fast.logits import Logits
from tomlens.engine.fast.parts import Parts
from tomlens.engine.fast.prefix_cache import PrefixCache, run_from_cache
from tomlens.engine.fast.tree import TokenTree
from tomlens.engine.fast.unedited import Trunk, Unedited
from tomlens.engine.model.view import ModelView
from tomlens.engine.runners.jobs import (
    Done,
    Item,
    Job,
    Pass,
    Positions,
    Progress,
    ReceiveAttention,
    Scores,
    Values,
    shared_length,
)
from tomlens.engine.runners.metrics import Metric, answer_logprobs, measure
from tomlens.engine.runners.reference import ReferenceRunner
from tomlens.engine.runners.sampling import Continuations

# Packing weights costs about as much as so many rows through them gain.
_WORTH_PACKING = 512
_QUERIES_AT_ONCE = 64


class FastRunner:
    name = "fast"

    def __init__(self, view: ModelView, prefix_cache: PrefixCache | None = None) -> None:
        self.view, self._prefix_cache = view, prefix_cache
        self.parts, self.budget = Parts(view), Budget(view, prefix_cache is not None)

    def score(
        self,
        jobs: Iterable[Job],
        metrics: Sequence[Metric],
        progress: Progress,
        done: Done | None = None,
    ) -> list[Scores]:
        trunk = Trunk()

        def compute(chunk: list[Job], tree: TokenTree, progress: Progress) -> list[Scores]:
            nonlocal trunk
            scores, trunk = self._score_chunk(chunk, tree, trunk, metrics, progress)
            return scores

        return self._each_job(jobs, compute, progress, done)

    def estimate(
        self, jobs: Iterable[Job], metric: Metric, steps: int, progress: Progress, done: Done
    ) -> None:
        compute = partial(estimate_chunk, self.parts, self.budget, metric, steps)
        self._each_job(jobs, compute, progress, done)

    def chunks(self, jobs: Iterable[Job]) -> Iterator[tuple[list[Job], TokenTree]]:
        return self.budget.chunks(jobs, Job.items, lambda job: len(job.passes))

    def read(
        self,
        items: Sequence[Item],
        site: str,
        layers: Sequence[int],
        receive: Callable[[int, Float[Tensor, "layer pos *site"]], object],
        positions: Sequence[Positions] | None = None,
    ) -> None:
        prompts = [replace(item, answers=()) for item in items]
        wanted, trunk = [(site, layer) for layer in layers], Trunk()

        def cut(indices: Iterable[int]) -> Iterator[tuple[list[int], TokenTree]]:
            families = _families(prompts, indices, 4 * self.budget.max_nodes)
            for chunk, tree in self.budget.chunks(families, lambda f: (prompts[i] for i in f)):
                yield [index for family in chunk for index in family], tree

        def compute(chunk: list[int], tree: TokenTree, _: Progress) -> tuple[list[int], Unedited]:
            return chunk, Unedited(self.parts, tree, wanted, trunk)

        with self.view.inference():
            for chunk, unedited in self.budget.run(range(len(items)), cut, compute):
                trunk = unedited.trunk
                for index in chunk:
                    nodes = unedited.tree.slots[prompts[index]]
                    rows = self.view.indices(
                        [nodes[p] for p in positions[index]] if positions else nodes
                    )
                    read = [unedited.values[key][rows].to(self.view.device) for key in wanted]
                    stacked = torch.stack(read)
                    receive(index, stacked[..., : len(nodes)] if site == "pattern" else stacked)

    def attention(
        self, item: Item, layers: Sequence[int], queries: Positions, receive: ReceiveAttention
    ) -> None:
        if any(change.site == "pattern" for placed in item.changes for change in placed.changes):
            return ReferenceRunner(self.view).attention(item, layers, queries, receive)
        tree = TokenTree()
        tree.add(replace(item, answers=()))  # so that node n is position n
        with self.view.inference():
            wanted = [(site, layer) for site in (QUERIES, KEYS) for layer in layers]
            values = Unedited(self.parts, tree, wanted).values
            for layer, start in product(layers, range(0, len(queries), _QUERIES_AT_ONCE)):
                some, block = queries[start : start + _QUERIES_AT_ONCE], self.parts.blocks[layer]
                receive(
                    layer, some, pattern(block, values[QUERIES, layer], values[KEYS, layer], some)
                )

    def record(
        self, passes: Sequence[Pass], keys: Sequence[tuple[str, int]], positions: Positions
    ) -> list[dict[tuple[str, int], Values]]:
        n_layers = self.view.n_layers

        def compute(_: list[Job], tree: TokenTree, __: Progress) -> list[dict]:
            found: dict[Cell, dict[tuple[str, int], Values]] = {}
            cells = [plan(run, tree, n_layers) for run in passes]
            unedited = Unedited(self.parts, tree, {*keys, *needs(cells, n_layers)})
            for batch in self.budget.batches(cells, tree):
                found |= Batch(self.parts, unedited, batch).record(keys, positions)
            return [found[cell] for cell in cells]

        with self.view.inference():
            return next(self.budget.run([Job(passes[0].item, passes)], self.chunks, compute))

    def generate(
        self,
        items: Sequence[Item],
        continuations: Continuations,
        progress: Progress,
        ended: Callable[[Sequence[int]], object],
    ) -> None:
        view, budget = self.view, self.budget
        per_token = 2 * view.n_layers * view.n_kv_heads * view.cfg.d_head
        longest = max(len(item.prompt) for item in items) + continuations.max_new_tokens

        def cut(indices: Iterable[int]) -> Iterator[tuple[list[int], TokenTree]]:
            # A step reads all weights for one row of each text, so batches are worth more memory.
            rest = iter(indices)
            while True:
                size = min(budget.max_rows // 6, 4 * budget.numbers // (per_token * longest))
                if not (chunk := list(islice(rest, max(1, size)))):
                    return
                yield chunk, TokenTree()

        def compute(chunk: list[int], _: TokenTree, progress: Progress) -> None:
            continuations.restart(chunk)
            decode(self.parts, items, chunk, continuations, progress, self._prefix_cache)
            ended(chunk)

        order = sorted(range(len(items)), key=lambda index: items[index].prompt)
        with view.inference():
            list(budget.run(order, cut, compute, progress))

    def values(self, item: Item, site: str, layer: int) -> Values:
        return self._at([item], (site, layer), 0)

    def logprobs(self, items: Sequence[Item]) -> Float[Tensor, " token"]:
        resid = self._at(items, ("resid_post", self.view.n_layers - 1), None)
        logits = self.parts.logits(self.parts.final_norm(resid), None)
        return answer_logprobs(logits, [item.answers[0] for item in items])

    def _at(self, items: Sequence[Item], key: tuple[str, int], start: int | None) -> Values:
        """Each item's values from `start`, or from its last prompt token, on."""
        tree = TokenTree()
        for item in items:
            tree.add(item)
        starts = (item.last if start is None else start for item in items)
        rows = [n for item, at in zip(items, starts, strict=True) for n in tree.slots[item][at:]]
        return Unedited(self.parts, tree, [key]).values[key][rows]

    def _each_job(
        self,
        jobs: Iterable[Job],
        compute: Callable[[list[Job], TokenTree, Progress], list[Scores]],
        progress: Progress,
        done: Done | None,
    ) -> list[Scores]:
        scores: list[Scores] = []
        with self.view.inference():
            for of_chunk in self.budget.run(jobs, self.chunks, compute, progress):
                (done or scores.extend)(of_chunk)
        return scores

    def _score_chunk(
        self,
        jobs: list[Job],
        tree: TokenTree,
        trunk: Trunk,
        metrics: Sequence[Metric],
        progress: Progress,
    ) -> tuple[list[Scores], Trunk]:
        n_layers = self.view.n_layers
        # Each cell, with its job and its place in the job.
        homes = {
            plan(run, tree, n_layers): (job, index)
            for job in jobs
            for index, run in enumerate(job.passes)
        }
        cells, final = list(homes), ("resid_post", n_layers - 1)
        rows = sum((len(c.item.prompt) - c.start) * (n_layers - 1 - c.entry[0]) for c in cells)
        self.parts.kernels.may_pack |= rows >= _WORTH_PACKING * n_layers
        scored = last_block_nodes(cells, tree, n_layers)
        scored |= {tree.slots[job.clean][job.clean.last] for job in jobs}
        wanted = {final, *needs(cells, n_layers)}
        unedited = run_from_cache(self._prefix_cache, self.parts, tree, wanted) or Unedited(
            self.parts, tree, wanted, trunk, scored
        )

        scores = {job: np.empty((len(job.passes), len(metrics)), np.float32) for job in jobs}
        for batch in self.budget.batches(cells, tree):
            normed = Batch(self.parts, unedited, batch).run()
            together = defaultdict(list)
            for cell in batch:
                together[homes[cell][0], cell.item].append(cell)
            stacks = [torch.stack([normed[cell] for cell in cells]) for cells in together.values()]
            logits = Logits(self.parts, stacks, self.budget.numbers)
            for index, ((job, item), members) in enumerate(together.items()):
                clean = partial(unedited.logits, job.clean)
                readouts = logits.readouts(index, item, clean)
                measured = np.concatenate([measure(metrics, *readout) for readout in readouts])
                scores[job][[homes[cell][1] for cell in members]] = measured
            progress(len(batch))
        return [scores[job] for job in jobs], unedited.trunk


def _families(
    prompts: Sequence[Item], indices: Iterable[int], most_tokens: int
) -> Iterator[list[int]]:
    """Runs of prompts that mostly share their beginning, which a chunk's end should not part."""
    family: list[int] = []
    tokens, last = 0, prompts[0].prompt
    for index in sorted(indices, key=lambda index: prompts[index].prompt):
        prompt = prompts[index].prompt
        shared = shared_length(last, prompt)
        if family and (3 * shared < len(prompt) or tokens >= most_tokens):
            yield family
            family, tokens = [], 0
        tokens += len(prompt) - (shared if family else 0)
        family.append(index)
        last = prompt
    yield family
