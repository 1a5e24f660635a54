"""The model's own norms, projections and MLPs, under the same names for both model classes.

The fast engine does not run the model's blocks through their `forward`. It calls these parts itself
(`block.py`), on tensors with one row for each token. The two classes are TransformerLens's
HookedTransformer and its TransformerBridge (a *bridge*), which keeps each Hugging Face module
inside a wrapper, as its `original_component`.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn import functional

from tomlens.edits.sites import NEURON
from tomlens.engine.fast.kernels import Kernels
from tomlens.engine.model.output_head import cap_or_none, optional_norm, output_head, soft_capped
from tomlens.engine.model.view import ModelView
from tomlens.private_names import grouped_key_value_weights, submodule

Function = Callable[[Tensor], Tensor]
Rotation = tuple[Float[Tensor, "row 1 rotary"], Float[Tensor, "row 1 rotary"]]
# Is given a linear layer's name, its block's number, the layer and its input. Returns the output.
LinearHook = Callable[..., Tensor]


def plain_linear(name: str, layer: int, function: Function, x: Tensor) -> Tensor:
    """The `LinearHook` that just applies the layer."""
    return function(x)


class Rope(NamedTuple):
    """How a block applies the rotary position embedding.

    Attributes:
        tables: How the model's cosines and sines become tables whose two halves are equal: "as
            given", "doubled", or by taking "every other" entry twice.
        is_interleaved: Whether a head's neighbouring numbers rotate together, and not its halves.
    """

    tables: str
    is_interleaved: bool = False


class BlockLayout(NamedTuple):
    """What the names of a block's modules do not say about it. `layout.py` finds it out."""

    rope: Rope | None
    is_windowed: bool
    has_plain_mlp: bool


class ModelLayout(NamedTuple):
    """Each block's layout, the factor on the logits, and the longest text that they hold for."""

    blocks: Sequence[BlockLayout]
    logit_scale: float = 1.0
    max_tokens: int | None = None


@dataclass(frozen=True)
class Block:
    """The functions and settings of one transformer block.

    Each function maps rows of tokens, with no batch axis. A norm that the block lacks is the
    identity.

    Attributes:
        mlp: The MLP with its TransformerLens hooks, through which its neurons can be reached.
        bare_mlp: The same MLP, but faster where it is a plain one, by skipping those wrappers. It
            is also given the function through which it applies its linear layers.
        scale: The factor on attention scores.
        soft_cap: The soft cap on attention scores, if there is one.
        window: The length of the sliding attention window, if there is one.
        sinks: For each head, the score of an attention sink, which takes a share of the softmax.
        layer_type: The block's type in the model's config, where types have their own rotations.
        shows_neurons: Whether `bare_mlp` has a linear layer "down", whose input is the neurons.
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
    bare_mlp: Callable[[Tensor, Callable[..., Tensor]], Tensor]
    mlp_out_norm: Function
    scale: float
    soft_cap: float | None
    window: int | None
    device: torch.device
    rope: Rope | None
    sinks: Float[Tensor, " head"] | None = None
    layer_type: str | None = None
    shows_neurons: bool = False

    @property
    def needs_scores(self) -> bool:
        """Whether its attention does more to the scores than torch's fused kernel can."""
        return self.soft_cap is not None or self.sinks is not None


# Gives a block's cosines and sines for the rows of a batch, or None if it does not rotate.
Rotations = Callable[[Block], Rotation | None]


