"""Draws edges as a mechanism, with the story's spans along the bottom and the layers upward.

A node is drawn once for each span at which it acts. `joining.py` chooses the arrows.
"""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure, Scatter

from tomlens.methods.circuits.edges import FIELDS, describe
from tomlens.methods.circuits.joining import Arrow, Node
from tomlens.plots.theme import TO_SCALE, Title, finish, legend_above, plain, with_interval
from tomlens.results.graph import EMBED, LOGITS, read_node

POSITIVE, NEGATIVE = "#2166AC", "#B2182B"
Point = tuple[float, float]
# In pixels: the room for one node, and for one row of nodes.
_SLOT, _ROW = 50, 28
# The level of the logits, which is above every layer.
_LAST = 10**6
_LOOKS = {"head": "#FFF3D6", "MLP": "#E4E4E4", "end": "white"}


def draw_edges(
    table: pd.DataFrame,
    arrows: Sequence[Arrow],
    spans: Sequence[str],
    texts: Mapping[str, str],
    title: Title,
) -> Figure:
    """Draw arrows, each with its row of `EdgeCircuit.edges`. `texts` has each span's words."""
    edges: list[Any] = table.to_dict("records")
    links = [(arrow.start, arrow.end) for arrow in arrows]
    places, borders, heights = _lay_out(links, len(spans))
    figure, strongest = Figure(), table["score"].abs().max() or 1
    for left, right in list(pairwise(borders))[::2]:
        figure.add_vrect(left, right, fillcolor="#EBEFF5", line_width=0, layer="below")

    # One trace for each look. The weakest are drawn first, so that they lie beneath.
    drawn: dict[tuple[int, bool, bool | None], list[np.ndarray]] = defaultdict(list)
    middles = []
    for edge, (start, end) in zip(edges, links, strict=True):
        curve = _curve(places[start], places[end])
        strength = round(8 * (abs(edge["score"]) / strongest) ** 0.6)
        drawn[strength, edge["score"] > 0, edge.get("is_specific")].append(curve)
        middles.append(curve[len(curve) // 2])
    for (strength, is_positive, is_specific), curves in sorted(
        drawn.items(), key=lambda d: d[0][0]
    ):
        figure.add_traces(_arrows(curves, strength / 8, is_positive, is_specific))
    for look in sorted({look[1:] for look in drawn}, reverse=True):
        key = _arrows([np.full((2, 2), np.nan)], 0.6, *look)[0]
        figure.add_trace(key.update(showlegend=True, name=key.legendgroup))
    x, y = np.transpose(middles).tolist()
    hover = {"hovertext": list(map(_hover, edges)), "hoverinfo": "text", "showlegend": False}
    figure.add_scatter(x=x, y=y, mode="markers", marker={"size": 10, "opacity": 0}, **hover)
    for (name, span), (x, y) in places.items():
        kind = "end" if name in (EMBED, LOGITS) else "MLP" if name.startswith("M") else "head"
        box = {"bgcolor": _LOOKS[kind], "bordercolor": "#777", "borderpad": 1, "font_size": 10}
        hovertext = plain(f"{name} at {spans[span]}")
        figure.add_annotation(x=x, y=y, text=name, showarrow=False, hovertext=hovertext, **box)

    widths = np.diff(borders)
    labels = [_span_label(s, texts.get(s, ""), w) for s, w in zip(spans, widths, strict=True)]
    ticks = {"tickvals": (borders[:-1] + widths / 2).tolist(), "ticktext": labels, "tickangle": 0}
    figure.update_xaxes(**ticks, range=[0, borders[-1]], showgrid=False, zeroline=False)
    firsts = {str(int(row)): y for row, y in reversed(heights.items()) if 0 <= row < _LAST}
    top = max(heights.values()) + 20
    ticks = {"tickvals": list(firsts.values()), "ticktext": list(firsts), "title": "layer"}
    figure.update_yaxes(**ticks, range=[-20, top], showgrid=False, zeroline=False)
    figure.update_layout(legend=legend_above(), showlegend=True, hovermode="closest")
    finish(figure, title, int(borders[-1]) + 100, int(top) + 120, gap=52)
    return figure.update_layout(margin_b=100, meta=TO_SCALE)


def level(name: str) -> float:
    """A node's height: its layer, and a half more for an MLP."""
    if (node := read_node(name)) is None:
        return -1 if name == EMBED else _LAST
    return node[0] + 0.5 * (node[1] is None)


def _lay_out(
    links: Sequence[tuple[Node, Node]], n_spans: int
) -> tuple[dict[Node, Point], np.ndarray, dict[float, float]]:
    """Place the nodes, in pixels. Also returns the spans' borders, and each level's height."""
    nodes = list(dict.fromkeys(node for link in links for node in link))
    rows = sorted({level(name) for name, _ in nodes})
    cells, step = defaultdict(list), max(_ROW, 340 // len(rows))
    for name, span in sorted(nodes, key=lambda node: (len(node[0]), node[0])):
        cells[span, rows.index(level(name))].append((name, span))
    widths = np.full(n_spans, 1.7)
    for span, count in Counter(span for _, span in nodes).items():
        fullest = max(len(members) for (own, _), members in cells.items() if own == span)
        widths[span] = max(fullest + 0.6, 1.7, count**0.5)
    widths *= max(_SLOT, 760 / widths.sum())
    borders, places = np.cumsum([0, *widths]), dict[Node, Point]()
    for (span, row), members in cells.items():
        # Rows are staggered, so that a long edge seldom runs through a node.
        room = widths[span] / len(members)
        offset = (row * 0.618 % 1 - 0.5) * (room - _SLOT) * (rows[row] not in (-1, _LAST))
        for place, node in enumerate(members):
            places[node] = borders[span] + (place + 0.5) * room + offset, step * row
    return places, borders, {own: step * row for row, own in enumerate(rows)}


def _curve(start: Point, end: Point) -> np.ndarray:
    """The points of an arrow, from the top of one node's box to the bottom of another's."""
    (x0, y0), (x1, y1) = start, end
    x1, y0, y1 = x1 + np.clip((x0 - x1) / 8, -18, 18), y0 + 8, y1 - 9
    # A long, steep arrow bows out, so that it does not hide the shorter ones along its way.
    bow = max(0, 0.12 * (y1 - y0 - _ROW) - 0.3 * abs(x1 - x0)) * (1 if x0 > x1 else -1)
    t = np.linspace(0, 1, 13)[:, None]
    middle = np.array([(x0 + x1) / 2 + bow, (y0 + y1) / 2 - 0.04 * abs(x1 - x0)])
    return ((1 - t) ** 2 * [x0, y0] + 2 * t * (1 - t) * middle + t**2 * [x1, y1]).round(1)


def _arrows(
    curves: Sequence[np.ndarray], strength: float, is_positive: bool, is_specific: bool | None
) -> tuple[Scatter, Scatter]:
    """The lines and the tips of some arrows that look alike."""
    group = "helps the answer" if is_positive else "works against it"
    group += {None: "", True: ", and is weaker in the control", False: ", in the control too"}[
        is_specific
    ]
    colour = POSITIVE if is_positive else NEGATIVE
    if is_specific is False:
        colour = "#7D8896" if is_positive else "#D9998F"
    look = {"legendgroup": group, "showlegend": False, "hoverinfo": "skip"}
    look["opacity"] = 0.35 + 0.6 * strength
    x, y = ([v for curve in curves for v in (*curve[:, n].tolist(), None)] for n in (0, 1))
    line = {"color": colour, "width": 0.5 + 4.5 * strength}
    lines = Scatter(x=x, y=y, mode="lines", line=line, **look)
    lines.line.dash = "5px,3px" if is_specific is False else "solid"
    ends, steps = np.array([c[-1] for c in curves]), np.array([c[-1] - c[-2] for c in curves])
    tips = {"symbol": "arrow", "color": colour, "size": 6 + 8 * strength}
    tips["angle"] = np.nan_to_num(np.degrees(np.arctan2(*steps.T))).tolist()
    return lines, Scatter(x=ends[:, 0], y=ends[:, 1], mode="markers", marker=tips, **look)


def _hover(edge: Mapping[str, Any]) -> str:
    lines = [
        f"<b>{plain(describe(*(edge[field] for field in FIELDS)))}</b>",
        f"estimated effect {with_interval(edge['score'], edge['low'], edge['high'])}",
    ]
    if not np.isnan(edge["exact"]):
        lines.append(f"patched exactly {edge['exact']:.3f}")
    if "control" in edge:
        lead = with_interval(edge["specific"], edge["specific_low"], edge["specific_high"])
        lines += [f"in the control {edge['control']:.3f}", f"less the control {lead}"]
    return "<br>".join(lines)


def _span_label(span: str, text: str, pixels: float) -> str:
    """A span's name, above the first few lines of its words."""
    lines = textwrap.wrap(text, int(pixels / 7), max_lines=4, placeholder=" …")
    return "<br>".join([f"<b>{plain(span)}</b>", *map(plain, lines)])
