"""The results of `logit_lens`, `attention` and `attribute`: what unpatched runs hold."""

from functools import cached_property
from typing import Any

import numpy as np
import xarray as xr
from plotly.graph_objects import Figure

from tomlens.errors import TomlensError, check_choice
from tomlens.methods.circuits.plots import draw_direct
from tomlens.methods.patching.result import Sweep
from tomlens.plots.heatmaps import heatmaps
from tomlens.plots.lines import layer_lines
from tomlens.plots.theme import Title
from tomlens.results import statistics
from tomlens.results.cells import Cells, label
from tomlens.results.grid import Grid
from tomlens.results.pair_result import PairResult
from tomlens.results.statistics import Ratio, group_sums
from tomlens.stories.items import to_json

SIDES = ("clean", "corrupt")


class Readings(Grid):
    """`raw` is the mean of clean − corrupt, and `effect` that as a share of the gap.

    For attention, which is no part of the gap, both are the plain difference.
    """

    kind = "readings"

    @property
    def values(self) -> xr.DataArray:
        """Over `pair`, `side`, `layer`, then `head` and `position` where they apply."""
        return self.data["values"]

    def top(self, k: int | None = None) -> Cells:
        cells = super().top(k)
        for cell in cells if self._is_attention else ():
            # An edit of such a head belongs where it attends from, not where it attends to.
            cell.position = None
        return cells

    def plot(self, kind: str | None = None, *, side: str | None = None, **options: Any) -> Figure:
        """As a sweep's. With `side`, "clean" or "corrupt", it shows that side's own values."""
        if side is None:
            return super().plot(kind, **options)
        if options:
            raise TomlensError(f"{', '.join(options)} cannot be combined with side.")
        check_choice("side", side, SIDES)
        check_choice("kind of plot with a side", kind, ("heatmap", "layers", None))
        ratios = self._mean(self.values.sel(side=side).values, np.ones(len(self.pairs)))
        bounds = statistics.ratio_bounds(ratios, self.seed).T
        found = dict(
            zip(("value", "low", "high"), (statistics.point(ratios), *bounds), strict=True)
        )
        panel = xr.Dataset({name: self._over_cells(name, values) for name, values in found.items()})
        panel = panel.assign(significant=xr.zeros_like(self.layout, bool))
        panel.attrs = self.panel(False).attrs
        title = Title(f"{self.short_name()}, {side}", self.title().lines)
        unit = "attention" if self._is_attention else "logit difference"
        if kind == "layers" or (kind is None and self.layout.ndim == 1):
            return layer_lines(panel, title, unit)
        return heatmaps({"": panel}, title, unit)

    @property
    def _is_attention(self) -> bool:
        return self.record["arguments"]["reading"] == "attention"

    @property
    def can_normalize(self) -> bool:
        return super().can_normalize and not self._is_attention

    @cached_property
    def layout(self) -> xr.DataArray:
        return self.values.isel(pair=0, side=0, drop=True)

    def panel(self, shares: bool) -> xr.Dataset:
        panel, to = super().panel(shares), self.record["arguments"].get("to")
        return panel.assign_attrs(at=to, preposition="to") if to else panel

    def _mean(self, values: np.ndarray, denominator: np.ndarray) -> list[Ratio]:
        flat = values.astype(float).reshape(len(self.pairs), -1)
        return [Ratio(group_sums(flat, self.groups), group_sums(denominator, self.groups))]

    def ratios(self, shares: bool) -> list[Ratio]:
        denominator = self._gaps if shares and not self._is_attention else np.ones(len(self.pairs))
        return self._mean(self.values.values[:, 0] - self.values.values[:, 1], denominator)

    def _test_terms(self) -> np.ndarray:
        return self.ratios(shares=False)[0].numerator

    def unit(self, shares: bool) -> str:
        return "change in attention" if self._is_attention else super().unit(shares)

    def short_name(self) -> str:
        arguments = self.record["arguments"]
        if self._is_attention:
            return f"attention from {arguments['at']!r} to {arguments['to']!r}"
        return (
            "logit lens"
            if arguments["reading"] == "lens"
            else f"direct effect of {arguments['part']}"
        )

    def _name(self) -> str:
        return f"{self.short_name()}, clean − corrupt"


class Attribution(Readings):
    """What each head, MLP or layer adds to the logit difference by writing to the last token."""

    kind = "attribution"

    @property
    def rest(self) -> xr.DataArray:
        """What all else adds, by `source`. With `values`, it sums to `clean` and `corrupt`."""
        return self.data["rest"]

    def plot_against(self, sweep: Sweep) -> Figure:
        """Each cell's direct effect against its patched one. The rest goes through other parts."""
        site = self.record["arguments"]["part"]
        if site == "layer":
            raise TomlensError(
                "No sweep patches one block's write alone. Attribute 'attn' or 'mlp'."
            )
        if (
            not isinstance(sweep, Sweep)
            or sweep.record["arguments"]["site"] != site
            or "position" in sweep.effect.dims
        ):
            raise TomlensError(f"Give the result of tomlens.patch on site {site!r}, at one place.")
        if sweep.record["metric"] not in ("logit_diff", "first_token"):
            raise TomlensError(
                "Direct effects are logit differences. Patch with metric='first_token'."
            )
        if list(map(to_json, sweep.pairs)) != list(map(to_json, self.pairs)):
            raise TomlensError("The sweep is of other pairs. Run both on the same ones.")
        shares = self.can_normalize and sweep.can_normalize
        dims, layers = list(self.layout.dims), sweep.effect["layer"].values
        direct = self.panel(shares).sel(layer=layers).to_dataframe(dims).reset_index()
        heads = direct["head"] if "head" in direct else [None] * len(direct)
        names = [
            label(layer, head, None) for layer, head in zip(direct["layer"], heads, strict=True)
        ]
        lines = [self.title().lines[0], f"Patched: {sweep._name()}.", *sweep.warnings()]
        title = Title("Direct against patched effect", lines)
        return draw_direct(
            direct, sweep.panel(shares).to_dataframe(dims), names, title, sweep.unit(shares)
        )

    def _pair_parts(self) -> list[tuple[PairResult, dict[str, str]]]:
        return [(Readings(self.data.drop_dims("source"), self.pairs, self.record), {})]
