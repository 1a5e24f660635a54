"""Line plots of a value along the layers, with its interval as a band.

Patching sweeps, probes and attributions draw them from the same data as their heatmaps.
"""

from itertools import product

import numpy as np
import xarray as xr
from plotly.graph_objects import Figure, Scatter

from tomlens.plots.heatmaps import column_labels, layer_title
from tomlens.plots.theme import COLOURS, Title, band, finish, plain, with_interval


def layer_lines(panel: xr.Dataset, title: Title, unit: str) -> Figure:
    """Draw a line for each head or position. Only the strongest show until the legend is used.

    `panel` has `value` and the bounds `low` and `high`, over `layer` and any axes of heads and
    positions. With no such axis there is one line, named by the attribute `at`, which says at which
    tokens the values were taken. A line's strength is its largest absolute value.
    """
    layers = panel["layer"].values.tolist()
    axes = [_names(panel, str(dim)) for dim in panel["value"].dims[1:]]
    names = [", ".join(parts) or plain(panel.attrs["at"]) for parts in product(*axes)]
    shape = len(layers), len(names)
    value, low, high = (panel[n].values.reshape(shape).T for n in ("value", "low", "high"))
    strongest = sorted(np.argsort(-np.abs(value).max(1), kind="stable")[: len(COLOURS)].tolist())

    figure = Figure()
    for index, name in enumerate(names):
        shown = index in strongest
        colour = COLOURS[strongest.index(index)] if shown else "grey"
        common = {"legendgroup": str(index), "visible": shown or "legendonly", "name": name}
        intervals = map(with_interval, value[index], low[index], high[index])
        hover = [f"layer {n}, {name}<br>{text}" for n, text in zip(layers, intervals, strict=True)]
        line = Scatter(x=layers, y=value[index].tolist(), line={"color": colour}, **common)
        figure.add_trace(band(layers, low[index], high[index], colour, **common))
        figure.add_trace(line.update(mode="lines+markers", hovertext=hover, hoverinfo="text"))
    figure.update_xaxes(title=layer_title(panel), dtick=max(1, len(layers) // 12))
    figure.update_yaxes(title=f"{plain(unit)}, with 95% band", rangemode="tozero")
    return finish(figure.update_layout(legend={"tracegroupgap": 0}), title, 780, 380)


def _names(panel: xr.Dataset, dim: str) -> list[str]:
    """The names that the legend gives to the entries of an axis."""
    labels = column_labels(panel, dim)
    if dim == "head":
        return [f"head {label}" for label in labels]
    return [f"{n} {label}" for n, label in enumerate(labels)] if "token" in panel else labels
