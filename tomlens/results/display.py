"""HTML for notebooks."""

import html

import pandas as pd


def html_table(frame: pd.DataFrame, heading: str = "") -> str:
    lead = f"<p>{html.escape(heading)}</p>" if heading else ""
    return lead + frame.to_html(index=False, float_format="{:.2f}".format, na_rep="", border=0)


def html_notes(notes: list[str]) -> str:
    return f"<ul>{''.join(f'<li>{html.escape(note)}</li>' for note in notes)}</ul>"


def as_text(markup: str) -> str:
    """Keep a notebook from typesetting users' text between dollar signs."""
    return f'<div class="tex2jax_ignore mathjax_ignore">{markup}</div>'
