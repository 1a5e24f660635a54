"""Trainable LoRA layers, made by peft around the model's own weights, which are not copied.

`studies/costom/training.py` trains these. The model is a TransformerBridge, which keeps each
Hugging Face linear layer (a *projection*) inside a wrapper, as its `original_component`. A LoRA
layer is switched on by putting it into that wrapper. After training, `factors` gives plain
matrices, which `low_rank.py` applies without peft.
"""

import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import nn

from tomlens.engine.model.low_rank import projections
from tomlens.engine.model.view import ModelView
from tomlens.errors import TomlensError
from tomlens.private_names import set_wrapped_module


def require_peft(what: str = "Training") -> Any:
    """Import and return peft, or raise an error that says that `what` needs it."""
    try:
        import peft
    except ImportError:
        raise TomlensError(f"{what} needs peft. Install tomlens with its extra 'align'.") from None
    return peft


class LoraLayers:
    """LoRA layers on all linear projections of some blocks, for training an adapter.

    They are kept outside the model, and take the places of its projections only inside `on`.

    Attributes:
        parameters: The weights to train, by name. They are float32 whatever the model's type.
    """

    def __init__(
        self, view: ModelView, blocks: Sequence[int], rank: int, alpha: float, dropout: float
    ) -> None:
        peft = require_peft()
        self._wrappers = {
            (layer, name): wrapper
            for layer in blocks
            for name, wrapper in projections(view.model, layer).items()
        }
        if not self._wrappers:
            raise TomlensError("This model's blocks have no plain linear layers to put LoRA on.")
        found = {key: wrapper.original_component for key, wrapper in self._wrappers.items()}
        # Where the model has an adapter of its own, the new one goes inside it.
        self._outer = {key: one for key, one in found.items() if hasattr(one, "base_layer")}
        self._plain = {key: getattr(one, "base_layer", one) for key, one in found.items()}
        self._held = nn.ModuleDict({_name(key): module for key, module in self._plain.items()})
        config = peft.LoraConfig(
            r=rank, lora_alpha=alpha, lora_dropout=dropout, target_modules=list(self._held)
        )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it for each layer
            peft.inject_adapter_in_model(config, self._held)
        self._scale = alpha / rank
        self.parameters = {n: p for n, p in self._held.named_parameters() if ".lora_" in n}
        for parameter in self.parameters.values():
            parameter.data = parameter.data.float()

    @contextmanager
    def on(self, dropout: bool) -> Iterator[None]:
        """Put the LoRA layers into the model for the length of a `with` block."""
        try:
            for key in self._wrappers:
                layer: Any = self._held[_name(key)]
                layer.lora_dropout.train(dropout)
                self._put(key, layer)
            yield
        finally:
            for key, layer in self._plain.items():
                self._put(key, layer)

    def _put(self, key: tuple[int, str], layer: nn.Module) -> None:
        if key in self._outer:
            self._outer[key].base_layer = layer
        else:
            set_wrapped_module(self._wrappers[key], layer)

    def weights(self) -> dict[str, np.ndarray]:
        """Return a copy of the trained weights, which `load` can restore."""
        return {name: p.detach().cpu().numpy().copy() for name, p in self.parameters.items()}

    def load(self, weights: dict[str, np.ndarray]) -> None:
        """Set the trained weights to those that `weights` returned."""
        for name, parameter in self.parameters.items():
            parameter.data.copy_(torch.tensor(weights[name]))

    def factors(self) -> dict[tuple[int, str], tuple[np.ndarray, np.ndarray]]:
        """Return the down and up matrices of each projection, scaled, as `LowRank` holds them."""
        weights, factors = self.weights(), {}
        for key in self._wrappers:
            down, up = (weights[f"{_name(key)}.lora_{half}.default.weight"] for half in "AB")
            factors[key] = down, up * np.float32(self._scale)
        return factors


def _name(key: tuple[int, str]) -> str:
    """Turn a layer and a projection into a module's name, which may hold no dot: "3_attn_q"."""
    return f"{key[0]}_{key[1].replace('.', '_')}"
