"""The figure of a steering study: the score at each dose above, and paired changes below.

`SteeringStudy.plot` (`result.py`) calls `draw_study`. A *dose* is a number of steered heads, k,
with a strength, alpha. The *tuned* dose is the one that was best on the "select" scenarios, which
are kept apart from those of the test. A *variant* is a choice of probe direction to steer along,
and the main one is the one under study. The lower panels are forest plots, with a point and an
interval in each row.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure, Scatter
from plotly.subplots import make_subplots

from tomlens.plots.theme import (
    COLOURS,
    GREY,
    Title,
    error_bars,
    finish,
    legend_above,
    plain,
    random_band,
    with_interval,
)

# In pixels: a row of a forest plot, the panels of doses, and the space between rows of panels.
_ROW_HEIGHT, _DOSE_HEIGHT, _GAP = 22, 260, 105


def draw_study(
    doses: pd.DataFrame, table: pd.DataFrame, tuned: Mapping[str, Any], title: Title
) -> Figure:
    """Draw a study from its `dose_response()`, its `to_frame()` and its main variant's dose."""
    ks, changed = sorted(set(doses["k"])), table[table["change"].notna()]
    is_text = changed["measure"] == "perplexity"
    unit = "change from unsteered (both right, or accuracy), with paired 95% interval"
    forests = {unit: changed[~is_text], "relative change in perplexity": changed[is_text]}
    heights = [_DOSE_HEIGHT, *(_ROW_HEIGHT * (len(rows) + 1) for rows in forests.values())]
    height = sum(heights) + 2 * _GAP
    whole_row = [{"colspan": len(ks)}, *[None] * (len(ks) - 1)]
    figure = make_subplots(
        rows=3,
        cols=len(ks),
        specs=[[{}] * len(ks), whole_row, whole_row],
        row_heights=heights,
        subplot_titles=[f"k = {k}" for k in ks],
        vertical_spacing=0.7 * _GAP / height,
        horizontal_spacing=0.05,
    )
    figure.update_annotations(font={"size": 12})
    unsteered = table.iloc[0].to_dict() | {"alpha": 0.0}
    unsteered |= {"random_least": unsteered["score"], "random_most": unsteered["score"]}
    for column, k in enumerate(ks, start=1):
        line = pd.DataFrame([unsteered, *doses[doses["k"] == k].to_dict("records")])
        chosen = tuned["alpha"] if k == tuned["k"] else None
        _add_dose_panel(figure, line.sort_values("alpha"), chosen, column)
    figure.update_yaxes(title="share right on test", row=1, col=1)
    for row, (name, rows) in enumerate(forests.items(), start=2):
        _add_forest(figure, rows, name, row)
    figure.update_layout(legend=legend_above(1 + 24 / height))
    return finish(figure, title, max(900, 260 * len(ks) + 200), height, gap=50)


def _add_dose_panel(figure: Figure, line: pd.DataFrame, tuned: float | None, column: int) -> None:
    """Draw the score against alpha for one k, with a ring at the `tuned` alpha if it has one."""
    alphas, measure = line["alpha"].tolist(), line["measure"].iloc[0]
    place = {"row": 1, "col": column}

    def add(trace: Scatter, name: str, listed: bool = column == 1) -> None:
        figure.add_trace(trace.update(name=name, legendgroup=name, showlegend=listed), **place)

    add(random_band(alphas, line), f"{measure}, random (range)")
    for name, colour in (("true_belief", COLOURS[2]), ("false_belief", COLOURS[1])):
        if name in line and line[name].notna().all():
            style = {"color": colour, "dash": "dot", "width": 1.5}
            trace = Scatter(x=alphas, y=line[name].tolist(), mode="lines", line=style)
            add(trace, name.replace("_", " "))
    values = Scatter(x=alphas, y=line["score"].tolist(), mode="lines+markers")
    bars = error_bars(line["score"], line["low"], line["high"])
    add(values.update(line_color=COLOURS[0], error_y=bars), measure)
    if tuned is not None:
        ring = {"symbol": "circle-open", "size": 15, "color": "black"}
        score = line[line["alpha"] == tuned]["score"].tolist()[-1:]
        add(Scatter(x=[tuned], y=score, mode="markers", marker=ring), "chosen on select", True)
    figure.update_xaxes(title={"text": "alpha", "standoff": 4}, tickvals=alphas, **place)
    figure.update_yaxes(range=[-0.04, 1.04], **place)


def _add_forest(figure: Figure, rows: pd.DataFrame, unit: str, row: int) -> None:
    """Draw each row's change from unsteered with its interval, in grey for random directions."""
    labels = [plain(f"{t}: {s}") for t, s in zip(rows["test"], rows["steering"], strict=True)]
    is_random, place = (rows["steering"] == "random").to_numpy(), {"row": row, "col": 1}
    for members, colour in ((~is_random, COLOURS[0]), (is_random, GREY)):
        value, low, high = (rows[f"change{end}"][members] for end in ("", "_low", "_high"))
        points = Scatter(x=value.tolist(), y=np.flatnonzero(members).tolist(), marker_color=colour)
        points.update(mode="markers", error_x=error_bars(value, low, high), showlegend=False)
        hover = list(map(with_interval, value, low, high))
        figure.add_trace(points.update(hovertext=hover, hoverinfo="text"), **place)
    reach = 1.1 * np.nanmax([0.05, *rows[["change", "change_low", "change_high"]].abs().max()])
    axis = {"title": {"text": unit, "standoff": 4}, "range": [-reach, reach]}
    figure.update_xaxes(**axis, zerolinecolor="#333", **place)
    ticks = {"tickvals": list(range(len(labels))), "ticktext": labels, "automargin": True}
    figure.update_yaxes(range=[len(labels) - 0.4, -0.6], zeroline=False, **ticks, **place)
