"""Plotly figures from labelled arrays."""
