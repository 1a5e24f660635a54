"""One transformer block on rows of tokens: the half before attention, and the half after it.

This is part of the fast engine, which calls a model's layers itself (`parts.py`) on tensors with
one row for each token and no batch axis. At each *site*, a kind of activation such as "q" or "mlp",
it calls a `SiteHook`, which may record or patch the values. A *hook point* is a site in one layer.

Attention itself is left to the callers (`unedited.py`, `batch.py` and `decode.py`), since each lays
out its keys in another way.
"""

from collections.abc import Callable, Iterable
from functools import partial
from itertools import product
from typing import Protocol

import torch
from jaxtyping import Float
from torch import Tensor

from tomlens.edits.sites import NEURON, SCORES
from tomlens.engine.fast.attention import Heads, rotate
from tomlens.engine.fast.parts import Block, Function, LinearHook, Parts, Rotations, plain_linear
from tomlens.engine.model.view import SiteLayer

Resid = Float[Tensor, "row d_model"]
# Queries and keys as attention uses them: normed and rotated, unlike the sites "q" and "k".
QUERIES, KEYS = "queries", "keys"


class SiteHook(Protocol):
    """What the fast engine calls at every site, in place of TransformerLens's hook points."""

    def __call__(self, site: str, layer: int, values: Tensor) -> Tensor:
        """Record or edit a site's values, perhaps in place, and return those to go on with."""

    def wants(self, site: str, layer: int) -> bool:
        """Whether it needs this site. Some sites are costly to reach, and skipped otherwise."""


def keys_and_values(layers: Iterable[int]) -> set[SiteLayer]:
    """Return the hook points that a KV cache of these layers holds."""
    return set(product((KEYS, "v"), layers))


def attention_hooks(hook: SiteHook, layer: int) -> dict[str, Callable[[Tensor], Tensor]]:
    """Return the wanted hooks inside attention, by site. Any of them rules out the fused kernel."""
    return {s: partial(hook, s, layer) for s in (SCORES, "pattern") if hook.wants(s, layer)}


def project(
    parts: Parts,
    layer: int,
    resid: Resid,
    rotation: Rotations,
    hook: SiteHook,
    linear: LinearHook = plain_linear,
) -> tuple[Heads, Heads, Heads]:
    """Run the first half of a block: from the residual stream to queries, keys and values."""
    block, view = parts.blocks[layer], parts.view
    normed, rows = block.attn_norm(resid), len(resid)
    q = hook("q", layer, linear("q", layer, block.q, normed).reshape(rows, view.n_heads, -1))
    k = hook("k", layer, linear("k", layer, block.k, normed).reshape(rows, view.n_kv_heads, -1))
    v = hook("v", layer, linear("v", layer, block.v, normed).reshape(rows, view.n_kv_heads, -1))
    q = hook(QUERIES, layer, rotated(block, block.q_norm(q), rotation))
    k = hook(KEYS, layer, rotated(block, block.k_norm(k), rotation))
    return q, k, v


def rotated(block: Block, x: Heads, rotation: Rotations) -> Heads:
    """Apply a block's rotary embedding, if it has one, to queries or keys."""
    if (tables := rotation(block)) and block.rope and block.rope.is_interleaved:
        # Sort neighbours into halves. Queries and keys are sorted alike, so their products stay.
        width = tables[0].shape[-1]
        x = torch.cat([x[..., :width:2], x[..., 1:width:2], x[..., width:]], dim=-1)
    return rotate(x, tables)


def from_heads(
    parts: Parts,
    layer: int,
    resid: Resid,
    z: Heads,
    hook: SiteHook,
    linear: LinearHook = plain_linear,
) -> Resid:
    """Run the second half of a block: from the heads' outputs, `z`, to the new residual stream."""
    block = parts.blocks[layer]
    attn = block.attn_out_norm(linear("o", layer, block.o, hook("head", layer, z).flatten(1)))
    mid = resid + hook("attn", layer, attn)

    def neurons(values: Tensor) -> Tensor:
        return hook(NEURON, layer, values.flatten(0, -2).clone()).view_as(values)

    def mlp_linear(name: str, function: Function, x: Tensor) -> Tensor:
        return linear(name, layer, function, hook(NEURON, layer, x) if name == "down" else x)

    normed = block.mlp_norm(resid if parts.parallel else mid)
    if not hook.wants(NEURON, layer):
        mlp = block.bare_mlp(normed, partial(linear, layer=layer))
    elif block.shows_neurons:
        mlp = block.bare_mlp(normed, mlp_linear)
    else:  # the model's own hook point reaches the neurons of any other form of MLP
        with parts.view.hooked({(NEURON, layer): neurons}):
            mlp = block.mlp(normed)
    mlp = hook("mlp", layer, block.mlp_out_norm(mlp))
    return mid + mlp if mid.requires_grad else mid.add_(mlp)
