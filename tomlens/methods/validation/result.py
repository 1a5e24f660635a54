"""The result of `validate`."""

from collections.abc import Mapping
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float
from plotly.graph_objects import Figure

from tomlens.errors import TomlensError, counted
from tomlens.plots.bars import interval_bars
from tomlens.plots.theme import Title
from tomlens.results.breakdown import shared_notes
from tomlens.results.pair_result import PairResult, right_sides
from tomlens.results.statistics import ALPHA, Estimate


class Validation(PairResult):
    """Chosen heads edited together on both prompts, beside random sets of heads.

    A contrast steering stands beside contrasts with flipped labels, and any other beside random
    directions. When patching or steering, an effect is the mean
    over both prompts, as a share of the gap. When ablating, it is the share of the gap that is
    lost. It is raw where shares mean nothing.
    """

    kind = "validation"

    @cached_property
    def effect(self) -> Estimate:
        """The effect of the chosen heads."""
        return self._estimate(self._changes[:, 0])

    @cached_property
    def advantage(self) -> Estimate:
        """How far that effect exceeds the mean of the random sets, pair by pair."""
        return self._estimate(self._changes[:, 0] - self._changes[:, 1:].mean(1))

    @cached_property
    def p_value(self) -> float:
        """The share of all sets, the chosen one included, whose effect is as large as its."""
        effects = self._changes.sum(0) / self._scale.sum()
        is_as_large = effects >= effects[0]
        if len(tied := self._tied) > 1 and "gap_alone" in self.data:
            # Sets that all do the same together are ranked by what their heads do one at a time.
            left = self.data["gap_alone"].values[:, tied]
            # A pooled result may know that for only some of its pairs.
            leads = np.ma.masked_invalid(left - left[:, :1]).mean(0) / self._scale.mean()
            is_as_large[tied] = leads.filled(0) <= self._margin
        return float(is_as_large.mean())

    @property
    def verdict(self) -> str:
        if self._no_verdict:
            return self._no_verdict
        sets = self._changes.shape[1]
        facts = (
            f"effect {self.effect} ({self.scale_name}); less the mean of "
            f"{counted(sets - 1, self._rival)}, {self.advantage}; p = {self.p_value:.3f}"
        )
        is_large = abs(self._changes[:, 0].mean()) > self.noise_floor
        is_ahead = is_large and self.effect.low > 0 and self.advantage.low > 0
        subject = "The steering vectors" if self._is_steering else "The heads"
        if is_ahead and self.p_value <= ALPHA:
            return f"{subject} matter more than random ones: {facts}."
        if 1 / sets > ALPHA or self.counted_groups < 2:
            return f"Not tested: {self._lack}; {facts}."
        return f"{subject} are not shown to matter more than random ones: {facts}."

    def plot(self) -> Figure:
        """The effect of the chosen heads and of each random set."""
        table = self._table()[1:].rename(columns={"effect": "value"})
        is_chosen = table["set"] == "chosen"
        series = {"chosen": table.where(is_chosen), "random": table.where(~is_chosen)}
        subject = "the vectors at" if self._is_steering else "heads"
        heading = f"Do {subject} {table['heads'].iloc[0]} matter on new stories?"
        title = Title(heading, [*self.headline(), *self.notes])
        return interval_bars(list(table["set"]), series, title, "", self.scale_name, overlay=True)

    @classmethod
    def plot_together(cls, results: Mapping[str, Self]) -> Figure:
        series = {
            "effect": pd.DataFrame([result.effect for result in results.values()]),
            "above random sets": pd.DataFrame([result.advantage for result in results.values()]),
        }
        names = [f"{name}\n({result.scale_name})" for name, result in results.items()]
        title = Title("Chosen heads", shared_notes(results))
        return interval_bars(names, series, title, "", "effect")

    @cached_property
    def _changes(self) -> Float[np.ndarray, "pair set"]:
        edited = self.data["edited_clean"].values.astype(float) - self.data["edited_corrupt"].values
        lost = self._gaps[:, None] - edited
        return lost if self.record["arguments"]["ablation"] else lost / 2

    @property
    def _margin(self) -> float:
        """Effects that differ by less than 1% of the gap are a tie."""
        return 0.01 * abs(self._gaps).mean() / abs(self._scale.mean())

    @property
    def _tied(self) -> list[int]:
        """The sets whose effect is the chosen one's, if it has any."""
        effects = self._changes.sum(0) / self._scale.sum()
        is_tied = abs(effects - effects[0]) <= self._margin
        return np.flatnonzero(is_tied).tolist() if effects[0] > 2 * self._margin else [0]

    @property
    def _rival(self) -> str:
        is_flipped = self.record["arguments"].get("against") == "flipped labels"
        return "mislabelled contrast" if is_flipped else "random set"

    @property
    def _lack(self) -> str:
        if self.counted_groups < 2:
            return "a test takes at least 2 scenarios"
        if self.record["arguments"]["n_random"] < 19:
            return "p ≤ 0.05 takes n_random=19"
        if self._is_steering:
            return "p ≤ 0.05 takes a contrast of at least 5 scenarios, or 10 in a report"
        return "p ≤ 0.05 takes 19 other sets, and these layers allow fewer"

    def _poolable(self, other: Self) -> xr.Dataset:
        """The heads may differ, as where each half of the pairs tests those of the other."""
        ours, theirs = (one.record["arguments"] for one in (self, other))
        if any(ours.get(name) != theirs.get(name) for name in ("ablation", "against")):
            raise TomlensError("The validations make other edits, so they cannot be pooled.")
        count = min(one.data.sizes["set"] for one in (self, other))
        data, names = self.data.isel(set=slice(count)), other.data["heads"].values
        both = zip(data["heads"].values, names, strict=False)
        return data.assign_coords(heads=("set", [" / ".join(dict.fromkeys(two)) for two in both]))

    @property
    def _is_steering(self) -> bool:
        return "steering" in self.record["arguments"]

    def _table(self) -> pd.DataFrame:
        margins = (self.data[f"edited_{side}_margin"].values for side in ("clean", "corrupt"))
        right = right_sides(self.pairs, *margins)
        unedited = {"set": "unedited", "heads": "", "effect": 0.0, "low": 0.0, "high": 0.0}
        rows = [unedited | {side: found.value for side, found in self.accuracy.items()}]
        for index, name in enumerate(self.data["set"].values.tolist()):
            effect, low, high = self._estimate(self._changes[:, index])
            row = {"set": name, "heads": self.data["heads"].values[index].item()}
            row |= {"effect": effect, "low": low, "high": high}
            rows.append(row | {side: hits[:, index].mean() for side, hits in right.items()})
        return pd.DataFrame(rows)

    def _shown(self) -> pd.DataFrame:
        table = self._table()
        _, low, high = self._estimate(self._changes[:, 1:].mean(1))
        random = table[2:].mean(numeric_only=True).to_dict()
        random |= {"set": "random, mean", "heads": "", "low": low, "high": high}
        return pd.concat([table[:2], pd.DataFrame([random])], ignore_index=True)

    def headline(self) -> list[str]:
        ablation = self.record["arguments"]["ablation"]
        done = "steered" if self._is_steering else "patched"
        action = f"{ablation} ablation" if ablation else f"{done} both ways"
        return [f"{self.record['model']}: {self.task_summary()}; {action}", self.verdict]
