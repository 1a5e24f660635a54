"""The result of a behavioural test. Its measures are computed from the stored trials."""

from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr
from plotly.graph_objects import Figure

from tomlens.errors import TomlensError, counted
from tomlens.methods.evaluation.results.answers import Answers
from tomlens.plots.forest import forest
from tomlens.plots.theme import Title
from tomlens.results import statistics
from tomlens.results.breakdown import Breakdown, shared_notes
from tomlens.results.result import Result
from tomlens.results.statistics import NOTHING, Estimate, jackknife, leave_outs
from tomlens.stories.items import group_labels, meta_values
from tomlens.studies.behaviour.tasks.catalogue import TESTS
from tomlens.studies.behaviour.tasks.trials import SHARE, Measure, Trial, tabulate

REASONING = "reasoning"
_LIMITS = {SHARE: statistics.SHARE, "difference": statistics.CHANGE_OF_SHARE}


class Behaviour(Result):
    """`measures` are those with reasoning off. With a budget, `reasoning` has those with it on."""

    kind = "behaviour"
    item_axis = "question"
    read_item = staticmethod(Answers.read_item)

    @classmethod
    def _of(cls, trials: Sequence[Trial], record: dict[str, Any], **parts: "Behaviour") -> Self:
        scores = np.full((len(trials), max(len(trial.scores) for trial in trials)), np.nan)
        for row, trial in zip(scores, trials, strict=True):
            row[: len(trial.scores)] = trial.scores
        questions = [trial.question for trial in trials]
        coords = {
            "group": ("question", group_labels(questions)),
            "trace": ("question", np.array([trial.trace for trial in trials], object)),
        }
        data = xr.Dataset({"scores": (("question", "option"), scores)}, coords)
        return cls(data, questions, record, parts)

    @property
    def reasoning(self) -> "Behaviour | None":
        return self.parts.get(REASONING)

    @cached_property
    def measures(self) -> dict[str, Estimate]:
        """Each with its interval over scenarios. NaN is undefined, as for an empty denominator."""
        found: dict[str, Estimate] = {}
        for name, measure in self._sheet.items():
            values = self._jackknifed(measure, measure.terms.index.unique())
            estimate = jackknife(
                values[: None if measure.resampled else 1], self.seed, _LIMITS.get(measure.unit)
            )
            if measure.needs and not found[measure.needs].excludes_zero:
                estimate = NOTHING
            found[name] = estimate
        return found

    def trials(self) -> pd.DataFrame:
        """A row for each question asked: its text, any reasoning, the scores and the choice."""
        rows = zip(self.items, self.data["scores"].values, self.data["trace"].values, strict=True)
        trials = [Trial(q, scores[: len(q.options)].tolist(), str(t)) for q, scores, t in rows]
        return tabulate(trials).reset_index()

    def by(self, key: str) -> Breakdown[Self]:
        """By something that whole scenarios share, since a measure needs all of their questions."""
        if len(set(zip(self.groups, meta_values(self.items, key), strict=True))) > len(
            set(self.groups)
        ):
            raise TomlensError(f"{key!r} varies within a scenario. Group .trials() by it instead.")
        return super().by(key)

    def plot(self) -> Figure:
        title = Title(self._test.title, [*self.headline(), *self.notes])
        if self.reasoning is None:
            return forest({"": self._rows()}, title)
        return forest(
            {"reasoning off": self._rows(), "reasoning on": self.reasoning._rows()}, title
        )

    @classmethod
    def plot_together(cls, results: Mapping[str, Self]) -> Figure:
        heading = ", ".join(dict.fromkeys(result._test.title for result in results.values()))
        series = {}
        for name, result in results.items():
            series[name] = result._rows()
            series |= {f"{name}, {REASONING}": part._rows() for part in result.parts.values()}
        return forest(series, Title(heading, shared_notes(results)))

    @property
    def _test(self) -> Any:
        return TESTS[self.record["arguments"]["test"]]

    @cached_property
    def _sheet(self) -> dict[str, Measure]:
        return {m.name: m for m in self._test.measure(self.trials().set_index("group"))}

    def _jackknifed(self, measure: Measure, groups: pd.Index) -> np.ndarray:
        """The measure as it is, and then with each of these scenarios left out."""
        weights = leave_outs(len(groups), self.seed)
        sums = measure.terms.groupby(level=0).sum().reindex(groups, fill_value=0)
        with np.errstate(divide="ignore", invalid="ignore"):
            values = measure.formula({str(c): weights @ sums[c].to_numpy() for c in sums})
        return np.where(np.isfinite(values), values, np.nan)

    def _change(self, off: Measure, on: Measure) -> Estimate:
        groups = off.terms.index.append(on.terms.index).unique()
        change = self._jackknifed(on, groups) - self._jackknifed(off, groups)
        low, high = _LIMITS.get(off.unit, (0, 0))
        return jackknife(change, self.seed, (low - high, high - low) if high else None)

    def _rows(self) -> pd.DataFrame:
        rows = [
            (m.section, m.unit, name, *self.measures[name], m.chance, len(m.terms))
            for name, m in self._sheet.items()
        ]
        columns = ["section", "unit", "name", "value", "low", "high", "chance", "count"]
        return pd.DataFrame(rows, columns=columns)

    def _table(self) -> pd.DataFrame:
        table = self._rows().rename(columns={"name": "measure"})
        if (on := self.reasoning) is None:
            return table
        values = [on.measures.get(name, NOTHING) for name in self._sheet]
        changes = [
            self._change(measure, on._sheet[name])
            if measure.resampled and not np.isnan(self.measures[name].value + value.value)
            else NOTHING
            for (name, measure), value in zip(self._sheet.items(), values, strict=True)
        ]
        for name, estimates in ((REASONING, values), ("change", changes)):
            table[[name, f"{name}_low", f"{name}_high"]] = np.array(estimates)
        counts = [len(on._sheet[name].terms) if name in on._sheet else 0 for name in self._sheet]
        return table.assign(reasoning_count=counts)

    def _shown(self) -> pd.DataFrame:
        table = self._table()
        shown = table[["measure", "count", "chance"]].copy()
        for name, low in {
            "value": "low",
            REASONING: f"{REASONING}_low",
            "change": "change_low",
        }.items():
            if name in table:
                found = table[[name, low, low.replace("low", "high")]].to_numpy()
                shown[name] = ["undefined" if np.isnan(e[0]) else f"{Estimate(*e)}" for e in found]
        return shown.join(table.filter(["reasoning_count"]))

    def headline(self) -> list[str]:
        budget = self.record["arguments"]["reasoning"]
        both = f", with reasoning off and on ({budget} tokens)" if self.reasoning else ""
        scenarios = counted(len(set(self.groups)), "scenario")
        return [f"{self.record['model']}: {self.record['arguments']['test']}, {scenarios}{both}"]
