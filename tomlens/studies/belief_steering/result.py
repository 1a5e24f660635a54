"""The result of `evaluate_steering`."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from tomlens.errors import counted
from tomlens.methods.evaluation.results.answers import Answers
from tomlens.methods.probes.steering import RANDOM
from tomlens.plots.bars import interval_bars
from tomlens.plots.theme import Title
from tomlens.results.breakdown import shared_notes
from tomlens.results.statistics import (
    ALPHA,
    CHANGE_OF_SHARE,
    FEWEST_TO_FLIP,
    Estimate,
    familywise_p,
    group_sums,
    mean_estimate,
    ratio_estimate,
    t_quantile,
)
from tomlens.stories.question import FALSE_BELIEF, TRUE_BELIEF
from tomlens.studies.belief_steering.plots import draw_study

UNSTEERED = "unsteered"
MAIN, SELECT, GENERATION, NEUTRAL = "main", "select", "main, generated", "neutral text"
_RATES = (TRUE_BELIEF, FALSE_BELIEF, "invalid", f"invalid_{TRUE_BELIEF}", f"invalid_{FALSE_BELIEF}")
Settings = list[int]
# With fewer random directions that all do nothing, one more would too often do something.
_FEWEST_DRAWS = 5


class SteeringStudy(Answers):
    """Steered against unsteered and random directions. `rates` are those with no steering."""

    kind = "steering study"
    _RESERVED = (MAIN, SELECT, GENERATION, NEUTRAL)

    @property
    def tuned(self) -> dict[str, dict[str, Any]]:
        """For each variant, the `k` and `alpha` that were best on the select scenarios."""
        return {variant: dict(dose) for variant, dose in self.record["tuned"].items()}

    @property
    def tests(self) -> dict[str, Answers]:
        """The replies behind each set of rows, and those that tuned, under "select"."""
        return {MAIN: self, **self.parts}

    @cached_property
    def change(self) -> Estimate:
        """Steered less unsteered, scenario by scenario: in "both", or else in accuracy."""
        return _difference(self, self._settings(self)[self._main], [0])

    @cached_property
    def advantage(self) -> Estimate:
        """Steered less the mean of the random directions."""
        settings = self._settings(self)
        return _difference(self, settings[self._main], settings[RANDOM])

    @property
    def verdict(self) -> str:
        if self._no_verdict:
            return self._no_verdict
        settings, dose = self._settings(self), self.tuned[self._main]
        before, after = (self._rate(self._lead, settings[n]).value for n in (UNSTEERED, self._main))
        randoms = [self._rate(self._lead, draw).value for draw in settings[RANDOM]]
        facts = (
            f"{self._main} at k = {dose['k']}, alpha = {dose['alpha']:g} takes {self._lead!r} from "
            f"{before:.2f} to {after:.2f}, a change of {self.change}; "
            f"{counted(len(randoms), 'random draw')}: {min(randoms):.2f} to {max(randoms):.2f}"
        )
        if (groups := self.counted_groups) < FEWEST_TO_FLIP:
            lack = f"it takes {FEWEST_TO_FLIP} test scenarios, and there are {groups}"
            return f"Not tested: {lack}; {facts}."
        steered = settings[self._main]
        is_changed = self.change.excludes_zero and _survives_flips(self, steered, [0])
        if is_changed and self.change.value < 0:
            return f"Steering hurts: {facts}."
        if not is_changed:
            return f"Steering is not shown to help: {facts}."
        is_ahead = self.advantage.low > 0 and _survives_flips(self, steered, settings[RANDOM])
        if is_ahead and after > max(*randoms, _most_by_chance(randoms)):
            return f"Steering helps, more than random directions: {facts}."
        return f"Steering helps, but is not shown to beat random directions: {facts}."

    def dose_response(self) -> pd.DataFrame:
        """The whole grid on the test scenarios, with the range of the random draws."""
        rows = []
        for k, alpha in sorted(map(tuple, self.record["arguments"]["grid"])):
            steered, randoms = (_find(self, variant, k, alpha) for variant in (self._main, RANDOM))
            row = {"k": k, "alpha": alpha, **self._row(self, steered)}
            row |= _columns("change", _difference(self, steered, [0]))
            row |= _spread([self._rate(self._lead, draw).value for draw in randoms])
            if select := self.parts.get(SELECT):
                row["select"] = select._rate(
                    select._lead, _find(select, self._main, k, alpha)
                ).value
            rows.append(row)
        return pd.DataFrame(rows)

    def plot(self) -> Figure:
        """The dose-response grid, and each paired change with its interval."""
        title = Title("Does steering beat random directions?", [*self.headline(), *self.notes])
        return draw_study(self.dose_response(), self._table(), self.tuned[self._main], title)

    @classmethod
    def plot_together(cls, results: Mapping[str, Self]) -> Figure:
        series = {
            "change": pd.DataFrame([result.change for result in results.values()]),
            "above random": pd.DataFrame([result.advantage for result in results.values()]),
        }
        title = Title("Steering", shared_notes(results))
        return interval_bars(list(results), series, title, "", "paired difference")

    @property
    def _main(self) -> str:
        return self.record["arguments"]["variants"][0]

    def _settings(self, test: Answers) -> dict[str, Settings]:
        doses = self.tuned | {RANDOM: self.tuned[self._main]}
        found = {variant: _find(test, variant, **dose) for variant, dose in doses.items()}
        return {UNSTEERED: [0]} | {variant: at for variant, at in found.items() if at}

    def _row(self, test: Answers, settings: Settings) -> dict[str, Any]:
        score, low, high = test._rate(test._lead, settings)
        row = {"measure": test._lead, "score": score, "low": low, "high": high}
        names = [name for name in (*_RATES, "margin") if name in test._measures]
        return row | {name: test._measures[name].values[:, settings].mean() for name in names}

    def _rows(
        self,
        settings: dict[str, Settings],
        row: Callable[[Settings], dict[str, Any]],
        difference: Callable[[Settings, Settings], Estimate],
    ) -> Iterator[dict[str, Any]]:
        for name, members in settings.items():
            found = {"steering": name, **self.tuned.get(self._main if name == RANDOM else name, {})}
            found |= row(members)
            if name != UNSTEERED:
                found |= _columns("change", difference(members, [0]))
            if name == self._main:
                found |= _columns("above_random", difference(members, settings[RANDOM]))
            if name == RANDOM:
                found |= _spread([row([draw])["score"] for draw in members])
            yield found

    def _perplexity_rows(self) -> Iterator[dict[str, Any]]:
        """A change is relative: 0.1 is a perplexity 10% higher."""
        loss, tokens = self.data["loss"].values.astype(float), self.data["tokens"].values

        def ratio(values: np.ndarray) -> Estimate:
            per_token = ratio_estimate(values, tokens, np.arange(len(tokens)), self.seed)
            return Estimate(*np.exp(per_token).tolist())

        def row(settings: Settings) -> dict[str, Any]:
            score, low, high = ratio(loss[:, settings].mean(1))
            return {"measure": "perplexity", "score": score, "low": low, "high": high}

        def difference(settings: Settings, base: Settings) -> Estimate:
            return Estimate(
                *(r - 1 for r in ratio(loss[:, settings].mean(1) - loss[:, base].mean(1)))
            )

        settings = {UNSTEERED: [0], self._main: [1], RANDOM: list(range(2, loss.shape[1]))}
        return self._rows(settings, row, difference)

    @cached_property
    def _frame(self) -> pd.DataFrame:
        rows = [
            {"test": name, **row}
            for name, test in self.tests.items()
            if name != SELECT
            for row in self._rows(
                self._settings(test), partial(self._row, test), partial(_difference, test)
            )
        ]
        table = pd.DataFrame(rows + [{"test": NEUTRAL, **row} for row in self._perplexity_rows()])
        first = ["test", "steering", "k", "alpha", "measure", "score", "low", "high"]
        first += ["change", "change_low", "change_high"]
        return table[[*first, *(c for c in table if c not in first)]].astype({"k": "Int64"})

    def _table(self) -> pd.DataFrame:
        return self._frame.copy()

    def _shown(self) -> pd.DataFrame:
        table = self._table()
        changes = table[["change", "change_low", "change_high"]].to_numpy()
        table["change"] = ["" if np.isnan(c[0]) else f"{Estimate(*c):+.2f}" for c in changes]
        table["k"], table["alpha"] = (
            [f"{x:g}" if pd.notna(x) else "" for x in table[n]] for n in ("k", "alpha")
        )
        names = ["test", "steering", "k", "alpha", *_RATES[:3], "measure", "score", "change"]
        return table[[name for name in names if name in table]]

    def warnings(self) -> list[str]:
        generated = self.parts[GENERATION].warnings() if GENERATION in self.parts else []
        return [f"Unsteered: {note}" for note in dict.fromkeys([*super().warnings(), *generated])]

    def _remarks(self) -> list[str]:
        counts = self.record["questions"]
        notes = [
            f"Of all the main questions, {counts[MAIN]['select']} tuned, "
            f"{counts[MAIN]['test']} test, "
            f"and {counts[MAIN]['fit']} on the probes' fit scenarios are not asked."
        ]
        if skipped := sum(c["fit"] + c["select"] for name, c in counts.items() if name != MAIN):
            notes.append(
                f"Of the other questions, {skipped} on fit or select scenarios are not asked."
            )
        if len(self._settings(self)[RANDOM]) < _FEWEST_DRAWS:
            notes.append(
                f"To beat random directions is not tested: it takes n_random={_FEWEST_DRAWS}."
            )
        if select := self.parts.get(SELECT):
            tuned = _find(select, self._main, **self.tuned[self._main])
            if _difference(select, tuned, [0]).value <= 0:
                notes.append(f"On select, no dose of {self._main} beat the unsteered model.")
        return notes + super()._remarks()

    def headline(self) -> list[str]:
        return [str(self.record["model"]), self.verdict]


def _find(test: Answers, variant: str, k: int, alpha: float) -> Settings:
    variants, ks, alphas = (test.data[name].values for name in ("variant", "k", "alpha"))
    return np.flatnonzero((variants == variant) & (ks == k) & (alphas == alpha)).tolist()


def _paired(test: Answers, settings: Settings, base: Settings) -> tuple[np.ndarray, np.ndarray]:
    values, groups, _ = test._measures[test._lead]
    return values[:, settings].mean(1) - values[:, base].mean(1), groups


def _difference(test: Answers, settings: Settings, base: Settings) -> Estimate:
    return mean_estimate(*_paired(test, settings, base), test.seed, CHANGE_OF_SHARE)


def _survives_flips(test: Answers, settings: Settings, base: Settings) -> bool:
    differences, groups = _paired(test, settings, base)
    return familywise_p(group_sums(differences[:, None], groups), test.seed)[0] <= ALPHA


def _most_by_chance(randoms: list[float]) -> float:
    """The score that one more random direction would pass one time in twenty."""
    if (n := len(randoms)) < _FEWEST_DRAWS:
        return np.inf
    spread = np.std(randoms, ddof=1) * np.sqrt(1 + 1 / n)
    return float(np.mean(randoms) + t_quantile(n - 1, 2 * ALPHA) * spread)


def _columns(name: str, estimate: Estimate) -> dict[str, float]:
    return dict(zip((name, f"{name}_low", f"{name}_high"), estimate, strict=True))


def _spread(scores: list[float]) -> dict[str, float]:
    return {"random_least": min(scores), "random_most": max(scores)}
