"""Estimates against the exact values that they stand for."""

from collections.abc import Sequence

from plotly.graph_objects import Figure, Scatter

from tomlens.plots.theme import COLOURS, Title, finish, plain


def against_exact(
    names: Sequence[str],
    estimates: Sequence[float],
    exact: Sequence[float],
    title: Title,
    unit: str,
) -> Figure:
    ends = [min(0, *estimates, *exact), max(0, *estimates, *exact)]
    equal = Scatter(x=ends, y=ends, mode="lines", line={"color": "#999", "dash": "dot"})
    cells = Scatter(x=list(estimates), y=list(exact), mode="markers", marker_color=COLOURS[0])
    figure = Figure(
        [equal.update(hoverinfo="skip"), cells.update(hovertext=list(map(plain, names)))]
    )
    figure.update_xaxes(title=f"estimated {plain(unit)}")
    figure.update_yaxes(title=f"exact {plain(unit)}")
    return finish(figure.update_layout(showlegend=False), title, 640, 460)
