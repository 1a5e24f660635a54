"""Heatmaps of layers against tokens, spans or heads, for patching sweeps, probes and the like.

A *span* is a named part of the prompts, such as "question", and the axis `position` holds either
spans or tokens. A *panel* is the xarray dataset behind one heatmap, as `Grid.panel`
(`results/grid.py`) makes it. Two of its coordinates are optional: `token` has the text at each
position, and `estimated` marks the cells whose effect was estimated from gradients and not measured
by patching. The measured cells are then drawn with a frame.
"""

import math
from collections.abc import Mapping

import numpy as np
import xarray as xr
from plotly.graph_objects import Figure, Heatmap, Scatter
from plotly.subplots import make_subplots

from tomlens.plots import theme
from tomlens.plots.theme import LONGEST_AXIS, Title, finish, plain, token_label, with_interval

# The most pixels that a row of panels may take.
_MAX_WIDTH = 1400


def heatmaps(
    panels: Mapping[str, xr.Dataset],
    title: Title,
    unit: str,
    *,
    centre: float = 0,
    dots: str = "Dots survive a family-wise test at 5%.",
) -> Figure:
    """Draw heatmaps side by side, on one diverging colour scale.

    Args:
        panels: For each heading, a dataset of `value`, `low`, `high` and `significant`, over
            `layer` and up to two more axes. Where it has no axis of positions, its attribute `at`
            names the tokens that the values are for, such as "last".
        title: The figure's title.
        unit: The unit of the values.
        centre: The value that is drawn white, because it means no effect.
        dots: The sentence that explains the dots on significant cells.
    """
    flat = {name: p for key, panel in panels.items() for name, p in _flatten(key, panel).items()}
    values = np.concatenate([panel["value"].values.ravel() for panel in flat.values()])
    limit = float(np.abs(values[np.isfinite(values)] - centre).max(initial=0)) or 1.0

    n_layers, n_columns = np.max([panel["value"].shape for panel in flat.values()], axis=0)
    panel_width = int(np.clip(17 * n_columns, 560 if len(flat) == 1 else 250, LONGEST_AXIS)) + 60
    across = min(len(flat), max(1, _MAX_WIDTH // panel_width))
    down = math.ceil(len(flat) / across)
    across = math.ceil(len(flat) / down)
    row_height = int(np.clip(15 * n_layers, 220, 640)) + 150
    figure = make_subplots(
        rows=down,
        cols=across,
        subplot_titles=[plain(name).replace("\n", "<br>") for name in flat],
        horizontal_spacing=70 / (across * panel_width),
        vertical_spacing=160 / (down * row_height),
    )
    for index, panel in enumerate(flat.values()):
        place = {"row": index // across + 1, "col": index % across + 1}
        pixels = panel_width - 60, row_height - 150
        _draw(figure, panel, place, pixels, (centre, limit), unit, with_scale=index == 0)

    figure.update_annotations(font={"size": 12})
    figure.update_traces(colorbar={"len": min(1, 1 / down), "y": 1, "yanchor": "top"}, selector=0)
    if any(panel["significant"].any() for panel in flat.values()):
        title = Title(title.heading, [*title.lines, dots])
    if any("estimated" in panel.coords for panel in flat.values()):
        title = Title(title.heading, [*title.lines, "Framed cells are exact; the rest, estimates."])
    gap = 18 * max(name.count("\n") + bool(name) for name in flat)
    return finish(figure, title, across * panel_width + 160, down * row_height - 50, gap + 8)


def column_labels(panel: xr.Dataset, dim: str) -> list[str]:
    """The labels along an axis of heads, spans or tokens, escaped for plotly."""
    if dim == "position" and "token" in panel.coords:
        return [token_label(token) for token in panel["token"].values.tolist()]
    return [plain(label) for label in panel[dim].values.tolist()]


def layer_title(panel: xr.Dataset) -> str:
    """The title of the layer axis, which names the TransformerLens hook that was used."""
    return f"layer ({panel['layer'].attrs['hook']})"


def _preposition(panel: xr.Dataset) -> str:
    """The word before a position: an effect is "at" it, but attention goes "to" it."""
    return panel.attrs.get("preposition", "at")


def _flatten(name: str, panel: xr.Dataset) -> dict[str, xr.Dataset]:
    """Make a panel two-dimensional. Heads by position become one panel for each position."""
    if panel["value"].ndim == 1:
        return {name: panel.expand_dims(position=[panel.attrs["at"]], axis=1)}
    if panel["value"].ndim == 2:
        return {name: panel}
    flat = {}
    for index, position in enumerate(panel["position"].values.tolist()):
        part = panel.isel(position=index)
        at = f"{position} {part['token'].item()!r}" if "token" in part.coords else position
        flat[f"{name}\n{_preposition(panel)} {at}".strip()] = part.assign_attrs(at=at)
    return flat


def _frames(cells: list[list[int]]) -> Scatter:
    """A frame around each (row, column), as one line, since a shape for each is slow to draw."""
    x = [at for _, n in cells for at in (n - 0.5, n + 0.5, n + 0.5, n - 0.5, n - 0.5, None)]
    y = [at for n, _ in cells for at in (n - 0.5, n - 0.5, n + 0.5, n + 0.5, n - 0.5, None)]
    line = {"color": "#333", "width": 1}
    return Scatter(x=x, y=y, mode="lines", line=line, hoverinfo="skip", showlegend=False)


def _draw(
    figure: Figure,
    panel: xr.Dataset,
    place: dict[str, int],
    pixels: tuple[int, int],
    colours: tuple[float, float],
    unit: str,
    with_scale: bool,
) -> None:
    """Draw one panel into the subplot whose "row" and "col" are in `place`.

    `pixels` is its width and height, and `colours` is the colour scale's centre and half-range.
    """
    dim = str(panel["value"].dims[1])
    axis = "head" if dim == "head" else "token" if "token" in panel.coords else "span"
    labels, layers = column_labels(panel, dim), panel["layer"].values.tolist()
    value, low, high, marked = (panel[n].values for n in ("value", "low", "high", "significant"))
    at = f", {_preposition(panel)} {plain(panel.attrs['at'])}" if dim == "head" else ""
    estimated = panel.coords.get("estimated", xr.DataArray(False))
    is_estimate = estimated.broadcast_like(panel["value"]).values
    names = [f"{x} {label}" for x, label in enumerate(labels)] if axis == "token" else labels
    hover = [
        [
            f"layer {layer}, {axis} {name}{at}<br>"
            f"{plain(unit)}: {with_interval(value[y, x], low[y, x], high[y, x])}"
            f"{' (estimate)' if is_estimate[y, x] else ''}"
            for x, name in enumerate(names)
        ]
        for y, layer in enumerate(layers)
    ]
    # Numbers on both axes, with tick labels: as categories, repeated tokens would merge.
    columns, rows = list(range(len(labels))), list(range(len(layers)))
    centre, limit = colours
    scale = {"zmin": centre - limit, "zmid": centre, "zmax": centre + limit}
    bar = {"title": {"text": plain(unit), "side": "right"}, "thickness": 14}
    cells = Heatmap(z=value.tolist(), x=columns, y=rows, hovertext=hover, hoverinfo="text")
    cells.update(colorscale=theme.DIVERGING, showscale=with_scale, colorbar=bar, **scale)
    figure.add_trace(cells, **place)
    if "estimated" in panel.coords:
        figure.add_trace(_frames(np.argwhere(~is_estimate).tolist()), **place)
    if marked.any():
        y, x = np.nonzero(marked)
        size = theme.dot_size(min(np.divide(pixels, value.T.shape)))
        dot = {"color": "black", "size": size, "line": {"color": "white", "width": size / 5}}
        marks = Scatter(x=x.tolist(), y=y.tolist(), mode="markers", marker=dot, hoverinfo="skip")
        figure.add_trace(marks.update(showlegend=False), **place)

    if dim == "head":
        named = columns[:: math.ceil(len(labels) / 16)]
    else:
        named = theme.spaced(np.nan_to_num(abs(value - centre)).max(0), pixels[0])
    is_thinned = dim != "head" and len(named) < len(labels)
    sides = plain(panel.attrs.get("sides", "clean / corrupt"))
    common = {"showgrid": False, "zeroline": False, "automargin": True, **place}
    figure.update_xaxes(
        title=(f"token (of one pair; {sides})" if axis == "token" else axis)
        + (", the strongest labelled" if is_thinned else ""),
        tickvals=named,
        ticktext=[labels[column] for column in named],
        ticks="outside" if is_thinned else "",
        ticklabeloverflow="allow",
        tickangle=-90 if is_thinned else {"head": 0, "span": -35, "token": -60}[axis],
        range=[-0.5, len(labels) - 0.5],
        **common,
    )
    step = math.ceil(len(layers) / 16)
    figure.update_yaxes(
        title={"text": layer_title(panel), "standoff": 4},
        tickvals=rows[::step],
        ticktext=layers[::step],
        range=[-0.5, len(layers) - 0.5],
        **common,
    )
