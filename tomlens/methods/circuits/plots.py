"""The figures of `Circuit.plot` and of `plot_circuit`, drawn from plain data.

The first has two curves over the number of heads in a candidate circuit. *Faithfulness* is how much
of the model's behaviour is left when all other heads are ablated, and *necessity* is how much is
lost when the circuit's own heads are. The second is a wiring diagram of what path patching found,
with a line from each *sender* head to the *receiver* that reads it.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure, Scatter
from plotly.subplots import make_subplots

from tomlens.plots import theme
from tomlens.plots.theme import COLOURS, Title, error_bars, finish, plain, with_interval

_POSITIVE, _NEGATIVE = "#2166AC", "#B2182B"


def draw_curves(table: pd.DataFrame, floor: float, title: Title, unit: str) -> Figure:
    """Draw each measure of a `Circuit`'s table over the set's size, beside the random sets.

    `floor` is the faithfulness with every head ablated, at which that curve starts.
    """
    measures = list(dict.fromkeys(table["measure"]))
    figure = make_subplots(cols=len(measures), subplot_titles=measures, shared_yaxes=True)
    figure.update_annotations(font={"size": 12})
    for column, (measure, rows) in enumerate(table.groupby("measure", sort=False), start=1):
        start = dict.fromkeys(rows.columns[2:], floor if measure == "faithfulness" else 0)
        rows = pd.DataFrame([start | {"size": 0}, *rows.to_dict("records")])
        sizes, shown = rows["size"].tolist(), {"showlegend": column == 1}
        band = theme.random_band(sizes, rows, name="random sets (range)", **shown)
        line = Scatter(x=sizes, y=rows["value"].tolist(), name="chosen", mode="lines+markers")
        line.update(error_y=error_bars(rows["value"], rows["low"], rows["high"]), **shown)
        figure.add_trace(band, row=1, col=column)
        figure.add_trace(line.update(line_color=COLOURS[0]), row=1, col=column)
        figure.update_xaxes(title="heads in the set", tickvals=sizes, col=column)
    figure.update_yaxes(title=f"{plain(unit)}, with 95% interval", col=1)
    return finish(figure, title, 900, 380, gap=26)


def draw_circuit(edges: Sequence[Mapping[str, Any]], title: Title) -> Figure:
    """Draw heads as nodes, layer above layer, with a line for each path between them.

    An edge has a `sender`, a `receiver` (None for the logits), the input that it goes `into`, its
    `value`, `low` and `high`, and `joint`: whether that value is for several receivers at once.
    """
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
    figure.add_scatter(x=x, y=y, text=names, mode="markers+text", marker=marker, hoverinfo="skip")
    figure.update_xaxes(visible=False, range=[-0.05, 1.05])
    figure.update_yaxes(visible=False, range=[-0.5, max(y) + 0.5])
    width = max(780, 70 * max(map(len, by_layer.values())))
    return finish(figure.update_layout(showlegend=False), title, width, 95 * int(max(y) + 1) + 50)
