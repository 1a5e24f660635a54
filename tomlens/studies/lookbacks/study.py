"""Running the lookback experiments on CausalToM stories."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import xarray as xr

from tomlens.engine.model.view import Model, ModelView
from tomlens.engine.run.experiment import Experiment
from tomlens.engine.run.options import public_method
from tomlens.engine.text.prompt_format import Format
from tomlens.engine.text.tokens import Encoder
from tomlens.errors import TomlensError, check_choice, check_count, check_options
from tomlens.methods.causal.cases import TooFewCases
from tomlens.methods.causal.interchange import Plan, interchange, knockout
from tomlens.methods.causal.results.interchange import Interchange
from tomlens.methods.causal.results.subspace import Subspace
from tomlens.methods.causal.subspace import find_subspace
from tomlens.methods.causal.writes import Write, names
from tomlens.stories.case import Case
from tomlens.studies.lookbacks import designs
from tomlens.studies.lookbacks.catalogue import (
    EXPERIMENTS,
    FROZEN_STATES,
    LATE_FROZEN_STATES,
    PUBLISHED_DEPTH,
    Entry,
)
from tomlens.studies.lookbacks.designs import Design
from tomlens.studies.lookbacks.result import Overview
from tomlens.studies.lookbacks.stimuli import INSTRUCTION, UNKNOWN, WORDS, causal_model

# Cases drawn for each that is wanted. The filter stops as soon as it has enough.
DRAWS = 6
# The options that every study takes, and those that the ones on the fast engine add.
_COMMON = ("draws", "instruction", "only", "format", "engine", "seed", "progress", "checkpoint")
_OF_SWEEPS = (*_COMMON, "layers", "candidates", "edits")

_OF_STUDY: dict[str, Any] = {"draws": None, "instruction": INSTRUCTION, "candidates": False}
_OF_STUDY |= {"late_freeze": False, "layers": None, "only": "correct"}


def cases(
    model: Model, name: str, n: int = 80, seed: int = 0, *, instruction: str = INSTRUCTION
) -> list[Case]:
    """An experiment's cases, unfiltered, in words that are one token each for this model."""
    return _draw(model, _entry(name).design, n, seed, instruction)


@public_method(without=["metric"], **_OF_STUDY)
def run(model: Model, name: str, n: int = 80, **options: Any) -> Interchange:
    """One of `EXPERIMENTS`, on n cases that the model answers. The options are `overview`'s."""
    return _Study(model, [name], n, **options).run(name).issue_warnings()


@public_method(without=["metric"], **_OF_STUDY)
def overview(
    model: Model, experiments: str | Iterable[str] | None = None, n: int = 80, **options: Any
) -> Overview:
    """These experiments, or all. One whose task the model cannot do is reported, not an error.

    Options:
        draws: How many cases may be tried; 6 n by default.
        instruction: The text before each story.
        candidates: True scores by the best state word, for models that reply in other words.
        late_freeze: Freeze the states only from the swept layer on, as the published curves did.
        layers, only, edits, format, engine, seed, progress: As in `tomlens.interchange`.
    """
    listed = (
        list(EXPERIMENTS)
        if experiments is None
        else list(dict.fromkeys(names("experiments", experiments)))
    )
    study, parts, found = _Study(model, listed, n, **options), {}, {}
    for name in listed:
        try:
            parts[name] = study.run(name)
            counts = {key: parts[name].record["counts"].get(key) for key in ("passed", "tried")}
        except TooFewCases as error:
            counts = {"passed": error.kept, "tried": error.tried}
        window = EXPERIMENTS[name].published
        found[name] = counts | {
            "published": window and [window[0] / PUBLISHED_DEPTH, (window[1] + 1) / PUBLISHED_DEPTH]
        }
    tried = [case for part in parts.values() for case in part.cases]
    record = study.experiment.record(tried, study.arguments)
    empty = xr.Dataset(coords={"case": np.arange(0)})
    return Overview(
        empty,
        [],
        record
        | {
            "metric": "top candidate" if study.arguments["candidates"] else "top token",
            "experiments": found,
        },
        parts,
    ).issue_warnings()


def trace(model: Model, entity: str, n: int = 50, **options: Any) -> Interchange:
    """Causal mediation by layer and token, for the "character", the "container" or the "state".

    The original has another such entity in its story. One token at a time is restored.
    """
    check_choice("entity", entity, WORDS)
    check_options("trace", options, _OF_SWEEPS)
    drawn = _drawn(model, designs.replaced(list(WORDS).index(entity)), n, options)
    return interchange(
        model, drawn, causal_model, "payload", Write("story", each=True), n=n, **options
    )


