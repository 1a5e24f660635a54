"""The behavioural tests: their questions, and how measures are computed from the answers.

Nothing here runs a model. Each test's module ends in a `TEST` (see `trials.py`), which bundles its
functions: `run` asks the questions, `measure` turns the answers into numbers, and one or more
others make clean and corrupt prompts for patching.
"""
