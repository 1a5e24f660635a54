"""`Schedule`: applies token edits to a batch of rows, in which each row is one token.

A *token edit* is a user's change, such as an ablation, as a function of one token's activation. It
acts at one *hook point*: a kind of activation (a site) in one layer. The fast runner
(`engine/fast`) and `batch_hooks.py` make a schedule once for a batch, and call it at each hook
point.
"""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Iterable
from functools import partial

import torch
from jaxtyping import Float
from torch import Tensor

from tomlens.engine.model.view import SiteLayer
from tomlens.engine.runners.jobs import TokenEdit, TokenEdits

_ON_CPU = partial(torch.tensor, device="cpu")


class Schedule:
    """The token edits of each row of a batch, sorted by the hook point at which they act.

    Rows that have the same edits are edited in one call. A schedule can serve as a `SiteHook`
    (`engine/fast/block.py`), the callback that the fast runner calls at every site.

    Args:
        edits_by_row: The edits of each row.
        indices: Makes a tensor of row numbers. On the model's device it saves a copy at each use.
    """

    def __init__(
        self, edits_by_row: Iterable[TokenEdits], indices: Callable[[list[int]], Tensor] = _ON_CPU
    ) -> None:
        rows: dict[TokenEdits, list[int]] = defaultdict(list)
        for row, edits in enumerate(edits_by_row):
            if edits:
                rows[edits].append(row)
        # For each hook point: groups of rows, as a list and as a tensor, with their edits in order.
        self.steps: dict[SiteLayer, list[tuple[list[int], Tensor, list[TokenEdit]]]] = {}
        for edits, members in rows.items():
            here, index = defaultdict(list), indices(members)
            for edit in edits:
                here[edit.site, edit.layer].append(edit)
            for key, listed in here.items():
                self.steps.setdefault(key, []).append((members, index, listed))

    def wants(self, site: str, layer: int) -> bool:
        """Whether any row has an edit at this hook point."""
        return (site, layer) in self.steps

    def __call__(
        self, site: str, layer: int, values: Float[Tensor, "row *site"], limit: int | None = None
    ) -> Float[Tensor, "row *site"]:
        """Apply the edits at this hook point in place, to all rows or to those before `limit`."""
        for members, index, edits in self.steps.get((site, layer), ()):
            if count := bisect_left(members, len(values) if limit is None else limit):
                rows = index[:count].to(values.device)
                picked = values[rows]
                for edit in edits:
                    edit.apply(picked)
                values[rows] = picked
        return values
