"""`tomlens.explore`: sweeps, cells and edits in one widget."""
