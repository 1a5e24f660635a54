"""One HTML page of results that opens offline."""

import html
from collections.abc import Sequence
from typing import NamedTuple, Protocol

from plotly.graph_objects import Figure
from plotly.offline import get_plotlyjs

_STYLE = """
body { font: 15px/1.5 system-ui, sans-serif; max-width: 70em; margin: 2em auto; padding: 0 1em }
h2 { margin-top: 2em; border-top: 1px solid #ddd; padding-top: 1em }
table { border-collapse: collapse; font-size: 13px }
td, th { padding: 2px 10px; text-align: right; border-bottom: 1px solid #eee }
section { overflow-x: auto }
pre { background: #f4f4f4; padding: 1em; white-space: pre-wrap }
"""


class Shown(Protocol):
    def _repr_html_(self) -> str: ...


class Section(NamedTuple):
    heading: str
    text: str
    figures: Sequence[Figure]
    result: Shown | None = None
    code: str = ""


def _paragraph(text: str) -> str:
    return f'<p dir="auto">{html.escape(text)}</p>'


def render_page(title: str, introduction: Sequence[str], sections: Sequence[Section]) -> str:
    body = [f"<h1>{html.escape(title)}</h1>", *map(_paragraph, introduction)]
    for heading, text, figures, result, code in sections:
        body += [f"<section><h2>{html.escape(heading)}</h2>{_paragraph(text)}"]
        body += [figure.to_html(full_html=False, include_plotlyjs=False) for figure in figures]
        body += [result._repr_html_() if result is not None else ""]
        body += [f"<pre>{html.escape(code)}</pre>" * bool(code), "</section>"]
    return (
        f'<!DOCTYPE html><html lang="en"><head><meta charset="utf-8">'
        f"<title>{html.escape(title)}</title><style>{_STYLE}</style>"
        f"<script>{get_plotlyjs()}</script></head><body>{''.join(body)}</body></html>"
    )
