"""Applies trained LoRA adapters through hooks, with no change to the model's modules or weights.

An adapter is a `LowRank`: a `down` and an `up` matrix for each of some linear layers, which are
called *projections*. A hook adds `up @ down @ x` to the layer's output for the input `x`. The model
is a TransformerBridge (a *bridge*), which keeps each Hugging Face layer inside a wrapper, as its
`original_component`. `ModelView.inference` and `intervene` attach adapters; `lora.py` makes the
layers that train them.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import linear
from transformers.pytorch_utils import Conv1D

from tomlens.edits.base import LowRank
from tomlens.engine.model.threads import in_this_thread
from tomlens.private_names import submodule

_PROJECTIONS = {"attn": ("q", "k", "v", "o"), "mlp": ("gate", "in", "out")}


def projections(model: Any, layer: int) -> dict[str, Any]:
    """Return the bridge's wrappers of a block's linear layers, by names such as "attn.q"."""
    found: dict[str, Any] = {}
    for part, names in _PROJECTIONS.items():
        if (parent := submodule(model.blocks[layer], part)) is not None:
            found |= {f"{part}.{name}": submodule(parent, name) for name in names}
    return {name: wrapper for name, wrapper in found.items() if _is_linear(wrapper)}


def _is_linear(wrapper: Any) -> bool:
    """Whether a wrapper holds a linear layer, perhaps adapted, and not, say, a router."""
    layer = getattr(wrapper, "original_component", None)
    return isinstance(getattr(layer, "base_layer", layer), nn.Linear | Conv1D)


@contextmanager
def attached(model: Any, adapters: Sequence[LowRank]) -> Iterator[None]:
    """Add the adapters' outputs to those of their projections, in this thread's passes only."""
    with ExitStack() as stack:
        for adapter in adapters:
            for (layer, name), (down, up) in adapter.factors.items():
                module = projections(model, layer)[name].original_component
                add = partial(_add, torch.from_numpy(down), torch.from_numpy(up))
                stack.enter_context(module.register_forward_hook(in_this_thread(add)))
        yield


def _add(down: Tensor, up: Tensor, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    down, up = down.to(output.device), up.to(output.device)
    return (output + linear(linear(inputs[0].to(down), down), up)).to(output.dtype)
