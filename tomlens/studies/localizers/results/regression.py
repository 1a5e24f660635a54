"""Correlations and least squares, with which `across_models.py` compares language models' scores.

A *design* is a regression's matrix of predictors, with a row for each observation. A *term* is one
of its columns.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float

from tomlens.results.statistics import NOTHING, Estimate

Design = Float[np.ndarray, "row column"]
Values = Float[np.ndarray, " row"]


class Correlation(NamedTuple):
    """Pearson's r with Fisher's interval, and its two-sided p."""

    r: Estimate
    p: float


def correlation_test(r: float, n: int, held: int = 0) -> Correlation:
    """The interval and p-value of r on n points, after `held` variables were partialled out."""
    from scipy.special import ndtri, stdtr

    if (df := n - 2 - held) < 1 or np.isnan(r):
        return Correlation(NOTHING, np.nan)
    with np.errstate(divide="ignore"):
        t = r * np.sqrt(df / np.float64(1 - r**2))
        z, half = np.arctanh(r), ndtri(0.975) / np.sqrt(df - 1)
    low, high = np.tanh([z - half, z + half]) if df > 1 else (-1, 1)
    return Correlation(Estimate(r, float(low), float(high)), float(2 * stdtr(df, -abs(t))))


def correlate(x: Values, y: Values, held: Sequence[Values] = ()) -> Correlation:
    """The correlation of x and y, after the variables in `held` are partialled out."""
    design = np.column_stack([np.ones(len(x)), *held])
    a, b = (values - design @ fit(design, values) for values in (x, y))
    size = np.linalg.norm(a) * np.linalg.norm(b)
    r = np.clip(a @ b / size, -1, 1) if min(a @ a, b @ b) > 1e-20 else np.nan
    return correlation_test(float(r), len(x), rank(design) - 1)


def design_matrix(table: pd.DataFrame, factors: Sequence[str]) -> Design:
    """A design with an intercept, and an indicator for each level of a factor but its first."""
    levels = pd.get_dummies(table[list(factors)].astype(str), drop_first=True)
    return np.column_stack([np.ones(len(table)), levels.to_numpy(float)])


def rank(design: Design) -> int:
    """The number of linearly independent columns."""
    return int(np.linalg.matrix_rank(design))


def fit(design: Design, y: Values) -> Float[np.ndarray, " column"]:
    """The least-squares coefficients."""
    return np.linalg.lstsq(design, y, rcond=None)[0]


def leave_one_out(design: Design, y: Values) -> Values:
    """Each row's residual under a fit without that row. NaN if a term needs that row."""
    hat = design @ np.linalg.pinv(design)
    free = 1 - hat.diagonal()
    return (y - hat @ y) / np.where(free > 1e-9, free, np.nan)


def leave_groups_out(design: Design, y: Values, groups: np.ndarray) -> Values:
    """Each row's residual under a fit without its group. NaN if a term needs that group."""
    residuals, whole = np.full(len(y), np.nan), rank(design)
    for group in np.unique(groups):
        held = groups == group
        if rank(design[~held]) == whole:
            residuals[held] = y[held] - design[held] @ fit(design[~held], y[~held])
    return residuals
