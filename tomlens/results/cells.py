"""Cells picked from a sweep, or from probes."""

from collections.abc import Sequence
from typing import Any, Self

import pandas as pd

from tomlens.results.display import as_text, html_table


class Cell(tuple[int | str, ...]):
    """A cell's index on the swept axes, such as `(layer, head)`, with what was found there.

    `head` and `position` are None where the sweep has no such axis; `at` is the sweep's.
    """

    site: str
    at: str
    layer: int
    head: int | None
    position: int | str | None
    effect: float
    raw: float
    # What the cell of this rank gives on scenarios that did not rank it.
    held_out: float
    # A probe's cell has its test accuracy instead.
    accuracy: float
    # For validate: the scenarios that the cell was chosen on, and how its sweep counted columns.
    chosen_on: frozenset[str]
    _columns: int
    linked: bool
    _shown: str = "accuracy"

    def __new__(cls, index: tuple[int | str, ...], **found: Any) -> Self:
        cell = super().__new__(cls, index)
        vars(cell).update(found)
        return cell

    def __repr__(self) -> str:
        found = getattr(self, self._shown)
        return f"<{self.site} {label(self.layer, self.head, self.position)}: {found:.3f}>"


class Cells(list[Cell]):
    """A list of cells that shows as a table."""

    def __init__(self, cells: list[Cell], table: pd.DataFrame, hidden: Sequence[str] = ()) -> None:
        super().__init__(cells)
        self._table, self._hidden = table, list(hidden)

    def to_frame(self) -> pd.DataFrame:
        return self._table.copy()

    def _repr_html_(self) -> str:
        return as_text(html_table(self._table.drop(columns=self._hidden)))


def label(layer: int, head: int | None, position: int | str | None) -> str:
    name = f"layer {layer}" if head is None else f"{layer}.{head}"
    return name if position is None else f"{name} at {position}"
