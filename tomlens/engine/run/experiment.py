"""What every method does around its own edits: check, tokenize, run, and keep the record."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from functools import cached_property
from itertools import chain
from typing import Any, cast

import numpy as np
import xarray as xr
from jaxtyping import Float
from tqdm.auto import tqdm

from tomlens.edits.base import GivenEdits, combine
from tomlens.edits.sites import PER_HEAD
from tomlens.engine.editing.binding import Binder
from tomlens.engine.editing.intervention import open_edits
from tomlens.engine.model.view import Model, ModelView
from tomlens.engine.run.checkpoint import Checkpoint
from tomlens.engine.run.distributed import RANKS, SharedOut
from tomlens.engine.run.loop import Ledger
from tomlens.engine.run.progress import WATCHER, Watched
from tomlens.engine.run.runner_choice import choose_runner
from tomlens.engine.runners.jobs import Done, Item, Job, Pass, Progress, Runner, Scores
from tomlens.engine.runners.metrics import Metric, answer_mass, margin, resolve_metric
from tomlens.engine.runners.reference import ReferenceRunner
from tomlens.engine.runners.sampling import Continuations
from tomlens.engine.text.prompt_format import Format, resolve_format
from tomlens.engine.text.tokens import Encoder, TokenPair, check_answers_differ
from tomlens.errors import TomlensError, check_choice, check_count, warn
from tomlens.results.result import provenance
from tomlens.stories.items import group_labels
from tomlens.stories.pair import Pair

# The columns of scores: the chosen metric, the logit difference that decides right and wrong, and
# if asked for, the probability of beginning either answer.
METRIC, MARGIN, MASS = 0, 1, 2
# The rows of a pair's scores: its two unedited runs, then the method's passes.
CLEAN, CORRUPT, EDITED = 0, 1, slice(2, None)
# Seconds before a progress bar appears, so that short runs leave none.
BAR_DELAY = 1


class Experiment:
    """Making one runs nothing, so that all input can be checked before the first pass."""

    def __init__(
        self,
        model: Model,
        *,
        format: Format | None,
        engine: str,
        progress: bool,
        metric: str | Metric = "logit_diff",
        seed: int = 0,
        edits: GivenEdits = None,
        ignores_intervene: bool = False,
    ) -> None:
        self.view = ModelView(model)
        self.encoder = Encoder(self.view, resolve_format(format))
        self.metric_name, self.metric = resolve_metric(metric)
        check_choice("engine", engine, ("auto", "fast", "reference"))
        check_count("seed", seed, least=0)
        self.seed = int(seed)
        self.engine, self._progress = engine, progress
        self.noise: float | None = None
        self._left_out = ""
        self.checkpoint: Checkpoint | None = None
        self.binder, self.own_edits = Binder(self.view, self.encoder), combine(edits)
        self.binder.check(self.own_edits)
        outer = [] if ignores_intervene else open_edits(model)
        self._bound = [*outer, (self.binder, self.own_edits)]
        self.edits = combine(edits for _, edits in self._bound)
        self.view.low_rank = self.edits.low_rank

    def layers(self, given: int | Iterable[int] | None, site: str) -> list[int]:
        """The layers that a user names. By default, all that have the site."""
        layers, having = self.view.resolve_layers(given), self.view.layers_with(site)
        if given is None and having and having != layers:
            lacking = ", ".join(str(layer) for layer in layers if layer not in having)
            what = "attention" if site in (*PER_HEAD, "attn") else f"site {site!r}"
            layers, self._left_out = having, f"Layers with no {what} are left out: {lacking}."
            warn(self._left_out)
        for layer in layers:
            self.view.hook_point(site, layer)
        return layers

    def encode(self, items: Any) -> list[TokenPair]:
        """Texts, statements or pairs, as tokens under the user's edits."""
        return self.place(self.encoder.items(items))

    def place(
        self, prompts: list[TokenPair], pairs: Iterable[Pair] | None = None
    ) -> list[TokenPair]:
        """Under the edits of `intervene`, then of this call. Texts may take spans from `pairs`."""
        self.binder.learn(pairs, self.own_edits)
        for binder, edits in self._bound:
            prompts = binder.place(prompts, edits)
        return prompts

    @cached_property
    def _runner(self) -> Runner:
        steps = self.edits.steps
        reads_keys = any((step.kind, step.site) == ("function", "pattern") for step in steps)
        obstacle = "a function edits an attention pattern" if reads_keys else None
        runner = choose_runner(self.view, self.engine, obstacle)
        if isinstance(runner, ReferenceRunner):
            runner.check_edits(self.edits)
        return runner

    @property
    def runner(self) -> Runner:
        """Inside `distributed`, it shares out the items."""
        ranks = RANKS.get()
        runner = self._runner if ranks.size == 1 else cast(Runner, SharedOut(self._runner, ranks))
        with self.view.adapted(()):
            self.binder.prepare(runner)
        return runner

    @property
    def own_runner(self) -> Runner:
        """It does all that it is given, in this process."""
        return self.runner and self._runner

    def bar(self, label: str, total: int, unit: str, shown: bool = True) -> tqdm:
        if shown and (watcher := WATCHER.get()):
            return Watched(watcher, label, total)
        # disable=False would overrule the user's TQDM_DISABLE.
        shown = shown and RANKS.get().rank == 0
        hidden: dict[str, Any] = {} if self._progress and shown else {"disable": True}
        return tqdm(desc=label, total=total, unit=unit, delay=BAR_DELAY, leave=False, **hidden)

    def check_writable(self, pair: TokenPair, site: str, layers: Sequence[int]) -> None:
        if isinstance(runner := self.own_runner, ReferenceRunner):
            runner.check_writable(pair.clean.item, site, layers)

    def ledger(self, stage: str) -> Ledger:
        return Ledger(stage, self.checkpoint)

    def score(
        self,
        stage: str | Ledger,
        pairs: Sequence[TokenPair],
        edited: Iterable[Sequence[Pass]] | None = None,
        n_edited: int = 0,
        with_mass: bool = False,
    ) -> Scores:
        """Scores over pair, row and column. `edited` gives `n_edited` passes for each pair.

        The column MASS needs the whole vocabulary, which would slow a sweep.
        """
        for pair in pairs:
            check_answers_differ(pair)
        ledger = self.ledger(stage) if isinstance(stage, str) else stage
        RANKS.get().check_same(pair.clean.item for pair in pairs)
        jobs = pair_jobs(pairs, edited or [()] * len(pairs))
        first, runner = next(jobs), self.own_runner
        metrics = [self.metric, margin, *[answer_mass] * with_mass]

        def compute(own: Iterator[Job], progress: Progress, done: Done) -> None:
            runner.score(own, metrics, progress, done)

        work, names = chain([first], jobs), [pair.name for pair in pairs]
        try:
            with self.bar(ledger.stage, len(pairs) * (2 + n_edited), " passes") as bar:
                scores = ledger.run(work, names, compute, bar.update, 2 + n_edited)
        except (KeyboardInterrupt, TomlensError):
            # An interrupted sweep needs its noise floor too.
            if 0 in ledger.finished:
                self.measure_noise(first, ledger.finished[0][:, METRIC])
            raise
        self.measure_noise(first, scores[0, :, METRIC])
        if with_mass:
            scores[:, [CLEAN, CORRUPT], MASS] *= self._chance_of_shared_words(pairs)
        return scores

    def _chance_of_shared_words(self, pairs: Sequence[TokenPair]) -> Float[np.ndarray, "pair side"]:
        """The probability of beginning the words that moved from both answers into the prompt."""
        chances, jobs = np.ones((len(pairs), 2)), {}
        for index, pair in enumerate(pairs):
            for side, prompt in enumerate((pair.clean, pair.corrupt)):
                if 0 < prompt.shared < len(prompt):
                    *before, token = prompt.item.prompt[: len(prompt) - prompt.shared + 1]
                    item = Item(tuple(before), ((token,), (token,)))
                    jobs[index, side] = Job(item, [Pass(item)])
        if jobs:
            found = self.runner.score(list(jobs.values()), [answer_mass], lambda _: None)
            chances[*np.transpose(list(jobs))] = [one.item() for one in found]
        return chances

    def estimate(self, pairs: Sequence[TokenPair], jobs: Iterable[Job], steps: int) -> Scores:
        """Over pair, pass and head: the change of the metric that its gradient predicts."""
        runner = self.own_runner
        RANKS.get().check_same(pair.clean.item for pair in pairs)

        def compute(own: Iterator[Job], progress: Progress, done: Done) -> None:
            runner.estimate(own, self.metric, steps, progress, done)

        names = [pair.name for pair in pairs]
        with self.bar("screen", len(pairs) * steps, " passes") as bar:
            return self.ledger("screen").run(jobs, names, compute, bar.update, steps)

    def measure_noise(self, job: Job, scores: Float[np.ndarray, " passes"]) -> None:
        """How far rounding alone moves a score: the same passes, in a batch of another shape."""
        if self.view.dtype.itemsize >= 4:
            return
        sample = np.unique(np.linspace(0, len(job.passes) - 1, 8).astype(int))
        again = Job(job.clean, [job.passes[index] for index in sample])
        runner = ReferenceRunner(self.view, copies=3)
        moved = runner.score([again], [self.metric], lambda _: None)[0][:, 0]
        self.noise = max(self.noise or 0, float(np.abs(moved - scores[sample]).max()))

    def measure_option_noise(self, job: Job, scores: Float[np.ndarray, "passes option"]) -> None:
        """For any number of options, the default metric is the first one's lead over the last."""
        lasts = [len(run.item.answers) - 1 for run in job.passes]
        self.measure_noise(job, scores[: len(lasts), 0] - scores[range(len(lasts)), lasts])

    def generate(
        self, prompts: Sequence[TokenPair], max_new_tokens: int, temperature: float = 0.0
    ) -> list[str]:
        self.check_room(prompts, max_new_tokens)
        items = [replace(prompt.clean.item, answers=()) for prompt in prompts]
        texts, stops = [item.prompt for item in items], self.view.stop_tokens()
        made = Continuations(texts, max_new_tokens, stops, temperature, self.seed)
        made.names = [prompt.name for prompt in prompts]
        with self.bar("generate", len(items), " texts") as bar:
            self.runner.generate(items, made, bar.update)
        return list(map(self.encoder.continuation, texts, made.tokens))

    def check_room(self, prompts: Sequence[TokenPair], max_new_tokens: int) -> None:
        for prompt in prompts:
            if len(prompt.clean) + max_new_tokens - 1 > self.view.cfg.n_ctx:
                raise TomlensError(
                    f"In {prompt.name}: {len(prompt.clean)} tokens and {max_new_tokens} new ones "
                    f"pass the model's context of {self.view.cfg.n_ctx}. Shorten one of them."
                )

    def record(self, items: Sequence[Any], **arguments: Any) -> dict[str, Any]:
        format = self.encoder.format
        return {
            **self.view.describe(),
            **provenance(items, self.seed, **arguments),
            "format": asdict(format) | {"bos": bool(self.encoder.has_bos(format.chat))},
            "engine": self.runner.name,
            "metric": self.metric_name,
            "rounding_noise": self.noise,
            "edits": self.edits.descriptions,
        } | ({"left_out": self._left_out} if self._left_out else {})


def pair_jobs(pairs: Sequence[TokenPair], edited: Iterable[Sequence[Pass]]) -> Iterator[Job]:
    for pair, passes in zip(pairs, edited, strict=True):
        yield Job(pair.clean.item, [Pass(pair.clean.item), Pass(pair.corrupt.item), *passes])


def unedited_data(pairs: Sequence[Pair], scores: Scores) -> xr.Dataset:
    """What every result holds of the unedited runs."""
    data = xr.Dataset(
        {
            "clean": ("pair", scores[:, CLEAN, METRIC]),
            "corrupt": ("pair", scores[:, CORRUPT, METRIC]),
            "clean_margin": ("pair", scores[:, CLEAN, MARGIN]),
            "corrupt_margin": ("pair", scores[:, CORRUPT, MARGIN]),
        },
        coords={"pair": np.arange(len(pairs)), "group": ("pair", group_labels(pairs))},
    )
    if scores.shape[-1] > MASS:
        data["answer_mass"] = "pair", scores[:, [CLEAN, CORRUPT], MASS].mean(1)
    return data
