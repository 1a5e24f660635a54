"""Patching and ablation sweeps, their test on held-out stories, and raw activations."""
