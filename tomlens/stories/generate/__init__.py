"""The generators of the built-in stories, and variations of any story."""
