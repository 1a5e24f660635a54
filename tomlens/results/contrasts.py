"""The statistics of a factorial design: contrasts between its conditions, with scenarios as units.

A *condition* is one combination of the factors' levels, and a *contrast* is a weighted sum of the
conditions' means. A scenario gives one score in each condition that it has. A *cell* is one of many
quantities that are analysed at once, such as the effect of patching each head.

The means are fitted by generalised least squares with a random intercept for each scenario, so a
scenario that lacks some conditions does not pass its own level on to the others. Errors are
cluster-robust, with the small-sample correction and degrees of freedom of Bell and McCaffrey
(2002). On a balanced design all this equals the classical analysis of variance, whether the factors
vary within scenarios, between them, or both.

Scores are held as [scenario, slot, cell], where a scenario's slots are its conditions, then zeros.
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float, Int

from tomlens.results.statistics import ALPHA, FLOAT32_NOISE

# Rounds of fitting the means, each with the correlation that the last one's residuals show.
_ROUNDS = 4
_MAX_CORRELATION = 0.9999


class ContrastTest(NamedTuple):
    """The estimates of some contrasts, and the F test that all of them are zero.

    Attributes:
        error: The standard error of a contrast; for several, their root mean square.
        terms: Each scenario's term of `estimate`, as measured from the fit without these contrasts.
            Where they are zero, a term is as likely to be negative as positive.
        stretch: How much more the estimate varies than a sum of these terms with random signs.
    """

    estimate: Float[np.ndarray, "cell contrast"]
    error: Float[np.ndarray, " cell"]
    f: Float[np.ndarray, " cell"]
    df1: Float[np.ndarray, " cell"]
    df2: Float[np.ndarray, " cell"]
    terms: Float[np.ndarray, "scenario cell contrast"]
    stretch: float

    @property
    def p_value(self) -> Float[np.ndarray, " cell"]:
        """The p value of each cell by itself."""
        from scipy.special import fdtrc

        return fdtrc(self.df1, self.df2, self.f)


class ConditionMeans:
    """The fit of a mean to each condition. Each condition needs at least two scenarios."""

    def __init__(
        self,
        scores: Float[np.ndarray, "row cell"],
        scenarios: np.ndarray,
        conditions: Int[np.ndarray, " row"],
        is_share: bool,
    ) -> None:
        """Each row is one scenario in one condition. With `is_share`, the scores are accuracies."""
        places = np.unique(scenarios, return_inverse=True)[1]
        slots = pd.Series(places).groupby(places).cumcount().to_numpy()
        shape = places.max() + 1, slots.max() + 1
        design, padded = np.zeros((*shape, conditions.max() + 1)), np.zeros((*shape, len(scores.T)))
        design[places, slots, conditions], padded[places, slots] = 1, scores
        self.fewest_scenarios = int(np.bincount(conditions).min())
        present, correlation = design.sum(-1, keepdims=True), 0.0
        sizes = present.sum(1, keepdims=True)

        def centred(values: np.ndarray, share: float | np.ndarray = 1) -> np.ndarray:
            """Subtract this share of each scenario's mean."""
            return values - share * present * values.sum(1, keepdims=True) / sizes

        # The correlation changes the fit only where scenarios differ in how they are observed.
        is_complete = shape[1] in (1, design.shape[-1]) and present.all()
        for _ in range(1 if is_complete else _ROUNDS):
            # This makes the scores of one scenario uncorrelated, so that least squares applies.
            share = 1 - np.sqrt((1 - correlation) / (1 - correlation + sizes * correlation))
            self._design, whitened = centred(design, share), centred(padded, share)
            self._inverse = np.linalg.inv(_sum_products(self._design, self._design))
            self._means = self._inverse @ _sum_products(self._design, whitened)
            residuals = padded - design @ self._means
            within = (centred(residuals) ** 2).sum() / max(1, (sizes - 1).sum())
            total = (residuals**2).sum() / len(scores)
            correlation = np.clip(1 - within / total, 0, _MAX_CORRELATION) if total else 0.0

        self._residuals, self._is_share = whitened - self._design @ self._means, is_share
        self._basis = self._design @ np.linalg.cholesky(self._inverse)
        # A fit lies closer to each scenario than the truth does. This factor undoes that.
        values, vectors = np.linalg.eigh(np.eye(shape[1]) - self._basis @ _transposed(self._basis))
        self._inflation = vectors / np.sqrt(values.clip(1e-12))[:, None] @ _transposed(vectors)

    def test(self, contrasts: Float[np.ndarray, "contrast condition"]) -> ContrastTest:
        """Estimate these contrasts, and test them together. Several must be orthonormal."""
        weights = self._design @ self._inverse @ contrasts.T
        estimate, count = (contrasts @ self._means).T, len(contrasts)
        # The covariance of the estimates, and what the errors would be, for scores of variance 1.
        expected, inflated = _sum_products(weights, weights), self._inflation @ weights
        own, fitted = _transposed(inflated) @ inflated, _transposed(inflated) @ self._basis
        squares = (own**2).sum() - 2 * (own * (fitted @ _transposed(fitted))).sum()
        squares += (_sum_products(fitted, fitted) ** 2).sum()
        df1, df2 = np.trace(expected) ** 2 / np.array([(expected**2).sum(), squares])

        errors = _transposed(self._residuals) @ inflated
        covariance = np.einsum("sci,scj->cij", errors, errors)
        error = np.sqrt(np.trace(covariance, axis1=1, axis2=2) / count)
        # Where no scenario's accuracy differs from the rest, allow for one that would have.
        least = np.sqrt((weights**2).sum(-1).max() / count) if self._is_share else FLOAT32_NOISE
        epsilon = _sphericity(covariance, expected, df1, df2)
        error = np.where(error < FLOAT32_NOISE, least, error)

        explained = weights @ np.linalg.solve(expected, estimate.T)
        terms = _transposed(self._residuals + explained) @ weights
        # The fit of the other contrasts absorbs a part of each term's variance.
        tested = weights @ np.linalg.inv(np.linalg.cholesky(expected)).T
        absorbed = ((_transposed(weights) @ self._basis) ** 2).sum()
        absorbed -= ((_transposed(weights) @ tested) ** 2).sum()
        stretch = float(1 - absorbed / np.trace(expected)) ** -0.5
        f = (estimate**2).mean(1) / error**2
        return ContrastTest(estimate, error, f, df1 * epsilon, df2 * epsilon, terms, stretch)


