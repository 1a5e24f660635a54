"""The behavioural tests: their questions, and how measures are computed from the answers.

Nothing here runs a model. Each test's module has `run`, `measure`, its pairs, and a `TEST`.
"""
