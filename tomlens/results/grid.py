"""Effects over a grid of cells: intervals, the family-wise test, rankings and figures."""

from abc import abstractmethod
from collections.abc import Iterable, Mapping
from functools import cached_property, partial
from typing import Any, NamedTuple, Self

import numpy as np
import pandas as pd
import xarray as xr
from plotly.graph_objects import Figure

from tomlens.errors import TomlensError, check_choice, check_count
from tomlens.plots.bars import interval_bars
from tomlens.plots.heatmaps import heatmaps
from tomlens.plots.lines import layer_lines
from tomlens.plots.theme import Title
from tomlens.results import statistics
from tomlens.results.breakdown import shared_notes
from tomlens.results.cells import Cell, Cells, label
from tomlens.results.pair_result import PairResult
from tomlens.results.statistics import FEWEST_TO_FLIP, Estimate, Ratio
from tomlens.stories.pair import scenarios

_FOLDS = 10


class Stability(NamedTuple):
    """The mean share of their top k cells that two halves agree on, and what chance gives."""

    overlap: float
    chance: float
    k: int


class Agreement(NamedTuple):
    """The share of their top k cells that two sweeps agree on, and the correlation of all cells."""

    overlap: Estimate
    chance: float
    correlation: float
    k: int


class Grid(PairResult):
    """What a sweep and a difference of sweeps have in common."""

    @abstractmethod
    def ratios(self, shares: bool) -> list[Ratio]:
        """The terms that sum to `effect`, or without `shares` to `raw`."""

    @property
    @abstractmethod
    def layout(self) -> xr.DataArray:
        """Any array over the cells, for its labels."""

    @abstractmethod
    def _name(self) -> str: ...

    @abstractmethod
    def short_name(self) -> str: ...

    @abstractmethod
    def _test_terms(self) -> np.ndarray:
        """What each group adds to each cell; its sign is arbitrary where there is no effect."""

    @cached_property
    def raw(self) -> xr.DataArray:
        """The mean change of the metric: patched − corrupt when denoising, else clean − patched."""
        return self._over_cells("raw", statistics.point(self.ratios(shares=False)))

    @cached_property
    def effect(self) -> xr.DataArray:
        """`raw` as a share of the mean gap: 1 is the whole difference between the prompts."""
        return self._over_cells("effect", statistics.point(self.ratios(shares=True)))

    @cached_property
    def interval(self) -> xr.DataArray:
        """The 95% interval of `effect` over groups, along `bound`: "low", "high"."""
        return self._bounds("interval", shares=True)

    @cached_property
    def raw_interval(self) -> xr.DataArray:
        return self._bounds("raw_interval", shares=False)

    @cached_property
    def p_value(self) -> xr.DataArray:
        """Sign-flip p-values, corrected for all cells of this grid."""
        if self.why_untested:
            return self._over_cells("p_value", np.full(self.layout.size, np.nan))
        return self._over_cells("p_value", statistics.familywise_p(self._test_terms(), self.seed))

    @cached_property
    def significant(self) -> xr.DataArray:
        """The cells that survive the family-wise test at 5%, with over 0.1% of the gap."""
        size = abs(self.effect * self.gap.value if self.can_normalize else self.raw)
        is_found = (self.p_value <= statistics.ALPHA) & (size > self.noise_floor)
        return (is_found & ~self.estimated).rename("significant")

    @property
    def estimated(self) -> xr.DataArray:
        """The cells that screening did not verify. They never count as significant."""
        marks = self.layout.coords.get("estimated", np.zeros(self.layout.shape, bool))
        return self._over_cells("estimated", np.asarray(marks))

    @property
    def notes(self) -> list[str]:
        note = f"Not tested: the family-wise test needs {FEWEST_TO_FLIP} groups to mark any cell."
        return super().notes + [note] * (self.counted_groups < FEWEST_TO_FLIP)

    def top(self, k: int | None = None) -> Cells:
        """The k cells (10 by default) of largest signed effect, or raw where shares mean nothing.

        A cell that is chosen for being large is overstated. `held_out` is not: it is what the cell
        of that rank gives on scenarios that had no part in the ranking.
        """
        table = self._table().iloc[self.ranking(k)].reset_index(drop=True)
        table["held_out"] = self._held_out(len(table))
        arguments, dims = self.record["arguments"], list(self.layout.dims)
        shared = {"site": arguments["site"], "at": arguments["at"], "head": None, "position": None}
        shared["chosen_on"] = frozenset().union(*map(scenarios, self.pairs))
        shared["_columns"] = self.layout.sizes.get("position", 1)
        shared["linked"] = arguments["ablation"] is None
        shared["_shown"] = "effect" if self.can_normalize else "raw"
        rows: list[Any] = table[[*dims, "effect", "raw", "held_out"]].to_dict("records")
        cells = [Cell(tuple(row[dim] for dim in dims), **(shared | row)) for row in rows]
        return Cells(cells, table, self._hidden)

    def stability(self, k: int | None = None) -> Stability:
        """Whether random halves of the groups find the same top k cells."""
        k = len(self.ranking(k))
        ratios = self.ratios(self.can_normalize)
        if (groups := len(ratios[0].denominator)) < 2:
            raise TomlensError("A split-half check needs at least 2 groups. Add pairs.")
        overlaps = statistics.split_halves(
            partial(statistics.weighted, ratios), groups, k, self.seed
        )
        return Stability(float(overlaps.mean()), k / self.layout.size, k)

    def agreement(self, other: "Grid", k: int | None = None) -> Agreement:
        """Whether another sweep, as on another wording, finds the same top k cells."""
        self._check_same_cells(other)
        ours, theirs = self.ranking(k), other.ranking(k)
        groups = np.union1d(self.groups, other.groups)
        draws = statistics.resamples(len(groups), self.seed, 500)
        tops = []
        for grid in (self, other):
            weights = draws[:, np.isin(groups, grid.groups)]
            values = statistics.weighted(grid.ratios(grid.can_normalize), weights)
            tops.append(np.argsort(-values, axis=1, kind="stable")[:, : len(ours)])
        value = len(np.intersect1d(ours, theirs)) / len(ours)
        overlaps = [len(np.intersect1d(*both)) / len(ours) for both in zip(*tops, strict=True)]
        # Noise in the rankings lowers their overlap, and resampling lowers it again. So the
        # interval reaches as far above the value as the draws fall below it.
        _, low, high = statistics.from_draws(np.array([value, *overlaps]))
        half = np.max([value - low, high - value])
        overlap = statistics.within(
            Estimate(value, value - half, value + half), len(groups), statistics.SHARE
        )
        overlap = overlap._replace(
            low=float(np.minimum(low, overlap.low)),
            high=float(np.clip(value + half, overlap.high, 1)),
        )
        with np.errstate(divide="ignore", invalid="ignore"):
            correlation = float(
                np.corrcoef(self.raw.values.ravel(), other.raw.values.ravel())[0, 1]
            )
        return Agreement(overlap, len(ours) / self.layout.size, correlation, len(ours))

    def plot(
        self, kind: str | None = None, *, k: int | None = None, control: "Grid | None" = None
    ) -> Figure:
        """A plotly figure. It shows `raw` where the gap's interval includes zero.

        Args:
            kind: "heatmap", the default where heads or positions were swept; "layers", a line
                with its band; or "top", the top `k` cells (10) as bars, beside `control`. A
                screened sweep also has "estimates", set against the exact cells.
        """
        has_bars = k is not None or control is not None
        kind = kind or ("top" if has_bars else "heatmap" if self.layout.ndim > 1 else "layers")
        check_choice("kind of plot", kind, ("heatmap", "layers", "top"))
        if kind == "top":
            return self._plot_top(k, control)
        if has_bars:
            raise TomlensError("k and control belong to plot('top').")
        shares = self.can_normalize
        if kind == "layers":
            return layer_lines(self.panel(shares), self.title(), self.unit(shares))
        return heatmaps({"": self.panel(shares)}, self.title(), self.unit(shares))

    def _plot_top(self, k: int | None, control: "Grid | None") -> Figure:
        grids, title = {"stories": self}, self.title()
        if control is not None:
            self._check_same_cells(control)
            control = control.scored_like(self)
            name = control.control_name
            grids[f"control: {name}" if name else "control"] = control
            title.lines.append(f"Control: {control.task_summary()}")
        shares = all(grid.can_normalize for grid in grids.values())
        rows: list[Any] = self.top(k).to_frame().to_dict("records")
        names = [label(row["layer"], row.get("head"), row.get("position")) for row in rows]
        series = {
            name: grid.panel(shares).to_dataframe(grid.layout.dims).iloc[self.ranking(k)]
            for name, grid in grids.items()
        }
        is_estimated = self.estimated.values.ravel()[self.ranking(k)]
        names = [
            name + "\n(estimate)" * bool(e) for name, e in zip(names, is_estimated, strict=True)
        ]
        axis = "layer.head" if "head" in self.layout.dims else "cell"
        return interval_bars(names, series, title, axis, self.unit(shares))

    @classmethod
    def plot_together(cls, results: Mapping[str, Self]) -> Figure:
        first = next(iter(results.values()))
        shares = all(grid.can_normalize for grid in results.values())
        title, names = first.title(), list(results)
        if len({(grid.record["model"], grid.task_summary()) for grid in results.values()}) > 1:
            models = dict.fromkeys(str(grid.record["model"]) for grid in results.values())
            title.lines[0] = ", ".join(models)
            names = [
                f"{name}\n{len(grid.pairs)} pairs"
                + f", both right {grid.both_right:.0%}" * (not grid.is_part_of_kept)
                for name, grid in results.items()
            ]
        title.heading = " | ".join(dict.fromkeys(grid._name() for grid in results.values()))
        title.lines[1:] = shared_notes(results)[1:]
        metrics = dict.fromkeys(grid.record["metric"] for grid in results.values())
        title.lines += [f"One scale, but different metrics: {', '.join(metrics)}."] * (
            len(metrics) > 1
        )
        panels = [grid.panel(shares) for grid in results.values()]
        return heatmaps(dict(zip(names, panels, strict=True)), title, first.unit(shares))

    def _check_same_cells(self, other: "Grid") -> None:
        if not isinstance(other, Grid):
            raise TomlensError(f"The control must be a sweep, not a {type(other).__name__}.")
        ours, theirs = self._settings(), other._settings()
        for name in ours | theirs:
            if ours.get(name) != theirs.get(name):
                raise TomlensError(
                    f"The sweeps differ in {name}: {ours.get(name)!r} against "
                    f"{theirs.get(name)!r}. Run both with the same arguments, at 'last' or at "
                    "spans that both have."
                )

    def _settings(self) -> dict[str, Any]:
        """What two sweeps must agree on for their cells to correspond."""
        arguments = self.record["arguments"]
        settings = {name: arguments[name] for name in ("site", "at", "ablation", "direction")}
        settings |= {
            name: arguments.get(name) for name in ("receivers", "into", "hold_mlps", "noise")
        }
        axes = {str(dim): self.layout[dim].values.tolist() for dim in self.layout.dims}
        return settings | {"metric": self.record["metric"]} | axes

    @property
    def control_name(self) -> str | None:
        return (self.pairs[0].meta or {}).get("control")

    def scored_like(self, other: "Grid") -> Self:
        """This grid as a control of the other."""
        return self

    @property
    def _hidden(self) -> list[str]:
        """The columns that a display leaves out: shares where they mean nothing."""
        return ["raw_low", "raw_high"] if self.can_normalize else ["effect", "low", "high"]

    def _held_out(self, k: int) -> np.ndarray:
        """For each rank, the effect with each fold's cell chosen on the other folds."""
        ratios = self.ratios(self.can_normalize)
        if (groups := len(ratios[0].denominator)) < 2:
            return np.full(k, np.nan)
        folds = np.arange(groups) % _FOLDS
        others = (folds != np.unique(folds)[:, None]).astype(float)
        chosen = np.argsort(-statistics.weighted(ratios, others), axis=1, kind="stable")[folds, :k]
        tested = [Ratio(np.take_along_axis(top, chosen, 1), bottom) for top, bottom in ratios]
        return statistics.point(tested)

    def ranking(self, k: int | None) -> np.ndarray:
        k = min(10, self.layout.size) if k is None else k
        check_count("k", k)
        if k > self.layout.size:
            raise TomlensError(f"k is {k}, but the sweep has {self.layout.size} cells. Lower k.")
        values = self.effect if self.can_normalize else self.raw
        return np.argsort(-values.values.ravel(), kind="stable")[:k]

    def _over_cells(self, name: str, values: np.ndarray) -> xr.DataArray:
        return self.layout.copy(data=values.reshape(self.layout.shape)).rename(name)

    def _bounds(self, name: str, shares: bool) -> xr.DataArray:
        bounds = statistics.ratio_bounds(self.ratios(shares), self.seed)
        bounds[:] = np.nan if self.why_untested and "kept" in self.record else bounds
        both = xr.concat([self._over_cells(name, bound) for bound in bounds.T], dim="bound")
        return both.assign_coords(bound=["low", "high"]).transpose(..., "bound")

    def panel(self, shares: bool) -> xr.Dataset:
        value, bounds = (self.effect, self.interval) if shares else (self.raw, self.raw_interval)
        low, high = (bounds.sel(bound=bound, drop=True) for bound in ("low", "high"))
        panel = {"value": value, "low": low, "high": high, "significant": self.significant}
        return xr.Dataset(panel, attrs={"at": self.record["arguments"]["at"]})

    def descriptions(self, labels: Iterable[Any]) -> str:
        """A cell, given by its label on each axis, with its value and interval."""
        cell = dict(zip(self.layout.dims, labels, strict=True))
        here = self.panel(self.can_normalize).sel(cell)
        value = Estimate(*(here[name].item() for name in ("value", "low", "high")))
        return f"{label(cell['layer'], cell.get('head'), cell.get('position'))}, {value}"

    def _table(self) -> pd.DataFrame:
        shares = self.panel(True).rename(value="effect")
        raw = self.panel(False).rename(value="raw", low="raw_low", high="raw_high")
        columns = {**shares.drop_vars("significant"), **raw, "p_value": self.p_value}
        labels = [name for name in self.layout.coords if name not in self.layout.dims]
        frame = xr.Dataset(columns).to_dataframe(self.layout.dims)
        return frame[[*labels, *columns]].reset_index()

    def _shown(self) -> pd.DataFrame:
        """The top five, and those of the bottom three that are stronger than the fifth."""
        ranked = self._table().iloc[self.ranking(self.layout.size)]
        values = ranked["effect" if self.can_normalize else "raw"]
        opposed = ranked[5:][-values[5:] > abs(values[:5]).min()]
        top = pd.concat([self.top(min(5, len(ranked))).to_frame(), opposed.tail(3)])
        return top.drop(columns=self._hidden)

    def unit(self, shares: bool) -> str:
        return "share of the gap" if shares else f"raw change in {self.record['metric']}"

    def headline(self) -> list[str]:
        return [
            f"{self._name()} ({self.engine} engine): the strongest cells",
            self.title().lines[0],
        ]

    def title(self) -> Title:
        return Title(self._name(), [f"{self.record['model']}: {self.task_summary()}", *self.notes])


def plot_sweeps(sweeps: Iterable[Grid] | Mapping[str, Grid]) -> Figure:
    """Heatmaps side by side on one colour scale, named by site or by the keys of a dict."""
    listed = list(sweeps.values() if isinstance(sweeps, Mapping) else sweeps)
    if not listed or not all(isinstance(sweep, Grid) for sweep in listed):
        raise TomlensError("plot_sweeps takes a list or a dict of results of tomlens.patch.")
    if len({sweep.record["metric"] for sweep in listed}) > 1:
        raise TomlensError("The sweeps have different metrics, so no one scale fits them.")
    names = [sweep.short_name() for sweep in listed]
    if isinstance(sweeps, Mapping):
        names = list(map(str, sweeps))
    if len(set(names)) < len(names):
        names = [f"{number}: {name}" for number, name in enumerate(names, start=1)]
    return Grid.plot_together(dict(zip(names, listed, strict=True)))
