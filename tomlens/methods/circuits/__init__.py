"""Path patching, and testing whether a set of heads is a circuit."""
