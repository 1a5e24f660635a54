"""The HTML page that a command or `tomlens.report` writes: one file that opens offline.

The caller describes the page as a list of `Section`s of text, figures and tables, and `render_page`
turns them into the file's bytes.
"""

import html
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol

if TYPE_CHECKING:
    from plotly.graph_objects import Figure

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 70em; margin: 2em auto; padding: 0 1em }
h2 { margin-top: 2em; border-top: 1px solid #ddd; padding-top: 1em }
table { border-collapse: collapse; font-size: 13px }
td, th { padding: 2px 10px; text-align: right; border-bottom: 1px solid #eee }
section { overflow-x: auto }
pre { background: #f4f4f4; padding: 1em; white-space: pre-wrap }
"""


class HasHtml(Protocol):
    """An object that shows itself as HTML, as every result does in Jupyter."""

    def _repr_html_(self) -> str: ...


class Section(NamedTuple):
    """One part of a page: a heading, a paragraph, figures, a result's table, and some code."""

    heading: str
    text: str
    figures: Sequence["Figure"]
    result: HasHtml | None = None
    code: str = ""

    @classmethod
    def of(cls, heading: str, result: Any, text: str = "", *more: "Figure") -> "Section":
        """The section for one result: its default figure, any `more`, and its table."""
        return cls(heading, text, [result.plot(), *more], result)


def is_page(path: Path) -> bool:
    """Whether the path names an HTML file."""
    return path.suffix.lower() in (".html", ".htm")


def _paragraph(text: str) -> str:
    return f'<p dir="auto">{html.escape(text)}</p>'


def render_page(title: str, introduction: Sequence[str], sections: Sequence[Section]) -> bytes:
    """The whole page in UTF-8, with plotly.js inside it. `introduction` is a list of paragraphs."""
    from plotly.offline import get_plotlyjs

    body = [f"<h1>{html.escape(title)}</h1>", *map(_paragraph, introduction)]
    for heading, text, figures, result, code in sections:
        body += [f"<section><h2>{html.escape(heading)}</h2>{_paragraph(text)}"]
        body += [figure.to_html(full_html=False, include_plotlyjs=False) for figure in figures]
        body += [result._repr_html_() if result is not None else ""]
        body += [f"<pre>{html.escape(code)}</pre>" if code else "", "</section>"]
    return (
        f'<!DOCTYPE html><html lang="en"><head><meta charset="utf-8">'
        f"<title>{html.escape(title)}</title><style>{_STYLE}</style>"
        f"<script>{get_plotlyjs()}</script></head><body>{''.join(body)}</body></html>"
    ).encode()
