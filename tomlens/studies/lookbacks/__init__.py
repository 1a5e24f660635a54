"""The lookback experiments of Prakash et al. (2025). Users call `tomlens.lookbacks`.

The paper finds that a model tracks a character's belief by *lookbacks*: a later token holds a
pointer, attends to the earlier token with the matching address, and fetches what is stored there.
`catalogue.py` lists the experiments that test this, and `study.py` runs them.
"""
