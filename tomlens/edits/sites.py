"""Sites: the places in a transformer block where an activation can be read or edited."""

# The sites that every method takes, with the TransformerLens hook of each.
HOOKS = {
    "resid": "hook_resid_pre",
    "resid_post": "hook_resid_post",
    "attn": "hook_attn_out",
    "mlp": "hook_mlp_out",
    "head": "attn.hook_z",
    "q": "attn.hook_q",
    "k": "attn.hook_k",
    "v": "attn.hook_v",
    "pattern": "attn.hook_pattern",
}
# The sites that have a separate activation for each attention head.
PER_HEAD = ("head", "q", "k", "v", "pattern")
# Attention before the softmax. Only a knockout, which stops attention to some tokens, edits it.
SCORES = "scores"
# The MLP's hidden activations. A sweep or an edit can name one neuron, as it names one head.
NEURON = "neuron"
# The sites of `patch`, `activations` and the edits.
SITES = (*HOOKS, NEURON)
ALL_HOOKS = HOOKS | {SCORES: "attn.hook_attn_scores", NEURON: "mlp.hook_post"}


def hook_name(site: str, layer: int) -> str:
    """The full TransformerLens name of a site's hook in one layer."""
    return f"blocks.{layer}.{ALL_HOOKS[site]}"


def layer_axis(site: str, layers: list[int]) -> tuple[str, list[int], dict[str, str]]:
    """The xarray coordinate `layer`, with its site and hook as attributes.

    They are needed to read it: layer 3 of "resid" is the same stream as layer 2 of "resid_post".
    """
    return "layer", layers, {"site": site, "hook": ALL_HOOKS[site].removeprefix("attn.")}
