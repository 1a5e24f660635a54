"""`SteeringStudy`, the result of `evaluate_steering`: does steering along probes improve answers?

Steering adds a probe's direction to k attention heads at a strength alpha, and a *variant* says
which probe and which direction. The probes split the scenarios into three: they were fitted on
"fit", k and alpha are tuned on "select", and results come from "test". Here a *test* is also the
answers to one set of questions. It holds them under several *settings*: unsteered, a variant at
some k and alpha, or one *draw* of random directions on the same heads.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from tomlens.errors import counted
from tomlens.methods.evaluation.results.answers import Answers, AnswersArguments
from tomlens.methods.probes.steering import RANDOM
from tomlens.plots.bars import interval_bars
from tomlens.plots.theme import Title
from tomlens.results.breakdown import shared_notes
from tomlens.results.record import Record
from tomlens.results.statistics import (
    ALPHA,
    CHANGE_OF_SHARE,
    MIN_GROUPS_TO_FLIP,
    Estimate,
    familywise_p,
    group_sums,
    mean_estimate,
    ratio_estimate,
    t_quantile,
)
from tomlens.stories.question import FALSE_BELIEF, TRUE_BELIEF
from tomlens.stories.statement import Label
from tomlens.studies.belief_steering.plots import draw_study

UNSTEERED = "unsteered"
# The names of the study's own tests, which a set of the user's questions cannot have.
OWN_TESTS = MAIN, SELECT, GENERATION, NEUTRAL = "main", "select", "main, generated", "neutral text"
_RATES = (TRUE_BELIEF, FALSE_BELIEF, "invalid", f"invalid_{TRUE_BELIEF}", f"invalid_{FALSE_BELIEF}")
# Indices along the `setting` axis of a test. Setting 0 is the unsteered model.
Settings = list[int]
# Fewer random directions than this say too little about what one more could do.
MIN_RANDOM_DRAWS = 5


class SteeringStudyArguments(AnswersArguments):
    """The stored arguments of `evaluate_steering`. `grid` lists each [k, alpha] that was tried."""

    grid: list[list[Any]]
    variants: list[str]
    n_random: int
    toward: Label | None


class SteeringStudyRecord(Record[SteeringStudyArguments]):
    """How a steering study was made.

    Attributes:
        tuned: The "k" and "alpha" that were chosen for each variant.
        probes: The "stimuli_hash" and the "arguments" of the probes.
        questions: For each set of questions, how many fell into each of the probes' splits.
    """

    tuned: dict[str, dict[str, Any]]
    probes: dict[str, Any]
    questions: dict[str, dict[str, int]]


class SteeringStudy(Answers):
    """A model's answers under steering, beside those unsteered and under random directions.

    A dose is a number of heads `k` with a strength `alpha`. The main variant is the first that was
    given. Twins are the true-belief and the false-belief question of one scenario. Scores are the
    share of twins with "both" right, or accuracy if there are no twins. The inherited `rates` are
    those of the unsteered model.
    """

    kind = "steering study"
    record: SteeringStudyRecord  # type: ignore[assignment]  # it only adds to that of `Answers`

    @property
    def tuned(self) -> dict[str, dict[str, Any]]:
        """For each variant, the `k` and `alpha` that were best on the select scenarios."""
        return {variant: dict(dose) for variant, dose in self.record["tuned"].items()}

    @property
    def tests(self) -> dict[str, Answers]:
        """The answers to each set of questions, by name. "select" has those used for tuning."""
        return {MAIN: self, **self.parts}

    @cached_property
    def change(self) -> Estimate:
        """The steered score minus the unsteered one, paired by scenario."""
        return _difference(self, self._settings(self)[self._main], [0])

    @cached_property
    def advantage(self) -> Estimate:
        """The steered score minus the mean score of the random directions, paired by scenario."""
        settings = self._settings(self)
        return _difference(self, settings[self._main], settings[RANDOM])

    @property
    def verdict(self) -> str:
        """A sentence on whether steering helps, and whether more than random directions do."""
        if self._no_verdict:
            return self._no_verdict
        settings, dose = self._settings(self), self.tuned[self._main]
        before, after = (_score(self, settings[n]).value for n in (UNSTEERED, self._main))
        randoms = [_score(self, draw).value for draw in settings[RANDOM]]
        facts = (
            f"{self._main} at k = {dose['k']}, alpha = {dose['alpha']:g} takes "
            f"{self.main_measure!r} from {before:.2f} to {after:.2f}, a change of {self.change}; "
            f"{counted(len(randoms), 'random draw')}: {min(randoms):.2f} to {max(randoms):.2f}"
        )
        if (groups := self.counted_groups) < MIN_GROUPS_TO_FLIP:
            lack = f"it takes {MIN_GROUPS_TO_FLIP} test scenarios, and there are {groups}"
            return f"Not tested: {lack}; {facts}."
        steered = settings[self._main]
        is_changed = self.change.excludes_zero and _passes_flip_test(self, steered, [0])
        if is_changed and self.change.value < 0:
            return f"Steering hurts: {facts}."
        if not is_changed:
            return f"Steering is not shown to help: {facts}."
        is_ahead = self.advantage.low > 0 and _passes_flip_test(self, steered, settings[RANDOM])
        if is_ahead and after > max(*randoms, _random_ceiling(randoms)):
            return f"Steering helps, more than random directions: {facts}."
        return f"Steering helps, but is not shown to beat random directions: {facts}."

    def dose_response(self) -> pd.DataFrame:
        """A table of the test score at every k and alpha, with the range of the random draws."""
        rows = []
        for k, alpha in sorted(map(tuple, self.record["arguments"]["grid"])):
            steered, randoms = (_settings_of(self, name, k, alpha) for name in (self._main, RANDOM))
            row = {"k": k, "alpha": alpha, **self._row(self, steered)}
            row |= _columns("change", _difference(self, steered, [0]))
            row |= _spread([_score(self, draw).value for draw in randoms])
            if select := self.parts.get(SELECT):
                row["select"] = _score(select, _settings_of(select, self._main, k, alpha)).value
            rows.append(row)
        return pd.DataFrame(rows)

    def plot(self) -> Figure:
        """A figure of the score at every dose, and of each paired change with its interval."""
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
        """The settings of a test that are reported: unsteered, each tuned variant, and random."""
        doses = self.tuned | {RANDOM: self.tuned[self._main]}
        found = {variant: _settings_of(test, variant, **dose) for variant, dose in doses.items()}
        return {UNSTEERED: [0]} | {variant: at for variant, at in found.items() if at}

    def _row(self, test: Answers, settings: Settings) -> dict[str, Any]:
        """The score and the other rates of a test, averaged over these settings."""
        score, low, high = _score(test, settings)
        row = {"measure": test.main_measure, "score": score, "low": low, "high": high}
        names = [name for name in (*_RATES, "margin") if name in test.measures]
        return row | {name: test.measures[name].values[:, settings].mean() for name in names}

    def _rows(
        self,
        settings: dict[str, Settings],
        row: Callable[[Settings], dict[str, Any]],
        difference: Callable[[Settings, Settings], Estimate],
    ) -> Iterator[dict[str, Any]]:
        """The table's rows for one test, given how to score settings and how to compare them."""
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
        """The rows for neutral text. A change is relative: 0.1 is a perplexity 10% higher."""
        loss, tokens = self.data["loss"].values.astype(float), self.data["tokens"].values

        def ratio(values: np.ndarray) -> Estimate:
            per_token = ratio_estimate(values, tokens, np.arange(len(tokens)), self.seed)
            return Estimate(*np.exp(per_token).tolist())

        def row(settings: Settings) -> dict[str, Any]:
            score, low, high = ratio(loss[:, settings].mean(1))
            return {"measure": "perplexity", "score": score, "low": low, "high": high}

        def difference(settings: Settings, base: Settings) -> Estimate:
            factor = ratio(loss[:, settings].mean(1) - loss[:, base].mean(1))
            return Estimate(*(value - 1 for value in factor))

        settings = {UNSTEERED: [0], self._main: [1], RANDOM: list(range(2, loss.shape[1]))}
        return self._rows(settings, row, difference)

    @cached_property
    def _frame(self) -> pd.DataFrame:
        rows = []
        for name, test in self.tests.items():
            if name != SELECT:
                row, difference = partial(self._row, test), partial(_difference, test)
                found = self._rows(self._settings(test), row, difference)
                rows += [{"test": name, **one} for one in found]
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
        for name in ("k", "alpha"):
            table[name] = [f"{value:g}" if pd.notna(value) else "" for value in table[name]]
        names = ["test", "steering", "k", "alpha", *_RATES[:3], "measure", "score", "change"]
        return table[[name for name in names if name in table]]

    def warnings(self) -> list[str]:
        generated = self.parts[GENERATION].warnings() if GENERATION in self.parts else []
        return [f"Unsteered: {note}" for note in dict.fromkeys([*super().warnings(), *generated])]

    def _remarks(self) -> list[str]:
        counts, main = self.record["questions"], self.record["questions"][MAIN]
        notes = [
            f"Of all the main questions, {main['select']} tuned, {main['test']} test, "
            f"and {main['fit']} on the probes' fit scenarios are not asked."
        ]
        if skipped := sum(c["fit"] + c["select"] for name, c in counts.items() if name != MAIN):
            notes.append(
                f"Of the other questions, {skipped} on fit or select scenarios are not asked."
            )
        if len(self._settings(self)[RANDOM]) < MIN_RANDOM_DRAWS:
            notes.append(
                f"To beat random directions is not tested: it takes n_random={MIN_RANDOM_DRAWS}."
            )
        if select := self.parts.get(SELECT):
            tuned = _settings_of(select, self._main, **self.tuned[self._main])
            if _difference(select, tuned, [0]).value <= 0:
                notes.append(f"On select, no dose of {self._main} beat the unsteered model.")
        return notes + super()._remarks()

    def headline(self) -> list[str]:
        return [str(self.record["model"]), self.verdict]


