"""The batched runner, which serves the models that the fast runner (`engine/fast`) cannot.

A *runner* runs the model for tomlens's analyses. Like the reference runner, this one calls the
model's own `forward` with hooks attached, so it knows nothing of what is inside a block. But it
runs many *passes* (runs of an `Item`, a tokenized prompt, under patches) as the rows of one batch.
Where a check has shown that to be right (`shortcuts.py`), it also skips the tokens and layers
before a patch, and the logits that nobody reads.

`batching.py` cuts the batches, and `rows.py` runs one. A `key` is a *hook point*: a kind of
activation (a site) and a layer. A *place* is a token whose logits predict a token of an answer.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from copy import deepcopy
from functools import cache, partial
from typing import TypeVar

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor
from transformers import Cache, DynamicCache

from tomlens.engine.model.output_head import output_head, soft_capped
from tomlens.engine.model.view import Hooks, ModelView, SiteLayer, hooks_at
from tomlens.engine.runners.batching import KEYED, Batcher, Shortcuts, branches
from tomlens.engine.runners.jobs import (
    Copy,
    Done,
    Ended,
    Item,
    Job,
    Pass,
    Positions,
    Progress,
    ReceiveValues,
    Scores,
    Tokens,
    Values,
)
from tomlens.engine.runners.metrics import Metric, Readout, measure
from tomlens.engine.runners.reference import ReferenceRunner, Sources, select_logits
from tomlens.engine.runners.rows import Rows, wrapped
from tomlens.engine.runners.sampling import Continuations

T = TypeVar("T")
# The inputs of the unembedding if the runner `picks_tokens`, and otherwise the logits.
Outputs = Float[Tensor, "row place width"]


class BatchedRunner(ReferenceRunner):
    """The runner that batches passes through the model's own `forward`.

    `Runner` describes its methods. Those that take gradients, and `attention`, are the reference's.

    Args:
        view: The model.
        shortcuts: What is known to be right on this model. By default it only batches.
    """

    name = "batched"

    def __init__(self, view: ModelView, shortcuts: Shortcuts | None = None) -> None:
        super().__init__(view)
        self.shortcuts = shortcuts or Shortcuts()
        self.batcher = Batcher(view, self.shortcuts)
        # The last beginning that was run: its item and its length, and the cache that holds it.
        self._prefix: dict[tuple[Item, int], Cache] = {}

    def score(
        self,
        jobs: Iterable[Job],
        metrics: Sequence[Metric],
        progress: Progress,
        done: Done | None = None,
    ) -> list[Scores]:
        def tokens(job: Job) -> int:
            return sum(len(run.item.prompt) for run in job.passes)

        scores: list[Scores] = []
        with self.view.inference():
            for chunk in _chunks(jobs, tokens, self.batcher.max_tokens):
                (done or scores.extend)(self._score_jobs(chunk, metrics, progress))
        return scores

    def read(
        self,
        items: Sequence[Item],
        site: str,
        layers: Sequence[int],
        receive: ReceiveValues,
        positions: Sequence[Positions] | None = None,
    ) -> None:
        if site in KEYED:
            return super().read(items, site, layers, receive, positions)
        width = len(layers) * self.view.common_width(site, layers) * (self.view.heads(site) or 1)
        keys, most = [(site, layer) for layer in layers], self.batcher.max_numbers // (4 * width)
        with self.view.inference():
            for chunk in _chunks(range(len(items)), lambda n: len(items[n].prompt), most):
                passes = [Pass(Item(items[n].prompt, (), items[n].token_edits)) for n in chunk]
                for index, values in zip(chunk, self._values(passes, keys, {}), strict=True):
                    stacked = torch.stack([values[key].to(self.view.device) for key in keys])
                    receive(index, stacked[:, list(positions[index])] if positions else stacked)

    def record(
        self, passes: Sequence[Pass], keys: Sequence[SiteLayer], positions: Positions
    ) -> list[dict[SiteLayer, Values]]:
        with self.view.inference():
            return self._values(passes, keys, self.sources(passes), positions)

    def sources(self, passes: Sequence[Pass]) -> Sources:
        wanted = defaultdict(set)
        for patch in (patch for run in passes for patch in run.patches):
            if isinstance(patch.new, Copy):
                wanted[patch.new.item].add((patch.site, patch.layer))
        found = self._values(list(map(Pass, wanted)), set().union(*wanted.values()), {})
        return dict(zip(wanted, found, strict=True))

    def generate(
        self, items: Sequence[Item], continuations: Continuations, progress: Progress, ended: Ended
    ) -> None:
        """Generate for prompts of one length together, with the model's cache if that is right."""
        index_of = {Pass(item): index for index, item in enumerate(items)}

        def compute(rows: Rows) -> None:
            indices = [index_of[run] for run in rows.passes]
            continuations.restart(indices)
            self._continue({index: items[index] for index in indices}, continuations)
            progress(len(indices))
            ended(indices)

        with self.view.inference():
            self.batcher.run(index_of, compute, more=continuations.max_new_tokens)

    def _continue(self, items: dict[int, Item], continuations: Continuations) -> None:
        """Generate to the end for prompts of one length, which are given by their indices."""
        going, start, kept = list(items), 0, None
        while going:
            texts = [items[index].prompt + tuple(continuations.tokens[index]) for index in going]
            new = len(continuations.tokens[going[0]])
            if not all(self.batcher.may_cache(items[index], new) for index in going):
                start, kept = 0, None
            elif kept is None:
                start, kept = 0, DynamicCache(config=self.view.root.config)
            rows = self.batcher.whole([Pass(items[index]) for index in going], start)
            logits = self._logits_at(self._outputs(rows, texts, 1, {}, kept), slice(None), None)
            staying = np.flatnonzero(continuations.extend(going, logits[:, 0]))
            if kept is not None and 0 < len(staying) < len(going):
                kept.reorder_cache(self.view.indices(staying))
            going, start = [going[row] for row in staying], len(texts[0])

    def _score_jobs(
        self, jobs: Sequence[Job], metrics: Sequence[Metric], progress: Progress
    ) -> list[Scores]:
        passes = [self.batcher.simplified(job.passes) for job in jobs]
        clean_of = {run: job.clean for job, own in zip(jobs, passes, strict=True) for run in own}
        sources = self.sources(list(clean_of))
        clean_logits = cache(lambda clean: self._logits(Pass(clean), {})[0, 0])
        scores: dict[Pass, np.ndarray] = {}

        def compute(rows: Rows) -> None:
            parts: list[Outputs] = []
            for texts in zip(*(_texts(run.item) for run in rows.passes), strict=True):
                places = len(texts[0]) - rows.passes[0].item.last - bool(parts)
                parts.append(self._outputs(rows, texts, places, sources, self._cache_for(rows)))
            outputs, groups = torch.cat(parts, dim=1)[rows.has_leader :], defaultdict(list)
            for row, run in enumerate(rows.own):
                groups[run.item, clean_of[run]].append(row)
            for (item, clean), members in groups.items():
                logits_at = partial(self._logits_at, outputs[members])
                out = Readout(item, logits_at, partial(clean_logits, clean))
                found = measure(metrics, out, len(members))
                scores.update(zip((rows.own[row] for row in members), found, strict=True))
            progress(len(rows.own))

        self._run_batches(clean_of, compute)
        progress(sum(map(len, passes)) - len(clean_of))
        return [np.stack([scores[run] for run in own]) for own in passes]

    def _values(
        self,
        passes: Sequence[Pass],
        keys: Iterable[SiteLayer],
        sources: Sources,
        positions: Positions | None = None,
    ) -> list[dict[SiteLayer, Values]]:
        """Return each pass's values at these hook points, at these prompt positions or at all."""
        found: dict[Pass, dict[SiteLayer, Values]] = {run: {} for run in passes}

        def keep(rows: Rows, key: SiteLayer, activation: Tensor) -> None:
            count = rows.counts[key[1]]
            by_token = self.view.by_position(key[0], activation.contiguous(), count)
            if positions is None:
                by_token = by_token.clone()
            else:
                by_token = by_token[:, [position - rows.start for position in positions]]
            for row, run in enumerate(rows.own, rows.has_leader):
                # A row that has not joined yet is the same as the leader.
                found[run][key] = by_token[row if row < count else 0]

        def compute(rows: Rows) -> None:
            texts, keeps = [run.item.prompt for run in rows.passes], partial(keep, rows)
            self._outputs(rows, texts, 1, sources, self._cache_for(rows), hooks_at(keys, keeps))

        reads_all = not positions or any(site in KEYED for site, _ in keys)
        self._run_batches(found, compute, 0 if reads_all else max(0, min(positions or ())))
        return [found[run] for run in passes]

    def _run_batches(
        self, passes: Iterable[Pass], compute: Callable[[Rows], None], read_from: int | None = None
    ) -> None:
        """As `Batcher.run`. No cache outlives it, since the model's adapters may then change."""
        try:
            self.batcher.run(passes, compute, read_from)
        finally:
            self._prefix = {}

    def _cache_for(self, rows: Rows) -> Cache | None:
        """Return a new cache that holds the tokens before a batch's start, for each of its rows."""
        if not rows.start:
            return None
        item, start = rows.passes[0].item, rows.start
        if (item, start) not in self._prefix:
            self._prefix, kept = {}, DynamicCache(config=self.view.root.config)
            self._outputs(self.batcher.whole([Pass(item)]), [item.prompt[:start]], 1, {}, kept)
            self._prefix[item, start] = kept
        kept = deepcopy(self._prefix[item, start])
        # Layers that borrow another's keys have no cache of their own, and come last.
        for layer, count in zip(kept.layers, rows.counts, strict=False):
            layer.reorder_cache(self.view.indices([0] * count))
        return kept

    def _outputs(
        self,
        rows: Rows,
        texts: Sequence[Tokens],
        places: int,
        sources: Sources,
        kept: Cache | None = None,
        keeps: Hooks | None = None,
    ) -> Outputs:
        """Run a batch, and return its outputs at the last `places` tokens."""
        run = partial(rows.run, self.view, texts, sources, kept, keeps)
        if not self.shortcuts.picks_positions:
            return run()[:, -places:].clone()
        states = []

        def unembed(forward: Callable[[Tensor], Tensor], normed: Tensor) -> Tensor:
            states.append(normed[:, -places:].clone())
            # The model's own output is then not used, so any small tensor will do.
            return normed[:, :1, :1].clone() if self.shortcuts.picks_tokens else forward(states[0])

        with wrapped(self.view.model.unembed, unembed):
            logits = run()
        return states[0] if self.shortcuts.picks_tokens else logits[:, -places:]

    def _logits_at(
        self, outputs: Outputs, places: slice, tokens: list[int] | None
    ) -> Float[Tensor, "row places token"]:
        """Return logits from a batch's outputs. With `outputs` bound, it is a `LogitsAt`."""
        if not self.shortcuts.picks_tokens:
            return select_logits(outputs, places, tokens).float()
        head, states = output_head(self.view), outputs[:, places]
        if tokens is None:
            logits = self.view.model.unembed(states)
        else:
            logits = states.to(head.weight.device).float() @ head.weight[tokens].float().T
            logits = logits if head.bias is None else logits + head.bias[tokens].float()
        return soft_capped(logits.float(), head.soft_cap)


def _texts(item: Item) -> list[Tokens]:
    """Return the texts that must run to score an item's answers."""
    return [item.prompt + branch for branch in branches(item)]


def _chunks(work: Iterable[T], size: Callable[[T], int], full: int) -> Iterator[list[T]]:
    """Cut work, lazily, into lists that end as soon as their sizes add up to `full`."""
    chunk, total = [], 0
    for piece in work:
        chunk.append(piece)
        total += size(piece)
        if total >= full:
            yield chunk
            chunk, total = [], 0
    if chunk:
        yield chunk
