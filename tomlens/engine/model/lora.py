"""LoRA layers to train, from peft. They wrap the model's own weights, so there is one copy."""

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

_INNER = "_original_component"


def require_peft() -> Any:
    try:
        import peft
    except ImportError:
        raise TomlensError("Training needs peft. Install tomlens with its extra 'align'.") from None
    return peft


class LoraLayers:
    """They stand outside the model, and take its projections' places only inside `on`."""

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
        self._plain = {key: wrapper._modules[_INNER] for key, wrapper in self._wrappers.items()}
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
        try:
            for key, wrapper in self._wrappers.items():
                layer: Any = self._held[_name(key)]
                layer.lora_dropout.train(dropout)
                wrapper._modules[_INNER] = layer
            yield
        finally:
            for key, wrapper in self._wrappers.items():
                wrapper._modules[_INNER] = self._plain[key]

    def weights(self) -> dict[str, np.ndarray]:
        return {name: p.detach().cpu().numpy().copy() for name, p in self.parameters.items()}

    def load(self, weights: dict[str, np.ndarray]) -> None:
        for name, parameter in self.parameters.items():
            parameter.data.copy_(torch.tensor(weights[name]))

    def factors(self) -> dict[tuple[int, str], tuple[np.ndarray, np.ndarray]]:
        weights = self.weights()
        return {
            key: (
                weights[f"{_name(key)}.lora_A.default.weight"],
                weights[f"{_name(key)}.lora_B.default.weight"] * np.float32(self._scale),
            )
            for key in self._wrappers
        }


def _name(key: tuple[int, str]) -> str:
    return f"{key[0]}_{key[1].replace('.', '_')}"
