"""Factorial designs, differences of evaluations, and the plans that are made from a pilot."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from scipy.special import ndtr

from benchmarks.calibration import made_up
from benchmarks.calibration.made_up import Rng, noise
from tomlens.errors import quietly

# The truth, and the low and high bounds that were found.
Bounds = tuple[float, float, float]


def interaction(rng: Rng, n: int, is_planted: bool, is_skewed: bool = False) -> Bounds:
    """`a` varies between scenarios, and its rarer level is twice as noisy. `b` varies within.

    Beyond the first four scenarios, one in four lacks a level of `b`.
    """
    groups, b = np.repeat(range(n), 2), np.tile([0, 1], n)
    a = np.where(groups < 4, groups % 2, groups % 3 == 0)
    scores = 2 * noise(rng, n, is_skewed)[groups] + 2.0 * is_planted * a * b
    scores += noise(rng, 2 * n, is_skewed) * (0.4 + 0.4 * a)
    keep = (groups < 4) | (groups % 4 > 0) | (b == rng.integers(2, size=n)[groups])
    result = made_up.designed(scores[keep], groups[keep], a=a[keep], b=b[keep])
    found = result.effects("a", "b", measure="gap")
    return 2.0 * is_planted, found["low"][2], found["high"][2]


def on_accuracy(rng: Rng, n: int, is_planted: bool) -> Bounds:
    """One level is right 90% of the time. The other is too, or 38% of the time."""
    groups, a = np.repeat(range(n), 2), np.tile([0, 1], n)
    means = np.array([-0.3 if is_planted else 1.3, 1.3])
    scores = means[a] + 0.6 * rng.normal(size=n)[groups] + 0.8 * rng.normal(size=2 * n)
    found = made_up.designed(scores, groups, a=a).effects("a", measure="accuracy")
    return float(np.diff(ndtr(means))[0]), found["low"][0], found["high"][0]


def subtraction(rng: Rng, n: int, is_planted: bool, measure: str) -> Bounds:
    """The two evaluations share half of the n scenarios."""
    means, hardness = np.array([1.3, -0.5 if is_planted else 1.3]), 0.6 * rng.normal(size=n)
    first, second = (
        made_up.designed(mean + hardness[own] + 0.8 * rng.normal(size=len(own)), own)
        for mean, own in zip(means, (np.arange(3 * n // 4), np.arange(n // 4, n)), strict=True)
    )
    truth = -np.diff(means if measure == "gap" else ndtr(means))[0]
    return truth, *(first - second).differences[measure][1:]


def three_levels(rng: Rng, n: int, is_planted: bool) -> bool:
    """A factor within scenarios, one of whose levels is four times as noisy as the others."""
    groups, a = np.repeat(range(n), 3), np.tile([0, 1, 2], n)
    scores = rng.normal(size=n)[groups] + rng.normal(is_planted * a, np.where(a == 2, 1, 0.25))
    return made_up.designed(scores, groups, a=a).effects("a", measure="gap")["p_value"][0] <= 0.05


def marks_a_cell(rng: Rng, n: int, is_planted: bool, is_between: bool) -> bool:
    """A 2 × 2 design on 48 heads with skewed scores. `b` moves all of them, and `a` perhaps one."""
    if is_between:
        groups, (a, b) = np.arange(n), np.divmod(np.resize([0, 1, 2, 3, 0, 1], n), 2)
    else:
        groups, (a, b) = np.repeat(range(n), 4), np.divmod(np.tile(range(4), n), 2)
    scores = noise(rng, (len(groups), 48), True) + 3.0 * b[:, None]
    scores[:, 0] += 3.0 * is_planted * a
    found = made_up.designed(scores, groups, a=a, b=b).effects("a", "b")
    return bool(found["significant"][found["term"] == "a"].any())


def gap_study(rng: Rng, n: int, size: float) -> Any:
    return made_up.designed(rng.normal(size, 1, n), range(n))


def accuracy_study(rng: Rng, n: int, size: float) -> Any:
    return gap_study(rng, n, size - 0.67)  # at a size of 0, a quarter of the pairs are right


def factor_study(rng: Rng, n: int, size: float) -> Any:
    a = np.arange(n) % 2
    return made_up.designed(rng.normal(2 * size * a, 1), range(n), a=a)


def sweep_study(rng: Rng, n: int, size: float) -> Any:
    """Of 144 heads, three have effects: `size`, and two thirds and one third of it."""
    return made_up.designed(
        rng.normal(size * (1 - np.arange(144) / 3).clip(0), 1, (n, 144)), range(n)
    )


def _top_is_marked(pilot: Any, study: Any) -> bool:
    return bool(study.significant.values.ravel()[pilot.ranking(1)[0]])


# For each kind of plan: the study, the plan, and whether a new study found what the pilot saw.
PLANS: dict[str, tuple[Callable[..., Any], Callable[..., Any], Callable[[Any, Any], bool]]] = {
    "A gap": (
        gap_study,
        lambda pilot: pilot.scenarios_needed(measure="gap"),
        lambda _, study: study.gap.low > 0,
    ),
    "Accuracy above chance": (
        accuracy_study,
        lambda pilot: pilot.scenarios_needed(),
        lambda _, study: study.accuracy["both"].low > 0.25,
    ),
    "A factor between scenarios": (
        factor_study,
        lambda pilot: pilot.scenarios_needed("a", measure="gap"),
        lambda _, study: study.effects("a", measure="gap")["low"][0] > 0,
    ),
    "The strongest of 144 heads": (
        sweep_study,
        lambda pilot: pilot.scenarios_needed(),
        _top_is_marked,
    ),
}
PILOT, MOST_RUN = 16, 400


def follow_plans(name: str, runs: int, sizes: tuple[float, float]) -> tuple[float, float, float]:
    """Run pilots, and then studies of the size that each asks for.

    The true effect is drawn from the range `sizes`, in standard deviations. Returns the share of
    pilots that gave a number up to `MOST_RUN`, the median number, and the power of those studies.
    """
    (study, plan, is_found), rng = PLANS[name], np.random.default_rng(runs)
    counts, found = [], []
    for size in rng.uniform(*sizes, runs):
        with quietly():
            needed = plan(pilot := study(rng, PILOT, size))
        if needed <= MOST_RUN:
            counts.append(needed)
            found.append(is_found(pilot, study(rng, needed, size)))
    return len(counts) / runs, float(np.median(counts)), float(np.mean(found))


def of_plans(runs: int, only: str) -> Iterator[str]:
    yield "| Plan for | True effect | Pilots that give a number | Median number | Power |"
    yield "|---" * 5 + "|"
    for name in (name for name in PLANS if only in name):
        for low, high in ((0.3, 0.6), (0.6, 1.2)):
            given, median, power = follow_plans(name, runs // 2, (low, high))
            yield f"| {name} | {low} to {high} | {given:.0%} | {median:.0f} | {power:.0%} |"
