"""Scoring and patching the edges of a model, on the fast engine's parts.

An *edge* is one node's part in what a later node reads from the residual stream
(`results/graph.py`). All runs here take place on the tokens of a pair's clean prompt. A node's
*corrupt value* at a token is what it writes at that token's partner in the corrupt prompt.

- `lineup.py` gives each token its partner and its span.
- `layers.py` has the norms and projections in the form that edges need.
- `sides.py` holds the clean and the corrupt values of a few pairs.
- `scores.py` estimates every edge's effect, by integrated gradients.
- `patched.py` runs the model exactly, with some edges carrying their corrupt values.
"""
