"""`Breakdown`: several results of one kind, which can be printed, exported and drawn together.

`result.by(key)` returns one, with a result for each value of a property of the stimuli, such as
their wording. So does `tomlens.compare`, whose key is "model" or "run". A result's *notes* are the
sentences of caution that are printed under its table and in the title of its figure.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Generic, TypeVar

import pandas as pd
from plotly.graph_objects import Figure

from tomlens.disk import FilePath
from tomlens.results.display import as_text, html_notes, html_table
from tomlens.results.storage import write_csv

if TYPE_CHECKING:
    from tomlens.results.result import Result

R = TypeVar("R", bound="Result")


def shared_notes(results: Mapping[str, "Result"]) -> list[str]:
    """Title lines for several results: first their models, and then each of their notes once.

    A note that only some of the results have begins with their names.
    """
    noted = defaultdict(list)
    for name, result in results.items():
        for note in result.notes:
            noted[note].append(name)
    models = dict.fromkeys(str(result.record["model"]) for result in results.values())
    notes = [n if len(of) == len(results) else f"({', '.join(of)}) {n}" for n, of in noted.items()]
    return [", ".join(models), *notes]


class Breakdown(Mapping[Hashable, R], Generic[R]):
    """A mapping from the values of a key to results, with one table and one figure for all."""

    def __init__(self, key: str, results: Mapping[Hashable, R]) -> None:
        self._key, self._results = key, results

    def __getitem__(self, value: Hashable) -> R:
        return self._results[value]

    def __iter__(self) -> Iterator[Hashable]:
        return iter(self._results)

    def __len__(self) -> int:
        return len(self._results)

    @property
    def notes(self) -> list[str]:
        """The notes of all results, each once, with the names of the results that it is about."""
        return shared_notes(self._named)[1:]

    @property
    def _named(self) -> dict[str, R]:
        """The results under the names that figures and notes give them."""
        prefix = "" if self._key in ("model", "run") else f"{self._key} = "
        return {f"{prefix}{value!s}": result for value, result in self.items()}

    def to_frame(self) -> pd.DataFrame:
        """The tables of all results, one under the other, with a first column for the key."""
        return self._stack([result.to_frame() for result in self.values()])

    def plot(self) -> Figure:
        """Draw all results in one figure."""
        return type(next(iter(self.values()))).plot_together(self._named)

    def __repr__(self) -> str:
        return "\n\n".join(f"{self._key} = {value}\n{result!r}" for value, result in self.items())

    def to_csv(self, path: FilePath, *, overwrite: bool = False) -> Path:
        """Write `to_frame()` as CSV.

        Args:
            path: Where to write. An earlier export is replaced, unless it has been changed since.
            overwrite: Replace any other file at `path` too.

        Returns:
            The path of the file.
        """
        return write_csv(path, [self.to_frame()], overwrite)

    def _repr_html_(self) -> str:
        rows = max(3, 60 // len(self))
        table = html_table(self._stack([r.display_table().head(rows) for r in self.values()]))
        return as_text(table + html_notes(self.notes))

    def _stack(self, frames: list[pd.DataFrame]) -> pd.DataFrame:
        """Join one table for each result, after inserting a column that holds the key's value."""
        column = f"meta.{self._key}" if self._key in frames[0] else self._key
        for value, frame in zip(self, frames, strict=True):
            frame.insert(0, column, pd.Series([value] * len(frame), index=frame.index))
        return pd.concat(frames, ignore_index=True)
