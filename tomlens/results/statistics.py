"""Intervals and tests in which the unit is the group, since pairs of one scenario move together."""

from collections.abc import Callable, Sequence
from itertools import product
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from tomlens.stories.replies import INVALID

RESAMPLES = 2000
ALPHA = 0.05
_Z = 1.959964
# Cells resampled at a time, which bounds memory whatever the size of the sweep.
_BLOCK = 1024


class Estimate(NamedTuple):
    """A value with its 95% interval, which is NaN where one group cannot be resampled."""

    value: float
    low: float
    high: float

    @property
    def excludes_zero(self) -> bool:
        return self.low > 0 or self.high < 0

    def __format__(self, spec: str) -> str:
        spec = spec or ".2f"
        interval = "no interval" if np.isnan(self.low) else f"{self.low:{spec}}, {self.high:{spec}}"
        return f"{self.value:{spec}} [{interval}]"


NOTHING = Estimate(np.nan, np.nan, np.nan)


class Ratio(NamedTuple):
    """Sums within each group. A mean is the ratio whose denominator counts the pairs."""

    numerator: Float[np.ndarray, "group cell"]
    denominator: Float[np.ndarray, " group"]


def group_sums(
    values: Float[np.ndarray, "pair *cell"], groups: Sequence[str] | np.ndarray
) -> Float[np.ndarray, "group *cell"]:
    """Rows are in the sorted order of the groups' names, so two results' rows correspond."""
    names, index = np.unique(groups, return_inverse=True)
    sums = np.zeros((len(names), *values.shape[1:]))
    np.add.at(sums, index, values)
    return sums


def weighted(
    ratios: Sequence[Ratio], weights: Float[np.ndarray, "draw group"], cells: slice = slice(None)
) -> Float[np.ndarray, "draw cell"]:
    """The sum of the ratios when each group counts as often as `weights` says."""
    with np.errstate(divide="ignore", invalid="ignore"):
        terms = [weights @ top[:, cells] / (weights @ bottom)[:, None] for top, bottom in ratios]
        return np.sum(terms, axis=0)


def point(ratios: Sequence[Ratio]) -> Float[np.ndarray, " cell"]:
    return weighted(ratios, np.ones((1, len(ratios[0].denominator))))[0]


def resamples(groups: int, seed: int, draws: int = RESAMPLES) -> Float[np.ndarray, "draw group"]:
    """How often each group comes in each draw. One group allows none."""
    weights = np.random.default_rng(seed).multinomial(groups, [1 / groups] * groups, draws)
    return weights if groups > 1 else weights[:0]


def with_sample(groups: int, seed: int, draws: int = RESAMPLES) -> Float[np.ndarray, "draw group"]:
    """The sample itself, then its resamples."""
    return np.vstack([np.ones(groups), resamples(groups, seed, draws)])


def from_draws(values: Float[np.ndarray, " draw"], alpha: float = ALPHA) -> Estimate:
    """The first is the value. Draws in which it is undefined say nothing of its interval."""
    drawn = values[1:][~np.isnan(values[1:])]
    if np.isnan(values[0]) or not len(drawn):
        return NOTHING._replace(value=float(values[0]))
    return Estimate(float(values[0]), *np.quantile(drawn, [alpha / 2, 1 - alpha / 2]).tolist())


def bootstrap(ratios: Sequence[Ratio], seed: int) -> Float[np.ndarray, "cell bound"]:
    """Percentile intervals. All numerators and denominators see the same resampled groups."""
    groups, cells = ratios[0].numerator.shape
    if groups < 2:
        return np.full((cells, 2), np.nan)
    weights = resamples(groups, seed)
    blocks = [slice(start, start + _BLOCK) for start in range(0, cells, _BLOCK)]
    with np.errstate(invalid="ignore"):
        bounds = [
            np.quantile(weighted(ratios, weights, block), [ALPHA / 2, 1 - ALPHA / 2], axis=0)
            for block in blocks
        ]
    return np.concatenate(bounds, axis=1).T


def ratio_estimate(
    numerator: Float[np.ndarray, " pair"],
    denominator: Float[np.ndarray, " pair"],
    groups: np.ndarray,
    seed: int,
) -> Estimate:
    ratios = [Ratio(group_sums(numerator[:, None], groups), group_sums(denominator, groups))]
    return Estimate(float(point(ratios)[0]), *bootstrap(ratios, seed)[0].tolist())


def mean_estimate(values: Float[np.ndarray, " item"], groups: np.ndarray, seed: int) -> Estimate:
    return ratio_estimate(values, np.ones(len(values)), groups, seed) if len(values) else NOTHING


