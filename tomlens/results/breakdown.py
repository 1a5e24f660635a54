"""The result of `.by(key)` and of `compare`."""

from collections.abc import Hashable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

import pandas as pd
from plotly.graph_objects import Figure

from tomlens.disk import FilePath
from tomlens.results.display import as_text, html_table
from tomlens.results.storage import write_csv

if TYPE_CHECKING:
    from tomlens.results.result import Result

R = TypeVar("R", bound="Result")


class Breakdown(Mapping[Hashable, R], Generic[R]):
    """A result for each value of a key, with one table and one figure for them all."""

    def __init__(self, key: str, results: Mapping[Hashable, R]) -> None:
        self._key, self._results = key, results

    def __getitem__(self, value: Hashable) -> R:
        return self._results[value]

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    def to_frame(self) -> pd.DataFrame:
        return self._stack([result.to_frame() for result in self.values()])

    def plot(self) -> Figure:
        named = {self._name(value): result for value, result in self.items()}
        return type(next(iter(self.values())))._plot_together(named)

    def __repr__(self) -> str:
        return "\n\n".join(f"{self._key} = {value}\n{result!r}" for value, result in self.items())

    def to_csv(self, path: FilePath) -> Path:
        return write_csv(path, self.to_frame())

    def _name(self, value: Hashable) -> str:
        return str(value) if self._key in ("model", "run") else f"{self._key} = {value}"

    def _repr_html_(self) -> str:
        rows = max(3, 60 // len(self))
        return as_text(html_table(self._stack([r._shown().head(rows) for r in self.values()])))

    def _stack(self, frames: list[pd.DataFrame]) -> pd.DataFrame:
        column = f"meta.{self._key}" if self._key in frames[0] else self._key
        for value, frame in zip(self, frames, strict=True):
            frame.insert(0, column, pd.Series([value] * len(frame), index=frame.index))
        return pd.concat(frames, ignore_index=True)