def block(
    model: Model,
    keys: str | Sequence[str] = ("act_2", "vis_1"),
    n: int = 80,
    *,
    queries: str | Sequence[str] = "vis_2",
    **options: Any,
) -> Interchange:
    """Attention knockout in the story where the first character sees the second."""
    check_options("block", options, _OF_SWEEPS)
    drawn = _drawn(model, designs.watched, n, options)
    return knockout(model, drawn, causal_model, queries, keys, n=n, **options)


def subspace(
    model: Model, name: str, layers: int | Iterable[int], n: int = 80, **options: Any
) -> Subspace:
    """An experiment's low-rank subspace: n cases train the masks, and n others test them."""
    entry = _entry(name)
    check_options("subspace", options, (*_COMMON, "sparsity", "epochs", "n_basis"))
    if entry.sparsity is None and "sparsity" not in options:
        raise TomlensError(f"The paper has no mask for {name!r}. Give sparsity= to learn one.")
    check_count("n", n)
    options = {"sparsity": entry.sparsity, "draws": max(2 * DRAWS * n, n + 250)} | options
    drawn = _drawn(model, entry.design, 2 * n, options)
    experiment = drawn, causal_model, entry.variables, entry.writes
    return find_subspace(model, *experiment, hold=entry.hold, layers=layers, n=2 * n, **options)


class _Study:
    """Experiments of one design share its cases and its filter."""

    def __init__(
        self,
        model: Model,
        experiments: Sequence[str],
        n: int,
        *,
        draws: int | None = None,
        instruction: str = INSTRUCTION,
        candidates: bool = False,
        late_freeze: bool = False,
        layers: int | Iterable[int] | None = None,
        only: str | None = "correct",
        **options: Any,
    ) -> None:
        check_choice("late_freeze", late_freeze, (False, True))
        self.experiment, self._n, self._only = Experiment(model, **options), n, only
        self._layers = self.experiment.view.resolve_layers(layers)
        self._late_freeze, self._candidates = late_freeze, _candidates(candidates)
        given = {
            "draws": draws,
            "instruction": instruction,
            "seed": self.experiment.seed,
            "only": only,
        }
        used = dict.fromkeys(_entry(name).design for name in experiments)
        self._cases = {design: _drawn(model, design, n, dict(given)) for design in used}
        self.arguments: dict[str, Any] = {
            "n": int(n),
            "draws": len(next(iter(self._cases.values()))),
            "only": only,
        }
        self.arguments |= {"layers": self._layers, "n_layers": self.experiment.view.n_layers}
        self.arguments |= {
            "instruction": instruction,
            "candidates": candidates,
            "late_freeze": late_freeze,
        }
        self._filtered: dict[Design, tuple[list[int], dict[str, Any]] | TooFewCases] = {}

    def run(self, name: str) -> Interchange:
        entry = EXPERIMENTS[name]
        if isinstance(known := self._filtered.get(entry.design), TooFewCases):
            raise known
        late = [LATE_FROZEN_STATES if write == FROZEN_STATES else write for write in entry.writes]
        hypothesis = (
            causal_model,
            entry.variables,
            late if self._late_freeze else entry.writes,
            entry.hold,
        )
        plan = Plan(
            self.experiment,
            self._cases[entry.design],
            *hypothesis,
            "resid_post",
            self._layers,
            "strict",
            self._candidates,
        )
        try:
            known = known or (plan.trial.filter(self._only, self._n), plan.trial.counts)
        except TooFewCases as error:
            self._filtered[entry.design] = error
            raise
        self._filtered[entry.design] = kept, plan.trial.counts = known
        result = plan.run(kept)
        result.record["name"] = name
        return result


def _entry(name: str) -> Entry:
    check_choice("experiment", name, EXPERIMENTS)
    return EXPERIMENTS[name]


def _candidates(wanted: bool) -> list[str] | None:
    check_choice("value of candidates", wanted, (False, True))
    return [*WORDS["state"], UNKNOWN] if wanted else None


def _draw(model: Model, design: Design, count: int, seed: int, instruction: str) -> list[Case]:
    check_count("seed", seed, least=0)
    words = designs.usable_words(Encoder(ModelView(model), Format()))
    return designs.draw(design, words, count, int(seed), instruction)


def _drawn(model: Model, design: Design, n: int, options: dict[str, Any]) -> list[Case]:
    """Takes the options that are the stories' out of `options`, and spells out the candidates."""
    check_count("n", n)
    if (draws := options.pop("draws", None)) is None:
        draws = DRAWS * n if options.get("only", "correct") else n
    check_count("draws", draws, least=n)
    if "candidates" in options:
        options["candidates"] = _candidates(options["candidates"])
    return _draw(
        model, design, draws, options.get("seed", 0), options.pop("instruction", INSTRUCTION)
    )