def _settings_of(test: Answers, variant: str, k: int, alpha: float) -> Settings:
    """The settings of a test that have this variant and dose: one, or one for each random draw."""
    variants, ks, alphas = (test.data[name].values for name in ("variant", "k", "alpha"))
    return np.flatnonzero((variants == variant) & (ks == k) & (alphas == alpha)).tolist()


def _score(test: Answers, settings: Settings | int) -> Estimate:
    return test.rate(test.main_measure, settings)


def _paired(test: Answers, settings: Settings, base: Settings) -> tuple[np.ndarray, np.ndarray]:
    """Each item's score in these settings minus that in the base settings, and its scenario."""
    values, groups, _ = test.measures[test.main_measure]
    return values[:, settings].mean(1) - values[:, base].mean(1), groups


def _difference(test: Answers, settings: Settings, base: Settings) -> Estimate:
    return mean_estimate(*_paired(test, settings, base), test.seed, CHANGE_OF_SHARE)


def _passes_flip_test(test: Answers, settings: Settings, base: Settings) -> bool:
    """Whether the paired difference is significant when the scenarios' signs are flipped."""
    differences, groups = _paired(test, settings, base)
    return familywise_p(group_sums(differences[:, None], groups), test.seed)[0] <= ALPHA


def _random_ceiling(randoms: list[float]) -> float:
    """The score that one more random direction would exceed one time in twenty."""
    if (n := len(randoms)) < MIN_RANDOM_DRAWS:
        return np.inf
    spread = np.std(randoms, ddof=1) * np.sqrt(1 + 1 / n)
    return float(np.mean(randoms) + t_quantile(n - 1, 2 * ALPHA) * spread)


def _columns(name: str, estimate: Estimate) -> dict[str, float]:
    return dict(zip((name, f"{name}_low", f"{name}_high"), estimate, strict=True))


def _spread(scores: list[float]) -> dict[str, float]:
    return {"random_least": min(scores), "random_most": max(scores)}
