"""Checks of how far the ranking of a patching sweep's strongest cells can be trusted.

A *cell* is one place that was patched: a layer, and perhaps a head and a position. A *group* is the
pairs of prompts that share a story. The argument `ratios` holds every cell's effect as sums that
are kept apart by group (`statistics.Ratio`), so the cells can be ranked again on any subset or
resample of the groups. `top`, `stability` and `agreement` of `Grid` (`grid.py`) call these
functions.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from jaxtyping import Float, Int

from tomlens.results import statistics
from tomlens.results.statistics import Estimate, Ratio

# The folds of `held_out`, and the number of random splits in `split_half_overlap`.
_FOLDS, _SPLITS = 10, 200


class Stability(NamedTuple):
    """How well random halves of the groups agree on the top cells.

    Attributes:
        overlap: The mean share of their top `k` cells that two halves have in common.
        chance: The overlap that two random rankings would have.
    """

    overlap: float
    chance: float
    k: int


class Agreement(NamedTuple):
    """How well two sweeps agree on the top cells.

    Attributes:
        overlap: The share of their top `k` cells that they have in common.
        chance: The overlap that two random rankings would have.
        correlation: Pearson's correlation of their raw effects, over all cells.
    """

    overlap: Estimate
    chance: float
    correlation: float
    k: int


def top_cells(
    ratios: Sequence[Ratio], weights: Float[np.ndarray, "draw group"], k: int
) -> Int[np.ndarray, "draw k"]:
    """The indices of the k cells of largest effect, for each row of `weights`.

    A row says how many times each group counts.
    """
    found = [largest(statistics.weighted(ratios, row[None])[0], k) for row in weights]
    return np.array(found, dtype=int).reshape(len(weights), k)


def largest(
    values: Float[np.ndarray, " cell"], k: int, rng: np.random.Generator | None = None
) -> Int[np.ndarray, " k"]:
    """The indices of the k largest values, largest first. Ties are in order, or with `rng` random.

    Only the candidates are sorted, since a sweep may have 100,000 cells.
    """
    candidates = np.flatnonzero(~(-values > np.partition(-values, k - 1)[k - 1]))
    ties = candidates if rng is None else rng.random(len(candidates))
    return candidates[np.lexsort((ties, -values[candidates]))[:k]]


def held_out(ratios: Sequence[Ratio], k: int) -> Float[np.ndarray, " k"]:
    """The effect of the best, second best, ... k-th best cell, by cross-validation.

    The groups are dealt into up to ten folds, and each fold is scored on the cells that the other
    folds rank highest. So no effect is inflated by the luck that got its cell chosen.
    """
    if (groups := len(ratios[0].denominator)) < 2:
        return np.full(k, np.nan)
    folds = np.arange(groups) % _FOLDS
    chosen = top_cells(ratios, (folds != np.unique(folds)[:, None]).astype(float), k)[folds]
    tested = [Ratio(np.take_along_axis(top, chosen, 1), bottom) for top, bottom in ratios]
    return statistics.point(tested)


def split_half_overlap(ratios: Sequence[Ratio], k: int, seed: int) -> float:
    """The mean share of their top k cells on which two random halves of the groups agree."""
    rng, groups, overlaps = np.random.default_rng(seed), len(ratios[0].denominator), []
    for _ in range(_SPLITS):
        half = rng.permutation(groups) < groups // 2
        values = statistics.weighted(ratios, np.array([half, ~half], dtype=float))
        # Ties are broken at random, or a grid of zeros would look perfectly stable.
        first, second = (largest(row, k, rng) for row in values)
        overlaps.append(len(set(first) & set(second)) / k)
    return float(np.mean(overlaps))


def overlap_estimate(overlaps: Float[np.ndarray, " draw"], groups: int) -> Estimate:
    """The overlap of two rankings, with its interval.

    `overlaps` begins with the overlap on the whole sample. The rest are those on bootstrap
    resamples of the groups, of which there are `groups`.
    """
    # Noise in the rankings lowers their overlap, and resampling lowers it again. So the interval
    # reaches as far above the value as the draws fall below it.
    value, low, high = statistics.from_draws(overlaps)
    half = np.max([value - low, high - value])
    wide = statistics.within(Estimate(value, value - half, value + half), groups, statistics.SHARE)
    bounds = np.minimum(low, wide.low), np.clip(value + half, wide.high, 1)
    return Estimate(value, *map(float, bounds))
