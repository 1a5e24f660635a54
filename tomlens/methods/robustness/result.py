"""The result of `evaluate_robustness`."""

import json
from collections.abc import Hashable, Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from tomlens.errors import counted
from tomlens.plots.forest import forest
from tomlens.plots.theme import Title
from tomlens.results.breakdown import shared_notes
from tomlens.results.result import Result
from tomlens.results.statistics import (
    CHANGE_OF_SHARE,
    NOTHING,
    SHARE,
    Estimate,
    mean_estimate,
    ratio_estimate,
    share,
)
from tomlens.stories.pair import Pair, from_fields
from tomlens.stories.question import Question

ORIGINAL = "original"


class Robustness(Result):
    """Each variation is set against the originals of just those items that it could change."""

    kind = "robustness"
    item_axis = "item"

    @staticmethod
    def read_item(text: str) -> Pair | Question:
        fields = json.loads(text)
        return from_fields(fields) if "clean" in fields else Question(**fields)

    @property
    def results(self) -> dict[str, Any]:
        """The evaluation of each variation, or with `k` its sweep."""
        return dict(self.parts)

    def plot(self) -> Figure:
        return forest({"": self._rows}, Title("What holds?", [*self.headline(), *self.notes]))

    @classmethod
    def plot_together(cls, results: Mapping[str, Self]) -> Figure:
        series = {name: result._rows for name, result in results.items()}
        return forest(series, Title("What holds?", shared_notes(results)))

    @cached_property
    def _found(self) -> dict[str, dict[str, Any]]:
        right, k = self.data["right"].values, self.record["arguments"]["k"]
        found = {}
        for name, column in zip(self.data["variation"].values.tolist(), right.T, strict=True):
            kept = ~np.isnan(column)
            after, before, groups = column[kept], right[kept, 0], self.groups[kept]
            row: dict[str, Any] = {"items": int(kept.sum()), "accuracy": share(after, groups)}
            if name != ORIGINAL and kept.any():
                row["change"] = mean_estimate(after - before, groups, self.seed, CHANGE_OF_SHARE)
                row["held"] = self._held(after, before, groups)
                if k is not None:
                    first = self.parts[ORIGINAL].take(kept, None)
                    row["agreement"], _, row["correlation"], _ = first.agreement(
                        self.parts[name], k
                    )
            found[name] = row
        return found

    def _held(self, after: np.ndarray, before: np.ndarray, groups: np.ndarray) -> Estimate:
        """Of what was right, the share that stays right."""
        if not (had := before > 0).any():
            return NOTHING
        held = np.minimum(after, before)[had]
        return ratio_estimate(held, before[had], groups[had], self.seed, SHARE)

    @cached_property
    def _rows(self) -> pd.DataFrame:
        k = self.record["arguments"]["k"]
        sections = {"accuracy": "accuracy", "held": "of what was right, the share that holds"}
        chances = {"accuracy": self.chance, "held": np.nan}
        if k is not None:
            sections["agreement"] = f"of the top {k} heads, the share that stays"
            chances["agreement"] = k / self.parts[ORIGINAL].layout.size
        rows = [
            (section, "share", name, *row.get(key, NOTHING), chances[key])
            for key, section in sections.items()
            for name, row in self._found.items()
            if key == "accuracy" or name != ORIGINAL
        ]
        return pd.DataFrame(
            rows, columns=["section", "unit", "name", "value", "low", "high", "chance"]
        )

    @property
    def chance(self) -> float:
        return getattr(self.parts[ORIGINAL], "chance", 0.25)

    def _table(self) -> pd.DataFrame:
        rows = []
        for name, found in self._found.items():
            row: dict[str, Any] = {"variation": name}
            for key, value in found.items():
                names = key, f"{key}_low", f"{key}_high"
                row |= (
                    zip(names, value, strict=True) if isinstance(value, Estimate) else {key: value}
                )
            rows.append(row)
        return pd.DataFrame(rows)

    def _shown(self) -> pd.DataFrame:
        def shown(value: Any) -> Any:
            return (
                ("" if np.isnan(value[0]) else f"{value}") if isinstance(value, Estimate) else value
            )

        rows = [
            {"variation": n} | {k: shown(v) for k, v in r.items()} for n, r in self._found.items()
        ]
        return pd.DataFrame(rows)

    def _where(
        self, key: str, value: Hashable, keep: list[int], in_parts: Mapping[str, list[int]]
    ) -> Self:
        """By the originals' meta, since a variation may change it."""
        varied = {name: at[keep][at[keep] >= 0].tolist() for name, at in self._varied.items()}
        return super()._where(key, value, keep, varied)

    @cached_property
    def _varied(self) -> dict[str, np.ndarray]:
        """For each variation, each item's place among the varied ones, or -1."""
        is_varied = self.data["right"].notnull()
        marks = {name: is_varied.sel(variation=name).values for name in self.parts}
        return {name: np.where(one, one.cumsum() - 1, -1) for name, one in marks.items()}

    def warnings(self) -> list[str]:
        accuracy = self._found[ORIGINAL]["accuracy"]
        note = f"The original accuracy, {accuracy}, is not shown to beat guessing."
        return super().warnings() + [note] * (not accuracy.low > self.chance)

    def _remarks(self) -> list[str]:
        total, notes = len(self.items), super()._remarks()
        if left := {
            name: total - row["items"] for name, row in self._found.items() if row["items"] < total
        }:
            counts = ", ".join(f"{name} {count}" for name, count in left.items())
            notes.append(f"Of {total} items, these could not be varied: {counts}.")
        if (k := self.record["arguments"]["k"]) and self.counted_groups > 1:
            halves = self.parts[ORIGINAL].stability(k).overlap
            notes.append(
                f"Two halves of the original stories agree on {halves:.0%} of their top {k}."
            )
        return notes

    def headline(self) -> list[str]:
        is_pair = isinstance(self.items[0], Pair)
        items = counted(len(self.items), "pair" if is_pair else "question")
        return [f"{self.record['model']}: {items}{', right on both sides' * is_pair}"]
