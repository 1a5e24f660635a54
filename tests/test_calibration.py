"""The quick form of benchmarks/calibration: few runs, with bounds that allow for their chance."""

import numpy as np
import pytest
from scipy.stats import binom

from benchmarks.calibration import designs, intervals, verdicts

MOST_FALSE_POSITIVES = 0.07


def most(runs, rate):
    """The share of runs that a method with this error rate stays within, 99 times in 100."""
    return binom.ppf(0.99, runs, rate) / runs


@pytest.mark.parametrize("interval", intervals.INTERVALS, ids=lambda one: one.name)
def test_an_interval_covers_has_width_and_shows_an_effect(interval):
    coverage, _, width = intervals.measure(interval, interval.sizes[0], 40)
    assert 1 - coverage <= most(40, 1 - interval.least)
    assert width > 0
    assert intervals.measure(interval, interval.sizes[-1], 6)[1] > 0.3


@pytest.mark.parametrize("n", [4, 8, 16, 32])
@pytest.mark.parametrize("interval", intervals.INTERVALS[:6], ids=lambda one: one.name)
def test_the_intervals_of_a_sweep_reach_their_coverage(interval, n):
    """A run has 20 cells, so these are precise to about a point."""
    assert interval.least <= intervals.measure(interval, n, 50)[0] < 0.995


@pytest.mark.parametrize("verdict", verdicts.VERDICTS, ids=lambda one: f"{one.name}: {one.null}")
def test_a_verdict_is_rare_under_its_null_and_given_under_an_effect(verdict):
    runs = round(24 * verdict.runs)
    assert verdicts.measure(verdict, runs, False) <= most(runs, MOST_FALSE_POSITIVES)
    assert verdicts.measure(verdict, 4, True) > 0


@pytest.mark.parametrize("name", designs.PLANS)
def test_a_study_of_the_size_that_a_pilot_asks_for_has_about_its_power(name):
    given, median, power = designs.follow_plans(name, 16, (0.6, 1.2))
    assert 1 - power <= most(round(16 * given), 0.2)
    assert given >= 0.25
    assert median < 80


def test_the_simulation_exposes_an_interval_that_is_too_narrow():
    def normal(rng, n, _):
        values = rng.normal(size=(n, 20))
        mean, half = values.mean(0), 1.96 * values.std(0) / np.sqrt(n)
        return intervals.Found(0, mean - half, mean + half)

    assert intervals.measure(intervals.Interval("z", normal), 4, 50)[0] < 0.85
