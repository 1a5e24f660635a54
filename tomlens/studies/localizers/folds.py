"""Cross-validation of a localizer: select units on all folds but one, and test on that one.

A *localizer* selects the units that respond differently to its target *conditions*, or kinds of
text, than to its control conditions. The selected units are its *mask*. Items that tell the same
*situation* are not independent, so folds are made of whole situations. `localizers.cross_validate`
and `localizers.localize(folds=...)` both call `validate`.
"""

from collections.abc import Mapping
from itertools import combinations
from typing import Any

import numpy as np
from jaxtyping import Bool, Float
from scipy.stats import rankdata

from tomlens.errors import TomlensError, check_count
from tomlens.results.statistics import NOTHING, fold_estimate
from tomlens.studies.localizers.moments import Moments, benjamini_hochberg
from tomlens.studies.localizers.responses import Responses, gather
from tomlens.studies.localizers.selecting import MIN_ITEMS, Rules, check_items, choose, pooled
from tomlens.studies.localizers.stimuli.suites import Localizer


def check_folds(folds: int, counts: Mapping[str, int]) -> None:
    """Refuse a number of folds that the conditions' counts of situations cannot fill."""
    check_count("folds", folds, minimum=2)
    check_items(counts, max(folds, 2 * MIN_ITEMS), f"Cross-validation in {folds} folds")


def validate(
    localizer: Localizer,
    responses: Mapping[str, Responses],
    shape: tuple[int, ...],
    rules: Rules,
    folds: int,
    seed: int,
    excluded: Bool[np.ndarray, "layer unit"] | None = None,
) -> dict[str, float]:
    """Return the measures that `cross_validate` describes. They are NaN if no units are found.

    The items of a situation, and the partners of a paired test, stay in one fold.
    """
    names, pairs = localizer.targets + localizer.controls, localizer.matched
    fold_of = _assign_folds({name: responses[name] for name in names}, folds, seed)
    fold_of |= {control: fold_of[target] for target, control in pairs}
    held = [{n: responses[n].take(fold_of[n] == fold) for n in names} for fold in range(folds)]
    moments = [gather(part, pairs) for part in held]
    masks, areas, again = [], [], []
    for fold, part in enumerate(held):
        rest = moments[:fold] + moments[fold + 1 :]
        training = {key: sum((m[key] for m in rest[1:]), rest[0][key]) for key in rest[0]}
        chosen = choose(localizer, training, shape, rules, excluded)
        masks.append(mask := chosen["mask"].values.ravel())
        if mask.any():
            signs = np.sign(chosen["t"].values.ravel()[mask])
            areas.append(
                _held_out_auc(localizer, part, pooled(training, names), mask, signs, rules)
            )
            p = choose(localizer, moments[fold], shape, rules)["p"].values.ravel()[mask]
            again.append((benjamini_hochberg(p) < (rules.alpha or 0.05)).mean())

    overlaps = [(a & b).sum() / (a | b).sum() for a, b in combinations(masks, 2) if (a | b).any()]
    auc = NOTHING._replace(value=float(np.mean(areas)) if areas else np.nan)
    if len(areas) == folds:
        auc = fold_estimate(areas, min(responses[name].situations.max() + 1 for name in names))
    return dict(zip(("auc", "auc_low", "auc_high"), auc, strict=True)) | {
        "significant_again": float(np.mean(again)) if again else np.nan,
        "jaccard": float(np.mean(overlaps)) if overlaps else np.nan,
        "folds_with_units": len(areas),
    }


def _assign_folds(
    responses: Mapping[str, Responses], folds: int, seed: int
) -> dict[str, np.ndarray]:
    """Give each item a fold.

    Each condition is spread evenly, and a situation has the same fold in all conditions.
    """
    rng, dealt, found = np.random.default_rng(seed), dict[Any, int](), {}
    for name, own in responses.items():
        # With no groups, conditions of one size share their folds, in case their rows correspond.
        count = len(own.values)
        groups = [(count, n) for n in range(count)] if own.groups is None else own.groups.tolist()
        distinct = list(dict.fromkeys(groups))
        sizes = np.bincount([dealt[g] for g in distinct if g in dealt], minlength=folds)
        for place in rng.permutation(len(distinct)):
            if distinct[place] not in dealt:
                dealt[distinct[place]] = fold = int(sizes.argmin())
                sizes[fold] += 1
        if not sizes.all():
            raise TomlensError(f"A fold would have no situation of {name!r}. Use fewer folds.")
        found[name] = np.array([dealt[group] for group in groups])
    return found


def _held_out_auc(
    localizer: Localizer,
    held: Mapping[str, Responses],
    training: Moments,
    mask: Bool[np.ndarray, " unit"],
    signs: Float[np.ndarray, " selected"],
    rules: Rules,
) -> float:
    """The area under the ROC curve for telling held-out targets from controls.

    An item's score is the sum of the selected units' z-scores, each with the sign of its t. Means
    and spreads are those of the training items.
    """
    slope = training.slope * rules.regress_length
    training = training.without(slope)
    spread = np.sqrt(training.error * training.count)[mask]

    def scores(conditions: list[str]) -> np.ndarray:
        found = []
        for values, lengths, _ in (held[condition] for condition in conditions):
            trend = 0 if lengths is None else np.outer(lengths, slope[mask])
            found.append((np.abs(values[:, mask]) - trend - training.mean[mask]) / spread @ signs)
        return np.concatenate(found)

    target, control = scores(localizer.targets), scores(localizer.controls)
    ranks = rankdata(np.concatenate([target, control]))[: len(target)]
    return float((ranks.mean() - (len(target) + 1) / 2) / len(control))
