"""What all results share: their stimuli, a record, a display, and files."""

import hashlib
import html
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence
from copy import deepcopy
from importlib.metadata import version
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Bool
from plotly.graph_objects import Figure

from tomlens.disk import FilePath
from tomlens.errors import TomlensError, warn
from tomlens.results import storage
from tomlens.results.breakdown import Breakdown
from tomlens.results.display import as_text, html_notes, html_table
from tomlens.stories.items import has_key, meta_values, to_json, warn_of_lookalikes

FEW_GROUPS = 10


class Result(ABC):
    """`record` says how the result was made."""

    _kind: ClassVar[str]
    # The axis of the data along which the stimuli lie.
    _axis: ClassVar[str]
    # Whether intervals are bootstraps, which run narrow with few groups.
    _resamples: ClassVar[bool] = True

    def __init__(
        self,
        data: xr.Dataset,
        items: Sequence[Any],
        record: dict[str, Any],
        parts: Mapping[str, "Result"] | None = None,
    ) -> None:
        if (scored := data.sizes[self._axis]) != len(items):
            raise TomlensError(f"There are {len(items)} {self._axis}s, but scores for {scored}.")
        self._data = data
        self._items = list(items)
        self.record = deepcopy(record)
        self._parts: dict[str, Any] = dict(parts or {})

    @abstractmethod
    def plot(self) -> Figure: ...

    @abstractmethod
    def _table(self) -> pd.DataFrame: ...

    @abstractmethod
    def _headline(self) -> list[str]: ...

    @classmethod
    @abstractmethod
    def _plot_together(cls, results: Mapping[str, Self]) -> Figure: ...

    @staticmethod
    @abstractmethod
    def _read_item(text: str) -> Any: ...

    @property
    def engine(self) -> str:
        return self.record["engine"]

    @property
    def notes(self) -> list[str]:
        """What to know before trusting the numbers."""
        return [*self._cautions(), *self._remarks()]

    def to_frame(self) -> pd.DataFrame:
        """The whole result as a tidy table."""
        return self._table()

    def to_csv(self, path: FilePath) -> Path:
        """Write `to_frame()`, with text that a spreadsheet keeps as text."""
        return storage.write_csv(path, self.to_frame())

    def by(self, key: str) -> Breakdown[Self]:
        """The same result for each value of a key of the stimuli's `meta`, such as "wording"."""
        values = dict.fromkeys(meta_values(self._items, key))
        warn_of_lookalikes(values, repr(key))
        return Breakdown(key, {value: self._where(key, value) for value in values})

    def save(self, path: FilePath) -> Path:
        """Write a file that `tomlens.load_result` opens with no model."""
        storage.check_suffix(path)
        arrays: storage.Arrays = {}
        return storage.write(path, self._describe(arrays), arrays)

    def __repr__(self) -> str:
        table = self._shown().to_string(index=False, float_format="{:.2f}".format, na_rep="")
        return "\n".join([*self._headline(), table, *(f"Note: {note}" for note in self.notes)])

    def _repr_html_(self) -> str:
        lines = "<br>".join(map(html.escape, self._headline()))
        return as_text(f"<p>{lines}</p>{html_table(self._shown())}{html_notes(self.notes)}")

    def _shown(self) -> pd.DataFrame:
        return self._table()

    def _cautions(self) -> list[str]:
        """The notes that are also warnings."""
        return list(self.record.get("notes", []))

    def _remarks(self) -> list[str]:
        notes, groups = [], self._counted_groups
        if edits := self.record.get("edits"):
            more = f"; and {len(edits) - 3} more" if len(edits) > 3 else ""
            notes.append(f"Run under edits: {'; '.join(edits[:3])}{more}.")
        if groups == 1:
            notes.append("With only one group there are no intervals from resampling.")
        elif 1 < groups < FEW_GROUPS and self._resamples:
            notes.append(f"With only {groups} groups, bootstrap intervals run narrow.")
        if (noise := self.record["rounding_noise"]) is not None:
            notes.append(
                f"In {self.record['dtype']}, scores move by up to {noise:.2g} when only the "
                "batch's shape changes. Smaller raw effects may be rounding."
            )
        return notes

    @property
    def _counted_groups(self) -> int:
        return len(set(self._groups))

    def _warned(self) -> Self:
        for caution in self._cautions():
            warn(caution)
        return self

    @property
    def _groups(self) -> np.ndarray:
        return self._data["group"].values

    @property
    def _seed(self) -> int:
        return self.record["seed"]

    def _take(self, keep: Bool[np.ndarray, " item"], parts: Mapping[str, Self] | None) -> Self:
        items = [item for item, kept in zip(self._items, keep, strict=True) if kept]
        return type(self)(self._data.isel({self._axis: keep}), items, self.record, parts)

    def _has(self, key: str, value: Hashable) -> Bool[np.ndarray, " item"]:
        # Through a set, so that NaN equals itself as it does among the keys of a breakdown.
        return np.array([found in {value} for found in meta_values(self._items, key)])

    def _where(self, key: str, value: Hashable) -> Self:
        keep, parts = self._has(key, value), {}
        for name, part in self._parts.items():
            if all(has_key(item, key) for item in part._items):
                in_part = part._has(key, value)
            else:
                in_part = np.isin(part._groups, self._groups[keep])
            if in_part.any():
                parts[name] = part._take(in_part, None)
        return self._take(keep, parts)

    def _describe(self, arrays: storage.Arrays) -> dict[str, Any]:
        return {
            "kind": self._kind,
            "record": self.record,
            f"{self._axis}s": [to_json(item) for item in self._items],
            "data": storage.pack(self._data, arrays),
            "parts": {name: part._describe(arrays) for name, part in self._parts.items()},
        }


def provenance(items: Sequence[Any], seed: int, **arguments: Any) -> dict[str, Any]:
    """The part of a record that needs no model."""
    packages = ("tomlens", "torch", "transformer-lens", "transformers")
    return {
        "stimuli_hash": hashlib.sha256("\n".join(map(to_json, items)).encode()).hexdigest(),
        "versions": {package: version(package) for package in packages},
        "seed": int(seed),
        "rounding_noise": None,
        "arguments": arguments,
    }


def compare(results: Iterable[Result] | Mapping[str, Result]) -> Breakdown[Any]:
    """Results of one kind in one table and one figure: by model, or under the keys of a dict."""
    given = results.values() if isinstance(results, Mapping) else results
    listed = list(given) if isinstance(given, Iterable) else []
    if len({type(result) for result in listed}) != 1 or not isinstance(listed[0], Result):
        raise TomlensError("compare takes a list or a dict of results of one kind.")
    if isinstance(results, Mapping):
        return Breakdown("run", dict(zip(results, listed, strict=True)))
    named: dict[Hashable, Result] = {result.record["model"]: result for result in listed}
    if len(named) < len(listed):
        raise TomlensError("Two results are of one model. Name them, in a dict.")
    if len({result.record["stimuli_hash"] for result in listed}) > 1:
        warn("These results are on different stimuli, so a difference may not be the model's.")
    return Breakdown("model", named)
