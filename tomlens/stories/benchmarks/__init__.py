"""Readers of published benchmarks, in the layouts in which their authors published them."""
