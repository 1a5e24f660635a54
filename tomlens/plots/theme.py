"""The look that all figures share, and how users' text gets into them."""

import html
import textwrap
from dataclasses import dataclass
from typing import Any

import numpy as np
from plotly.graph_objects import Figure

# Okabe and Ito's colours, and ColorBrewer's red to blue: both hold up under colour blindness.
COLOURS = ("#0072B2", "#E69F00", "#009E73", "#CC79A7", "#56B4E9", "#D55E00", "#000000")
DIVERGING = "RdBu"
_LINE_HEIGHT, _CHARACTER_WIDTH = 17, 6.9


@dataclass
class Title:
    heading: str
    lines: list[str]


def plain(text: object) -> str:
    """Plotly reads tags, entities and $TeX$ in any label."""
    return html.escape(str(text), quote=False).replace("$", "&#36;")


def token_label(token: str) -> str:
    """White space is a token too, and must not vanish from an axis."""
    shown = token.replace("\n", "\\n").replace("\t", "\\t")
    return plain(shown.strip() or "␣" * len(shown))


def with_interval(value: float, low: float, high: float) -> str:
    return f"{value:.3f}" if np.isnan(low) else f"{value:.3f} [{low:.3f}, {high:.3f}]"


def error_bars(value: Any, low: Any, high: Any) -> dict[str, Any]:
    sizes = {"array": (high - value).tolist(), "arrayminus": (value - low).tolist()}
    return sizes | {"thickness": 1.2, "width": 3}


def finish(figure: Figure, title: Title, width: int, height: int, gap: int = 10) -> Figure:
    """`height` leaves out the title, whose size depends on its text, and the `gap` under it."""

    def wrapped(text: str, scale: float = 1.0) -> list[str]:
        lines = textwrap.wrap(text, int((width - 30) / (_CHARACTER_WIDTH * scale)))
        return [plain(line) for line in lines]

    heading = [f"<b>{line}</b>" for line in wrapped(title.heading, scale=1.15)]
    lines = [*heading, *(line for text in title.lines for line in wrapped(text))]
    top = 22 + _LINE_HEIGHT * len(lines) + gap
    return figure.update_layout(
        template="plotly_white",
        colorway=COLOURS,
        font={"size": 12},
        title={
            "text": "<br>".join(lines),
            "font": {"size": 13},
            "x": 15 / width,
            "y": 1 - 24 / (top + height),
            "yanchor": "top",
        },
        width=width,
        height=top + height,
        margin={"t": top, "l": 70, "r": 30, "b": 50},
    )
