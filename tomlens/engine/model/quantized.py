"""Quantized models, whose weights have 4 or 8 bits: the setting that loads one, and a check.

Some libraries' quantized layers pass a gradient, and others drop it with no error. The residual
stream would still carry one around those layers, so the result would look right and be wrong.
`check_gradients` refuses such a model.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias

import torch
from torch import nn
from transformers import BitsAndBytesConfig
from transformers.quantizers import AutoQuantizationConfig
from transformers.utils.quantization_config import QuantizationConfigMixin

from tomlens.engine.model.precision import is_packed
from tomlens.engine.model.view import ModelView
from tomlens.errors import TomlensError, check_choice, first_line

Quantization: TypeAlias = str | Mapping[str, Any] | QuantizationConfigMixin


def quantization_config(setting: Quantization, dtype: torch.dtype) -> QuantizationConfigMixin:
    """Return transformers' config for the argument `quantization`. It computes in `dtype`."""
    if isinstance(setting, QuantizationConfigMixin):
        return setting
    if not isinstance(setting, Mapping):
        check_choice("quantization", setting, ("4bit", "8bit"))
    try:
        if isinstance(setting, Mapping):
            return AutoQuantizationConfig.from_dict(dict(setting))
        if setting == "8bit":
            return BitsAndBytesConfig(load_in_8bit=True)
        return BitsAndBytesConfig(
            load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
        )
    except (ImportError, TypeError, ValueError) as error:
        raise TomlensError(
            f"Cannot use this quantization ({first_line(error)}). Give '4bit' or '8bit' with "
            "bitsandbytes installed, or a config of transformers."
        ) from error


def check_gradients(view: ModelView) -> None:
    """Raise an error unless one quantized linear layer of each class passes a gradient."""
    if torch.is_inference_mode_enabled():
        return  # no layer passes one there, and the callers say so themselves
    tried: set[type[nn.Module]] = set()
    for layer in view.modules:
        own = [*layer.parameters(recurse=False), *layer.buffers(recurse=False)]
        packed = [one for one in own if is_packed(one)]
        width = vars(layer).get("in_features")
        if packed and width and type(layer) not in tried and not packed[0].is_meta:
            tried.add(type(layer))
            rows = packed[0].new_ones(2, width, dtype=view.dtype).requires_grad_()
            with torch.enable_grad():
                if not layer(rows).requires_grad:
                    raise TomlensError(
                        f"This needs gradients, and the model's {type(layer).__name__} layers pass "
                        "none. Load it without quantization or, in a sweep, leave out screen."
                    )
