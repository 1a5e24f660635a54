"""Copies a user's model without copying its weights, and notices if those change afterwards.

TransformerLens replaces the modules of the model that it wraps. So `load_model` gives it a copy
whose modules are new, and whose weights are the same memory as the user's. If the user then trains
their model, the copy changes with it, though not in the weights that TransformerLens has split or
that an adapter was merged into. Results would belong to neither model, so they are refused.
"""

from copy import deepcopy
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from tomlens.errors import TomlensError

# For each loaded model: the weights that it shares, each with its address and a few of its numbers.
_WATCHED: WeakKeyDictionary[Any, list[tuple[Tensor, int, Tensor]]] = WeakKeyDictionary()


def copy_sharing_weights(model: nn.Module) -> nn.Module:
    """Return a deep copy whose tensors use the original's memory, until they are moved or cast."""
    # A quantized weight is of its library's own class, and is never moved or cast.
    shared = {
        id(weight): nn.Parameter(weight.detach(), weight.requires_grad)
        if type(weight) is nn.Parameter
        else weight
        for weight in model.parameters()
    }
    with _SharedTensors():
        return deepcopy(model, shared)


class _SharedTensors(TorchFunctionMode):
    """Inside it, the deep copy of a buffer or any other tensor is a view of the same memory."""

    def __torch_function__(
        self, function: Any, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if getattr(function, "__name__", "") == "__deepcopy__":
            return args[0].detach()
        return function(*args, **(kwargs or {}))


def watch_shared_weights(model: Any, original: nn.Module) -> None:
    """Note the weights that a TransformerBridge shares with the user's model, as they are now."""
    theirs = {weight.data_ptr() for weight in _plain_weights(original)}
    _WATCHED[model] = [
        (weight, weight.data_ptr(), _sample(weight))
        for weight in _plain_weights(model.original_model)
        if weight.data_ptr() in theirs
    ]


def check_shared_weights(model: Any) -> None:
    """Raise an error if weights that a model shares with the user's have changed since loading."""
    for weight, address, before in _WATCHED.get(model, ()):
        if weight.data_ptr() == address and not torch.equal(_sample(weight), before):
            raise TomlensError(
                "The weights have changed since load_model, which shares them with the Hugging "
                "Face model that you gave it. Call load_model on that model again. To keep a "
                "model as it is while training goes on, load copy.deepcopy(your_model)."
            )


def _plain_weights(model: nn.Module) -> list[nn.Parameter]:
    found = (weight for weight in model.parameters() if type(weight) is nn.Parameter)
    return [weight for weight in found if not weight.is_meta and weight.is_contiguous()]


def _sample(weight: Tensor) -> Tensor:
    """Return the bytes of about 256 numbers from all over a weight. Training changes nearly all."""
    spread = weight.detach().view(-1)[:: weight.numel() // 256 | 1]
    return spread.clone(memory_format=torch.contiguous_format).view(torch.uint8)
