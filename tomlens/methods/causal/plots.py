"""Shares of cases along the layers: as lines, by token, and as a row for each experiment."""

from collections.abc import Mapping, Sequence

import numpy as np
import xarray as xr
from plotly.graph_objects import Figure, Heatmap, Scatter

from tomlens.plots.heatmaps import heatmaps, layer_title
from tomlens.plots.theme import (
    COLOURS,
    SEQUENTIAL,
    Title,
    band,
    error_bars,
    finish,
    legend_above,
    plain,
    with_interval,
)

# With fewer layers than this, intervals are bars: a band would suggest layers between them.
_FOR_A_BAND = 8


def share_lines(lines: Mapping[str, xr.Dataset], title: Title) -> Figure:
    """Each has `value` over `layer`. One with no `low` and `high` is dotted; `label` is written."""
    figure = Figure()
    for number, (name, line) in enumerate(lines.items()):
        layers, value = line["layer"].values.tolist(), line["value"].values
        colour, group = COLOURS[number % len(COLOURS)], {"legendgroup": str(number)}
        trace = Scatter(x=layers, y=value.tolist(), name=plain(name), mode="lines+markers", **group)
        if "low" not in line:
            figure.add_trace(
                trace.update(line={"color": colour, "dash": "dot", "width": 1.5}, marker_size=4)
            )
            continue
        low, high = line["low"].values, line["high"].values
        if len(layers) >= _FOR_A_BAND:
            figure.add_trace(band(layers, low, high, colour, **group))
        else:
            trace.update(error_y=error_bars(value, low, high))
        if "label" in line:
            trace.update(
                mode="lines+markers+text",
                text=line["label"].values.tolist(),
                textposition="top right",
                cliponaxis=False,
            )
        hover = list(map(with_interval, value, low, high))
        figure.add_trace(trace.update(line_color=colour, hovertext=hover, hoverinfo="x+text+name"))
    layers = sorted({layer for line in lines.values() for layer in line["layer"].values.tolist()})
    figure.update_xaxes(
        title=layer_title(line), tickvals=layers[:: -(-len(layers) // 20)], zeroline=False
    )
    figure.update_yaxes(title="share of cases, with 95% interval", range=[-0.04, 1.08])
    figure.update_layout(showlegend=True, legend=legend_above())
    return finish(figure, title, 780, 380, gap=30)


def share_heatmaps(panels: Mapping[str, xr.Dataset], title: Title, unit: str) -> Figure:
    """As `share_lines`, where tokens were swept too."""
    unmarked = {n: p.assign(significant=xr.zeros_like(p["value"], bool)) for n, p in panels.items()}
    figure = heatmaps(unmarked, title, unit)
    figure.update_traces(colorscale=SEQUENTIAL, zmin=0, zmid=0.5, zmax=1)
    return figure.update_xaxes(title="token (of the first original)")


def draw_windows(
    rows: Mapping[str, xr.Dataset | str],
    published: Mapping[str, Sequence[float]],
    depth: int,
    title: Title,
    unit: str,
) -> Figure:
    """A row has `value`, `low` and `high` over all layers, or says why it is empty."""
    figure, values, hover = Figure(), np.full((len(rows), depth), np.nan), []
    for y, (name, row) in enumerate(rows.items()):
        if isinstance(row, str):
            figure.add_annotation(
                x=depth - 0.5,
                y=y,
                text=plain(row),
                showarrow=False,
                xanchor="right",
                font_color="#333",
                bgcolor="rgba(255,255,255,0.8)",
            )
            hover.append([""] * depth)
        else:
            values[y] = row["value"].values
            cells = map(with_interval, *(row[part].values for part in ("value", "low", "high")))
            hover.append([f"{plain(name)}, layer {n}: {text}" for n, text in enumerate(cells)])
        if name in published:
            start, end = (fraction * depth - 0.5 for fraction in published[name])
            figure.add_shape(
                type="rect",
                x0=start,
                x1=end,
                y0=y - 0.4,
                y1=y + 0.4,
                line={"color": COLOURS[5], "width": 2},
            )
    bar = {"title": {"text": plain(unit), "side": "right"}, "thickness": 14}
    cells = Heatmap(z=values.tolist(), hovertext=hover, hoverinfo="text", hoverongaps=False, ygap=2)
    figure.add_trace(cells.update(colorscale=SEQUENTIAL, zmin=0, zmax=1, colorbar=bar))
    common = {"showgrid": False, "zeroline": False, "automargin": True}
    figure.update_xaxes(
        title="layer (hook_resid_post)", range=[-0.5, depth - 0.5], dtick=-(-depth // 16), **common
    )
    figure.update_yaxes(
        tickvals=list(range(len(rows))),
        ticktext=list(map(plain, rows)),
        range=[len(rows) - 0.5, -0.5],
        **common,
    )
    # Grey, so that what was not measured does not pass for zero.
    figure.update_layout(plot_bgcolor="#dddddd")
    return finish(figure, title, 900, 30 * len(rows) + 120)
