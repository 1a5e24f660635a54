"""The look that all figures share, and how users' text gets into them."""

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
_LINE_HEIGHT, _CHARACTER_WIDTH, _LABEL_HEIGHT = 17, 6.9, 12
# Pixels that an axis of tokens may take, so that a figure fits a notebook.
LONGEST_AXIS = 1100


@dataclass
class Title:
    heading: str
    lines: list[str]


def plain(text: object) -> str:
    """Plotly reads tags, entities and $TeX$ in any label."""
    return html.escape(str(text), quote=False).replace("$", "&#36;")


def shown_token(token: str) -> str:
    """White space is a token too, and must not vanish from an axis."""
    shown = token.replace("\n", "\\n").replace("\t", "\\t")
    return shown.strip() or "␣" * len(shown)


def token_label(token: str) -> str:
    """A right-to-left token is isolated, or it would reorder the numbers and arrows around it."""
    is_reversed = any(bidirectional(character) in ("R", "AL") for character in token)
    return plain(f"\u2068{shown_token(token)}\u2069" if is_reversed else shown_token(token))


def spaced(strengths: Any, pixels: float) -> list[int]:
    """The places along an axis of that length that can have a label: the strongest come first."""
    step, chosen = len(strengths) * _LABEL_HEIGHT / pixels, list[int]()
    for place in np.argsort(-np.nan_to_num(strengths), kind="stable").tolist():
        if all(abs(place - other) >= step for other in chosen):
            chosen.append(place)
    return sorted(chosen)


def dot_size(cell_pixels: float) -> float:
    return float(np.clip(0.6 * cell_pixels, 2, 5))


def with_interval(value: float, low: float, high: float) -> str:
    return f"{value:.3f}" if np.isnan(low) else f"{value:.3f} [{low:.3f}, {high:.3f}]"


def error_bars(value: Any, low: Any, high: Any) -> dict[str, Any]:
    sizes = {"array": (high - value).tolist(), "arrayminus": (value - low).tolist()}
    return sizes | {"thickness": 1.2, "width": 3}


def band(x: list[Any], low: Any, high: Any, colour: str, **more: Any) -> Scatter:
    """The interval of a line."""
    style = {"mode": "none", "fill": "toself", "fillcolor": colour, "opacity": 0.2}
    quiet = {"showlegend": False, "hoverinfo": "skip"}
    return Scatter(x=x + x[::-1], y=[*high, *low[::-1]], **style | quiet | more)


def random_band(x: list[Any], rows: Any, **more: Any) -> Scatter:
    """From the least to the most that random controls gave."""
    y = [*rows["random_most"], *rows["random_least"][::-1]]
    style = {"mode": "lines", "line": {"color": GREY, "width": 1}, "fill": "toself"}
    return Scatter(x=x + x[::-1], y=y, opacity=0.5, hoverinfo="skip", **style, **more)


def legend_above(y: float = 1) -> dict[str, Any]:
    return {"orientation": "h", "y": y, "yanchor": "bottom"}


def wrapped(text: str, pixels: float) -> str:
    room = int((pixels - 30) / _CHARACTER_WIDTH)
    return "<br>".join(map(plain, textwrap.wrap(text, room, break_on_hyphens=False)))


def title_lines(figure: Figure) -> list[str]:
    """The heading and the lines that `finish` was given, or a title that the user has set."""
    lines = re.split(r"<br>(?=<span>)", figure.layout.title.text or "")
    return [unmarked(line.replace("<br>", " ")) for line in lines if line]


def unmarked(label: object) -> str:
    return html.unescape(re.sub("<[^<>]*>", "", str(label)))


def finish(figure: Figure, title: Title, width: int, height: int, gap: int = 10) -> Figure:
    """`height` leaves out the title, whose size depends on its text, and the `gap` under it."""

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