class Parts:
    """A model taken apart into the functions that the fast engine calls. It copies no weights.

    Attributes:
        is_adapted: Whether a LoRA adapter is among the edits.
        final_norm: The norm before the unembedding.
        parallel: Whether attention and the MLP read the same input, as in Pythia.
    """

    def __init__(self, view: ModelView, layout: ModelLayout) -> None:
        self.view, self.layout, model = view, layout, view.model
        self.kernels, self.is_adapted = Kernels(), bool(view.low_rank)
        take = partial(_bridge_block, self.kernels) if view.is_bridge else _hooked_block
        self.blocks = [take(view, layer, one) for layer, one in enumerate(layout.blocks)]
        self.parallel = bool(view.cfg.parallel_attn_mlp)
        self._head = head = output_head(view)
        self.final_norm, self.vocab = head.normed, len(head.weight)
        # The unembedding has its own `Kernels`, so it is never copied into oneDNN's packed layout:
        # it is as large as many blocks, and gets few rows.
        self._unembed = Kernels().wrap(model.unembed.original_component) if view.is_bridge else None

    def rotation(self, positions: Int[Tensor, " row"]) -> Rotations:
        """Return the rotary embedding of these positions. Blocks that rotate alike share it."""
        limit = self.layout.max_tokens
        assert limit is None or positions.max() < limit, "another runner takes such long texts"

        @cache
        def tables(form: str, layer_type: str | None) -> Rotation:
            cos, sin = self._cos_and_sin(positions, layer_type)
            if form == "every other":
                cos, sin = cos[..., ::2], sin[..., ::2]
            return (cos, sin) if form == "as given" else (cos.tile(2), sin.tile(2))

        return lambda block: block.rope and tables(block.rope.tables, block.layer_type)

    def _cos_and_sin(self, positions: Int[Tensor, " row"], layer_type: str | None) -> Rotation:
        model = self.view.model
        if self.view.is_bridge:
            positions = positions[None].to(self._head.weight.device)
            like = positions.to(self.view.activation_dtype)  # only its type and device are read
            rotary = model.rotary_emb.original_component
            cos, sin = rotary(like, positions, *([layer_type] if layer_type else []))
            return cos[0, :, None], sin[0, :, None]
        # The model's own tables may be too short, and growing them would change the model.
        attn, cfg = model.blocks[0].attn, self.view.cfg
        with torch.device("cpu"):
            sin, cos = attn.calculate_sin_cos_rotary(
                cfg.rotary_dim,
                int(positions.max()) + 1,
                base=cfg.rotary_base,
                dtype=self.view.activation_dtype,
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
            weight = (
                self._head.weight if tokens is None else self._head.weight[rows].type(normed.dtype)
            )
            bias = None if self._head.bias is None else self._head.bias[rows]
            logits = functional.linear(normed, weight, bias)
        logits = logits if self.layout.logit_scale == 1 else logits * self.layout.logit_scale
        return soft_capped(logits, self._head.soft_cap).float()

    def logits_at(
        self, normed: Float[Tensor, "rerun place d_model"], places: slice, tokens: list[int] | None
    ) -> Float[Tensor, "rerun places token"]:
        """As `logits`, at a slice of the places: the tokens that predict the answers' tokens.

        With `normed` bound, it is the `LogitsAt` function that a metric's `Readout` calls.
        """
        return self.logits(normed[:, places], tokens)


def _common(view: ModelView, block: Any) -> dict[str, Any]:
    """Return the fields of `Block` that are found in the same way in both model classes."""
    # In a parallel block with one norm, as in Cohere, the MLP reads that one too.
    shares_norm = view.cfg.parallel_attn_mlp and submodule(block, "ln2") is None
    # Granite scales what attention and the MLP add to the residual stream.
    scales = (vars(block).get(f"{part}_contribution_scale", 1) for part in ("residual", "mlp"))
    after = (optional_norm(block, name) for name in ("ln1_post", "ln2_post"))
    attn_out_norm, mlp_out_norm = map(_scaled, after, scales)
    q_norm, k_norm = (optional_norm(block.attn, name) for name in ("q_norm", "k_norm"))
    return {
        "device": next(block.parameters()).device,
        "attn_norm": optional_norm(block, "ln1"),
        "attn_out_norm": attn_out_norm,
        "mlp_norm": optional_norm(block, "ln1" if shares_norm else "ln2"),
        "mlp_out_norm": mlp_out_norm,
        "q_norm": _on_heads(q_norm),
        "k_norm": _on_heads(k_norm),
    }


def _scaled(function: Function, scale: float) -> Function:
    return function if scale == 1 else lambda rows: function(rows) * scale


def _on_heads(norm: nn.Module) -> Function:
    """Apply a norm to each head or, if its weight is as wide as all of them, to them together."""
    width = next((weight.shape[-1] for weight in norm.parameters()), None)
    if width is None:
        return norm
    return lambda heads: norm(heads if width == heads.shape[-1] else heads.flatten(1)).view_as(
        heads
    )


def _whole_mlp(block: Any) -> Function:
    """A block's MLP as it stands. A mixture of experts may also return its router's scores."""

    def mlp(rows: Float[Tensor, "row d_model"]) -> Tensor:
        output = block.mlp(rows[None])
        return (output[0] if isinstance(output, tuple) else output).view_as(rows)

    return mlp


def _bare_mlp(kernels: Kernels, view: ModelView, layer: int) -> Callable[..., Tensor]:
    """Rebuild a bridge's MLP, plain or gated, from the linear layers that it wraps."""
    wrapper = view.model.blocks[layer].mlp
    native = wrapper.original_component
    found = (submodule(native, name) for name in ("act_fn", "act", "activation_fn") if native)
    act: Any = next((module for module in found if module is not None), None)
    act = _tanh_gelu if type(act).__name__ == "NewGELUActivation" else act
    linears = (submodule(wrapper, name) for name in ("in", "gate", "out"))
    up, gate, down = (one and kernels.wrap(one.original_component) for one in linears)

    def mlp(rows: Float[Tensor, "row d_model"], linear: Callable[..., Tensor]) -> Tensor:
        hidden = linear("up", function=up, x=rows)
        hidden = _times(act(linear("gate", function=gate, x=rows)), hidden) if gate else act(hidden)
        return linear("down", function=down, x=hidden)

    return mlp


def _tanh_gelu(x: Tensor) -> Tensor:
    """GPT-2's GELU, with (1 + tanh u) / 2 as sigmoid(2u): several times faster on a CPU."""
    if x.requires_grad or not (x.is_cpu and x.dtype == torch.float32):
        return functional.gelu(x, approximate="tanh")
    scale = x.new_tensor(2 * (2 / torch.pi) ** 0.5)
    return torch.addcmul(scale, x, x, value=0.044715 * float(scale)).mul_(x).sigmoid_().mul_(x)


def _times(own: Tensor, other: Tensor) -> Tensor:
    """Multiply, in place on `own` unless a gradient has to pass."""
    return own * other if own.requires_grad else own.mul_(other)


def _bridge_block(kernels: Kernels, view: ModelView, layer: int, layout: BlockLayout) -> Block:
    """Take apart one block of a TransformerBridge."""
    block, config = view.model.blocks[layer], view.root.config.get_text_config()
    attn, native, mlp = block.attn, block.attn.original_component, _whole_mlp(block)
    window = getattr(native, "sliding_window", None) or getattr(config, "sliding_window", None)
    layer_type = (getattr(config, "layer_types", None) or [None] * view.n_layers)[layer]
    has_own_rope = layer_type in (getattr(config, "rope_parameters", None) or {})
    is_bare = layout.has_plain_mlp and not view.is_processed
    return Block(
        q=kernels.wrap(attn.q.original_component),
        k=kernels.wrap(attn.k.original_component),
        v=kernels.wrap(attn.v.original_component),
        o=kernels.wrap(attn.o.original_component),
        mlp=mlp,
        bare_mlp=_bare_mlp(kernels, view, layer) if is_bare else lambda rows, _: mlp(rows),
        scale=getattr(native, "scaling", None) or view.width("head", layer) ** -0.5,
        soft_cap=getattr(native, "attn_logit_softcapping", None),
        window=window if layout.is_windowed else None,
        rope=layout.rope,
        sinks=getattr(native, "sinks", None),
        layer_type=layer_type if has_own_rope else None,
        shows_neurons=is_bare and view.has_site(NEURON, layer),
        **_common(view, block),
    )


def _hooked_block(view: ModelView, layer: int, layout: BlockLayout) -> Block:
    """Take apart one block of a HookedTransformer."""
    block, cfg = view.model.blocks[layer], view.cfg
    attn, mlp = block.attn, _whole_mlp(block)
    if view.n_kv_heads == view.n_heads:
        keys, values = (attn.W_K, attn.b_K), (attn.W_V, attn.b_V)
    else:
        keys, values = grouped_key_value_weights(attn)

    def project(weight: Tensor, bias: Tensor, rows: Float[Tensor, "row d_model"]) -> Tensor:
        return torch.einsum("rm,hmd->rhd", rows, weight) + bias

    return Block(
        q=partial(project, attn.W_Q, attn.b_Q),
        k=partial(project, *keys),
        v=partial(project, *values),
        o=lambda z: z @ attn.W_O.flatten(0, 1) + attn.b_O,
        mlp=mlp,
        bare_mlp=lambda rows, _: mlp(rows),
        scale=1 / attn.attn_scale,
        soft_cap=cap_or_none(cfg.attn_scores_soft_cap),
        window=cfg.window_size if attn.attn_type == "local" else None,
        rope=layout.rope if cfg.positional_embedding_type == "rotary" else None,
        **_common(view, block),
    )
