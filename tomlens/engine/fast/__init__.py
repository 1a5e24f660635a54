"""The fast engine: it gives the reference runner's numbers, and skips what no patch can change.

It is also called the fast runner. The reference runner (`engine/runners/reference.py`) makes one
full forward pass for each *pass*, a prompt under some patches. A *job* is a list of passes.

A sweep runs the same few prompts hundreds of times, each time with another small patch. In a causal
transformer a patch cannot change earlier tokens or earlier layers. So the fast engine runs each
prompt once, and for each patch recomputes only what lies downstream, as a KV cache does for the
tokens of a generation. It calls the model's own norms, projections and MLPs on flat rows, one row
for each token, and computes attention itself.

To read it, follow `FastRunner.score` in `runner`:

1. `budget` takes a few jobs at a time, and `tree` merges their texts into a prefix tree.
2. `reruns` works out, for each pass, the first token and layer that its patches change. The part
   of the pass from there on is its *rerun*.
3. `unedited` runs the tree once with no patches, and keeps the values that the reruns read.
4. `batch` runs many reruns together, and `logits` unembeds what the metrics ask for.

`parts`, `block`, `attention` and `kernels` hold the arithmetic, and `writes` applies patches.
`device` chooses the form for a GPU, whose attention is in `tiles`. `decode` generates text, and
`attribution_patching` takes gradients.
"""
