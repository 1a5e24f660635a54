"""The generators of the built-in stories, and variations of any story.

Start at `generators.py`. It draws the words of a story (`casting.py`) and its sentence templates
(`frames.py` or `wordings.py`). `beats.py` then writes the text, and finds the answer by simulating
the events in `world.py`.
"""
