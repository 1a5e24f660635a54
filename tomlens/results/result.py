"""What all results share: their stimuli, a record, a display, and files."""

import html
from abc import abstractmethod
from collections.abc import Hashable, Iterable, Mapping, Sequence
from copy import deepcopy
from functools import cached_property
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import xarray as xr
from plotly.graph_objects import Figure

from tomlens.errors import TomlensError, warn
from tomlens.results import storage
from tomlens.results.breakdown import Breakdown
from tomlens.results.display import as_text, html_notes, html_table
from tomlens.results.schema import read_record, write_record
from tomlens.stories.generate.generators import named_wordings
from tomlens.stories.items import (
    has_key,
    merge_copies,
    merge_spellings,
    meta_values,
    places_of,
    to_json,
)

# The probability that the answers must have together, for the choice among them to mean anything.
LEAST_ANSWER_MASS = 1e-3


class Result(storage.Storable):
    """`record` says how the result was made."""

    # The axis of the data along which the stimuli lie.
    item_axis: ClassVar[str]

    def __init__(
        self,
        data: xr.Dataset,
        items: Sequence[Any],
        record: Mapping[str, Any],
        parts: Mapping[str, "Result"] | None = None,
    ) -> None:
        if (scored := data.sizes[self.item_axis]) != len(items):
            raise TomlensError(
                f"There are {len(items)} {self.item_axis}s, but scores for {scored}."
            )
        self.data = data
        self.items = list(items)
        self.record: Any = deepcopy(record)
        self.parts: dict[str, Any] = dict(parts or {})

    @abstractmethod
    def plot(self) -> Figure: ...

    @abstractmethod
    def _table(self) -> pd.DataFrame: ...

    @abstractmethod
    def headline(self) -> list[str]: ...

    @classmethod
    @abstractmethod
    def plot_together(cls, results: Mapping[str, Self]) -> Figure: ...

    @staticmethod
    @abstractmethod
    def read_item(text: str) -> Any: ...

    @property
    def engine(self) -> str:
        return self.record["engine"]

    @property
    def notes(self) -> list[str]:
        """What to know before trusting the numbers."""
        return [*self.warnings(), *self._remarks()]

    def to_frame(self) -> pd.DataFrame:
        """The whole result as a tidy table."""
        return self._table()

    def by(self, key: str) -> Breakdown[Self]:
        """The same result for each value of a key of the stimuli's `meta`, such as "wording"."""
        places = self._places(key)
        # A part that lacks the key, as a control may, goes with the groups of this result.
        indexed = {
            name: part._places(key) if all(has_key(item, key) for item in part.items) else None
            for name, part in self.parts.items()
        }
        by_group = {name: places_of(part.groups) for name, part in self.parts.items()}

        def in_part(name: str, value: Hashable) -> list[int]:
            if (own := indexed[name]) is not None:
                return own.get(value, [])
            groups = set(self.groups[places[value]])
            return sorted(n for group in groups for n in by_group[name].get(group, ()))

        return Breakdown(
            key,
            {
                value: self._where(key, value, keep, {n: in_part(n, value) for n in self.parts})
                for value, keep in places.items()
            },
        )

    def __repr__(self) -> str:
        table = self._shown().to_string(index=False, float_format="{:.2f}".format, na_rep="")
        return "\n".join([*self.headline(), table, *(f"Note: {note}" for note in self.notes)])

    def _repr_html_(self) -> str:
        lines = "<br>".join(map(html.escape, self.headline()))
        return as_text(f"<p>{lines}</p>{html_table(self._shown())}{html_notes(self.notes)}")

    def _shown(self) -> pd.DataFrame:
        return self._table()

    def warnings(self) -> list[str]:
        """The notes that are also warnings."""
        return list(self.record.get("notes", []))

    @property
    def _no_verdict(self) -> str:
        """Why no verdict can be given, if the model would go on with none of the answers."""
        if "answer_mass" not in self.data:
            return ""
        if (mass := float(self.data["answer_mass"].median())) >= LEAST_ANSWER_MASS:
            return ""
        return (
            f"No verdict: the model gives the answers almost no probability (typically {mass:.0e} "
            "for all together), so it is not answering the question. See what it writes with "
            "tomlens.generate, and change the prompt or its format."
        )

    def _remarks(self) -> list[str]:
        notes, groups = [], self.counted_groups
        if edits := self.record.get("edits"):
            more = f"; and {len(edits) - 3} more" if len(edits) > 3 else ""
            notes.append(f"Run under edits: {'; '.join(edits[:3])}{more}.")
        if wordings := named_wordings(self.items):
            these = "this wording" if len(wordings) == 1 else "these wordings"
            notes.append(
                f"This holds for {these} alone: {', '.join(wordings)}. The default stories vary it."
            )
        if left_out := self.record.get("left_out"):
            notes.append(left_out)
        if groups == 1:
            notes.append("With only one group there are no intervals over groups.")
        if (noise := self.record["rounding_noise"]) is not None:
            notes.append(
                f"In {self.record['dtype']}, scores move by up to {noise:.2g} when only the "
                "batch's shape changes. Smaller raw effects may be rounding."
            )
        return notes

    @property
    def counted_groups(self) -> int:
        return len(set(self.groups))

    def issue_warnings(self) -> Self:
        for caution in self.warnings():
            warn(caution)
        return self

    @cached_property
    def groups(self) -> np.ndarray:
        return np.array(merge_copies(self.items, self.data["group"].values.tolist()))

    @property
    def seed(self) -> int:
        return self.record["seed"]

    def take(self, keep: np.ndarray | list[int], parts: Mapping[str, Self] | None) -> Self:
        """The result on some of its items, given as booleans or as their places."""
        is_mask = isinstance(keep, np.ndarray) and keep.dtype == bool
        places = np.flatnonzero(keep) if is_mask else keep
        items = [self.items[place] for place in places]
        return type(self)(self.data.isel({self.item_axis: places}), items, self.record, parts)

    def _places(self, key: str) -> dict[Hashable, list[int]]:
        """For each value of a key of `meta`, the places of the items that have it."""
        return places_of(merge_spellings(meta_values(self.items, key), repr(key)))

    def _where(
        self, key: str, value: Hashable, keep: list[int], in_parts: Mapping[str, list[int]]
    ) -> Self:
        """One result of `by`: the items at these places, and those of each part."""
        parts = {name: self.parts[name].take(at, None) for name, at in in_parts.items() if at}
        return self.take(keep, parts)

    def serialize(self, arrays: storage.Arrays) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "record": write_record(self.record),
            f"{self.item_axis}s": [to_json(item, with_controls=True) for item in self.items],
            "data": storage.pack(self.data, arrays),
            "parts": {name: part.serialize(arrays) for name, part in self.parts.items()},
        }

    @classmethod
    def deserialize(cls, described: dict[str, Any], arrays: storage.Arrays) -> Self:
        parts: dict[str, Any] = {
            name: storage.KINDS[part["kind"]].deserialize(part, arrays)
            for name, part in described["parts"].items()
        }
        items = [cls.read_item(item) for item in described[f"{cls.item_axis}s"]]
        return cls(
            storage.unpack(described["data"], arrays),
            items,
            read_record(described["record"]),
            parts,
        )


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
