"""The colours, titles and margins that all figures share, and the escaping of text for them.

Code that draws a plotly figure passes users' text through `plain`, and ends by calling `finish`.
"""

import html
import re
import textwrap
from dataclasses import dataclass
from typing import Any
from unicodedata import bidirectional

import numpy as np
from plotly.graph_objects import Figure, Scatter

# Okabe and Ito's colours, and ColorBrewer's red to blue: both hold up under colour blindness.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000")
DIVERGING, SEQUENTIAL = "RdBu", "Blues"
GREY = "#888888"
# In pixels, at the theme's font size.
_LINE_HEIGHT, _CHARACTER_WIDTH, _LABEL_HEIGHT = 17, 6.9, 12
# Pixels that an axis of tokens may take, so that a figure fits a notebook.
LONGEST_AXIS = 1100
# The `layout.meta` of a diagram whose parts are placed in pixels. For print it is shrunk whole.
TO_SCALE = "drawn to scale"


@dataclass
class Title:
    """A figure's bold heading, and the lines of smaller text under it."""

    heading: str
    lines: list[str]


def plain(text: object) -> str:
    """Escape text for a label, in which plotly would otherwise read tags, entities and $TeX$."""
    return html.escape(str(text), quote=False).replace("$", "&#36;")


def shown_token(token: str) -> str:
    """A token with its white space made visible, so that it does not vanish from an axis."""
    shown = token.replace("\n", "\\n").replace("\t", "\\t")
    return shown.strip() or "␣" * len(shown)


def token_label(token: str) -> str:
    """A token as an escaped label.

    Right-to-left text is isolated, or it would reorder the numbers and arrows around it.
    """
    is_reversed = any(bidirectional(character) in ("R", "AL") for character in token)
    return plain(f"\u2068{shown_token(token)}\u2069" if is_reversed else shown_token(token))


def spaced(strengths: Any, pixels: float) -> list[int]:
    """Choose which ticks of an axis get a label, where the labels would not all fit.

    `strengths` has a number for each tick, and `pixels` is the length of the axis. The strongest
    ticks whose labels do not overlap are chosen, and their indices are returned in order.
    """
    step, chosen = len(strengths) * _LABEL_HEIGHT / pixels, list[int]()
    for place in np.argsort(-np.nan_to_num(strengths), kind="stable").tolist():
        if all(abs(place - other) >= step for other in chosen):
            chosen.append(place)
    return sorted(chosen)


def dot_size(cell_pixels: float) -> float:
    """The size of the dot that marks a significant cell of a heatmap, given the cell's size."""
    return float(np.clip(0.6 * cell_pixels, 2, 5))


def with_interval(value: float, low: float, high: float) -> str:
    """A value and its interval as hover text."""
    return f"{value:.3f}" if np.isnan(low) else f"{value:.3f} [{low:.3f}, {high:.3f}]"


def error_bars(value: Any, low: Any, high: Any) -> dict[str, Any]:
    """Plotly's `error_x` or `error_y` for these intervals."""
    sizes = {"array": (high - value).tolist(), "arrayminus": (value - low).tolist()}
    return sizes | {"thickness": 1.2, "width": 3}


def band(x: list[Any], low: Any, high: Any, colour: str, **more: Any) -> Scatter:
    """The shaded band that shows the interval of a line."""
    style = {"mode": "none", "fill": "toself", "fillcolor": colour, "opacity": 0.2}
    quiet = {"showlegend": False, "hoverinfo": "skip"}
    return Scatter(x=x + x[::-1], y=[*high, *low[::-1]], **style | quiet | more)


def random_band(x: list[Any], rows: Any, **more: Any) -> Scatter:
    """A grey band over the range of scores that random controls reached at each `x`.

    The table `rows` has the lowest score in its column `random_least`, and the highest in
    `random_most`.
    """
    y = [*rows["random_most"], *rows["random_least"][::-1]]
    style = {"mode": "lines", "line": {"color": GREY, "width": 1}, "fill": "toself"}
    return Scatter(x=x + x[::-1], y=y, opacity=0.5, hoverinfo="skip", **style, **more)


def legend_above(y: float = 1) -> dict[str, Any]:
    """The layout of a horizontal legend above the plot."""
    return {"orientation": "h", "y": y, "yanchor": "bottom"}


def wrapped(text: str, pixels: float) -> str:
    """Escape text, and break it into lines that fit this width."""
    room = int((pixels - 30) / _CHARACTER_WIDTH)
    return "<br>".join(map(plain, textwrap.wrap(text, room, break_on_hyphens=False)))


def title_lines(figure: Figure) -> list[str]:
    """Read a figure's title back as plain lines, whether `finish` or the user has set it."""
    lines = re.split(r"<br>(?=<span>)", figure.layout.title.text or "")
    return [unmarked(line.replace("<br>", " ")) for line in lines if line]


def unmarked(label: object) -> str:
    """The plain text of a label, with its tags removed and its escapes undone."""
    return html.unescape(re.sub("<[^<>]*>", "", str(label)))


def finish(figure: Figure, title: Title, width: int, height: int, gap: int = 10) -> Figure:
    """Give a figure the theme, its title and its size in pixels. Every figure ends with this.

    `height` is that of the plot alone. The title, and `gap` pixels under it, are added on top.
    """

    heading = f"<b>{wrapped(title.heading, width / 1.15)}</b>"
    text = "<br>".join([heading, *(f"<span>{wrapped(n, width)}</span>" for n in title.lines if n)])
    top = 22 + _LINE_HEIGHT * (text.count("<br>") + 1) + gap
    return figure.update_layout(
        template="plotly_white",
        colorway=COLOURS,
        font={"size": 12},
        title={
            "text": text,
            "font": {"size": 13},
            "x": 15 / width,
            "y": 1 - 24 / (top + height),
            "yanchor": "top",
        },
        width=width,
        height=top + height,
        margin={"t": top, "l": 70, "r": 30, "b": 50},
    )
