"""Activation patching: sweeps over layers, heads and tokens."""
