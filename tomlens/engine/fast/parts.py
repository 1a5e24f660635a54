"""The model's own norms, projections and MLPs, under the same names for both model classes.

The fast engine does not run the model's blocks through their `forward`. It calls these parts itself
(`block.py`), on tensors with one row for each token. The two classes are TransformerLens's
HookedTransformer and its TransformerBridge (a *bridge*), which keeps each Hugging Face module
inside a wrapper, as its `original_component`.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn import functional

from tomlens.engine.fast.kernels import Kernels
from tomlens.engine.model.output_head import cap_or_none, optional_norm, output_head, soft_capped
from tomlens.engine.model.view import ModelView
from tomlens.private_names import grouped_key_value_weights, submodule

Function = Callable[[Tensor], Tensor]
Rotation = tuple[Float[Tensor, "row 1 rotary"], Float[Tensor, "row 1 rotary"]]


@dataclass(frozen=True)
class Block:
    """The functions and settings of one transformer block.

    Each function maps rows of tokens, with no batch axis. A norm that the block lacks is the
    identity.

    Attributes:
        mlp: The MLP with its TransformerLens hooks, through which its neurons can be reached.
        bare_mlp: The same MLP, but faster where its form is known, by skipping those wrappers.
        scale: The factor on attention scores.
        soft_cap: The soft cap on attention scores, if there is one.
        window: The length of the sliding attention window, if there is one.
    """

    attn_norm: Function
    q: Function
    k: Function
    v: Function
    q_norm: Function
    k_norm: Function
    o: Function
    attn_out_norm: Function
    mlp_norm: Function
    mlp: Function
    bare_mlp: Function
    mlp_out_norm: Function
    scale: float
    soft_cap: float | None
    window: int | None
    device: torch.device


class Parts:
    """A model taken apart into the functions that the fast engine calls. It copies no weights.

    Attributes:
        is_adapted: Whether a LoRA adapter is among the edits.
        final_norm: The norm before the unembedding.
        parallel: Whether attention and the MLP read the same input, as in Pythia.
    """

    def __init__(self, view: ModelView) -> None:
        self.view, model = view, view.model
        self.kernels, self.is_adapted = Kernels(), bool(view.low_rank)
        take = partial(_bridge_block, self.kernels) if view.is_bridge else _hooked_block
        self.blocks = [take(block, view) for block in model.blocks]
        self.parallel = bool(view.cfg.parallel_attn_mlp)
        self._head = head = output_head(view)
        self.final_norm, self.vocab = head.normed, len(head.weight)
        # The unembedding has its own `Kernels`, so it is never copied into oneDNN's packed layout:
        # it is as large as many blocks, and gets few rows.
        self._unembed = Kernels().wrap(model.unembed.original_component) if view.is_bridge else None

    def rotation(self, positions: Int[Tensor, " row"]) -> Rotation | None:
        """Return the cosines and sines of the rotary embedding, or None if the model has none."""
        model = self.view.model
        if self.view.cfg.positional_embedding_type != "rotary":
            return None
        if self.view.is_bridge:
            positions = positions[None].to(self._head.weight.device)
            cos, sin = model.rotary_emb.original_component(self._head.weight, positions)
            return cos[0, :, None], sin[0, :, None]
        # The model's own tables may be too short, and growing them would change the model.
        attn, cfg = model.blocks[0].attn, self.view.cfg
        with torch.device("cpu"):
            sin, cos = attn.calculate_sin_cos_rotary(
                cfg.rotary_dim, int(positions.max()) + 1, base=cfg.rotary_base, dtype=cfg.dtype
            )
        return cos.to(positions.device)[positions, None], sin.to(positions.device)[positions, None]

    def logits(
        self, normed: Float[Tensor, "*row d_model"], tokens: list[int] | None
    ) -> Float[Tensor, "*row token"]:
        """Return float32 logits of normed states, for these tokens or (with None) for all."""
        normed, rows = normed.to(self._head.weight), slice(None) if tokens is None else tokens
        if tokens is None and self._unembed:
            logits = self._unembed(normed.flatten(0, -2)).unflatten(0, normed.shape[:-1])
        else:
            bias = None if self._head.bias is None else self._head.bias[rows]
            logits = functional.linear(normed, self._head.weight[rows], bias)
        return soft_capped(logits, self._head.soft_cap).float()

    def logits_at(
        self, normed: Float[Tensor, "rerun place d_model"], places: slice, tokens: list[int] | None
    ) -> Float[Tensor, "rerun places token"]:
        """As `logits`, at a slice of the places: the tokens that predict the answers' tokens.

        With `normed` bound, it is the `LogitsAt` function that a metric's `Readout` calls.
        """
        return self.logits(normed[:, places], tokens)


def _common(block: nn.Module) -> dict[str, Any]:
    """Return the fields of `Block` that are found in the same way in both model classes."""
    return {
        "device": next(block.parameters()).device,
        "attn_norm": optional_norm(block, "ln1"),
        "attn_out_norm": optional_norm(block, "ln1_post"),
        "mlp_norm": optional_norm(block, "ln2"),
        "mlp_out_norm": optional_norm(block, "ln2_post"),
        "q_norm": optional_norm(block.get_submodule("attn"), "q_norm"),
        "k_norm": optional_norm(block.get_submodule("attn"), "k_norm"),
    }


def _bare_mlp(kernels: Kernels, mlp: Any) -> Function:
    """Rebuild a bridge's MLP, plain or gated, from the linear layers that it wraps."""
    native = mlp.original_component
    act = submodule(native, "act_fn") or submodule(native, "act")
    if type(act).__name__ == "NewGELUActivation":
        act = _tanh_gelu
    up, down = (kernels.wrap(submodule(mlp, name).original_component) for name in ("in", "out"))
    if submodule(mlp, "gate") is None:
        return lambda rows: down(act(up(rows)))
    gate = kernels.wrap(submodule(mlp, "gate").original_component)
    return lambda rows: down(_times(act(gate(rows)), up(rows)))


