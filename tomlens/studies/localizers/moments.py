"""Each unit's mean and variance, which can be summed over batches, and the t-tests on them.

A localizer (`selecting.py`) selects the units of a model, such as neurons, that respond differently
to two kinds of text. A unit's *response* to a text, or *item*, is the absolute value of its
activation. `Moments` keeps only what the tests need, so the responses need not stay in memory. It
also tracks the texts' lengths, so that a unit's trend with length can be taken out.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
from jaxtyping import Float
from scipy.special import stdtr

Units = Float[np.ndarray, " unit"]
# Responses are processed in blocks of this many numbers, which fit in the CPU's cache.
_BLOCK = 2**17


@dataclass(frozen=True)
class Moments:
    """What a t-test needs to know of each unit's responses. `+` joins those of two sets of items.

    Attributes:
        count: The number of items.
        squares: The sum of squared deviations from `mean`.
        length: The items' mean length in tokens.
        length_squares: The sum of the lengths' squared deviations.
        cross: The sum of the products of a unit's deviations with those of the lengths.
    """

    count: int
    mean: Units
    squares: Units
    length: float
    length_squares: float
    cross: Units

    @classmethod
    def of(
        cls,
        values: Float[np.ndarray, "item unit"],
        lengths: Float[np.ndarray, " item"] | None = None,
        less: Float[np.ndarray, "item unit"] | None = None,
    ) -> Self:
        """The moments of `abs(values)` or, if `less` is given, of `abs(values) - abs(less)`.

        They are computed in float64.
        """
        count, units = values.shape
        sizes = np.zeros(count) if lengths is None else np.asarray(lengths, float)
        spread, (mean, squares, cross) = sizes - sizes.mean(), np.zeros((3, units))
        step = max(1, _BLOCK // count)
        for start in range(0, units, step):
            part = slice(start, start + step)
            block = np.abs(values[:, part], dtype=float)
            if less is not None:
                block -= np.abs(less[:, part], dtype=float)
            # The first item is subtracted, so that a constant unit has a variance of exactly zero.
            first = block[0].copy()
            block -= first
            shift = block.mean(0)
            block -= shift
            mean[part], squares[part] = first + shift, np.einsum("iu,iu->u", block, block)
            if lengths is not None:
                cross[part] = spread @ block
        return cls(count, mean, squares, sizes.mean(), spread @ spread, cross)

    def __add__(self, other: "Moments") -> "Moments":
        count = self.count + other.count
        share, weight = other.count / count, self.count * other.count / count
        gap, longer = other.mean - self.mean, other.length - self.length
        return Moments(
            count,
            self.mean + share * gap,
            self.squares + other.squares + weight * gap**2,
            self.length + share * longer,
            self.length_squares + other.length_squares + weight * longer**2,
            self.cross + other.cross + weight * gap * longer,
        )

    @property
    def slope(self) -> Units:
        """The slope of each unit's regression on length. It is 0 if all lengths are equal."""
        return self.cross / (self.length_squares or np.inf)

    def without(self, slope: Units) -> "Moments":
        """The moments after slope × length is subtracted from each response."""
        squares = self.squares - 2 * slope * self.cross + slope**2 * self.length_squares
        mean, cross = self.mean - slope * self.length, self.cross - slope * self.length_squares
        return Moments(self.count, mean, squares.clip(0), self.length, self.length_squares, cross)

    @property
    def error(self) -> Units:
        """The squared standard error of the mean."""
        return self.squares / (self.count - 1 or np.nan) / self.count


class TTest(NamedTuple):
    """Each unit's t statistic, two-sided p-value and degrees of freedom."""

    t: Units
    p: Units
    df: Units


def welch(x: Moments, y: Moments) -> TTest:
    """Welch's t-test of each unit, which allows unequal variances."""
    a, b = x.error, y.error
    with np.errstate(divide="ignore", invalid="ignore"):
        df = (a + b) ** 2 / (a**2 / (x.count - 1) + b**2 / (y.count - 1))
        return _two_sided((x.mean - y.mean) / np.sqrt(a + b), df)


def paired(differences: Moments) -> TTest:
    """The paired t-test of each unit, from the moments of its differences."""
    with np.errstate(divide="ignore", invalid="ignore"):
        t = differences.mean / np.sqrt(differences.error)
    return _two_sided(t, np.full(len(t), differences.count - 1.0))


def _two_sided(t: Units, df: Units) -> TTest:
    """Add the p-values. A unit whose t is undefined, as a constant one, gets t = 0 and p = 1."""
    p = 2 * stdtr(df, -np.abs(t))
    is_defined = np.isfinite(t) & np.isfinite(p)
    return TTest(np.where(is_defined, t, 0), np.where(is_defined, p, 1), df)


def benjamini_hochberg(p: Float[np.ndarray, "*family test"]) -> Float[np.ndarray, "*family test"]:
    """Adjust p-values for the false discovery rate. The last axis is one family of tests."""
    order, tests, q = np.argsort(p, axis=-1), p.shape[-1], np.empty_like(p)
    scaled = np.take_along_axis(p, order, -1) * tests / np.arange(1, tests + 1)
    smallest = np.minimum.accumulate(scaled[..., ::-1], axis=-1)[..., ::-1]
    np.put_along_axis(q, order, smallest.clip(max=1), -1)
    return q