def share(hits: Bool[np.ndarray, " pair"], groups: np.ndarray) -> Estimate:
    """Wilson's interval, counting groups. A bootstrap would call 8 right out of 8 a certainty."""
    if not len(hits):
        return NOTHING
    value, n = float(hits.mean()), len(set(groups))
    centre = (value + _Z**2 / (2 * n)) / (1 + _Z**2 / n)
    half = _Z * (value * (1 - value) / n + _Z**2 / (4 * n**2)) ** 0.5 / (1 + _Z**2 / n)
    return Estimate(value, max(0.0, min(value, centre - half)), min(1.0, max(value, centre + half)))


def never_certain(estimate: Estimate, groups: np.ndarray) -> Estimate:
    """For a share: resampling groups that all agree gives an interval of no width."""
    is_certain = np.isclose(estimate.low, estimate.high)
    return share(np.array([estimate.value]), groups) if is_certain else estimate


def normal_estimate(value: float, error: float) -> Estimate:
    return Estimate(value, value - 1.96 * error, value + 1.96 * error)


def fold_estimate(shares: Sequence[float]) -> Estimate:
    """Folds share their training items, hence the correction of Nadeau and Bengio (2003)."""
    from scipy.special import stdtrit  # here, since opening a result needs no SciPy

    folds, value = len(shares), float(np.mean(shares))
    error = np.std(shares, ddof=1) * np.sqrt(1 / folds + 1 / (folds - 1))
    half = stdtrit(folds - 1, 1 - ALPHA / 2) * error
    return Estimate(value, max(value - half, 0), min(value + half, 1))


def best_options(scores: Float[np.ndarray, "item option"]) -> Int[np.ndarray, " item"]:
    """A tie is no answer, and so is wrong."""
    is_tied = (scores == scores.max(1, keepdims=True)).sum(1) > 1
    return np.where(is_tied, INVALID, scores.argmax(1))


def contributions(ratios: Sequence[Ratio]) -> Float[np.ndarray, "group cell"]:
    """Each group's part in the estimate, to first order, so that a noisy denominator counts."""
    parts = []
    for top, bottom in ratios:
        value = top.sum(0) / bottom.sum()
        parts.append(value / len(bottom) + (top - bottom[:, None] * value) / bottom.sum())
    return np.sum(parts, axis=0)


def familywise_p(parts: Float[np.ndarray, "group cell"], seed: int) -> Float[np.ndarray, " cell"]:
    """Two-sided sign-flip test of each cell's sum, with Westfall and Young's step-down maximum.

    The statistic is not studentised: with few groups, a t statistic's maximum over hundreds of
    cells belongs to cells with next to no effect, and hides the ones that matter.
    """
    groups, cells = parts.shape
    if 2 ** (groups - 1) <= RESAMPLES:
        flips = np.array([(1, *rest) for rest in product((1, -1), repeat=groups - 1)], dtype=float)
    else:
        flips = np.random.default_rng(seed).choice([1.0, -1.0], (RESAMPLES, groups))
        flips[0] = 1

    observed = np.abs(parts.sum(0))
    weakest_first = np.argsort(observed, kind="stable")
    p, running = np.empty(cells), np.zeros((len(flips), 1))
    for start in range(0, cells, _BLOCK):
        block = weakest_first[start : start + _BLOCK]
        flipped = np.abs(flips @ parts[:, block])
        running = np.maximum(np.maximum.accumulate(flipped, axis=1), running[:, -1:])
        p[block] = (running >= observed[block] * (1 - 1e-9)).mean(0)
    strongest_first = weakest_first[::-1]
    p[strongest_first] = np.maximum.accumulate(p[strongest_first])
    return p


def split_halves(
    estimate: Callable[[Float[np.ndarray, "2 group"]], Float[np.ndarray, "2 cell"]],
    groups: int,
    k: int,
    seed: int,
    splits: int = 200,
) -> Float[np.ndarray, " split"]:
    """For random halves of the groups, the share of their top k cells that they agree on."""
    rng, overlaps = np.random.default_rng(seed), []
    for _ in range(splits):
        half = rng.permutation(groups) < groups // 2
        values = estimate(np.array([half, ~half], dtype=float))
        # Ties are broken at random, or a grid of zeros would look perfectly stable.
        first, second = (np.lexsort((rng.random(len(row)), -row))[:k] for row in values)
        overlaps.append(len(set(first) & set(second)) / k)
    return np.array(overlaps)
