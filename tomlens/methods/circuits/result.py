"""`Circuit` is the result of `evaluate_circuit`, and `plot_circuit` draws those of `path_patch`.

The *gap* is the metric, by default a logit difference, on a pair's clean prompt minus that on its
corrupt one. `Circuit` stores each pair's gap under every ablation, by `set` (the chosen heads
first, then random sets), `size` (how many of the set's first heads count) and `measure`. Effects
are shares of the unablated gap, or *raw*, in the metric's units, if that gap may be zero.
"""

from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, Self, TypedDict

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
from tomlens.results.record import Record
from tomlens.results.statistics import Estimate

MEASURES = ("faithfulness", "necessity")


class CircuitArguments(TypedDict):
    """The stored arguments of `evaluate_circuit`."""

    heads: list[list[int]]
    at: str
    n_random: int


class Circuit(PairResult):
    """How far a set of heads accounts for the model's behaviour, compared with random sets.

    Faithfulness is the share of the gap that is left when all other heads are ablated. Necessity is
    the share that is lost when the set itself is ablated. Both are raw where the gap may be zero.
    """

    kind = "circuit"
    record: Record[CircuitArguments]

    @property
    def faithfulness(self) -> Estimate:
        """The share of the gap that is left with only the heads of the largest set."""
        return self._estimate(self._values("faithfulness")[:, 0, -1])

    @property
    def necessity(self) -> Estimate:
        """The share of the gap that is lost without the heads of the largest set."""
        return self._estimate(self._values("necessity")[:, 0, -1])

    @cached_property
    def floor(self) -> Estimate:
        """The faithfulness of the empty set: the share that is left with every head ablated."""
        return self._estimate(self.data["gap_with_none"].values.astype(float))

    def plot(self) -> Figure:
        """Draw both measures over the set's size, beside the range of the random sets."""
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
        """A measure's raw values, over pair, set and size."""
        gaps = self.data["gaps"].sel(measure=measure).values.astype(float)
        return gaps if measure == "faithfulness" else self._gaps[:, None, None] - gaps

    def _table(self) -> pd.DataFrame:
        """A row for each measure and size.

        `above_low` and `above_high` bound the chosen set's lead over the mean of the random sets.
        """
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
            self.subtitle(),
            f"With {heads} at {self.record['arguments']['at']!r} ({self.scale_name}): "
            f"faithfulness {self.faithfulness}, necessity {self.necessity}. "
            f"With none: {self.floor}.",
        ]


def plot_circuit(sweeps: Iterable[Sweep], threshold: float = 0.05) -> Figure:
    """Draw the results of `path_patch` as a diagram of heads and the paths between them.

    A path whose interval includes zero is left out. A path into several receivers is drawn to each.

    Args:
        sweeps: Results of `path_patch`.
        threshold: The smallest size of effect that is drawn.

    Returns:
        A plotly figure.

    Examples:
        >>> figure = tomlens.plot_circuit([tomlens.path_patch(model, pairs)])
    """
    listed = list(sweeps) if isinstance(sweeps, Iterable) else [sweeps]
    are_paths = all(isinstance(s, Sweep) and "receivers" in s.record["arguments"] for s in listed)
    if not listed or not are_paths:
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
            found |= {name: row[name] for name in ("value", "low", "high")}
            edges += [found | {"receiver": to, "joint": len(above) > 1} for to in above or [None]]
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
    return draw_circuit(edges, Title("Circuit", [first.subtitle(), legend, *notes]))
