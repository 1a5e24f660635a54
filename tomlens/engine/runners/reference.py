"""The reference runner: plain hooks and one full pass per set of edits. Good for any model."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from tomlens.edits.base import Edits
from tomlens.engine.model.view import Hook, ModelView
from tomlens.engine.runners.attribution_patching import along_path, first_order, gradients, keys_of
from tomlens.engine.runners.jobs import (
    Copy,
    Done,
    Hide,
    Item,
    Job,
    Pass,
    Patch,
    Positions,
    Progress,
    ReceiveAttention,
    Scores,
    Values,
    fit_keys,
)
from tomlens.engine.runners.metrics import Metric, Readout, answer_logprobs, evaluated, measure
from tomlens.engine.runners.sampling import Continuations
from tomlens.errors import TomlensError


class ReferenceRunner:
    """Runs each text alone, so nothing is padded. `copies` only changes the batch's shape."""

    name = "reference"

    def __init__(self, view: ModelView, copies: int = 1) -> None:
        self.view = view
        self.copies = copies

    def score(
        self,
        jobs: Iterable[Job],
        metrics: Sequence[Metric],
        progress: Progress,
        done: Done | None = None,
    ) -> list[Scores]:
        scores: list[Scores] = []
        with self.view.inference():
            for job in jobs:
                (done or scores.extend)([self._score_job(job, metrics, progress)])
        return scores

    def estimate(
        self, jobs: Iterable[Job], metric: Metric, steps: int, progress: Progress, done: Done
    ) -> None:
        with self.view.inference():
            for job in jobs:
                done([self._estimate_job(job, metric, steps)])
                progress(steps)

    def read(
        self,
        items: Sequence[Item],
        site: str,
        layers: Sequence[int],
        receive: Callable[[int, Float[Tensor, "layer pos *site"]], object],
        positions: Sequence[Positions] | None = None,
    ) -> None:
        self.view.common_width(site, layers[:1] if site == "pattern" else layers)
        with self.view.inference():
            for index, item in enumerate(items):
                values = self._record(item, [(site, layer) for layer in layers])
                stacked = [values[site, layer].to(self.view.device) for layer in layers]
                receive(
                    index,
                    torch.stack(stacked)[:, list(positions[index]) if positions else slice(None)],
                )

    def attention(
        self, item: Item, layers: Sequence[int], queries: Positions, receive: ReceiveAttention
    ) -> None:
        def keep(layer: int, activation: Tensor) -> None:
            receive(layer, queries, self._by_position("pattern", activation)[0, list(queries)])

        keeps: dict[tuple[str, int], Hook] = {("pattern", n): partial(keep, n) for n in layers}
        with self.view.inference(), self.changed(item), self.view.hooked(keeps):
            self._run(item.prompt)

    def record(
        self, passes: Sequence[Pass], keys: Sequence[tuple[str, int]], positions: Positions
    ) -> list[dict[tuple[str, int], Values]]:
        with self.view.inference():
            sources = self.sources(passes)
            found = [self._record(run.item, keys, self._writes(run, sources)) for run in passes]
        return [{key: values[key][list(positions)] for key in keys} for values in found]

    def sources(self, passes: Sequence[Pass]) -> dict[Item, dict[tuple[str, int], Values]]:
        """The unedited values that these passes copy."""
        wanted = defaultdict(set)
        for run in passes:
            for edit in run.edits:
                if isinstance(edit.new, Copy):
                    wanted[edit.new.item].add((edit.site, edit.layer))
        return {item: self._record(item, keys) for item, keys in wanted.items()}

    def generate(
        self,
        items: Sequence[Item],
        continuations: Continuations,
        progress: Progress,
        ended: Callable[[Sequence[int]], object],
    ) -> None:
        """With no cache: the whole text runs again for each token."""
        with self.view.inference():
            for index, item in enumerate(items):
                going = True
                while going:
                    with self.changed(item):
                        logits = self._run(item.prompt + tuple(continuations.tokens[index]))
                    (going,) = continuations.extend([index], logits[:1, -1].float())
                progress(1)
                ended([index])

    def values(self, item: Item, site: str, layer: int) -> Values:
        return self._record(item, [(site, layer)])[site, layer]

    def logprobs(self, items: Sequence[Item]) -> Float[Tensor, " token"]:
        logits = torch.cat([self._logits(Pass(item), {})[0] for item in items])
        return answer_logprobs(logits, [item.answers[0] for item in items])

    def check_edits(self, edits: Edits) -> None:
        for site in dict.fromkeys(step.site for step in edits.steps):
            layers = sorted({step.layer for step in edits.steps if step.site == site})
            self.check_writable(Item((0, 1)), site, layers)

    def check_writable(self, item: Item, site: str, layers: Sequence[int]) -> None:
        """Some architectures fire a hook and then ignore its result: every effect would be 0."""
        edits = tuple(Patch(site, layer, None, (item.last,), float("nan")) for layer in layers)
        with self.view.inference():
            plain, edited = (self._logits(Pass(Item(item.prompt), e), {}) for e in ((), edits))
        if torch.equal(plain, edited):
            raise TomlensError(
                f"What is written to site {site!r} does not reach this model's output. "
                "Choose another site, or remove any hook of your own that overwrites it."
            )

    def _score_job(self, job: Job, metrics: Sequence[Metric], progress: Progress) -> Scores:
        sources = self.sources(job.passes)
        clean_logits = cache(lambda: self._logits(Pass(job.clean), {})[0, 0])

        scores = []
        for run in job.passes:
            logits_at = partial(_select, self._logits(run, sources))
            out = Readout(run.item.answers, logits_at, clean_logits, run.item.compared)
            scores.append(measure(metrics, out, 1))
            progress(1)
        return np.concatenate(scores)

    def _estimate_job(self, job: Job, metric: Metric, steps: int) -> Scores:
        keys, item = keys_of(job), job.passes[0].item
        recorded = {one: self._record(one, [*keys, ("resid", 0)]) for one in job.items()}
        clean_logits = self._logits(Pass(job.clean), {})[0, 0]
        slopes = {key: torch.zeros_like(recorded[item][key], requires_grad=True) for key in keys}

        def values(one: Item, key: tuple[str, int]) -> Values:
            return recorded[one][key]

        def add_zero(key: tuple[str, int], activation: Tensor) -> Tensor:
            zero = torch.zeros_like(activation, memory_format=torch.contiguous_format)
            by_token = self._by_position(key[0], zero)
            by_token[:, : len(item.prompt), ..., : slopes[key].shape[-1]] = slopes[key]
            return activation + zero

        zeros: dict[tuple[str, int], Hook] = {key: partial(add_zero, key) for key in keys}
        with self.view.differentiable():
            total = dict.fromkeys(keys, torch.zeros(()))
            for run in along_path(job, steps, values):
                logits_at = partial(_select, self._logits(run, {}, zeros))
                score = evaluated(metric, Readout(item.answers, logits_at, lambda: clean_logits), 1)
                found = zip(
                    keys, gradients(score.sum() / steps, list(slopes.values())), strict=True
                )
                total = {key: total[key] + slope for key, slope in found}
        return first_order(job, total, values)

    def _record(
        self,
        item: Item,
        keys: Iterable[tuple[str, int]],
        writes: dict[tuple[str, int], Hook] | None = None,
    ) -> dict[tuple[str, int], Values]:
        values = {}

        def keep(key: tuple[str, int], activation: Tensor) -> None:
            values[key] = self._by_position(key[0], activation)[0].clone()

        keeps: dict[tuple[str, int], Hook] = {key: partial(keep, key) for key in keys}
        with self.changed(item), self.view.hooked(writes or {}), self.view.hooked(keeps):
            self._run(item.prompt)
        return values

    def changed(self, item: Item) -> AbstractContextManager[None]:
        """Hooks for the item's own changes, which go one token at a time."""

        def change(key: tuple[str, int], activation: Tensor) -> Tensor:
            edited = activation.clone(memory_format=torch.contiguous_format)
            by_token = self._by_position(key[0], edited)
            for position in range(by_token.shape[1]):
                token = (
                    by_token[:, position, :, : position + 1]
                    if key[0] == "pattern"
                    else by_token[:, position]
                )
                for one in item.changes_at(position):
                    if (one.site, one.layer) == key:
                        one.apply(token)
            return edited

        keys = {(c.site, c.layer) for placed in item.changes for c in placed.changes}
        return self.view.hooked({key: partial(change, key) for key in keys}, first=True)

    def _run(self, tokens: tuple[int, ...]) -> Float[Tensor, "batch pos vocab"]:
        return self.view.run(self.view.indices([tokens] * self.copies))

    def _writes(
        self, run: Pass, sources: dict[Item, dict[tuple[str, int], Values]]
    ) -> dict[tuple[str, int], Hook]:
        edits = defaultdict(list)
        for edit in run.edits:
            edits[edit.site, edit.layer].append(edit)

        def write(key: tuple[str, int], activation: Tensor) -> Tensor:
            edited = activation.clone(memory_format=torch.contiguous_format)
            by_token = self._by_position(key[0], edited)
            for edit in edits[key]:
                new = edit.new
                if isinstance(new, Hide):
                    for position in edit.positions:
                        by_token[:, position, :, list(new.keys)] = -torch.inf
                    continue
                if isinstance(new, Copy):
                    new = sources[new.item][key][list(new.positions)]
                head = slice(None) if edit.head is None else edit.head
                if isinstance(new, Tensor):
                    new = fit_keys(new, by_token.shape[-1]) if edit.site == "pattern" else new
                    new = new.to(by_token)[:, head]
                by_token[:, list(edit.positions), head] = new
            return edited

        return {key: partial(write, key) for key in edits}

    def _logits(
        self,
        run: Pass,
        sources: dict[Item, dict[tuple[str, int], Values]],
        last: dict[tuple[str, int], Hook] | None = None,
    ) -> Float[Tensor, "1 place vocab"]:
        # An answer's last token is only predicted, so one-token answers need just the prompt.
        item = run.item
        scored: list[Tensor] = []
        for branch in [answer[:-1] for answer in item.answers if answer[:-1]] or [()]:
            writes = self.view.hooked(self._writes(run, sources))
            with self.changed(item), writes, self.view.hooked(last or {}):
                logits = self._run(item.prompt + branch)
            scored.append(logits[:1, len(item.prompt) if scored else item.last :])
        return torch.cat(scored, dim=1).float()

    def _by_position(self, site: str, activation: Tensor) -> Float[Tensor, "batch pos *site"]:
        return self.view.by_position(site, activation, self.copies)


def _select(
    logits: Float[Tensor, "batch place vocab"], places: slice, tokens: list[int] | None
) -> Float[Tensor, "batch places token"]:
    return logits[:, places] if tokens is None else logits[:, places][..., tokens]
