"""The output head of a model: the final norm and the unembedding, which turn states into logits.

The fast runner (`engine/fast`) and the logit lens (`engine/run/unembedding.py`) compute logits
themselves, and get the parts here. It works for both of TransformerLens's model classes: a
HookedTransformer, and a *bridge* (TransformerBridge), which keeps each Hugging Face module inside a
wrapper, as its `original_component`.
"""

from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from tomlens.engine.model.view import ModelView
from tomlens.private_names import submodule


class OutputHead(NamedTuple):
    """The parts of an output head. Its logits are `soft_capped(norm(x) @ weight.T + bias)`."""

    norm: nn.Module
    weight: Float[Tensor, "vocab d_model"]
    bias: Float[Tensor, " vocab"] | None
    soft_cap: float | None

    def normed(self, resid: Float[Tensor, "*row d_model"]) -> Float[Tensor, "*row d_model"]:
        """Apply the final norm, on its own device."""
        return self.norm(resid.to(device_of(self.norm, resid)))


def output_head(view: ModelView) -> OutputHead:
    """Return the model's own output head. No weight is copied."""
    unembed = view.model.unembed
    if view.is_bridge:
        weight, bias = unembed.original_component.weight, unembed.original_component.bias
    else:
        weight, bias = unembed.W_U.T, unembed.b_U
    cap = cap_or_none(view.cfg.output_logits_soft_cap)
    return OutputHead(optional_norm(view.model, "ln_final"), weight, bias, cap)


def soft_capped(values: Tensor, cap: float | None) -> Tensor:
    """Squeeze values smoothly into (-cap, cap), as Gemma-2 does to logits and attention scores."""
    return values if cap is None else torch.tanh(values / cap) * cap


def cap_or_none(cap: float | None) -> float | None:
    """Read a soft cap from a TransformerLens config, which writes "no cap" as a negative number."""
    return cap if cap is not None and cap > 0 else None


def optional_norm(parent: nn.Module, name: str) -> nn.Module:
    """Return the norm of this name, or the identity where the module has none.

    A bridge's norm comes without its wrapper, which would compute it twice to serve its hooks.
    """
    norm = submodule(parent, name)
    return nn.Identity() if norm is None else getattr(norm, "original_component", norm)


def device_of(norm: Any, otherwise: Tensor) -> torch.device:
    """Return the device of a norm's weights or, if it has none, that of `otherwise`.

    With tied embeddings, the unembedding is on the first device and its norm on the last.
    """
    weights = norm.parameters() if isinstance(norm, nn.Module) else iter(())
    return next(weights, otherwise).device
