"""Trained adapters on a bridge's projections, with no change to its modules or weights."""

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

_PROJECTIONS = {"attn": ("q", "k", "v", "o"), "mlp": ("gate", "in", "out")}


def projections(model: Any, layer: int) -> dict[str, Any]:
    """The bridge's wrappers of a block's linear layers, by names such as "attn.q"."""
    found: dict[str, Any] = {}
    for part, names in _PROJECTIONS.items():
        members = getattr(model.blocks[layer]._modules.get(part), "_modules", {})
        found |= {
            f"{part}.{name}": members[name] for name in names if _is_linear(members.get(name))
        }
    return found


def _is_linear(wrapper: Any) -> bool:
    """In a mixture of experts, "gate" is the router, which is left as it is."""
    return isinstance(getattr(wrapper, "original_component", None), nn.Linear | Conv1D)


@contextmanager
def attached(model: Any, adapters: Sequence[LowRank]) -> Iterator[None]:
    with ExitStack() as stack:
        for view in adapters:
            for (layer, name), (down, up) in view.factors.items():
                module = projections(model, layer)[name].original_component
                add = partial(_add, torch.from_numpy(down), torch.from_numpy(up))
                stack.enter_context(module.register_forward_hook(in_this_thread(add)))
        yield


def _add(down: Tensor, up: Tensor, _: nn.Module, inputs: tuple[Tensor], output: Tensor) -> Tensor:
    down, up = down.to(output.device), up.to(output.device)
    return (output + linear(linear(inputs[0].to(down), down), up)).to(output.dtype)