def _sphericity(
    covariance: Float[np.ndarray, "cell contrast contrast"],
    expected: Float[np.ndarray, "contrast contrast"],
    df1: float,
    df2: float,
) -> Float[np.ndarray, " cell"]:
    """The factor on an F test's degrees of freedom, for contrasts that vary unequally.

    It is Greenhouse and Geisser's where Mauchly's test finds them unequal, and otherwise 1.
    """
    from scipy.special import chdtri

    if (count := len(expected)) == 1:
        return np.ones(len(covariance))
    relative = np.linalg.solve(expected, covariance)
    sizes, totals = (np.trace(m, axis1=1, axis2=2) for m in (relative, covariance))
    with np.errstate(divide="ignore", invalid="ignore"):
        evenness = np.log(abs(np.linalg.det(relative))) - count * np.log(sizes / count)
        mauchly = -evenness * (df2 / df1 - (2 * count**2 + count + 2) / (6 * count))
        epsilon = np.minimum(1, totals**2 / (covariance**2).sum((1, 2)) / df1)
    is_unequal = mauchly > chdtri(count * (count + 1) / 2 - 1, ALPHA)
    return np.where(is_unequal & (totals > FLOAT32_NOISE**2), epsilon, 1)


def _transposed(matrices: np.ndarray) -> np.ndarray:
    return matrices.swapaxes(-1, -2)


def _sum_products(
    left: Float[np.ndarray, "scenario slot a"], right: Float[np.ndarray, "scenario slot b"]
) -> Float[np.ndarray, "a b"]:
    return np.tensordot(left, right, ([0, 1], [0, 1]))
