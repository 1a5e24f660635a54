"""A model's own modules, under the same names for both model classes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn import functional

from tomlens.engine.adapter import Adapter

ARCHITECTURES = (
    "GPT2LMHeadModel",
    "GPTNeoXForCausalLM",
    "Gemma2ForCausalLM",
    "LlamaForCausalLM",
    "MistralForCausalLM",
    "Qwen2ForCausalLM",
    "Qwen3ForCausalLM",
)
Function = Callable[[Tensor], Tensor]
Rotation = tuple[Float[Tensor, "row 1 rotary"], Float[Tensor, "row 1 rotary"]]


@dataclass(frozen=True)
class Block:
    """The functions of one block. Each maps rows of tokens, with no batch axis."""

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
    mlp_out_norm: Function
    scale: float
    soft_cap: float | None
    window: int | None


class Parts:
    def __init__(self, adapter: Adapter) -> None:
        self.adapter = adapter
        model, cfg = adapter.model, adapter.cfg
        take = _bridge_block if adapter.is_bridge else _hooked_block
        self.blocks = [take(block, adapter) for block in model.blocks]
        self.parallel = bool(cfg.parallel_attn_mlp)
        self.final_norm = optional_norm(model, "ln_final")
        self._soft_cap = positive(cfg.output_logits_soft_cap)
        if adapter.is_bridge:
            head = model.unembed.original_component
            self._unembedding, self._bias = head.weight, head.bias
        else:
            self._unembedding, self._bias = model.unembed.W_U.T, model.unembed.b_U
        self.vocab: int = len(self._unembedding)

    def rotation(self, positions: Int[Tensor, " row"]) -> Rotation | None:
        """Cosines and sines of the rotary embedding, where the model has one."""
        model = self.adapter.model
        if self.adapter.cfg.positional_embedding_type != "rotary":
            return None
        if self.adapter.is_bridge:
            cos, sin = model.rotary_emb.original_component(self._unembedding, positions[None])
            return cos[0, :, None], sin[0, :, None]
        # The model's own tables may be too short, and growing them would change the model.
        attn, cfg = model.blocks[0].attn, self.adapter.cfg
        with torch.device("cpu"):
            sin, cos = attn.calculate_sin_cos_rotary(
                cfg.rotary_dim, int(positions.max()) + 1, base=cfg.rotary_base, dtype=cfg.dtype
            )
        return cos.to(positions.device)[positions, None], sin.to(positions.device)[positions, None]

    def logits(
        self, normed: Float[Tensor, "*row d_model"], tokens: list[int] | None
    ) -> Float[Tensor, "*row token"]:
        rows = slice(None) if tokens is None else tokens
        bias = None if self._bias is None else self._bias[rows]
        logits = functional.linear(normed, self._unembedding[rows], bias)
        return soft_capped(logits, self._soft_cap).float()


def soft_capped(values: Tensor, cap: float | None) -> Tensor:
    return values if cap is None else torch.tanh(values / cap) * cap


def positive(cap: float | None) -> float | None:
    return cap if cap is not None and cap > 0 else None


def optional_norm(parent: nn.Module, name: str) -> Function:
    """A norm that a block may lack. A bridge's wrapper would compute it twice, for its hooks."""
    norm = parent._modules.get(name)
    return nn.Identity() if norm is None else getattr(norm, "original_component", norm)


def _norms(block: nn.Module) -> dict[str, Function]:
    return {
        "attn_norm": optional_norm(block, "ln1"),
        "attn_out_norm": optional_norm(block, "ln1_post"),
        "mlp_norm": optional_norm(block, "ln2"),
        "mlp_out_norm": optional_norm(block, "ln2_post"),
        "q_norm": optional_norm(block.get_submodule("attn"), "q_norm"),
        "k_norm": optional_norm(block.get_submodule("attn"), "k_norm"),
    }


def _bridge_block(block: Any, adapter: Adapter) -> Block:
    attn, native = block.attn, block.attn.original_component
    is_mistral = adapter.architecture == "MistralForCausalLM"
    return Block(
        q=attn.q.original_component,
        k=attn.k.original_component,
        v=attn.v.original_component,
        o=attn.o.original_component,
        mlp=block.mlp,
        scale=native.scaling,
        soft_cap=getattr(native, "attn_logit_softcapping", None),
        window=getattr(native.config if is_mistral else native, "sliding_window", None),
        **_norms(block),
    )


def _hooked_block(block: Any, adapter: Adapter) -> Block:
    attn, cfg = block.attn, adapter.cfg
    # With grouped queries, W_K and W_V are repeated for every query head.
    shared = "_" if adapter.n_kv_heads != adapter.n_heads else ""

    def project(weight: str, bias: str, rows: Float[Tensor, "row d_model"]) -> Tensor:
        return torch.einsum("rm,hmd->rhd", rows, getattr(attn, weight)) + getattr(attn, bias)

    return Block(
        q=partial(project, "W_Q", "b_Q"),
        k=partial(project, f"{shared}W_K", f"{shared}b_K"),
        v=partial(project, f"{shared}W_V", f"{shared}b_V"),
        o=lambda z: torch.addmm(attn.b_O, z, attn.W_O.flatten(0, 1)),
        mlp=lambda rows: block.mlp(rows[None])[0],
        scale=1 / attn.attn_scale,
        soft_cap=positive(cfg.attn_scores_soft_cap),
        window=cfg.window_size if attn.attn_type == "local" else None,
        **_norms(block),
    )
