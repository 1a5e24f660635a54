"""Readers of published benchmarks, in the layouts in which their authors published them.

Start at `read_benchmark` in `catalogue.py`. Every reader returns a `Benchmark`, which is a sequence
of multiple-choice questions.
"""
