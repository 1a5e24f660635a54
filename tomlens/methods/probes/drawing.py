"""Plotly charts for probes, drawn from plain arrays and tables.

`figures.py` and `show_probe` choose the numbers. A probe reads a *statement*, a story and then a
claim. An *oracle* probe predicts whether the claim is true, and a *protagonist* probe whether the
character believes it: these are the two *views*. A *word-count baseline* is a classifier that sees
only which words the text has.
"""

import textwrap
from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure, Scatter

from tomlens.plots.theme import (
    LONGEST_AXIS,
    Title,
    finish,
    legend_above,
    plain,
    spaced,
    token_label,
)

_SYMBOLS = ("circle", "diamond", "square", "x", "cross", "triangle-up", "star")
_LEVEL = {"line": {"color": "grey", "width": 1, "dash": "dash"}, "annotation_font_color": "grey"}


def add_level(figure: Figure, level: float, name: str, side: str = "bottom") -> Figure:
    """Add a dashed horizontal line, with its name on the given side of it."""
    position = f"{side} left"
    return figure.add_hline(level, annotation_text=name, annotation_position=position, **_LEVEL)


def views_scatter(
    table: pd.DataFrame, chance: Sequence[float], words: Sequence[float], title: Title
) -> Figure:
    """Scatter each head's oracle accuracy against its protagonist accuracy.

    Args:
        table: A row for each head, with `oracle`, `protagonist`, `name`, `layer` and `best`.
        chance: The level of chance on the x axis and on the y axis.
        words: The level of the best word-count baseline on both axes.
        title: The figure's title.
    """
    hover = [
        f"{plain(name)}<br>oracle {x:.3f}<br>protagonist {y:.3f}"
        for name, x, y in table[["name", "oracle", "protagonist"]].itertuples(index=False)
    ]
    bar = {"title": "layer", "thickness": 14}
    marker = {"color": table["layer"].tolist(), "colorscale": "Cividis", "colorbar": bar, "size": 7}
    points = Scatter(x=table["oracle"].tolist(), y=table["protagonist"].tolist(), marker=marker)
    figure = Figure(points.update(mode="markers", hovertext=hover, hoverinfo="text"))
    for name, x, y in table[table["best"]][["name", "oracle", "protagonist"]].to_numpy():
        figure.add_annotation(
            x=x, y=y, text=plain(name), ax=22, ay=-22, arrowcolor="#333", bgcolor="white"
        )
    for name, (x, y) in {"chance": chance, "word counts": words}.items():
        is_chance = name == "chance"
        add_level(figure, y, name, "bottom" if is_chance else "top")
        side = "top left" if is_chance else "top right"
        figure.add_vline(x, annotation_text=name, annotation_position=side, **_LEVEL)
    least = min(table["oracle"].min(), table["protagonist"].min(), *chance, *words) - 0.1
    figure.update_xaxes(title="oracle: test accuracy", range=[least, 1.03])
    figure.update_yaxes(title="protagonist: test accuracy", range=[least, 1.06])
    return finish(figure, title, 720, 560)


def plane_scatter(
    axes: Mapping[str, np.ndarray], classes: Sequence[str], texts: Sequence[str], title: Title
) -> Figure:
    """Scatter statements along two named axes, with a colour for each class and text on hover."""
    (x_name, x), (y_name, y) = axes.items()
    figure = Figure()
    for number, name in enumerate(sorted(set(classes))):
        members = [index for index, found in enumerate(classes) if found == name]
        hover = ["<br>".join(map(plain, textwrap.wrap(texts[index], 70))) for index in members]
        marker = {"symbol": _SYMBOLS[number % len(_SYMBOLS)], "size": 7, "opacity": 0.7}
        points = Scatter(x=x[members].tolist(), y=y[members].tolist(), name=plain(name))
        figure.add_trace(points.update(mode="markers", marker=marker, hovertext=hover))
    figure.update_traces(hoverinfo="text+name")
    figure.update_xaxes(title=plain(x_name), zerolinecolor="grey")
    figure.update_yaxes(title=plain(y_name), zerolinecolor="grey")
    return finish(figure, title, 780, 520)


def token_lines(
    tokens: Sequence[str], lines: Mapping[str, np.ndarray], title: Title, unit: str
) -> Figure:
    """Draw named lines of probabilities along the tokens of a text."""
    places, labels = list(range(len(tokens))), [token_label(token) for token in tokens]
    figure = Figure()
    for name, values in lines.items():
        hover = [f"token {n} {labels[n]}<br>{value:.3f}" for n, value in enumerate(values)]
        line = Scatter(x=places, y=values.tolist(), name=plain(name), mode="lines+markers")
        figure.add_trace(line.update(hovertext=hover, hoverinfo="text+name", line_width=1.5))
    pixels = int(np.clip(14 * len(tokens), 680, LONGEST_AXIS))
    # Where not all labels fit, the tokens at which a line changes most get one.
    named = spaced(abs(np.diff(list(lines.values()), prepend=0.5)).max(0), pixels)
    ticks = {"tickvals": named, "ticktext": [labels[place] for place in named]}
    figure.update_xaxes(**ticks, tickangle=-70, automargin=True)
    figure.update_xaxes(range=[-0.5, len(tokens) - 0.5], showgrid=False, zeroline=False)
    figure.update_yaxes(title=plain(unit), range=[-0.03, 1.03])
    figure.update_layout(showlegend=True, legend=legend_above())
    return finish(figure, title, pixels + 100, 380, gap=30)
