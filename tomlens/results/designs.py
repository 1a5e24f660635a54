"""`effects`: the main effects and interactions of the factors of a design, as a table.

A *factor* is a key of the stimuli's `meta`, and its values are its *levels*. A *condition* is one
combination of levels. A *term* is one factor (a main effect) or several (their interaction). A
*measure* is the score that is analysed, and a *cell* is one place of a sweep, such as a head. The
statistics are in `contrasts.py`.
"""

from collections.abc import Hashable, Iterator, Sequence
from functools import reduce
from itertools import combinations, product
from numbers import Real
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from jaxtyping import Float

from tomlens.errors import TomlensError, check_choice, naming, quietly
from tomlens.results import statistics
from tomlens.results.contrasts import ConditionMeans, ContrastTest
from tomlens.results.latex import Table
from tomlens.results.sides import side_names
from tomlens.stories.items import group_labels, merge_spellings, meta_values

if TYPE_CHECKING:
    from tomlens.results.result import Result

# The measure that is a share of each condition's own gap, where the others are means.
SHARE_OF_GAP = "share"
# The measures that are analysed unless the user names one. A result with none gives its first.
_MAIN_MEASURES = ("accuracy", "gap", "margin")


class Design:
    """The factors of some stimuli. Creating it checks that every condition has enough scenarios.

    Attributes:
        levels: For each factor, its levels: numbers in rising order, or else as they first appear.
    """

    def __init__(
        self, items: Sequence[Any], factors: Sequence[str], groups: Sequence[str] | None = None
    ) -> None:
        if len(set(factors)) < len(factors):
            raise TomlensError(f"A factor is named twice in {list(factors)}. Name each once.")
        values = {key: merge_spellings(meta_values(items, key), repr(key)) for key in factors}
        self.levels = {key: _levels(key, found) for key, found in values.items()}
        scenarios: dict[tuple[Hashable, ...], set[str]] = {one: set() for one in self.conditions}
        for group, *condition in zip(groups or group_labels(items), *values.values(), strict=True):
            scenarios[tuple(condition)].add(group)
        self.check_counts({condition: len(found) for condition, found in scenarios.items()})

    @property
    def conditions(self) -> list[tuple[Hashable, ...]]:
        """Every combination of levels."""
        return list(product(*self.levels.values()))

    def check_counts(self, scenarios: dict[tuple[Hashable, ...], int]) -> None:
        """Raise if a condition has fewer than two scenarios."""
        condition, count = min(scenarios.items(), key=lambda entry: entry[1])
        if not count and condition:
            raise TomlensError(
                f"The design has an empty cell: no scenario has {self.describe(condition)}. Add "
                "stimuli for it, or leave out a factor or a level."
            )
        if count < 2:
            which = f"has {self.describe(condition)}" if condition else "was scored"
            raise TomlensError(
                f"Only one scenario {which}, so there is no telling how much scenarios differ. "
                "Add stimuli of other groups."
            )

    def describe(self, condition: tuple[Hashable, ...]) -> str:
        """A condition in words."""
        return " and ".join(f"{k} = {v!r}" for k, v in zip(self.levels, condition, strict=True))

    def terms(self) -> Iterator[tuple[str, ...]]:
        """The main effects, and then the interactions from the lowest order up."""
        for order in range(1, len(self.levels) + 1):
            yield from combinations(self.levels, order)

    def contrasts(self, term: Sequence[str]) -> dict[str, Float[np.ndarray, " condition"]]:
        """The weights of a term's contrasts, by name: each level minus the first.

        An interaction is a difference of such differences. Other factors are averaged over.
        """
        choices = []
        for key, (first, *others) in self.levels.items():
            unit = np.eye(1 + len(others))
            named = [(f"{level} − {first}", unit[n] - unit[0]) for n, level in enumerate(others, 1)]
            choices.append(named if key in term else [("", unit.mean(0))])
        contrasts = {}
        for chosen in product(*choices):
            names = [name if len(term) == 1 else f"({name})" for name, _ in chosen if name]
            weights: list[Any] = [np.ones(1), *(own for _, own in chosen)]
            contrasts[" × ".join(names)] = reduce(np.kron, weights)
        return contrasts

    def fit(self, result: "Result", measure: str) -> ConditionMeans:
        """Fit the conditions' means of a measure. With no factor, the mean is taken from chance."""
        with quietly():
            parts: Any = result.by(list(self.levels)) if self.levels else {(): result}
        chance, found = result.design_measures[measure], {}
        for condition in self.conditions:
            with naming(self.describe(condition) or measure):
                part = parts[condition[0] if len(condition) == 1 else condition]
                found[condition] = _scenario_scores(part, measure)
        self.check_counts({condition: len(names) for condition, (_, names) in found.items()})
        scores, scenarios = map(np.concatenate, zip(*found.values(), strict=True))
        numbers = np.repeat(range(len(found)), [len(names) for _, names in found.values()])
        scores = scores if self.levels else scores - (chance or 0)
        return ConditionMeans(scores, scenarios, numbers, is_share=chance is not None)


