from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from tomlens.results import statistics


def test_the_interval_of_a_ratio_agrees_with_scipy():
    rng = np.random.default_rng(0)
    gaps = rng.normal(3, 1, 40)
    changes = 0.4 * gaps + rng.normal(0, 0.5, 40)
    ours = statistics.ratio_estimate(changes, gaps, np.arange(40), seed=0)
    theirs = stats.bootstrap(
        (changes, gaps),
        lambda a, b, axis: a.mean(axis) / b.mean(axis),
        paired=True,
        method="percentile",
        rng=1,
    )
    # 2,000 resamples place a bound to about 0.06 standard errors.
    assert_allclose(ours[1:], theirs.confidence_interval, atol=0.2 * theirs.standard_error)


def test_copies_within_a_group_do_not_narrow_an_interval():
    values, ones = np.random.default_rng(0).normal(size=10), np.ones(50)
    alone = statistics.ratio_estimate(values, ones[:10], np.arange(10), 0)
    grouped = statistics.ratio_estimate(values.repeat(5), ones, np.arange(10).repeat(5), 0)
    apart = statistics.ratio_estimate(values.repeat(5), ones, np.arange(50), 0)
    assert_allclose(grouped, alone)
    assert apart.high - apart.low < 0.6 * (alone.high - alone.low)


@pytest.mark.parametrize("right", [0, 5, 8])
def test_shares_have_wilsons_interval(right):
    ours = statistics.share(np.arange(8) < right, np.arange(8))
    assert_allclose(ours[1:], stats.binomtest(right, 8).proportion_ci(method="wilson"), atol=1e-6)


def test_the_step_down_test_equals_its_definition(monkeypatch):
    monkeypatch.setattr(statistics, "_BLOCK", 4)
    parts = np.random.default_rng(0).normal(size=(7, 10)) + np.linspace(-2, 2, 10)
    flipped = abs(np.array(list(product((1, -1), repeat=7))) @ parts)
    left, expected, floor = list(range(10)), np.empty(10), 0
    for cell in np.argsort(-abs(parts.sum(0))):
        floor = max(floor, (flipped[:, left].max(1) >= abs(parts[:, cell].sum()) - 1e-9).mean())
        expected[cell] = floor
        left.remove(cell)
    assert_allclose(statistics.familywise_p(parts, 0), expected)


@pytest.mark.parametrize("groups", [8, 24])
def test_noise_passes_the_family_wise_test_one_time_in_twenty_and_a_signal_always(groups):
    rng, alarms = np.random.default_rng(0), 0
    for _ in range(200):
        parts = rng.normal(size=(groups, 60))
        alarms += (statistics.familywise_p(parts, 0) <= 0.05).any()
        parts[:, 7] += 5
        assert statistics.familywise_p(parts, 0)[7] <= 0.05
    # Uncorrected, 95% of the grids would raise an alarm. 200 grids at 5% give 10 ± 3.
    assert 2 <= alarms <= 19
