"""The units' responses to the items of a condition, and their reduction to moments.

A localizer compares how a model's units respond to target and to control *conditions*, which are
kinds of text. An *item* is one text. Items that tell the same *situation* are not independent, so
they are averaged first. `gather` then reduces them to `Moments`, the means and variances from which
`selecting.py` computes t-tests. A *paired* test matches each target item with the control item of
the same id.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from jaxtyping import Float
from scipy import sparse

from tomlens.errors import TomlensError
from tomlens.studies.localizers.moments import Moments
from tomlens.studies.localizers.selecting import MomentsByKey


class Responses(NamedTuple):
    """The units' responses to the items of one condition.

    For a paired test, the rows of both conditions are in the same order.

    Attributes:
        lengths: Each item's number of tokens.
        groups: The situation that each item tells. With None, each has its own.
    """

    values: Float[np.ndarray, "item unit"]
    lengths: Float[np.ndarray, " item"] | None = None
    groups: np.ndarray | None = None

    def take(self, rows: Any) -> "Responses":
        """The responses to some of the items."""
        return Responses(self.values[rows], *(None if x is None else x[rows] for x in self[1:]))

    @property
    def situations(self) -> np.ndarray:
        """The number of each item's situation, counted in order of first appearance."""
        return np.arange(len(self.values)) if self.groups is None else pd.factorize(self.groups)[0]

    def by_situation(self) -> tuple[np.ndarray, np.ndarray | None]:
        """Return the mean absolute response to each situation, and its items' mean length.

        If every item is its own situation, the values keep their signs, which `Moments` drops.
        """
        counts = np.bincount(codes := self.situations)
        if len(counts) == len(codes):
            return self.values, self.lengths
        means = sparse.csr_array((1 / counts[codes], (codes, np.arange(len(codes)))))
        # The first item is subtracted, so that rounding cannot make a constant unit vary.
        sizes = np.abs(self.values)
        found = sizes[0] + means @ (sizes - sizes[0])
        return found, None if self.lengths is None else means @ self.lengths


def gather(
    responses: Mapping[str, Responses], pairs: Sequence[tuple[str, str]], each: bool = True
) -> MomentsByKey:
    """The moments of the differences within `pairs` of conditions and, if `each`, of each one."""
    moments_of: dict[Any, Moments] = {
        name: Moments.of(*found.by_situation()) for name, found in responses.items() if each
    }
    for target, control in pairs:
        partners = responses[control]._replace(groups=responses[target].groups)
        (x, longer), (y, shorter) = responses[target].by_situation(), partners.by_situation()
        lengths = None if longer is None or shorter is None else longer - shorter
        moments_of[target, control] = Moments.of(x, lengths, y)
    for key, moments in moments_of.items():
        if not np.isfinite(moments.squares).all():
            raise TomlensError(f"{key!r} has values that are not finite. Remove those items.")
    return moments_of


def match_ids(target: Sequence[Any], control: Sequence[Any]) -> list[int]:
    """For each of the target's ids, the row of the control that has it."""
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
