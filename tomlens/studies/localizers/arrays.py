"""`select` and `cross_validate`: localizers on arrays of activations that the user holds.

A *localizer* t-tests every unit, such as a neuron, for a different response to *target* items than
to *control* items, and selects the strongest units. Each side may have several *conditions*, or
kinds of item. Items that tell the same *situation* share a `group`, and count as one observation.
`localize.py` does the same from texts and a model, and shares this module's checks of arguments.
"""

from collections.abc import Iterable, Mapping, Sequence, Sized
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from tomlens.edits.masks import SITES
from tomlens.errors import TomlensError, check_choice, check_count
from tomlens.studies.localizers.folds import check_folds, validate
from tomlens.studies.localizers.responses import Responses, gather, match_ids
from tomlens.studies.localizers.results.selection import Selection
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
    """Select the units whose absolute value differs most between target and control items.

    Args:
        target: Activations on the target items: an `[item, layer, unit]` array, or a dict of such
            arrays by condition.
        control: The same on the control items.
        ids: The items' ids, as `(of_target, of_control)`. The test is then paired, and otherwise it
            is Welch's.
        groups: Each item's situation, as `(of_target, of_control)`: two lists, or dicts of lists by
            condition. The test is then of the situations' means.
        conjunction: "strict" or "reference" tests each target condition against each control, and
            keeps a unit's weakest test. "strict" needs one sign in all tests; "reference" follows
            the paper's code. By default the conditions are pooled.
        pairs: The (target, control) conditions of a conjunction. By default all.
        direction: "both", or "target" for only the units that respond more to the target.
        share: The most units to select, as a share of all.
        alpha: The false discovery rate that they must pass, or None for no such test.
        site: Where the units lie, for when the selection is used as an edit.

    Returns:
        The selection, which ablates its units if given as `edits=`. It has `.mask`, and every
        unit's `.t`, `.p` and `.q`.

    Examples:
        >>> import numpy as np
        >>> target, control = np.random.default_rng(0).normal(5, 1, (2, 50, 2, 50))
        >>> target[:, 1, 7] += 3
        >>> tomlens.localizers.select(target, control).to_frame()[["layer", "unit"]].values.tolist()
        [[1, 7]]
    """
    check_choice("site", site, SITES)
    rules = Rules(share, alpha, direction, conjunction or "strict")
    localizer, responses, shape = _prepare(target, control, ids, groups, conjunction, pairs)
    moments_of = gather(responses, localizer.matched, each=ids is None)
    data = choose(localizer, moments_of, shape, rules)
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
    """Test a localizer: select units on all folds but one, and try them on the one left out.

    Args:
        target: Activations on the target items: an `[item, layer, unit]` array, or a dict of such
            arrays by condition.
        control: The same on the control items.
        folds: The number of folds. A situation, or a pair of items, stays in one.
        ids: The items' ids, as `(of_target, of_control)`. The test is then paired, and otherwise it
            is Welch's.
        groups: Each item's situation, as `(of_target, of_control)`: two lists, or dicts of lists by
            condition. The test is then of the situations' means.
        conjunction: "strict" or "reference" tests each target condition against each control, and
            keeps a unit's weakest test. "strict" needs one sign in all tests; "reference" follows
            the paper's code. By default the conditions are pooled.
        pairs: The (target, control) conditions of a conjunction. By default all.
        direction: "both", or "target" for only the units that respond more to the target.
        share: The most units to select, as a share of all.
        alpha: The false discovery rate that they must pass, or None for no such test.
        seed: The seed of the folds.

    Returns:
        `auc`, with `auc_low` and `auc_high`, is how well the selected units tell held-out targets
        from controls. `significant_again` is the share of them that pass the test in the held-out
        fold, `jaccard` is the mean overlap of the folds' masks, and `folds_with_units` counts the
        folds that selected any.

    Examples:
        >>> import numpy as np
        >>> target, control = np.random.default_rng(0).normal(5, 1, (2, 50, 2, 50))
        >>> target[:, 1, 7] += 3
        >>> print(tomlens.localizers.cross_validate(target, control, folds=5)["jaccard"])
        1.0
    """
    check_count("seed", seed, minimum=0)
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
    """Check the user's conditions, and decide which of them are compared, and by which test."""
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
    unpaired = "conjunctive" if conjunction or pairs else "welch"
    return Localizer(chosen, "paired" if is_paired else unpaired)


def groups_by_condition(groups: Any, counts: Sequence[Mapping[str, int]]) -> dict[str, list[str]]:
    """Check the argument `groups`, and return the groups of each condition's items.

    `counts` has the number of items in each condition, for the target and for the control.
    """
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
    target: Any, control: Any, ids: Ids | None, groups: Any, rule: str | None, pairs: Pairs | None
) -> tuple[Localizer, dict[str, Responses], tuple[int, ...]]:
    """Check the user's arrays. Return the localizer, the responses, and (layers, units)."""
    named = {"target": target, "control": control}
    sides = [side if isinstance(side, Mapping) else {name: side} for name, side in named.items()]
    localizer = make_localizer(list(sides[0]), list(sides[1]), ids is not None, rule, pairs)
    arrays = {name: _array(name, given) for side in sides for name, given in side.items()}
    shapes = {name: array.shape[1:] for name, array in arrays.items()}
    if len(set(shapes.values())) > 1:
        raise TomlensError(f"The conditions differ in their layers and units: {shapes}.")
    grouped = groups_by_condition(
        groups, [{name: len(arrays[name]) for name in side} for side in sides]
    )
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
    """Convert one condition's activations, which may be a tensor, to a NumPy array."""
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
