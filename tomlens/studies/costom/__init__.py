"""Tracing and tuning mental states in dialogue, after CoSToM. Users call `tomlens.costom`.

CoSToM (Li, Shi and Deng) has a model answer questions on the speakers' desires, beliefs and
intentions from a dialogue's hidden states, without its text. The code calls this state transfer,
and the paper and the results call it the bridge: see `transfer.py`. `trace.py` finds the layer
whose states serve best, and `align.py` tunes the blocks up to it.
"""
