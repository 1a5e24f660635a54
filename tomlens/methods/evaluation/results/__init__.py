"""The results of `evaluate`."""
