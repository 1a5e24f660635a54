"""Responses that are held in memory, by condition: their moments, and cross-validation."""

from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float
from scipy import sparse
from scipy.stats import rankdata

from tomlens.errors import TomlensError, check_count
from tomlens.results.statistics import NOTHING, fold_estimate
from tomlens.studies.localizers.moments import Moments, benjamini_hochberg
from tomlens.studies.localizers.selecting import (
    LEAST_ITEMS,
    Gathered,
    Rules,
    check_items,
    choose,
    pooled,
)
from tomlens.studies.localizers.stimuli.suites import Localizer


class Responses(NamedTuple):
    """Of one condition. For a paired test, its rows are in the order of its partner's."""

    values: Float[np.ndarray, "item unit"]
    lengths: Float[np.ndarray, " item"] | None = None
    # Each item's situation. With None, each has its own.
    groups: np.ndarray | None = None

    def take(self, rows: Any) -> "Responses":
        return Responses(self.values[rows], *(None if x is None else x[rows] for x in self[1:]))

    @property
    def situations(self) -> np.ndarray:
        """Each item's, numbered as they come."""
        return np.arange(len(self.values)) if self.groups is None else pd.factorize(self.groups)[0]

    def by_situation(self) -> tuple[np.ndarray, np.ndarray | None]:
        """The mean absolute response to each situation, and its items' mean length."""
        counts = np.bincount(codes := self.situations)
        if len(counts) == len(codes):
            return self.values, self.lengths
        means = sparse.csr_array((1 / counts[codes], (codes, np.arange(len(codes)))))
        # From the first item, so that rounding cannot make a constant unit vary.
        sizes = np.abs(self.values)
        found = sizes[0] + means @ (sizes - sizes[0])
        return found, None if self.lengths is None else means @ self.lengths


def gather(
    responses: Mapping[str, Responses], pairs: Sequence[tuple[str, str]], each: bool = True
) -> Gathered:
    """The moments of `each` condition, and of the differences within `pairs` of them."""
    gathered: dict[Any, Moments] = {
        n: Moments.of(*found.by_situation()) for n, found in responses.items() if each
    }
    for target, control in pairs:
        partners = responses[control]._replace(groups=responses[target].groups)
        (x, longer), (y, shorter) = responses[target].by_situation(), partners.by_situation()
        lengths = None if longer is None or shorter is None else longer - shorter
        gathered[target, control] = Moments.of(x, lengths, y)
    for key, moments in gathered.items():
        if not np.isfinite(moments.squares).all():
            raise TomlensError(f"{key!r} has values that are not finite. Remove those items.")
    return gathered


def paired_in(localizer: Localizer) -> Sequence[tuple[str, str]]:
    return localizer.pairs if localizer.test == "paired" else []


def match_ids(target: Sequence[Any], control: Sequence[Any]) -> list[int]:
    """The control's row for each of the target's."""
    for side, ids, others in (("target", target, control), ("control", control, target)):
        if twice := [one for one, count in Counter(ids).items() if count > 1]:
            raise TomlensError(
                f"The id {twice[0]!r} comes twice in the {side}. Give each item its own."
            )
        known = set(others)
        if alone := [one for one in ids if one not in known]:
            raise TomlensError(
                f"The id {alone[0]!r} is only in the {side} ({len(alone)} such). A paired test "
                "needs each id on both sides: add the partner, or remove the item."
            )
    rows = {one: row for row, one in enumerate(control)}
    return [rows[one] for one in target]


def check_folds(folds: int, counts: Mapping[str, int]) -> None:
    check_count("folds", folds, least=2)
    check_items(counts, max(folds, 2 * LEAST_ITEMS), f"Cross-validation in {folds} folds")


def validate(
    localizer: Localizer,
    responses: Mapping[str, Responses],
    shape: tuple[int, ...],
    rules: Rules,
    folds: int,
    seed: int,
    barred: Bool[np.ndarray, "layer unit"] | None = None,
) -> dict[str, float]:
    """Folds keep situations and pairs together. NaN where no units are found."""
    names, pairs = localizer.targets + localizer.controls, paired_in(localizer)
    fold_of = _deal({name: responses[name] for name in names}, folds, seed)
    fold_of |= {control: fold_of[target] for target, control in pairs}
    held = [{n: responses[n].take(fold_of[n] == fold) for n in names} for fold in range(folds)]
    moments = [gather(part, pairs) for part in held]
    masks, areas, again = [], [], []
    for fold, part in enumerate(held):
        rest = moments[:fold] + moments[fold + 1 :]
        training = {key: sum((m[key] for m in rest[1:]), rest[0][key]) for key in rest[0]}
        chosen = choose(localizer, training, shape, rules, barred)
        masks.append(mask := chosen["mask"].values.ravel())
        if mask.any():
            signs = np.sign(chosen["t"].values.ravel()[mask])
            areas.append(_area(localizer, part, pooled(training, names), mask, signs, rules))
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


def _deal(responses: Mapping[str, Responses], folds: int, seed: int) -> dict[str, np.ndarray]:
    """Each item's fold. Every condition is dealt evenly, and a situation has one fold in all."""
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


def _area(
    localizer: Localizer,
    held: Mapping[str, Responses],
    training: Moments,
    mask: Bool[np.ndarray, " unit"],
    signs: Float[np.ndarray, " selected"],
    rules: Rules,
) -> float:
    """Under the ROC curve of the signed z-scores, with the training items' means and spreads."""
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
