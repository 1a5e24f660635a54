"""`interchange` and `knockout`: a sweep over layers, scored by the model's top token."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import xarray as xr

from tomlens.edits.sites import HOOKS, SCORES, layer_axis
from tomlens.engine.model.view import Model
from tomlens.engine.run.experiment import Experiment
from tomlens.engine.run.options import RunOptions, public_method
from tomlens.engine.runners.jobs import Copy, Hide, Pass, Patch, Positions
from tomlens.engine.text.tokens import TokenPair
from tomlens.errors import TomlensError, check_choice, naming
from tomlens.methods.causal.cases import Trial
from tomlens.methods.causal.results.interchange import Interchange
from tomlens.methods.causal.writes import Write, check_writes, edits_at, locate, names, span
from tomlens.stories.case import Case, CausalModel

SITES = tuple(site for site in HOOKS if site != "pattern")


@public_method(without=["metric"])
def interchange(
    model: Model,
    cases: Iterable[Case],
    causal_model: CausalModel,
    variables: str | Iterable[str],
    writes: Write | Iterable[Write],
    *,
    hold: str | Iterable[str] | None = None,
    site: str = "resid_post",
    layers: int | Iterable[int] | None = None,
    align: str = "strict",
    only: str | None = "correct",
    n: int | None = None,
    candidates: Iterable[str] | None = None,
    **options: Unpack[RunOptions],
) -> Interchange:
    """By layer, how often these writes give the answer that the causal model predicts.

    Args:
        variables: Those that the writes are thought to take from the counterfactual.
        hold: Those that the frozen writes are thought to keep as they were.
        align: "strict" refuses spans of unequal length; "end" matches them end to end.
        only: "correct" keeps the cases whose two prompts the model answers; None keeps all.
        n: Use the first n cases that are kept. Fewer is an error.
        candidates: Take the best of these words, not of the whole vocabulary. That is not IIA.
    """
    experiment = Experiment(model, **options)
    plan = Plan(
        experiment, cases, causal_model, variables, writes, hold, site, layers, align, candidates
    )
    return plan.run(plan.trial.filter(only, n)).issue_warnings()


class Plan:
    """An interchange experiment, checked against every case."""

    def __init__(
        self,
        experiment: Experiment,
        cases: Iterable[Case],
        causal_model: CausalModel,
        variables: str | Iterable[str],
        writes: Write | Iterable[Write],
        hold: str | Iterable[str] | None,
        site: str,
        layers: int | Iterable[int] | None,
        align: str,
        candidates: Iterable[str] | None = None,
    ) -> None:
        check_choice("site", site, SITES)
        check_choice("align", align, ("strict", "end"))
        self.writes, self.site = check_writes(writes), site
        self.layers = experiment.view.resolve_layers(layers)
        for write in self.writes:
            experiment.view.resolve_layers(None if isinstance(write.layers, str) else write.layers)
        swapped, held = names("variables", variables), names("hold", hold) if hold else []
        self.trial = Trial(experiment, cases, causal_model, swapped, held, candidates)
        self.arguments: dict[str, Any] = {"experiment": "interchange", "site": site, "align": align}
        self.arguments |= {
            "variables": swapped,
            "hold": held,
            "writes": list(map(str, self.writes)),
        }

        self._located: list[list[tuple[Positions, Copy]]] = []
        self._unequal: list[bool] = []
        self._width = 0
        self._each = next((n for n, write in enumerate(self.writes) if write.each), None)
        for index, case in enumerate(self.trial.encoded):
            with naming(f"In {case.name}"):
                self._locate(index, case, align)

    def edits(self, index: int, layer: int, token: int | None = None) -> list[list[Patch]]:
        """For each write."""
        count, found = self.trial.experiment.view.n_layers, []
        for write, (positions, source) in zip(self.writes, self._located[index], strict=True):
            if write.each and token is not None:
                positions, source = (
                    (positions[token],),
                    replace(source, positions=(source.positions[token],)),
                )
            found.append(edits_at(write, positions, source, self.site, layer, count))
        return found

    def run(self, kept: list[int]) -> Interchange:
        trial, tokens = self.trial, [None] if self._each is None else range(self._width)
        trial.experiment.check_writable(trial.encoded[0], self.site, self.layers)

        def passes(index: int) -> list[Pass]:
            return [self._pass(index, layer, token) for layer in self.layers for token in tokens]

        tops = trial.tops(kept, passes, label="interchange", count=len(self.layers) * len(tokens))
        top = xr.DataArray(
            tops[:, 2:].reshape(len(kept), len(self.layers), -1),
            {"layer": layer_axis(self.site, self.layers)},
            ("case", "layer", "position"),
        )
        if self._each is None:
            top = top.squeeze("position")
        else:
            words = trial.experiment.encoder.words(trial.encoded[kept[0]].clean)
            shown = [words[position] for position in self._located[kept[0]][self._each][0]]
            top = top.assign_coords(position=range(self._width), token=("position", shown))
        unequal = sum(self._unequal[index] for index in kept)
        notes = [
            f"In {unequal} cases spans differ in length, so some tokens are left unpatched."
        ] * bool(unequal)
        record = trial.record(kept, notes, **self.arguments, layers=self.layers)
        return Interchange(
            trial.data(kept, tops[:, :2], top=top), [trial.cases[n] for n in kept], record
        )

    def _pass(self, index: int, layer: int, token: int | None) -> Pass:
        edits = tuple(edit for of_write in self.edits(index, layer, token) for edit in of_write)
        return Pass(self.trial.encoded[index].clean.item, edits)

    def _locate(self, index: int, case: TokenPair, align: str) -> None:
        found = [locate(write, case, align) for write in self.writes]
        self._located.append([(positions, source) for positions, source, _ in found])
        self._unequal.append(any(is_unequal for *_, is_unequal in found))
        written = [position for positions, _, _ in found for position in positions]
        # Only where writes share tokens can they overlap, which making a pass then finds.
        for layer in self.layers if len(set(written)) < len(written) else ():
            self._pass(index, layer, None)
        if self._each is not None:
            width = len(found[self._each][0])
            if width != (self._width or width):
                raise TomlensError(
                    f"the swept span has {width} tokens, but {self._width} in the first case. With "
                    "each=True all cases need one layout."
                )
            self._width = width


@public_method(without=["metric"])
def knockout(
    model: Model,
    cases: Iterable[Case],
    causal_model: CausalModel,
    queries: str | Sequence[str],
    keys: str | Sequence[str],
    *,
    layers: int | Iterable[int] | None = None,
    only: str | None = "correct",
    n: int | None = None,
    candidates: Iterable[str] | None = None,
    **options: Unpack[RunOptions],
) -> Interchange:
    """Accuracy on the originals when, from layer L on, the `queries` spans cannot see the `keys`.

    Every head's scores there are set to minus infinity before the softmax. Where accuracy returns,
    the reading is over. The other arguments are those of `interchange`.
    """
    experiment = Experiment(model, **options)
    layers, count = experiment.view.resolve_layers(layers), experiment.view.n_layers
    spans = {"queries": names("queries", queries), "keys": names("keys", keys)}
    trial, blocked = Trial(experiment, cases, causal_model, [], [], candidates), []
    for case in trial.encoded:
        with naming(f"In {case.name}"):
            rows, columns = (
                {p for name in of for p in span(case.clean, name, "original")}
                for of in spans.values()
            )
            if rows & columns or min(columns) > max(rows):
                raise TomlensError(
                    "the keys must lie before the queries, and share no token with them."
                )
        blocked.append(
            [
                Patch(SCORES, layer, None, tuple(sorted(rows)), Hide(tuple(sorted(columns))))
                for layer in range(count)
            ]
        )

    experiment.check_writable(trial.encoded[0], "pattern", layers)
    kept = trial.filter(only, n, sides=1)

    def passes(index: int) -> list[Pass]:
        return [Pass(trial.encoded[index].clean.item, tuple(blocked[index][n:])) for n in layers]

    tops = trial.tops(kept, passes, 1, "knockout", len(layers))
    axis = "layer", layers, {"site": SCORES, "hook": "the first that is blocked"}
    data = trial.data(
        kept,
        np.repeat(tops[:, :1], 2, axis=1),
        top=xr.DataArray(tops[:, 1:], {"layer": axis}, ("case", "layer")),
    )
    record = trial.record(kept, [], experiment="knockout", **spans, layers=layers)
    return Interchange(
        data.isel(side=[0]), [trial.cases[index] for index in kept], record
    ).issue_warnings()
