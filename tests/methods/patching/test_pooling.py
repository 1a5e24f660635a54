"""Which pairs count as one scenario, and which results may be added or subtracted."""

from dataclasses import replace

import numpy as np
import pytest

import tomlens
from tests.samples import EQUAL, UNEQUAL, made_up_sweep
from tomlens import Pair, TomlensError

pytestmark = pytest.mark.filterwarnings("ignore::tomlens.errors.TomlensWarning")


def sweep_of(texts, groups):
    pairs = [
        Pair(f"a {t}", f"b {t}", "x", "y", group=g) for t, g in zip(texts, groups, strict=True)
    ]
    rng = np.random.default_rng(len(set(texts)))
    return made_up_sweep(
        rng.normal(1, 0.1, (len(pairs), 1, 2)), rng.normal(4, 0.1, len(pairs)), pairs
    )


def test_prompts_that_differ_only_in_spacing_are_copies():
    assert sweep_of(["z" + " " * n for n in range(20)], range(20)).accuracy["both"].low < 0.25
    assert sweep_of(range(20), range(20)).accuracy["both"].low > 0.8


def test_a_control_with_repeated_prompts_loses_no_pair():
    difference = sweep_of(range(12), range(12)) - sweep_of([*range(6)] * 2, range(12))
    assert len(difference.sweep.pairs) == len(difference.control.pairs) == 12
    assert len(set(difference.sweep.groups)) == len(set(difference.control.groups)) == 6
    assert "left out" not in repr(difference)


def test_results_that_cannot_be_pooled_say_why(shared, kind):
    model = shared("gpt2", kind)

    def both(site, **options):
        one, other = (tomlens.patch(model, [p], site, **options) for p in (EQUAL[0], longer))
        return one + other

    longer = replace(UNEQUAL[0], group="longer")
    assert len(both("head").pairs) == 2
    with pytest.raises(TomlensError, match="Run all the pairs in one call"):
        both("resid", at="each")
    with pytest.raises(TomlensError, match="lambdas"):
        both("head", metric=lambda out: out.logits[:, 0])
