"""`tomlens.explore`: a notebook widget to run sweeps, inspect their cells, and edit heads."""
