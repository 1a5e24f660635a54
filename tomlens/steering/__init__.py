"""Changing what a model does: edits, steering vectors, and whether they beat chance."""
