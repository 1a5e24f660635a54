"""What all results share: the model's unedited behaviour, a record, a display, and files."""

import html
from abc import ABC, abstractmethod
from collections.abc import Hashable, Mapping, Sequence
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Bool, Float
from plotly.graph_objects import Figure

from tomlens.errors import TomlensError, counted, warn
from tomlens.results import storage
from tomlens.results.breakdown import Breakdown
from tomlens.results.display import as_text, html_table
from tomlens.results.statistics import Estimate, ratio_estimate, share
from tomlens.results.storage import FilePath
from tomlens.stories.pair import Pair, meta_values, to_json

FEW_GROUPS = 10


def right_sides(
    pairs: Sequence[Pair],
    clean: Float[np.ndarray, "pair *x"],
    corrupt: Float[np.ndarray, "pair *x"],
) -> dict[str, Bool[np.ndarray, "pair *x"]]:
    """From margins of the answer over the foil. A tie is wrong."""
    sign = np.array([1 if pair.same_answer else -1 for pair in pairs])
    right = {"clean": clean > 0, "corrupt": (corrupt.T * sign).T > 0}
    return right | {"both": right["clean"] & right["corrupt"]}


class Result(ABC):
    """`pairs` are the stimuli, and `record` says how the result was made."""

    _kind: ClassVar[str]

    def __init__(
        self,
        data: xr.Dataset,
        pairs: Sequence[Pair],
        record: dict[str, Any],
        parts: Mapping[str, Self] | None = None,
    ) -> None:
        if data.sizes["pair"] != len(pairs):
            raise TomlensError(
                f"There are {len(pairs)} pairs, but scores for {data.sizes['pair']}."
            )
        self._data = data
        self.pairs = list(pairs)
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

    @property
    def clean(self) -> xr.DataArray:
        """The unpatched metric of each clean prompt."""
        return self._data["clean"]

    @property
    def corrupt(self) -> xr.DataArray:
        """The unpatched metric of each corrupt prompt."""
        return self._data["corrupt"]

    @property
    def engine(self) -> str:
        return self.record["engine"]

    @cached_property
    def accuracy(self) -> dict[str, Estimate]:
        """The unedited model's share right on "clean", on "corrupt", and on "both"."""
        return {side: share(right, self._groups) for side, right in self._right.items()}

    @cached_property
    def gap(self) -> Estimate:
        """The mean of clean − corrupt."""
        return ratio_estimate(self._gaps, np.ones(len(self.pairs)), self._groups, self._seed)

    @property
    def notes(self) -> list[str]:
        """What to know before trusting the numbers."""
        notes, groups = self._cautions(), len(set(self._groups))
        if groups == 1:
            notes.append("With only one group there are no intervals.")
        elif groups < FEW_GROUPS:
            notes.append(f"With only {groups} groups, bootstrap intervals run narrow.")
        texts = {(frozenset([p.clean, p.corrupt]), p.answer, p.foil) for p in self.pairs}
        if len(texts) < groups:
            notes.append("Some pairs repeat, and count as new evidence. Give copies one group.")
        options = (sorted([p.answer.split(), p.foil.split()], key=len) for p in self.pairs)
        if any(longer[: len(shorter)] == shorter for shorter, longer in options):
            notes.append("Where one answer begins the other, the shorter always wins. End both.")
        if (noise := self.record["rounding_noise"]) is not None:
            notes.append(
                f"In {self.record['dtype']}, scores move by up to {noise:.2g} when only the "
                "batch's shape changes. Smaller raw effects may be rounding."
            )
        return notes

    def by(self, key: str) -> Breakdown[Self]:
        """The same result for each value of a key of the pairs' `meta`, such as "wording"."""
        values = dict.fromkeys(meta_values(self.pairs, key))
        return Breakdown(key, {value: self._where(key, value) for value in values})

    def to_frame(self, *, per_pair: bool = False) -> pd.DataFrame:
        """The summary as a table, or with `per_pair` the scores behind it."""
        return self._pair_table() if per_pair else self._table()

    def to_csv(self, path: FilePath, *, per_pair: bool = False) -> Path:
        return storage.write_csv(path, self.to_frame(per_pair=per_pair))

    def save(self, path: FilePath) -> Path:
        """Write a file that `tomlens.load_result` opens with no model."""
        if Path(path).suffix.lower() in (".csv", ".html", ".png", ".svg", ".pdf"):
            raise TomlensError(
                f"save writes a result file, not {Path(path).suffix}. Name it *.tomlens, or use "
                ".to_csv(path), .plot().write_html(path) or .plot().write_image(path)."
            )
        arrays: storage.Arrays = {}
        return storage.write(path, self._describe(arrays), arrays)

    def __repr__(self) -> str:
        table = self._shown().to_string(index=False, float_format="{:.2f}".format, na_rep="")
        return "\n".join([*self._headline(), table, *(f"Note: {note}" for note in self.notes)])

    def _repr_html_(self) -> str:
        lines = "<br>".join(map(html.escape, self._headline()))
        notes = "".join(f"<li>{html.escape(note)}</li>" for note in self.notes)
        return as_text(f"<p>{lines}</p>{html_table(self._shown())}<ul>{notes}</ul>")

    def _shown(self) -> pd.DataFrame:
        return self._table()

    def _doubts(self) -> list[str]:
        """What the model's behaviour says against reading edits at face value."""
        doubts = []
        if (both := self._both_right) < 0.5:
            doubts.append(
                f"The model mostly fails this task ({both:.0%} right on both sides), so these "
                "effects may not show how it is solved."
            )
        if self._answers_stay:
            doubts.append("The answer stays in these pairs: read raw, not shares of the gap.")
        elif not self.gap.excludes_zero:
            doubts.append("The gap is not shown to differ from zero: read raw, not shares of it.")
        if self.gap.value < 0 and self.record["metric"] != "kl" and not self._answers_stay:
            doubts.append(
                "The gap is negative, so a positive share moves away from the answer. Check that "
                "answer and foil are the right way round."
            )
        return doubts

    def _cautions(self) -> list[str]:
        return [*self.record.get("notes", []), *self._doubts()]

    def _warned(self) -> Self:
        for caution in self._cautions():
            warn(caution)
        return self

    @property
    def _shares_mean_something(self) -> bool:
        return self.gap.excludes_zero and not self._answers_stay

    @property
    def _groups(self) -> np.ndarray:
        return self._data["group"].values

    @property
    def _seed(self) -> int:
        return self.record["seed"]

    @property
    def _gaps(self) -> Float[np.ndarray, " pair"]:
        return self.clean.values.astype(float) - self.corrupt.values

    @property
    def _right(self) -> dict[str, Bool[np.ndarray, " pair"]]:
        margins = self._data["clean_margin"].values, self._data["corrupt_margin"].values
        return right_sides(self.pairs, *margins)

    @property
    def _answers_stay(self) -> bool:
        return all(pair.same_answer for pair in self.pairs)

    @property
    def _both_right(self) -> float:
        """The model's accuracy, before any choice of the pairs that it gets right."""
        kept = self.record.get("kept")
        return kept["pairs"] / kept["of"] if kept else self.accuracy["both"].value

    def _behaviour(self) -> str:
        count, right = counted(len(self.pairs), "pair"), f"both sides right {self._both_right:.0%}"
        if kept := self.record.get("kept"):
            count, right = f"{count} (only those right)", f"{right} of {kept['of']}"
        return f"{count}, {right}, gap {self.gap}"

    def _pair_table(self) -> pd.DataFrame:
        columns = [*sorted(set(self._data.coords) - set(self._data.dims), key=str), *self._data]
        frame = self._data.to_dataframe(self._dims())[columns].reset_index()
        texts = [
            {"clean_prompt": p.clean, "corrupt_prompt": p.corrupt, "answer": p.answer}
            | {"foil": p.foil, **{f"meta.{key}": value for key, value in (p.meta or {}).items()}}
            for p in self.pairs
        ]
        return frame.join(pd.DataFrame(texts, index=self._data["pair"].values), on="pair")

    def _dims(self) -> list[Hashable]:
        return list(max(self._data.values(), key=lambda variable: variable.ndim).dims)

    def _take(self, keep: Bool[np.ndarray, " pair"], parts: Mapping[str, Self] | None) -> Self:
        pairs = [pair for pair, kept in zip(self.pairs, keep, strict=True) if kept]
        return type(self)(self._data.isel(pair=keep), pairs, self.record, parts)

    def _has(self, key: str, value: Hashable) -> Bool[np.ndarray, " pair"]:
        # Through a set, so that NaN equals itself as it does among the keys of a breakdown.
        return np.array([found in {value} for found in meta_values(self.pairs, key)])

    def _where(self, key: str, value: Hashable) -> Self:
        keep, parts = self._has(key, value), {}
        for name, part in self._parts.items():
            if all(key in (pair.meta or {}) for pair in part.pairs):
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
            "pairs": [to_json(pair) for pair in self.pairs],
            "data": storage.pack(self._data, arrays),
            "parts": {name: part._describe(arrays) for name, part in self._parts.items()},
        }
