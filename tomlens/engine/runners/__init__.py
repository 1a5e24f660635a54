"""What a runner is and what it is asked to do, the metrics, and the reference runner.

A *runner* runs the model for tomlens's analyses, under the patches that they ask for. `jobs.py`
defines its interface. The reference runner here uses plain hooks, and the one in `engine/fast`
gives the same numbers faster.
"""
