"""From the moments of a localizer's conditions to its mask."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from functools import reduce
from operator import add
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Bool

from tomlens.errors import TomlensError, check_choice, check_number, counted
from tomlens.studies.localizers.moments import Moments, Tested, benjamini_hochberg, paired, welch
from tomlens.studies.localizers.stimuli.suites import Localizer

# By condition; and for a paired test, the differences by (target, control).
Gathered = Mapping[Any, Moments]
LEAST_ITEMS = 3


@dataclass(frozen=True)
class Rules:
    share: float = 0.01
    alpha: float | None = 0.05
    direction: str = "both"
    conjunction: str = "strict"
    regress_length: bool = False

    def __post_init__(self) -> None:
        for name, value in {
            "share": self.share,
            "alpha": 0.05 if self.alpha is None else self.alpha,
        }.items():
            check_number(name, value)
            if not 0 < value <= 0.5:
                raise TomlensError(f"{name} is {value}. Give a share above 0, and up to 0.5.")
        check_choice("direction", self.direction, ("both", "target"))
        check_choice("conjunction", self.conjunction, ("strict", "reference"))
        check_choice("regress_length", self.regress_length, (False, True))

    def most(self, units: int) -> int:
        if not (k := int(self.share * units + 1e-9)):
            raise TomlensError(f"A share of {self.share} of {units} units is none. Raise share.")
        return k

    def described(self) -> dict[str, Any]:
        return asdict(self) | {
            "share": float(self.share),
            "alpha": self.alpha and float(self.alpha),
        }


def check_items(counts: Mapping[str, int], least: int = LEAST_ITEMS, why: str = "A test") -> None:
    for condition, count in counts.items():
        if count < least:
            raise TomlensError(
                f"The condition {condition!r} has {counted(count, 'item')}, where those of one "
                f"group count once. {why} needs at least {least}: add items."
            )


def choose(
    localizer: Localizer,
    gathered: Gathered,
    shape: tuple[int, ...],
    rules: Rules,
    barred: Bool[np.ndarray, "layer unit"] | None = None,
) -> xr.Dataset:
    """`barred` units go into no mask. `dullness` ranks units for the least-selective control."""
    tests = _tests(localizer, gathered, rules)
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

    is_open = np.ones(len(t), bool) if barred is None else ~barred.ravel()
    strength = np.where(is_open, np.abs(t) if rules.direction == "both" else t, 0)
    top, mask = np.argsort(-strength, kind="stable")[: rules.most(len(t))], np.zeros(len(t), bool)
    mask[top] = (strength[top] > 0) & (q[top] < (rules.alpha or np.inf))
    is_quiet = (qs > (rules.alpha or 0.05)).all(0)
    dullness = np.where(is_open, np.abs(ts).min(0), np.inf)
    found = {"mask": mask, "t": t, "p": p, "q": q, "quiet": is_quiet, "dullness": dullness}
    coords = {"layer": np.arange(shape[0]), "unit": np.arange(shape[1])}
    return xr.Dataset({n: (("layer", "unit"), v.reshape(shape)) for n, v in found.items()}, coords)


def pooled(gathered: Gathered, conditions: list[str]) -> Moments:
    return reduce(add, (gathered[condition] for condition in conditions))


def _tests(localizer: Localizer, gathered: Gathered, rules: Rules) -> list[Tested]:
    targets, controls = localizer.targets, localizer.controls
    if rules.regress_length:
        slope = pooled(gathered, targets + controls).slope
        needed = [*targets, *controls, *(p for p in localizer.pairs if localizer.test == "paired")]
        gathered = {key: gathered[key].without(slope) for key in needed}
    if localizer.test == "paired":
        return [paired(gathered[localizer.pairs[0]])]
    if localizer.test == "welch":
        return [welch(pooled(gathered, targets), pooled(gathered, controls))]
    return [welch(gathered[target], gathered[control]) for target, control in localizer.pairs]
