"""Tracing and tuning mental states in dialogue, after CoSToM. Users call `tomlens.costom`.

The study rests on state transfer, which the paper and the results call the bridge: see
`transfer.py`.
"""
