"""The results of `interchange`, `knockout` and `find_subspace`."""
