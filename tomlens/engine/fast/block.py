"""One transformer block on rows of tokens: the half before attention, and the half after it.

This is part of the fast engine, which calls a model's layers itself (`parts.py`) on tensors with
one row for each token and no batch axis. At each *site*, a kind of activation such as "q" or "mlp",
it calls a `SiteHook`, which may record or patch the values. A *hook point* is a site in one layer.

Attention itself is left to the callers (`unedited.py`, `batch.py` and `decode.py`), since each lays
out its keys in another way.
"""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from itertools import product
from typing import Protocol

from jaxtyping import Float
from torch import Tensor

from tomlens.edits.sites import NEURON, SCORES
from tomlens.engine.fast.attention import Heads, rotate
from tomlens.engine.fast.parts import Parts, Rotation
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
    parts: Parts, layer: int, resid: Resid, rotation: Rotation | None, hook: SiteHook
) -> tuple[Heads, Heads, Heads]:
    """Run the first half of a block: from the residual stream to queries, keys and values."""
    block, view = parts.blocks[layer], parts.view
    normed = block.attn_norm(resid)
    q = hook("q", layer, block.q(normed).reshape(len(resid), view.n_heads, -1))
    k = hook("k", layer, block.k(normed).reshape(len(resid), view.n_kv_heads, -1))
    v = hook("v", layer, block.v(normed).reshape(len(resid), view.n_kv_heads, -1))
    q = hook(QUERIES, layer, rotate(block.q_norm(q), rotation))
    k = hook(KEYS, layer, rotate(block.k_norm(k), rotation))
    return q, k, v


def from_heads(parts: Parts, layer: int, resid: Resid, z: Heads, hook: SiteHook) -> Resid:
    """Run the second half of a block: from the heads' outputs, `z`, to the new residual stream."""
    block = parts.blocks[layer]
    attn = block.attn_out_norm(block.o(hook("head", layer, z).flatten(1)))
    mid = resid + hook("attn", layer, attn)

    def neurons(values: Tensor) -> Tensor:
        return hook(NEURON, layer, values.flatten(0, -2).clone()).view_as(values)

    # Neurons are reached through the model's own hook point, which works for any form of MLP.
    is_hooked = hook.wants(NEURON, layer)
    with parts.view.hooked({(NEURON, layer): neurons}) if is_hooked else nullcontext():
        run = block.mlp if is_hooked else block.bare_mlp
        mlp = block.mlp_out_norm(run(block.mlp_norm(resid if parts.parallel else mid)))
    mlp = hook("mlp", layer, mlp)
    return mid + mlp if mid.requires_grad else mid.add_(mlp)
