"""Bar charts, with and without intervals."""

from collections.abc import Mapping, Sequence

import pandas as pd
from plotly.graph_objects import Bar, Figure

from tomlens.plots.theme import Title, error_bars, finish, legend_above, plain, with_interval


def interval_bars(
    names: Sequence[str],
    series: Mapping[str, pd.DataFrame],
    title: Title,
    axis: str,
    unit: str,
    *,
    overlay: bool = False,
) -> Figure:
    """Draw a bar with its 95% interval for each name in each series.

    Args:
        names: The labels along the x axis.
        series: A table for each colour, with a row for each name and `value`, `low` and `high`.
        title: The figure's title.
        axis: The title of the x axis.
        unit: The unit of the values.
        overlay: Draw the series in the same places, where each name has a value in only one.
    """
    figure, places = Figure(), list(range(len(names)))
    labels = [plain(name).replace("\n", "<br>") for name in names]
    for name, table in series.items():
        value, low, high = (table[column].to_numpy(float) for column in ("value", "low", "high"))
        intervals = zip(labels, map(with_interval, value, low, high), strict=True)
        bars = Bar(
            name=plain(name),
            x=places,
            y=value.tolist(),
            error_y=error_bars(value, low, high) | {"color": "#333"},
            hovertext=[f"{label}<br>{interval}" for label, interval in intervals],
            hoverinfo="text+name",
        )
        figure.add_trace(bars)
    figure.update_xaxes(title=axis, tickvals=places, ticktext=labels, automargin=True)
    figure.update_xaxes(ticklabeloverflow="allow")
    figure.update_yaxes(title=f"{plain(unit)}, with 95% interval")
    figure.update_layout(legend=legend_above(), barmode="overlay" if overlay else "group")
    width = 32 * len(names) * (1 if overlay else len(series))
    return finish(figure, title, max(780, width), 400, gap=30)


def plain_bars(names: Sequence[str], values: Sequence[float], title: Title, unit: str) -> Figure:
    """Draw one bar for each name, with no intervals."""
    places = list(range(len(names)))
    figure = Figure(Bar(x=places, y=list(values)))
    figure.update_xaxes(tickvals=places, ticktext=list(map(plain, names)), automargin=True)
    return finish(figure.update_yaxes(title=plain(unit)), title, max(780, 20 * len(names)), 360)
