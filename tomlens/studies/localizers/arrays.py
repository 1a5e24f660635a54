"""`select` and `cross_validate`, on activations that the user holds."""

from collections.abc import Iterable, Mapping, Sequence, Sized
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from tomlens.edits.masks import SITES, Selection
from tomlens.errors import TomlensError, check_choice, check_count
from tomlens.studies.localizers.responses import (
    Responses,
    check_folds,
    gather,
    match_ids,
    paired_in,
    validate,
)
from tomlens.studies.localizers.selecting import Rules, check_items, choose
from tomlens.studies.localizers.stimuli.suites import Localizer

Pairs = Iterable[tuple[str, str]]
Ids = tuple[Sequence[Any], Sequence[Any]]


def select(
    target: Any,
    control: Any,
    *,
    ids: Ids | None = None,
    groups: Any = None,
    conjunction: str | None = None,
    pairs: Pairs | None = None,
    direction: str = "both",
    share: float = 0.01,
    alpha: float | None = 0.05,
    site: str = "resid_post",
) -> Selection:
    """The units whose absolute value differs most between target and control. See `.mask`.

    Args:
        target: Like `control`, an `[item, layer, unit]` array, or a dict of them by condition.
        ids: The items' ids on each side, which makes the test a paired one. Else it is Welch's.
        groups: Each item's situation, as `(of_target, of_control)`: two lists, or dicts of lists
            by condition. The test is then of the situations' means.
        conjunction: "strict" or "reference" tests each target condition against each control, or
            only `pairs` of them, and keeps the weakest. By default the conditions are pooled.
        direction: "both", or "target" for units that respond more to the target.
        share: The most units to select, as a share of all.
        alpha: The false discovery rate that they must pass; None for no such gate.
        site: Where the units lie, for when the mask is used as an edit.
    """
    check_choice("site", site, SITES)
    rules = Rules(share, alpha, direction, conjunction or "strict")
    localizer, responses, shape = _prepare(target, control, ids, groups, conjunction, pairs)
    gathered = gather(responses, paired_in(localizer), each=ids is None)
    data = choose(localizer, gathered, shape, rules)
    return Selection(data, {"name": localizer.test, "site": site, "arguments": rules.described()})


def cross_validate(
    target: Any,
    control: Any,
    folds: int = 10,
    *,
    ids: Ids | None = None,
    groups: Any = None,
    conjunction: str | None = None,
    pairs: Pairs | None = None,
    direction: str = "both",
    share: float = 0.01,
    alpha: float | None = 0.05,
    seed: int = 0,
) -> pd.Series:
    """Select on all folds but one, and test on that one. The arguments are those of `select`."""
    check_count("seed", seed, least=0)
    rules = Rules(share, alpha, direction, conjunction or "strict")
    localizer, responses, shape = _prepare(target, control, ids, groups, conjunction, pairs)
    check_folds(folds, {name: found.situations.max() + 1 for name, found in responses.items()})
    return pd.Series(validate(localizer, responses, shape, rules, folds, seed))


def make_localizer(
    targets: Sequence[str],
    controls: Sequence[str],
    is_paired: bool,
    conjunction: str | None,
    pairs: Pairs | None,
) -> Localizer:
    if shared := set(targets) & set(controls):
        raise TomlensError(f"{min(shared)!r} is both a target and a control. Rename one.")
    every = list(product(targets, controls))
    if is_paired and (len(every) > 1 or conjunction or pairs):
        raise TomlensError("A paired test takes one target and one control, and no conjunction.")
    chosen: list[Any] = every if pairs is None else [tuple(pair) for pair in pairs]
    if not chosen or not set(chosen) <= set(every):
        raise TomlensError(
            f"pairs must list (target, control) conditions, from {list(targets)} and "
            f"{list(controls)}."
        )
    return Localizer(
        chosen, "paired" if is_paired else "conjunctive" if conjunction or pairs else "welch"
    )


def by_condition(groups: Any, counts: Sequence[Mapping[str, int]]) -> dict[str, list[str]]:
    """The user's `groups`, checked against the count of each side's conditions."""
    if groups is None:
        return {}
    if not isinstance(groups, list | tuple) or len(groups) != 2:
        raise TomlensError("groups must be (the target's groups, the control's groups).")
    found = {}
    for given, side in zip(groups, counts, strict=True):
        for name, count in side.items():
            own = given.get(name) if isinstance(given, Mapping) else given
            if isinstance(own, str) or not isinstance(own, Sized) or len(own) != count:
                raise TomlensError(
                    f"groups must name a group for each of the {count} items of {name!r}."
                )
            found[name] = list(map(str, np.asarray(own).tolist()))
    return found


def _prepare(
    target: Any,
    control: Any,
    ids: Ids | None,
    groups: Any,
    conjunction: str | None,
    pairs: Pairs | None,
) -> tuple[Localizer, dict[str, Responses], tuple[int, ...]]:
    sides = [
        g if isinstance(g, Mapping) else {n: g}
        for n, g in (("target", target), ("control", control))
    ]
    localizer = make_localizer(list(sides[0]), list(sides[1]), ids is not None, conjunction, pairs)
    arrays = {name: _array(name, given) for side in sides for name, given in side.items()}
    shapes = {name: array.shape[1:] for name, array in arrays.items()}
    if len(set(shapes.values())) > 1:
        raise TomlensError(f"The conditions differ in their layers and units: {shapes}.")
    grouped = by_condition(groups, [{name: len(arrays[name]) for name in side} for side in sides])
    check_items({n: len(set(grouped.get(n, range(len(array))))) for n, array in arrays.items()})
    responses = {
        name: Responses(a.reshape(len(a), -1), None, np.array(grouped[name]) if grouped else None)
        for name, a in arrays.items()
    }
    if ids is not None:
        sizes = [np.size(side) for side in ids] if isinstance(ids, list | tuple) else None
        if sizes != list(map(len, arrays.values())):
            raise TomlensError("ids must be (target ids, control ids), with one id for each item.")
        (name,), ours, theirs = localizer.controls, *(np.asarray(side).tolist() for side in ids)
        responses[name] = responses[name].take(match_ids(ours, theirs))
    return localizer, responses, next(iter(shapes.values()))


def _array(name: str, given: Any) -> np.ndarray:
    try:
        array = np.asarray(given.detach().float().cpu() if hasattr(given, "detach") else given)
    except ValueError:
        array = np.array(None)
    if array.ndim != 3 or array.dtype.kind not in "fiu":
        raise TomlensError(
            f"{name!r} must be numbers over [item, layer, unit], not the shape {array.shape}. For "
            "texts, use localizers.localize."
        )
    return array
