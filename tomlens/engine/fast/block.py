"""One block over rows of tokens, in two halves, with a tap at each site."""

from collections.abc import Callable
from contextlib import nullcontext
from functools import partial
from typing import Protocol

from jaxtyping import Float
from torch import Tensor

from tomlens.edits.sites import NEURON, SCORES
from tomlens.engine.fast.attention import Heads, rotate
from tomlens.engine.fast.parts import Parts, Rotation

Resid = Float[Tensor, "row d_model"]
# Queries and keys as attention uses them: normed and rotated, unlike the sites "q" and "k".
QUERIES, KEYS = "queries", "keys"


class Tap(Protocol):
    """Sees each site's values in turn, to record them or to edit them in place."""

    def __call__(self, site: str, layer: int, values: Tensor) -> Tensor: ...

    def wants(self, site: str, layer: int) -> bool: ...


def attention_taps(tap: Tap, layer: int) -> dict[str, Callable[[Tensor], Tensor]]:
    """For the sites inside attention that are wanted. Any of them rules out the fused kernel."""
    return {s: partial(tap, s, layer) for s in (SCORES, "pattern") if tap.wants(s, layer)}


def project(
    parts: Parts, layer: int, resid: Resid, rotation: Rotation | None, tap: Tap
) -> tuple[Heads, Heads, Heads]:
    block, view = parts.blocks[layer], parts.view
    normed = block.attn_norm(resid)
    q = tap("q", layer, block.q(normed).reshape(len(resid), view.n_heads, -1))
    k = tap("k", layer, block.k(normed).reshape(len(resid), view.n_kv_heads, -1))
    v = tap("v", layer, block.v(normed).reshape(len(resid), view.n_kv_heads, -1))
    q = tap(QUERIES, layer, rotate(block.q_norm(q), rotation))
    k = tap(KEYS, layer, rotate(block.k_norm(k), rotation))
    return q, k, v


def from_heads(parts: Parts, layer: int, resid: Resid, z: Heads, tap: Tap) -> Resid:
    block = parts.blocks[layer]
    attn = block.attn_out_norm(block.o(tap("head", layer, z).flatten(1)))
    mid = resid + tap("attn", layer, attn)

    def neurons(values: Tensor) -> Tensor:
        return tap(NEURON, layer, values.flatten(0, -2).clone()).view_as(values)

    # Neurons are reached by the MLP's own hook, whatever its form.
    is_tapped = tap.wants(NEURON, layer)
    with parts.view.hooked({(NEURON, layer): neurons}) if is_tapped else nullcontext():
        run = block.mlp if is_tapped else block.bare_mlp
        mlp = block.mlp_out_norm(run(block.mlp_norm(resid if parts.parallel else mid)))
    mlp = tap("mlp", layer, mlp)
    return mid + mlp if mid.requires_grad else mid.add_(mlp)
