"""The HTML in which a notebook shows tables and notes."""

import html
from collections.abc import Callable

import pandas as pd


def decimals(frame: pd.DataFrame) -> int:
    """How many decimals a table is shown with: two, unless its attribute `decimals` says more."""
    return frame.attrs.get("decimals", 2)


def number_format(frame: pd.DataFrame) -> Callable[[float], str]:
    """The function that formats a table's numbers."""
    return f"{{:.{decimals(frame)}f}}".format


def html_table(frame: pd.DataFrame, heading: str = "") -> str:
    """A table with rounded numbers, under an optional heading."""
    lead = f"<p>{html.escape(heading)}</p>" if heading else ""
    return lead + frame.to_html(index=False, float_format=number_format(frame), na_rep="", border=0)


def html_notes(notes: list[str]) -> str:
    """The notes as a bulleted list."""
    return f"<ul>{''.join(f'<li>{html.escape(note)}</li>' for note in notes)}</ul>"


def as_text(markup: str) -> str:
    """Wrap HTML so that a notebook does not typeset text between dollar signs as mathematics."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{markup}</div>'
