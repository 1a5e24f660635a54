"""The theme of all figures, and the plotly drawing that several results share."""
