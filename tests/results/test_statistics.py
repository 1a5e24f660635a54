from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from tomlens.results import statistics


@pytest.mark.parametrize("n", [4, 12, 40])
def test_the_interval_of_a_mean_is_students_widened_towards_a_skew(n):
    for values in (np.linspace(-1, 1, n), np.linspace(0, 1, n) ** 6):
        ours = statistics.mean_estimate(values, np.arange(n), seed=0)
        theirs = stats.ttest_1samp(values, 0).confidence_interval()
        assert ours.low <= theirs.low + 1e-9
        assert theirs.high - 1e-9 <= ours.high
    assert ours.high - ours.value > 1.3 * (ours.value - ours.low)
    even = statistics.mean_estimate(np.linspace(-1, 1, 40), np.arange(40), seed=0)
    assert even.high == pytest.approx(0.189, rel=0.2)


def test_a_ratio_is_computed_again_with_each_group_left_out():
    top, bottom = np.random.default_rng(0).uniform(1, 2, (2, 6))
    expected = [np.delete(top, n).sum() / np.delete(bottom, n).sum() for n in range(6)]
    ratios = [statistics.Ratio(top[:, None], bottom)]
    assert_allclose(statistics.weighted(ratios, statistics.leave_outs(6, 0))[1:, 0], expected)


def test_shares_that_all_agree_are_no_certainty():
    groups = np.arange(8)
    every = statistics.mean_estimate(np.ones(8), groups, 0, statistics.SHARE)
    assert_allclose(every[1:], stats.binomtest(8, 8).proportion_ci(method="wilson"), atol=1e-6)
    assert statistics.mean_estimate(np.full(8, 0.5), groups, 0, statistics.SHARE).low < 0.35
    # Agresti and Min's interval for no change in 8 pairs ends at 0.196.
    change = statistics.mean_estimate(np.zeros(8), groups, 0, statistics.CHANGE_OF_SHARE)
    assert change.high == pytest.approx(0.196, abs=0.005)


def test_draws_from_the_jackknife_follow_students_distribution():
    values, weights = np.random.default_rng(0).normal(size=6), statistics.leave_outs(6, 0)
    draws = statistics.as_draws(weights @ values / weights.sum(1), 0)
    theirs = stats.ttest_1samp(values, 0).confidence_interval()
    assert_allclose(statistics.from_draws(draws)[1:], theirs, atol=0.05 * np.ptp(theirs))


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
