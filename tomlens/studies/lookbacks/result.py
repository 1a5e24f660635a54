"""The result of `lookbacks.overview`: every experiment's window by layer."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from tomlens.errors import TomlensError
from tomlens.methods.causal.plots import draw_windows
from tomlens.methods.causal.results.interchange import WINDOW, Interchange, spell_layers
from tomlens.plots.theme import Title
from tomlens.results.result import Result


class Overview(Result):
    """`results` has the experiments that ran; the others had too few cases after the filter."""

    kind = "overview"
    item_axis = "case"
    read_item = staticmethod(Interchange.read_item)

    @property
    def results(self) -> dict[str, Interchange]:
        return dict(self.parts)

    def by(self, key: str) -> Any:
        raise TomlensError("Break down one experiment: overview.results[name].by(key).")

    def plot(self) -> Figure:
        """A row for each experiment, with the published window at the same fraction of depth."""
        depth, rows = self.record["arguments"]["n_layers"], {}
        for name, found in self.record["experiments"].items():
            if name in self.parts:
                rows[name] = (
                    self.parts[name].panel(self.parts[name].hits).reindex(layer=range(depth))
                )
            else:
                rows[name] = (
                    f"cannot do the task: right on {found['passed']} of {found['tried']} cases"
                )
        published = {
            n: found["published"]
            for n, found in self.record["experiments"].items()
            if found["published"]
        }
        lines = [
            *self.headline(),
            "Outlines are the published windows of Llama-3-70B, scaled to this depth.",
            *self.notes,
        ]
        return draw_windows(
            rows, published, depth, Title("Where each variable lives", lines), self.unit
        )

    @classmethod
    def plot_together(cls, results: Mapping[str, Self]) -> Figure:
        raise TomlensError("Plot each overview alone.")

    @property
    def unit(self) -> str:
        return next((part.unit for part in self.parts.values()), "IIA")

    @property
    def counted_groups(self) -> int:
        return min((part.counted_groups for part in self.parts.values()), default=0)

    def _table(self) -> pd.DataFrame:
        rows, depth = [], self.record["arguments"]["n_layers"]
        for name, found in self.record["experiments"].items():
            row = {
                "experiment": name,
                "passed": found["passed"],
                "tried": found["tried"],
                "window": "not run",
            }
            if part := self.parts.get(name):
                window, best = part.window(), int(part.iia.values.argmax())
                row |= {
                    "window": spell_layers(window, part._layers) or "none",
                    "peak": part.iia.values[best],
                }
                row |= dict(zip(("low", "high"), part.interval.values[best], strict=True))
                row |= {"peak_layer": part.iia["layer"].values[best]}
                row |= {
                    "depth": _fractions(np.divide([window[0], window[-1] + 1], depth))
                    if window
                    else ""
                }
            rows.append(row | {"published_depth": _fractions(found["published"])})
        return pd.DataFrame(rows).astype({"peak_layer": "Int64"} if self.parts else {})

    def warnings(self) -> list[str]:
        noted: dict[str, list[str]] = {}
        for name, control in self.parts.items():
            if name.endswith("_control") and (peak := control.iia.max().item()) >= WINDOW / 2:
                note = f"It should fail, yet reaches {peak:.2f}, so its experiment shows less."
                noted[note] = [name]
        for name, part in self.parts.items():
            for note in part.warnings():
                noted.setdefault(note, []).append(name)
        return [
            *super().warnings(),
            *(f"{', '.join(names)}: {note}" for note, names in noted.items()),
        ]

    def _remarks(self) -> list[str]:
        arguments, notes = self.record["arguments"], super()._remarks()
        if (swept := len(arguments["layers"])) < arguments["n_layers"]:
            notes.append(
                f"Only {swept} of {arguments['n_layers']} layers were swept, so a narrow window "
                "may be missed."
            )
        return (
            notes + ["States are frozen only from the swept layer on."] * arguments["late_freeze"]
        )

    def headline(self) -> list[str]:
        total, windows = (
            len(self.record["experiments"]),
            sum(bool(p.window()) for p in self.parts.values()),
        )
        return [
            f"{self.record['model']}: {len(self.parts)} of {total} experiments could be run, and "
            f"in {windows} the {self.unit} reaches {WINDOW:g} at some layer."
        ]


def _fractions(ends: Any) -> str:
    return "" if ends is None else f"{ends[0]:.2f}–{ends[1]:.2f}"
