"""`Experiment`: the context of one call of a method."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict
from functools import cached_property
from typing import Any, TypeVar, Unpack

from tomlens.edits.base import Edits, combine
from tomlens.edits.sites import PER_HEAD
from tomlens.engine.editing.binding import Binder
from tomlens.engine.editing.intervention import open_edits
from tomlens.engine.fast.runner import FastRunner
from tomlens.engine.model.view import Model, ModelView
from tomlens.engine.run.checkpoint import Checkpoint
from tomlens.engine.run.distributed import current_processes
from tomlens.engine.run.loop import Loop
from tomlens.engine.run.options import DEFAULTS, Engine, RunOptions
from tomlens.engine.run.runner_choice import choose_runner
from tomlens.engine.runners.jobs import Runner
from tomlens.engine.runners.metrics import resolve_metric
from tomlens.engine.runners.reference import ReferenceRunner
from tomlens.engine.text.prompt_format import resolve_format
from tomlens.engine.text.tokens import Encoder, TokenPair
from tomlens.errors import check_choice, check_count, warn
from tomlens.results.record import Record, new_record
from tomlens.stories.pair import Pair

Arguments = TypeVar("Arguments")


class Experiment:
    """The context of one method call: model, tokenizer, edits, runner and scoring loop.

    Creating it checks the common arguments and runs no forward pass, so that a method can refuse
    all bad input before any long computation.

    Args:
        ignores_intervene: Run the plain model, even inside an `intervene` block.

    Attributes:
        edits: All edits that hold: those of `intervene` blocks, and then the call's own.
    """

    def __init__(
        self, model: Model, *, ignores_intervene: bool = False, **options: Unpack[RunOptions]
    ) -> None:
        options = DEFAULTS | options
        self.view = ModelView(model)
        self.encoder = Encoder(self.view, resolve_format(options["format"]))
        self.metric_name, self.metric = resolve_metric(options["metric"])
        engine, kept = options["engine"], options["checkpoint"]
        self.engine = engine if isinstance(engine, Engine) else Engine(engine)
        check_choice("engine", self.engine.name, ("auto", "fast", "reference"))
        check_count("seed", options["seed"], minimum=0)
        self.seed = int(options["seed"])
        assert kept is None or isinstance(kept, Checkpoint), (
            "@public_method opens a checkpoint's folder"
        )
        self.loop = Loop(options["progress"], kept or Checkpoint(), current_processes())
        self.binder, self._own_edits = Binder(self.view, self.encoder), combine(options["edits"])
        self.binder.check(self._own_edits)
        outer = [] if ignores_intervene else open_edits(model)
        self._bound = [*outer, (self.binder, self._own_edits)]
        self.edits = combine(edits for _, edits in self._bound)
        self.view.low_rank = self.edits.low_rank
        self._left_out, self._tried = "", list[Edits]()

    def layers(self, given: int | Iterable[int] | None, site: str) -> list[int]:
        """Check the layers that a user names. By default they are all that have the site."""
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
        """Tokenize texts, statements or pairs, and place the user's edits on them."""
        return self.place(self.encoder.items(items))

    def place(
        self, prompts: list[TokenPair], pairs: Iterable[Pair] | None = None
    ) -> list[TokenPair]:
        """Place the user's edits on tokenized prompts. Texts may take their spans from `pairs`."""
        self.binder.learn(pairs, self._own_edits)
        for binder, edits in self._bound:
            prompts = binder.place(prompts, edits)
        return prompts

    def admit(self, edits: Edits) -> None:
        """Check edits that single passes will have. Call it before the runner is first used."""
        self.binder.check(edits)
        self._tried.append(edits)

    @property
    def runner(self) -> Runner:
        """The runner that serves this call. Asking for it runs the passes that edits need first."""
        runner = self._chosen_runner
        limit = runner.parts.layout.max_tokens if isinstance(runner, FastRunner) else None
        if limit is not None and self.view.longest_text > limit:  # as generated text may come to be
            del self._chosen_runner
            runner = self._chosen_runner
        with self.view.adapted(()):
            self.binder.prepare(runner)
        return runner

    @cached_property
    def _chosen_runner(self) -> Runner:
        self.view.check_model()
        self.loop.checkpoint.store  # noqa: B018 (another run's folder is refused before any work)
        steps = [step for edits in (self.edits, *self._tried) for step in edits.steps]
        reads_keys = any((step.kind, step.site) == ("function", "pattern") for step in steps)
        obstacle = "a function edits an attention pattern" if reads_keys else None
        runner = choose_runner(self.view, self.engine.name, obstacle, self.engine.prefix_cache)
        if isinstance(runner, ReferenceRunner):
            runner.check_edits(Edits(steps))
        return runner

    def check_writable(self, pair: TokenPair, site: str, layers: Sequence[int]) -> None:
        """Refuse a site whose hook this model ignores, since every effect there would be 0."""
        if isinstance(runner := self.runner, ReferenceRunner):
            runner.check_writable(pair.clean.item, site, layers)

    def record(
        self, items: Sequence[Any], arguments: Arguments, notes: Iterable[str] = ()
    ) -> Record[Arguments]:
        """How a result was made. Call it after the scoring, which measures the rounding noise."""
        format, record = self.encoder.format, new_record(items, self.seed, arguments, notes)
        record.update(self.view.describe())  # type: ignore[typeddict-item]
        record["format"] = asdict(format) | {
            "bos": bool(self.encoder.has_bos(self.encoder.is_chat))
        }
        record["engine"], record["metric"] = self.runner.name, self.metric_name
        record["rounding_noise"], record["edits"] = self.loop.noise, self.edits.descriptions
        if self._left_out:
            record["left_out"] = self._left_out
        return record
