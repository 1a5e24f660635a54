"""The reference runner, which is slow but simple, and works for any model.

A *runner* runs the model for tomlens's analyses. This one attaches ordinary TransformerLens hooks.
It is the standard that the fast runner (`engine/fast`) and the batched one (`batched.py`) are
checked against, and serves where neither can.

The work comes in the types of `jobs.py`. An `Item` is a tokenized prompt with its answers and the
user's edits, a `Pass` runs it under some `Patch`es, and a `Job` is a list of passes. "Unedited"
means without patches. A `key` is a *hook point*: a kind of activation (a site) and a layer.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from functools import cache, partial

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from tomlens.edits.base import Edits
from tomlens.engine.model.view import Hooks, ModelView, SiteLayer, hooks_at
from tomlens.engine.runners.attribution_patching import along_path, first_order, score_gradients
from tomlens.engine.runners.jobs import (
    Copy,
    Done,
    Ended,
    Hide,
    Item,
    Job,
    Pass,
    Patch,
    Positions,
    Progress,
    ReceiveAttention,
    ReceiveValues,
    Scores,
    Values,
    fit_keys,
)
from tomlens.engine.runners.metrics import Metric, Readout, answer_logprobs, evaluated, measure
from tomlens.engine.runners.sampling import Continuations
from tomlens.errors import TomlensError

# The unedited values that patches copy from, by item and hook point.
Sources = dict[Item, dict[SiteLayer, Values]]


class ReferenceRunner:
    """The runner that makes one full forward pass, with plain hooks, for each `Pass`.

    Each text runs alone, so nothing is padded. `Runner` describes its methods.

    Args:
        view: The model.
        copies: How many copies of a text make up a batch. More copies change nothing but the
            rounding, so comparing with one copy measures the rounding noise.
    """

    name = "reference"

    def __init__(self, view: ModelView, copies: int = 1) -> None:
        self.view, self.copies = view, copies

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
        receive: ReceiveValues,
        positions: Sequence[Positions] | None = None,
    ) -> None:
        self.view.common_width(site, layers[:1] if site == "pattern" else layers)
        with self.view.inference():
            for index, item in enumerate(items):
                values = self._record(item, [(site, layer) for layer in layers])
                stacked = [values[site, layer].to(self.view.device) for layer in layers]
                chosen = list(positions[index]) if positions else slice(None)
                receive(index, torch.stack(stacked)[:, chosen])

    def attention(
        self, item: Item, layers: Sequence[int], queries: Positions, receive: ReceiveAttention
    ) -> None:
        def keep(key: SiteLayer, activation: Tensor) -> None:
            receive(key[1], queries, self._by_position("pattern", activation)[0, list(queries)])

        keeps = hooks_at([("pattern", layer) for layer in layers], keep)
        with self.view.inference(), self.item_edits_applied(item), self.view.hooked(keeps):
            self._run(item.prompt)

    def record(
        self, passes: Sequence[Pass], keys: Sequence[SiteLayer], positions: Positions
    ) -> list[dict[SiteLayer, Values]]:
        with self.view.inference():
            sources = self.sources(passes)
            found = [self._record(r.edited_item, keys, self._writes(r, sources)) for r in passes]
        return [{key: values[key][list(positions)] for key in keys} for values in found]

    def sources(self, passes: Sequence[Pass]) -> Sources:
        """Record the unedited values that these passes' patches copy."""
        wanted = defaultdict(set)
        for run in passes:
            for patch in run.patches:
                if isinstance(patch.new, Copy):
                    wanted[patch.new.item].add((patch.site, patch.layer))
        return {item: self._record(item, keys) for item, keys in wanted.items()}

    def generate(
        self, items: Sequence[Item], continuations: Continuations, progress: Progress, ended: Ended
    ) -> None:
        """Generate with no KV cache: the whole text runs again for each token."""
        with self.view.inference():
            for index, item in enumerate(items):
                going = True
                while going:
                    with self.item_edits_applied(item):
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
        """As `check_writable`, for every site that a user's edits act on."""
        for site in dict.fromkeys(edit.site for edit in edits.steps):
            layers = self.view.resolve_layers({e.layer for e in edits.steps if e.site == site})
            self.check_writable(Item((0, 1)), site, layers)

    def check_writable(self, item: Item, site: str, layers: Sequence[int]) -> None:
        """Raise an error if writing NaN to a site leaves the logits as they are.

        Some architectures call a hook and then ignore its result, so every effect would be 0.
        """
        patches = tuple(Patch(site, layer, None, (item.last,), float("nan")) for layer in layers)
        with self.view.inference():
            plain, edited = (self._logits(Pass(Item(item.prompt), e), {}) for e in ((), patches))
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
            logits_at = partial(select_logits, self._logits(run, sources))
            out = Readout(run.item, logits_at, clean_logits)
            scores.append(measure(metrics, out, 1))
            progress(1)
        return np.concatenate(scores)

    def _estimate_job(self, job: Job, metric: Metric, steps: int) -> Scores:
        """Estimate the effect of each pass's patch from gradients, by attribution patching."""
        keys, item = job.patched_sites(), job.passes[0].item
        recorded = {one: self._record(one, [*keys, ("resid", 0)]) for one in job.items()}
        clean_logits = self._logits(Pass(job.clean), {})[0, 0]
        # Adding a zero to a site changes nothing, and the zero's gradient is the site's.
        zeros = {key: torch.zeros_like(recorded[item][key], requires_grad=True) for key in keys}

        def values(one: Item, key: SiteLayer) -> Values:
            return recorded[one][key]

        def add_zero(key: SiteLayer, activation: Tensor) -> Tensor:
            zero = torch.zeros_like(activation, memory_format=torch.contiguous_format)
            by_token = self._by_position(key[0], zero)
            by_token[:, : len(item.prompt), ..., : zeros[key].shape[-1]] = zeros[key]
            return activation + zero

        with self.view.differentiable():
            total = dict.fromkeys(keys, torch.zeros(()))
            for run in along_path(job, steps, values):
                logits_at = partial(select_logits, self._logits(run, {}, hooks_at(keys, add_zero)))
                out = Readout(item, logits_at, lambda: clean_logits)
                score = evaluated(metric, out, 1)
                found = score_gradients(score.sum() / steps, list(zeros.values()))
                total = {key: total[key] + one for key, one in zip(keys, found, strict=True)}
        return first_order(job, total, values)

    def _record(
        self, item: Item, keys: Iterable[SiteLayer], writes: Hooks | None = None
    ) -> dict[SiteLayer, Values]:
        """Run a prompt under the hooks `writes`, and return its values at these hook points."""
        values = {}

        def keep(key: SiteLayer, activation: Tensor) -> None:
            values[key] = self._by_position(key[0], activation)[0].clone()

        keeps = hooks_at(keys, keep)
        with self.item_edits_applied(item), self.view.hooked(writes or {}), self.view.hooked(keeps):
            self._run(item.prompt)
        return values

    def item_edits_applied(self, item: Item) -> AbstractContextManager[None]:
        """Attach hooks for an item's own token edits, which they apply one token at a time."""

        def apply(key: SiteLayer, activation: Tensor) -> Tensor:
            edited = activation.clone(memory_format=torch.contiguous_format)
            by_token = self._by_position(key[0], edited)
            for position in range(by_token.shape[1]):
                token = by_token[:, position]
                token = token[..., : position + 1] if key[0] == "pattern" else token
                for one in item.token_edits_at(position):
                    if (one.site, one.layer) == key:
                        one.apply(token)
            return edited

        keys = {(e.site, e.layer) for placed in item.token_edits for e in placed.token_edits}
        return self.view.hooked(hooks_at(keys, apply), first=True)

    def _run(self, tokens: tuple[int, ...]) -> Float[Tensor, "batch pos vocab"]:
        return self.view.run(self.view.indices([tokens] * self.copies))

    def _writes(self, run: Pass, sources: Sources) -> Hooks:
        """Return the hooks that apply a pass's patches."""
        patches = defaultdict(list)
        for patch in run.patches:
            patches[patch.site, patch.layer].append(patch)

        def write(key: SiteLayer, activation: Tensor) -> Tensor:
            edited = activation.clone(memory_format=torch.contiguous_format)
            by_token = self._by_position(key[0], edited)
            for patch in patches[key]:
                write_patch(by_token, patch, sources)
            return edited

        return hooks_at(patches, write)

    def _logits(
        self, run: Pass, sources: Sources, last: Hooks | None = None
    ) -> Float[Tensor, "1 place vocab"]:
        """Return a pass's logits at the tokens that predict its answers' tokens.

        Those are the last prompt token, and then each answer's tokens but its last. The hooks in
        `last` run after all others.
        """
        # An answer's last token is only predicted, so one-token answers need just the prompt.
        item = run.edited_item
        scored: list[Tensor] = []
        for branch in [answer[:-1] for answer in item.answers if answer[:-1]] or [()]:
            writes = self.view.hooked(self._writes(run, sources))
            with self.item_edits_applied(item), writes, self.view.hooked(last or {}):
                logits = self._run(item.prompt + branch)
            scored.append(logits[:1, len(item.prompt) if scored else item.last :])
        return torch.cat(scored, dim=1).float()

    def _by_position(self, site: str, activation: Tensor) -> Float[Tensor, "batch pos *site"]:
        return self.view.by_position(site, activation, self.copies)


def write_patch(by_token: Float[Tensor, "batch pos *site"], patch: Patch, sources: Sources) -> None:
    """Apply a patch in place, to every row of an activation."""
    new = patch.new
    if isinstance(new, Hide):
        for position in patch.positions:
            by_token[:, position, :, list(new.keys)] = -torch.inf
        return
    if isinstance(new, Copy):
        new = sources[new.item][patch.site, patch.layer][list(new.positions)]
    head = slice(None) if patch.head is None else patch.head
    if isinstance(new, Tensor):
        new = fit_keys(new, by_token.shape[-1]) if patch.site == "pattern" else new
        new = new.to(by_token)[:, head]
    by_token[:, list(patch.positions), head] = new


def select_logits(
    logits: Float[Tensor, "batch place vocab"], places: slice, tokens: list[int] | None
) -> Float[Tensor, "batch places token"]:
    """Pick from logits that are all computed already. With `logits` bound, it is a `LogitsAt`."""
    return logits[:, places] if tokens is None else logits[:, places][..., tokens]
