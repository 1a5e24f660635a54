"""Figures of circuits: curves over a set's size, a wiring diagram, direct against total effect."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure, Scatter
from plotly.subplots import make_subplots

from tomlens.plots.theme import (
    COLOURS,
    Title,
    error_bars,
    finish,
    plain,
    random_band,
    with_interval,
)

_POSITIVE, _NEGATIVE = "#2166AC", "#B2182B"


def draw_curves(table: pd.DataFrame, floor: float, title: Title, unit: str) -> Figure:
    measures = list(dict.fromkeys(table["measure"]))
    figure = make_subplots(cols=len(measures), subplot_titles=measures, shared_yaxes=True)
    figure.update_annotations(font={"size": 12})
    for column, (measure, rows) in enumerate(table.groupby("measure", sort=False), start=1):
        start = dict.fromkeys(rows.columns[2:], floor if measure == "faithfulness" else 0)
        rows = pd.DataFrame([start | {"size": 0}, *rows.to_dict("records")])
        sizes, shown = rows["size"].tolist(), {"showlegend": column == 1}
        band = random_band(sizes, rows, name="random sets (range)", **shown)
        line = Scatter(x=sizes, y=rows["value"].tolist(), name="chosen", mode="lines+markers")
        line.update(error_y=error_bars(rows["value"], rows["low"], rows["high"]), **shown)
        figure.add_trace(band, row=1, col=column)
        figure.add_trace(line.update(line_color=COLOURS[0]), row=1, col=column)
        figure.update_xaxes(title="heads in the set", tickvals=sizes, col=column)
    figure.update_yaxes(title=f"{plain(unit)}, with 95% interval", col=1)
    return finish(figure, title, 900, 380, gap=26)


def draw_circuit(edges: Sequence[Mapping[str, Any]], title: Title) -> Figure:
    """An edge has a `sender`, a `receiver` (None for the logits), `into`, `joint` and a value."""
    by_layer = defaultdict(list)
    for head in sorted({e[end] for e in edges for end in ("sender", "receiver")} - {None}):
        by_layer[head[0]].append(head)
    # Layers are staggered, so that a long edge seldom runs through a head.
    places: dict[Any, tuple[float, float]] = {
        head: ((n + 0.5 + 0.5 * (row * 0.618 % 1 - 0.5)) / len(heads), row)
        for row, heads in enumerate(by_layer.values())
        for n, head in enumerate(heads)
    }
    names = [f"{layer}.{head}" for layer, head in places]
    if any(edge["receiver"] is None for edge in edges):
        places[None], names = (0.5, len(by_layer)), [*names, "logits"]

    figure, strongest = Figure(), max(abs(edge["value"]) for edge in edges)
    for edge in edges:
        x, y = np.linspace(places[edge["sender"]], places[edge["receiver"]], 4).T.tolist()
        colour = _POSITIVE if edge["value"] > 0 else _NEGATIVE
        width, dash = 1 + 5 * abs(edge["value"]) / strongest, "dash" if edge["joint"] else "solid"
        text = f"{edge['value']:.2f}" + ("" if edge["receiver"] is None else f" ({edge['into']})")
        path = Scatter(x=x, y=y, line={"color": colour, "width": width, "dash": dash}, opacity=0.6)
        hover = f"into {edge['into']}: {with_interval(edge['value'], edge['low'], edge['high'])}"
        figure.add_trace(path.update(mode="lines", hovertext=hover, hoverinfo="text"))
        if not edge["joint"]:
            figure.add_annotation(x=x[1], y=y[1], text=text, showarrow=False, bgcolor="white")
    x, y = zip(*places.values(), strict=True)
    marker = {"size": 44, "color": "white", "line": {"color": "#333", "width": 1.5}}
    figure.add_trace(
        Scatter(x=x, y=y, text=names, mode="markers+text", marker=marker, hoverinfo="skip")
    )
    figure.update_xaxes(visible=False, range=[-0.05, 1.05])
    figure.update_yaxes(visible=False, range=[-0.5, max(y) + 0.5])
    width = max(780, 70 * max(map(len, by_layer.values())))
    return finish(figure.update_layout(showlegend=False), title, width, 95 * int(max(y) + 1) + 50)


def draw_direct(
    direct: pd.DataFrame, patched: pd.DataFrame, names: Sequence[str], title: Title, unit: str
) -> Figure:
    """Each frame has `value`, `low` and `high`. The largest cells get their names and intervals."""
    x, y = direct["value"].to_numpy(), patched["value"].to_numpy()
    largest = np.argsort(-np.maximum(abs(x), abs(y)), kind="stable")[:8]
    hover = [
        f"{n}<br>direct {a:.3f}<br>patched {b:.3f}" for n, a, b in zip(names, x, y, strict=True)
    ]
    ends = [min(x.min(), y.min(), 0), max(x.max(), y.max(), 0)]
    figure = Figure(
        Scatter(x=ends, y=ends, mode="lines", line={"color": "grey", "dash": "dash", "width": 1})
    )
    points = Scatter(x=x.tolist(), y=y.tolist(), mode="markers", marker_color=COLOURS[0])
    figure.add_trace(points.update(hovertext=hover, hoverinfo="text"))
    bars = {
        f"error_{axis}": error_bars(*(frame[c].iloc[largest] for c in ("value", "low", "high")))
        for axis, frame in (("x", direct), ("y", patched))
    }
    named = Scatter(x=x[largest].tolist(), y=y[largest].tolist(), text=[names[n] for n in largest])
    named.update(mode="markers+text", textposition="top right", marker_color=COLOURS[0], **bars)
    figure.add_trace(named.update(hoverinfo="skip"))
    figure.update_xaxes(title=f"direct effect ({plain(unit)})")
    figure.update_yaxes(title=f"patched effect ({plain(unit)})")
    return finish(figure.update_layout(showlegend=False), title, 700, 540)
