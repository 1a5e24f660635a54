"""The accuracy of several models or training checkpoints, drawn along a number such as size."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure, Scatter

from tomlens.plots.theme import COLOURS, GREY, Title, error_bars, finish, plain, with_interval

_DASHES = ("solid", "dash", "dashdot", "longdash")


def accuracy_curves(
    rows: pd.DataFrame, people: Mapping[str, float], title: Title, axis: str
) -> Figure:
    """Draw a line for each measure, and level lines for chance and for people.

    Args:
        rows: For each `run` and measure `name`: its place `x`, which is a number or a name, its
            `value` between `low` and `high`, and its level of `chance`, or NaN.
        people: The accuracy of each group of people.
        title: The figure's title.
        axis: The title of the x axis.
    """
    figure, is_numeric = Figure(), rows["x"].dtype.kind in "iuf"
    if is_numeric:
        rows = rows.sort_values("x", kind="stable")
        places = rows["x"].unique()
        # Sizes and early steps grow by factors, and so crowd the low end of a linear axis.
        is_log = places[0] > 0 and places[-1] >= 4 * places[0] and np.median(places) < places.mean()
        figure.update_xaxes(type="log" if is_log else "linear", exponentformat="B")
        figure.update_xaxes(tickvals=places if len(places) <= 8 and is_log else None)
    else:
        codes, names = pd.factorize(rows["x"])
        # The measures of one run stand side by side.
        shifts = pd.factorize(rows["name"])[0]
        rows = rows.assign(x=codes + (shifts - shifts.max() / 2) * 0.4 / (shifts.max() + 1))
        figure.update_xaxes(tickvals=list(range(len(names))), ticktext=list(map(plain, names)))
    for number, (name, line) in enumerate(rows.groupby("name", sort=False)):
        value, low, high = (line[column].to_numpy(float) for column in ("value", "low", "high"))
        hover = zip(line["run"], map(with_interval, value, low, high), strict=True)
        dash, colour = divmod(number, len(COLOURS) - 1)
        trace = Scatter(
            x=line["x"].tolist(),
            y=value.tolist(),
            name=plain(name),
            mode="lines+markers" if is_numeric else "markers",
            line={"color": COLOURS[colour], "dash": _DASHES[dash % len(_DASHES)]},
            error_y=error_bars(value, low, high),
            hovertext=[f"{plain(run)}<br>{interval}" for run, interval in hover],
            hoverinfo="text+name",
        )
        figure.add_trace(trace)
    ends = [rows["x"].min(), rows["x"].max()] if is_numeric else [-0.5, len(names) - 0.5]
    level = {"x": np.array(ends).tolist(), "mode": "lines", "hoverinfo": "y+name"}
    for number, (name, accuracy) in enumerate(people.items()):
        style = {"color": "black", "width": 1.5, "dash": _DASHES[1 + number % 3]}
        figure.add_trace(Scatter(y=[accuracy] * 2, name=plain(name), line=style, **level))
    for number, chance in enumerate(rows["chance"].dropna().round(2).unique().tolist()):
        trace = Scatter(y=[chance] * 2, name="chance", line={"color": GREY, "dash": "dot"}, **level)
        figure.add_trace(trace.update(showlegend=not number, legendgroup="chance"))
    figure.update_xaxes(title=plain(axis), automargin=True, zeroline=False)
    figure.update_yaxes(title="accuracy, with 95% interval", range=[-0.02, 1.02])
    return finish(figure, title, 780, 400)
