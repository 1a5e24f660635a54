"""The result of `evaluate_circuit`, and the diagram of path sweeps."""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from tomlens.errors import TomlensError, check_number, counted
from tomlens.methods.circuits.plots import draw_circuit, draw_curves
from tomlens.methods.patching.result import Sweep
from tomlens.plots.bars import interval_bars
from tomlens.plots.theme import Title
from tomlens.results.breakdown import shared_notes
from tomlens.results.pair_result import PairResult
from tomlens.results.statistics import Estimate

MEASURES = ("faithfulness", "necessity")


class Circuit(PairResult):
    """Faithfulness is the share of the gap that is left when all other heads are ablated.

    Necessity is the share that is lost when the set is. Both are raw where shares mean nothing.
    """

    kind = "circuit"

    @property
    def faithfulness(self) -> Estimate:
        """Of the largest set."""
        return self._estimate(self._values("faithfulness")[:, 0, -1])

    @property
    def necessity(self) -> Estimate:
        """Of the largest set."""
        return self._estimate(self._values("necessity")[:, 0, -1])

    @cached_property
    def floor(self) -> Estimate:
        """The faithfulness of no heads at all."""
        return self._estimate(self.data["gap_with_none"].values.astype(float))

    def plot(self) -> Figure:
        """Both measures over the set's size, beside the range of the random sets."""
        heading = f"Heads {self.data['heads'].values[0]} as a circuit"
        title = Title(heading, [*self.headline(), *self.notes])
        return draw_curves(self._table(), self.floor.value, title, self.scale_name)

    @classmethod
    def plot_together(cls, results: Mapping[str, Self]) -> Figure:
        series = {m: pd.DataFrame([getattr(r, m) for r in results.values()]) for m in MEASURES}
        names = [f"{name}\n({result.scale_name})" for name, result in results.items()]
        title = Title("The whole circuit", shared_notes(results))
        return interval_bars(names, series, title, "", "value")

    def _values(self, measure: str) -> np.ndarray:
        gaps = self.data["gaps"].sel(measure=measure).values.astype(float)
        return gaps if measure == "faithfulness" else self._gaps[:, None, None] - gaps

    def _table(self) -> pd.DataFrame:
        rows = []
        for measure in MEASURES:
            for index, size in enumerate(self.data["size"].values.tolist()):
                chosen, *others = self._values(measure)[:, :, index].T
                randoms = [self._estimate(values).value for values in others]
                above = self._estimate(chosen - np.mean(others, axis=0))
                spread = np.mean(randoms), min(randoms), max(randoms)
                rows.append((measure, size, *self._estimate(chosen), *spread, *above[1:]))
        columns = ["measure", "size", "value", "low", "high", "random", "random_least"]
        return pd.DataFrame(rows, columns=[*columns, "random_most", "above_low", "above_high"])

    def headline(self) -> list[str]:
        heads = counted(self.data["size"].values[-1], "head")
        return [
            f"{self.record['model']}: {self.task_summary()}",
            f"With {heads} at {self.record['arguments']['at']!r} ({self.scale_name}): "
            f"faithfulness {self.faithfulness}, necessity {self.necessity}. "
            f"With none: {self.floor}.",
        ]


def plot_circuit(sweeps: Iterable[Sweep], threshold: float = 0.05) -> Figure:
    """A diagram of `path_patch` results: the paths whose effect is at least `threshold` in size.

    A path whose interval includes zero is left out. One into several receivers is drawn to each.
    """
    listed = list(sweeps) if isinstance(sweeps, Iterable) else [sweeps]
    if not listed or not all(
        isinstance(s, Sweep) and "receivers" in s.record["arguments"] for s in listed
    ):
        raise TomlensError("plot_circuit takes a list of results of tomlens.path_patch.")
    check_number("threshold", threshold)
    shares, edges = all(sweep.can_normalize for sweep in listed), []
    for sweep in listed:
        arguments, panel = sweep.record["arguments"], sweep.panel(shares)
        table = panel.to_dataframe(["layer", "head"]).reset_index()
        shown = (table["value"].abs() >= threshold) & ~(table["low"] * table["high"] <= 0)
        for row in table[shown].to_dict("records"):
            above: list[Any] = [tuple(r) for r in arguments["receivers"] if r[0] > row["layer"]]
            found = {"sender": (row["layer"], row["head"]), "into": arguments["into"] or "logits"}
            found |= {name: row[name] for name in ("value", "low", "high")} | {
                "joint": len(above) > 1
            }
            edges += [found | {"receiver": receiver} for receiver in above or [None]]
    if not edges:
        raise TomlensError(
            f"No path has an effect of {threshold} that differs from zero. Lower it."
        )
    first = listed[0]
    legend = (
        f"Paths of at least {threshold:g} ({first.unit(shares)}). Blue is positive and red "
        "negative; a dashed path's effect is into several receivers at once."
    )
    notes = dict.fromkeys(note for sweep in listed for note in sweep.warnings())
    return draw_circuit(edges, Title("Circuit", [first.title().lines[0], legend, *notes]))
