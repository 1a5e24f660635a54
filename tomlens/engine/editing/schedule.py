"""Changes applied to a batch of rows, in which each row is one token."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable

import torch
from jaxtyping import Float
from torch import Tensor

from tomlens.engine.runners.jobs import TokenEdit, TokenEdits


class Schedule:
    """For each (site, layer) in `steps`: which rows get which changes, in order."""

    def __init__(self, changes_by_row: Iterable[TokenEdits]) -> None:
        rows: dict[TokenEdits, list[int]] = defaultdict(list)
        for row, changes in enumerate(changes_by_row):
            if changes:
                rows[changes].append(row)
        self.steps: dict[tuple[str, int], list[tuple[list[int], Tensor, list[TokenEdit]]]] = {}
        for changes, members in rows.items():
            here, index = defaultdict(list), torch.tensor(members, device="cpu")
            for change in changes:
                here[change.site, change.layer].append(change)
            for key, listed in here.items():
                self.steps.setdefault(key, []).append((members, index, listed))

    def wants(self, site: str, layer: int) -> bool:
        return (site, layer) in self.steps

    def __call__(
        self, site: str, layer: int, values: Float[Tensor, "row *site"], limit: int | None = None
    ) -> Float[Tensor, "row *site"]:
        """In place, on the rows before `limit`."""
        for members, index, changes in self.steps.get((site, layer), ()):
            if count := bisect_left(members, len(values) if limit is None else limit):
                rows = index[:count].to(values.device)
                picked = values[rows]
                for change in changes:
                    change.apply(picked)
                values[rows] = picked
        return values
