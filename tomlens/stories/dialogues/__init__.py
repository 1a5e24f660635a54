"""Conversations that are labelled with their speakers' desires, beliefs and intentions.

They are the data of the CoSToM study (`studies/costom/`), which looks for the layer at which a
model holds those mental states, and then tunes it. `generators.py` makes dialogues, and
`readers.py` reads published ones.
"""
