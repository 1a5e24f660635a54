"""Selecting a localizer's units, from the moments of their responses in each condition.

A *localizer* names target and control *conditions*, which are kinds of text, and a t-test between
them. `choose` runs that test on every unit of a model, from the means and variances (*moments*) of
its absolute activations, and keeps the units of largest |t|. A *conjunction* tests each target
against each control, and goes by a unit's weakest test. `localize.py`, `arrays.py` and `folds.py`
all select through `choose`.
"""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import reduce
from operator import add
from typing import Any, cast

import numpy as np
import xarray as xr
from jaxtyping import Bool

from tomlens.errors import TomlensError, check_choice, check_number, counted
from tomlens.studies.localizers.moments import Moments, TTest, benjamini_hochberg, paired, welch
from tomlens.studies.localizers.results.localization import RuleArguments
from tomlens.studies.localizers.stimuli.suites import Localizer

# The moments of each condition by its name, and of paired differences by (target, control).
MomentsByKey = Mapping[Any, Moments]
MIN_ITEMS = 3


@dataclass(frozen=True)
class Rules:
    """The arguments of `select` and `localize` that decide which units are selected, checked.

    Attributes:
        share: The most units to select, as a share of all.
        alpha: The false discovery rate that they must pass, or None for no such test.
        direction: "both", or "target" for only the units that respond more to the target.
        conjunction: "strict" needs one sign in all of a conjunction's tests. "reference" follows
            the code of Tsvilodub et al., which allows any signs and corrects within each layer.
        regress_length: Take each unit's linear trend with the texts' length out first.
    """

    share: float = 0.01
    alpha: float | None = 0.05
    direction: str = "both"
    conjunction: str = "strict"
    regress_length: bool = False

    def __post_init__(self) -> None:
        alpha = 0.05 if self.alpha is None else self.alpha
        for name, value in {"share": self.share, "alpha": alpha}.items():
            check_number(name, value)
            if not 0 < value <= 0.5:
                raise TomlensError(f"{name} is {value}. Give a share above 0, and up to 0.5.")
        check_choice("direction", self.direction, ("both", "target"))
        check_choice("conjunction", self.conjunction, ("strict", "reference"))
        check_choice("regress_length", self.regress_length, (False, True))

    def max_units(self, units: int) -> int:
        """How many of so many units may be selected."""
        if not (k := int(self.share * units + 1e-9)):
            raise TomlensError(f"A share of {self.share} of {units} units is none. Raise share.")
        return k

    def described(self) -> RuleArguments:
        """The rules as a record stores them."""
        rules = cast(RuleArguments, asdict(self))
        return rules | {"share": float(self.share), "alpha": self.alpha and float(self.alpha)}


def check_items(counts: Mapping[str, int], minimum: int = MIN_ITEMS, why: str = "A test") -> None:
    """Refuse a condition with too few items. `why` names what needs them."""
    for condition, count in counts.items():
        if count < minimum:
            raise TomlensError(
                f"The condition {condition!r} has {counted(count, 'item')}, where those of one "
                f"group count once. {why} needs at least {minimum}: add items."
            )


def choose(
    localizer: Localizer,
    moments_of: MomentsByKey,
    shape: tuple[int, ...],
    rules: Rules,
    excluded: Bool[np.ndarray, "layer unit"] | None = None,
) -> xr.Dataset:
    """Test every unit, and select the strongest. The `excluded` units enter no mask or control.

    Returns:
        Arrays over layer and unit. `mask` is the selection. `t` and `p` are of a unit's weakest
        test, and `q` is `p` adjusted for the false discovery rate. The least-selective control
        takes the units that are `quiet`, or significant in no test, in the order of `dullness`,
        their smallest |t|.
    """
    tests = _tests(localizer, moments_of, rules)
    ts, ps = (np.array([getattr(test, name) for test in tests]) for name in ("t", "p"))
    weakest = np.abs(ts).argmin(0), np.arange(ts.shape[1])
    t, p = ts[weakest], ps[weakest]
    if localizer.test == "conjunctive" and rules.conjunction == "reference":
        qs = benjamini_hochberg(ps.reshape(len(ps), *shape)).reshape(ps.shape)
        q = qs[weakest]
    else:
        agree = (np.sign(ts) == np.sign(t)).all(0)
        t, p = np.where(agree, t, 0), np.where(agree, ps.max(0), 1)
        q = benjamini_hochberg(p)
        qs = benjamini_hochberg(ps) if len(ps) > 1 else q[None]

    is_allowed = np.ones(len(t), bool) if excluded is None else ~excluded.ravel()
    strength = np.where(is_allowed, np.abs(t) if rules.direction == "both" else t, 0)
    top = np.argsort(-strength, kind="stable")[: rules.max_units(len(t))]
    mask = np.zeros(len(t), bool)
    mask[top] = (strength[top] > 0) & (q[top] < (rules.alpha or np.inf))
    is_quiet = (qs > (rules.alpha or 0.05)).all(0)
    dullness = np.where(is_allowed, np.abs(ts).min(0), np.inf)
    found = {"mask": mask, "t": t, "p": p, "q": q, "quiet": is_quiet, "dullness": dullness}
    coords = {"layer": np.arange(shape[0]), "unit": np.arange(shape[1])}
    return xr.Dataset({n: (("layer", "unit"), v.reshape(shape)) for n, v in found.items()}, coords)


def pooled(moments_of: MomentsByKey, conditions: list[str]) -> Moments:
    """The moments of these conditions' items together."""
    return reduce(add, (moments_of[condition] for condition in conditions))


def _tests(localizer: Localizer, moments_of: MomentsByKey, rules: Rules) -> list[TTest]:
    """A localizer's t-tests: one, or for a conjunction one for each pair of conditions."""
    targets, controls = localizer.targets, localizer.controls
    if rules.regress_length:
        slope = pooled(moments_of, targets + controls).slope
        needed = [*targets, *controls, *localizer.matched]
        moments_of = {key: moments_of[key].without(slope) for key in needed}
    if localizer.test == "paired":
        return [paired(moments_of[localizer.pairs[0]])]
    if localizer.test == "welch":
        return [welch(pooled(moments_of, targets), pooled(moments_of, controls))]
    return [welch(moments_of[target], moments_of[control]) for target, control in localizer.pairs]