def _tanh_gelu(x: Tensor) -> Tensor:
    """GPT-2's GELU, with (1 + tanh u) / 2 as sigmoid(2u): several times faster on a CPU."""
    if x.requires_grad or not (x.is_cpu and x.dtype == torch.float32):
        return functional.gelu(x, approximate="tanh")
    scale = x.new_tensor(2 * (2 / torch.pi) ** 0.5)
    return torch.addcmul(scale, x, x, value=0.044715 * float(scale)).mul_(x).sigmoid_().mul_(x)


def _times(own: Tensor, other: Tensor) -> Tensor:
    """Multiply, in place on `own` unless a gradient has to pass."""
    return own * other if own.requires_grad else own.mul_(other)


def _bridge_block(kernels: Kernels, block: Any, view: ModelView) -> Block:
    """Take apart one block of a TransformerBridge."""
    attn, native = block.attn, block.attn.original_component
    # Most attention layers hold their own window. Mistral's all take the one in the config.
    is_mistral = type(native).__name__ == "MistralAttention"
    return Block(
        q=kernels.wrap(attn.q.original_component),
        k=kernels.wrap(attn.k.original_component),
        v=kernels.wrap(attn.v.original_component),
        o=kernels.wrap(attn.o.original_component),
        mlp=block.mlp,
        bare_mlp=block.mlp if view.is_processed else _bare_mlp(kernels, block.mlp),
        scale=native.scaling,
        soft_cap=getattr(native, "attn_logit_softcapping", None),
        window=getattr(native.config if is_mistral else native, "sliding_window", None),
        **_common(block),
    )


def _hooked_block(block: Any, view: ModelView) -> Block:
    """Take apart one block of a HookedTransformer."""
    attn, cfg = block.attn, view.cfg
    if view.n_kv_heads == view.n_heads:
        keys, values = (attn.W_K, attn.b_K), (attn.W_V, attn.b_V)
    else:
        keys, values = grouped_key_value_weights(attn)

    def project(weight: Tensor, bias: Tensor, rows: Float[Tensor, "row d_model"]) -> Tensor:
        return torch.einsum("rm,hmd->rhd", rows, weight) + bias

    def mlp(rows: Float[Tensor, "row d_model"]) -> Tensor:
        return block.mlp(rows[None])[0]

    return Block(
        q=partial(project, attn.W_Q, attn.b_Q),
        k=partial(project, *keys),
        v=partial(project, *values),
        o=lambda z: torch.addmm(attn.b_O, z, attn.W_O.flatten(0, 1)),
        mlp=mlp,
        bare_mlp=mlp,
        scale=1 / attn.attn_scale,
        soft_cap=cap_or_none(cfg.attn_scores_soft_cap),
        window=cfg.window_size if attn.attn_type == "local" else None,
        **_common(block),
    )
