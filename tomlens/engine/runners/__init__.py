"""What a runner is and what it is asked to do, the metrics, and the runners that use hooks.

A *runner* runs the model for tomlens's analyses, under the patches that they ask for. `jobs.py`
defines its interface. The reference runner here makes one plain pass at a time. The one in
`engine/fast` gives the same numbers faster, and so does the batched runner here, for the models
that the fast one cannot serve.
"""