def _levels(key: str, values: list[Hashable]) -> list[Any]:
    levels: list[Any] = list(dict.fromkeys(values))
    if any(level is None or level == "" or level != level for level in levels):
        raise TomlensError(f"Some stimuli have a blank {key!r}. Give each of them a level.")
    if len(levels) < 2:
        raise TomlensError(f"The factor {key!r} is always {levels[0]!r}. It needs two levels.")
    return sorted(levels) if all(isinstance(level, Real) for level in levels) else levels


def _scenario_scores(
    result: "Result", measure: str
) -> tuple[Float[np.ndarray, "scenario cell"], np.ndarray]:
    """One score for each scenario of a result, and the names of those scenarios."""
    ratios = result.group_ratios(measure)
    is_scored = np.any([bottom != 0 for _, bottom in ratios], axis=0) | (measure == SHARE_OF_GAP)
    ratios = [statistics.Ratio(top[is_scored], bottom[is_scored]) for top, bottom in ratios]
    if measure != SHARE_OF_GAP and all(bottom.all() for _, bottom in ratios):
        scores = np.sum([top / bottom[:, None] for top, bottom in ratios], axis=0)
    else:
        # A scenario's own gap may be near zero, and an unpaired one has only one of two scores.
        scores = statistics.contributions(ratios) * is_scored.sum()
    return scores, np.unique(result.groups)[is_scored]


def choose_measures(result: "Result", measure: str | None) -> list[str]:
    """The measure that the user named, or else the result's main ones."""
    if not (known := list(result.design_measures)):
        raise TomlensError(
            f"This {type(result).__name__} has no one score for each scenario to analyse. Use the "
            "result of evaluate, patch or validate."
        )
    if reason := getattr(result, "why_untested", ""):
        raise TomlensError(reason)
    if measure is None:
        return [name for name in known if name in _MAIN_MEASURES] or known[:1]
    # The accuracies on pairs may also be asked for by the names that their tables give them.
    shown = {name: side for side, name in side_names(result.items).items()} | {"both": "accuracy"}
    measure = measure if measure in known else shown.get(str(measure), measure)
    check_choice("measure", measure, known)
    return [measure]


def effects(result: "Result", factors: Sequence[str], measure: str | None) -> Table:
    """The table of `Result.effects`."""
    measures, tables = choose_measures(result, measure), []
    if not factors:
        raise TomlensError("Name at least one factor: a key of the stimuli's meta.")
    design, cells = Design(result.items, factors, list(result.groups)), result.cell_labels()
    for name in measures:
        means = design.fit(result, name)
        for term in design.terms():
            contrasts = {key: weights[None] for key, weights in design.contrasts(term).items()}
            if len(contrasts) > 1:
                together = np.linalg.qr(np.concatenate(list(contrasts.values())).T)[0].T
                contrasts = {"any": together} | contrasts
            for contrast, weights in contrasts.items():
                shown = side_names(result.items).get(name, name)
                labels = {"measure": shown, "term": " × ".join(term), "contrast": contrast}
                columns = _columns(result, cells, name, means.test(weights), weights)
                tables.append(pd.DataFrame(dict(cells.items()) | labels | columns))
    table = pd.concat(tables, ignore_index=True)
    if len(cells.columns):
        table = table.iloc[np.lexsort((-table["effect"].abs(), table["p_value"]))]
    table = Table(table.reset_index(drop=True))
    # The effects of single neurons would all be written as 0.00.
    table.attrs["decimals"] = 4 if 0 < table["effect"].abs().max() < 0.05 else 2
    return table


def _columns(
    result: Any, cells: pd.DataFrame, measure: str, test: ContrastTest, weights: np.ndarray
) -> dict[str, Any]:
    """The numbers in the rows of one test: a row for each cell."""
    effect = test.estimate[:, 0] if len(weights) == 1 else np.full(len(test.f), np.nan)
    half = statistics.t_quantile(test.df2[0]) * test.error
    bounds = np.array([effect - half, effect + half])
    if (chance := result.design_measures[measure]) is not None:
        # An accuracy has a range of 1, and a difference of two (with chance at 0) a range of 2.
        reach = abs(weights).sum() / (2 if chance else 1)
        bounds = bounds.clip(-reach, reach)
    columns = {"effect": effect, "low": bounds[0], "high": bounds[1], "F": test.f}
    columns |= {"df1": test.df1.round(6), "df2": test.df2.round(6)}
    if not len(cells.columns):
        return columns | {"p_value": test.p_value}
    p = statistics.familywise_p(test.terms, result.seed, test.stretch)
    unit = abs(result.gap.value) if measure == SHARE_OF_GAP else 1
    is_large = np.linalg.norm(test.estimate, axis=1) * unit > result.noise_floor
    is_found = (p <= statistics.ALPHA) & is_large & ~np.asarray(cells.get("estimated", False))
    return columns | {"p_uncorrected": test.p_value, "p_value": p, "significant": is_found}
