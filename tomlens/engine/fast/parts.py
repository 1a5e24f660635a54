"""A model's own modules, under the same names for both model classes."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn import functional

from tomlens.engine.fast.kernels import Kernels
from tomlens.engine.model.view import ModelView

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
    # The same, past TransformerLens's wrappers where its form is known.
    bare_mlp: Function
    mlp_out_norm: Function
    scale: float
    soft_cap: float | None
    window: int | None
    device: torch.device

    def receive(self, resid: Tensor) -> Tensor:
        return resid.to(self.device)


class Parts:
    def __init__(self, view: ModelView) -> None:
        self.view = view
        model, cfg = view.model, view.cfg
        self.kernels, self.is_adapted = Kernels(), bool(view.low_rank)
        take = partial(_bridge_block, self.kernels) if view.is_bridge else _hooked_block
        self.blocks = [take(block, view) for block in model.blocks]
        self.parallel = bool(cfg.parallel_attn_mlp)
        self._final_norm, self._unembedding, self._bias, self._soft_cap = output_head(view)
        self.vocab: int = len(self._unembedding)
        # Never packed: it is as large as many blocks, and few rows go through it.
        self._head = Kernels().wrap(model.unembed.original_component) if view.is_bridge else None

    def final_norm(self, resid: Float[Tensor, "*row d_model"]) -> Float[Tensor, "*row d_model"]:
        return self._final_norm(resid.to(device_of(self._final_norm, resid)))

    def rotation(self, positions: Int[Tensor, " row"]) -> Rotation | None:
        """Cosines and sines of the rotary embedding, where the model has one."""
        model = self.view.model
        if self.view.cfg.positional_embedding_type != "rotary":
            return None
        if self.view.is_bridge:
            positions = positions[None].to(self._unembedding.device)
            cos, sin = model.rotary_emb.original_component(self._unembedding, positions)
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
        normed, rows = normed.to(self._unembedding), slice(None) if tokens is None else tokens
        if tokens is None and self._head:
            logits = self._head(normed.flatten(0, -2)).unflatten(0, normed.shape[:-1])
        else:
            bias = None if self._bias is None else self._bias[rows]
            logits = functional.linear(normed, self._unembedding[rows], bias)
        return soft_capped(logits, self._soft_cap).float()

    def logits_at(
        self, normed: Float[Tensor, "cell place d_model"], places: slice, tokens: list[int] | None
    ) -> Float[Tensor, "cell places token"]:
        return self.logits(normed[:, places], tokens)


def soft_capped(values: Tensor, cap: float | None) -> Tensor:
    return values if cap is None else torch.tanh(values / cap) * cap


def positive(cap: float | None) -> float | None:
    return cap if cap is not None and cap > 0 else None


def optional_norm(parent: nn.Module, name: str) -> nn.Module:
    """A norm that a block may lack. A bridge's wrapper would compute it twice, for its hooks."""
    norm = parent._modules.get(name)
    return nn.Identity() if norm is None else getattr(norm, "original_component", norm)


def output_head(view: ModelView) -> tuple[nn.Module, Tensor, Tensor | None, float | None]:
    """The final norm, the unembedding's rows and bias, and the logits' soft cap."""
    model = view.model
    if view.is_bridge:
        rows, bias = model.unembed.original_component.weight, model.unembed.original_component.bias
    else:
        rows, bias = model.unembed.W_U.T, model.unembed.b_U
    cap = positive(view.cfg.output_logits_soft_cap)
    return optional_norm(model, "ln_final"), rows, bias, cap


def device_of(norm: Any, otherwise: Tensor) -> torch.device:
    """With tied embeddings, the unembedding is on the first device and its norm on the last."""
    weights = norm.parameters() if isinstance(norm, nn.Module) else iter(())
    return next(weights, otherwise).device


def _common(block: nn.Module) -> dict[str, Any]:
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
    native = mlp.original_component
    act = native._modules.get("act_fn", native._modules.get("act"))
    if type(act).__name__ == "NewGELUActivation":
        act = _tanh_gelu
    up, down = (kernels.wrap(mlp._modules[name].original_component) for name in ("in", "out"))
    if "gate" not in mlp._modules:
        return lambda rows: down(act(up(rows)))
    gate = kernels.wrap(mlp._modules["gate"].original_component)
    return lambda rows: down(_times(act(gate(rows)), up(rows)))


def _tanh_gelu(x: Tensor) -> Tensor:
    """As (1 + tanh u) / 2 is the sigmoid of 2u, which a CPU computes several times faster."""
    if x.requires_grad or not (x.is_cpu and x.dtype == torch.float32):
        return functional.gelu(x, approximate="tanh")
    scale = x.new_tensor(2 * (2 / torch.pi) ** 0.5)
    return torch.addcmul(scale, x, x, value=0.044715 * float(scale)).mul_(x).sigmoid_().mul_(x)


def _times(own: Tensor, other: Tensor) -> Tensor:
    return own * other if own.requires_grad else own.mul_(other)


def _bridge_block(kernels: Kernels, block: Any, view: ModelView) -> Block:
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
    attn, cfg = block.attn, view.cfg
    # With grouped queries, W_K and W_V are repeated for every query head.
    shared = "_" if view.n_kv_heads != view.n_heads else ""

    def project(weight: str, bias: str, rows: Float[Tensor, "row d_model"]) -> Tensor:
        return torch.einsum("rm,hmd->rhd", rows, getattr(attn, weight)) + getattr(attn, bias)

    def mlp(rows: Float[Tensor, "row d_model"]) -> Tensor:
        return block.mlp(rows[None])[0]

    return Block(
        q=partial(project, "W_Q", "b_Q"),
        k=partial(project, f"{shared}W_K", f"{shared}b_K"),
        v=partial(project, f"{shared}W_V", f"{shared}b_V"),
        o=lambda z: torch.addmm(attn.b_O, z, attn.W_O.flatten(0, 1)),
        mlp=mlp,
        bare_mlp=mlp,
        scale=1 / attn.attn_scale,
        soft_cap=positive(cfg.attn_scores_soft_cap),
        window=cfg.window_size if attn.attn_type == "local" else None,
        **_common(block),
    )
