"""The result of `interchange` and of `knockout`."""

import json
from collections.abc import Iterable, Mapping
from functools import cached_property
from itertools import groupby
from typing import Self

import numpy as np
import pandas as pd
import xarray as xr
from plotly.graph_objects import Figure

from tomlens.errors import TomlensError, check_number, counted
from tomlens.methods.causal.plots import share_heatmaps, share_lines
from tomlens.plots.theme import Title
from tomlens.results.breakdown import shared_notes
from tomlens.results.result import Result
from tomlens.results.statistics import share
from tomlens.stories.case import Case

SIDES = ("original", "counterfactual")
# The accuracy from which a layer is in a variable's window.
WINDOW = 0.7


class Interchange(Result):
    """The model's top token under the writes, for each case and layer."""

    kind = "interchange"
    item_axis = "case"

    @staticmethod
    def read_item(text: str) -> Case:
        return Case(**json.loads(text))

    @property
    def cases(self) -> list[Case]:
        return self.items

    @cached_property
    def iia(self) -> xr.DataArray:
        """The share of cases whose top token is the predicted answer, over `layer`.

        For a knockout that is the right answer; with `candidates` it is the top candidate.
        """
        return self.hits.mean("case").rename("iia")

    @cached_property
    def interval(self) -> xr.DataArray:
        """Wilson's 95% interval of `iia`, counting groups, along `bound`."""
        panel = self.panel(self.hits)
        bounds = xr.concat([panel["low"], panel["high"]], "bound").transpose(..., "bound")
        return bounds.assign_coords(bound=["low", "high"]).rename("interval")

    @property
    def baseline(self) -> float:
        """The share that gives the predicted answer with nothing written."""
        return float((self.data["unpatched"].isel(side=0) == self.data["predicted"]).mean())

    @property
    def words(self) -> xr.DataArray:
        """The top token of each case in each cell, stripped and in lower case."""
        return self.data["top"].copy(data=self.data["word"].values[self.data["top"].values])

    def share_of(self, words: Iterable[str]) -> xr.DataArray:
        """Score the same passes against another prediction: a word of one token for each case."""
        given = words.values.tolist() if isinstance(words, xr.DataArray) else list(words)
        if (
            isinstance(words, str)
            or len(given) != len(self.cases)
            or not all(isinstance(w, str) for w in given)
        ):
            raise TomlensError(f"Give a list of {len(self.cases)} words: one for each of .cases.")
        listed, tokens = (
            [word.strip().lower() for word in given],
            set(self.data["word"].values.tolist()),
        )
        for word in set(listed) - tokens:
            if starts := sorted(
                token for token in tokens if len(token) > 1 and word.startswith(token)
            ):
                raise TomlensError(
                    f"{word!r} may take several tokens. Give its first, such as {starts[-1]!r}."
                )
        return (self.words == xr.DataArray(listed, dims="case")).mean("case")

    def window(self, threshold: float = WINDOW) -> list[int]:
        """The layers at which `iia` reaches the threshold, at any token."""
        check_number("threshold", threshold)
        if not 0 < threshold <= 1:
            raise TomlensError(f"threshold is {threshold}. Give a share above 0, up to 1.")
        reached = (self.iia >= threshold).values.reshape(self.iia.sizes["layer"], -1).any(1)
        return self.iia["layer"].values[reached].tolist()

    def plot(self) -> Figure:
        """By layer, beside the shares of the two prompts' own answers; or by layer and token."""
        title = Title(self._name(), [*self.headline()[1:], *self.notes])
        if "position" in self.iia.dims:
            return share_heatmaps({"": self.panel(self.hits)}, title, self.unit)
        lines = {"right answer" if self._is_knockout else "predicted answer": self.panel(self.hits)}
        return share_lines(lines | self._other_lines(), title)

    @classmethod
    def plot_together(cls, results: Mapping[str, Self]) -> Figure:
        first, (models, *notes) = next(iter(results.values())), shared_notes(results)
        panels = {name: result.panel(result.hits) for name, result in results.items()}
        title = Title(first._name(), [f"{models}: {first.unit}", *notes])
        if "position" not in first.iia.dims:
            return share_lines(panels | first._beside(results), title)
        return share_heatmaps(panels, title, first.unit)

    @classmethod
    def _beside(cls, results: Mapping[str, Self]) -> dict[str, xr.Dataset]:
        """Further lines of a breakdown's figure."""
        return {}

    @property
    def _layers(self) -> list[int]:
        return self.data["layer"].values.tolist()

    @property
    def hits(self) -> xr.DataArray:
        return self.data["top"] == self.data["predicted"]

    @property
    def _is_knockout(self) -> bool:
        return self.record["arguments"]["experiment"] == "knockout"

    @property
    def unit(self) -> str:
        if self.record["arguments"]["candidates"]:
            return "accuracy among candidates"
        return "accuracy" if self._is_knockout else "IIA"

    def _own_answers(self) -> dict[str, xr.DataArray]:
        sides = [] if self._is_knockout else SIDES
        return {
            side: self.data["top"] == self.data["answer"].sel(side=side, drop=True)
            for side in sides
        }

    def _other_lines(self) -> dict[str, xr.Dataset]:
        return {
            f"{side}'s answer": xr.Dataset({"value": hits.mean("case")})
            for side, hits in self._own_answers().items()
            if not self.data["predicted"].equals(self.data["answer"].sel(side=side, drop=True))
        }

    def panel(self, hits: xr.DataArray) -> xr.Dataset:
        layout = hits.isel(case=0, drop=True)
        found = np.array(
            [share(cell, self.groups) for cell in hits.values.reshape(len(hits), -1).T]
        )
        columns = zip(("value", "low", "high"), found.T, strict=True)
        return xr.Dataset(
            {name: layout.copy(data=values.reshape(layout.shape)) for name, values in columns}
        )

    def _table(self) -> pd.DataFrame:
        shares = {side: hits.mean("case") for side, hits in self._own_answers().items()}
        panel = self.panel(self.hits).rename(value="iia").assign(shares)
        return panel.to_dataframe(self.iia.dims).reset_index()

    def _shown(self) -> pd.DataFrame:
        return self._table().nlargest(8, "iia").sort_index()

    def warnings(self) -> list[str]:
        notes, counts = super().warnings(), self.record["counts"]
        if "accuracy" in counts and counts["accuracy"][1] <= 0.5 and counts["accuracy"][0] < 1:
            notes.append(
                f"The model is right on {counts['accuracy'][0]:.0%} of the prompts tried, which "
                "guessing between two words could give. The filter then keeps lucky cases, which "
                "any disturbance can flip."
            )
        if self.baseline > 0.2 and not self._is_knockout:
            notes.append(
                f"With nothing written, {self.baseline:.0%} of cases already give the prediction."
            )
        return notes

    def _name(self) -> str:
        arguments = self.record["arguments"]
        if self._is_knockout:
            return f"Knockout of {', '.join(arguments['queries'])} → {', '.join(arguments['keys'])}"
        name = self.record.get("name") or f"Interchange of {', '.join(arguments['variables'])}"
        return f"{name}: {'; '.join(arguments['writes'])}"

    def headline(self) -> list[str]:
        counts, cases = self.record["counts"], counted(len(self.cases), "case")
        kept = (
            f"{counts['passed']} of {counts['tried']} passed the filter"
            if "tried" in counts
            else "unfiltered"
        )
        found = (
            f"at least {WINDOW:g} at layer {spell_layers(self.window(), self._layers)}"
            if self.window()
            else f"below {WINDOW:g} throughout"
        )
        return [
            self._name(),
            f"{self.record['model']}: {cases} ({kept}); {self.unit} is {found}, "
            f"and peaks at {self.iia.max().item():.2f}.",
        ]


def spell_layers(layers: Iterable[int], swept: Iterable[int]) -> str:
    """Layers that are neighbours among those swept form a range."""
    chosen = set(layers)
    runs = [list(run) for is_chosen, run in groupby(swept, chosen.__contains__) if is_chosen]
    return ", ".join(f"{run[0]}–{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
