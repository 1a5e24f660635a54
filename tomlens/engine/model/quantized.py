"""Refuses gradients through a quantized model, whose weights have 4 or 8 bits, if they are lost.

Some libraries' quantized layers pass a gradient, and others drop it with no error. The residual
stream would still carry one around those layers, so the result would look right and be wrong.
"""

import torch
from torch import nn

from tomlens.engine.model.precision import is_packed
from tomlens.engine.model.view import ModelView
from tomlens.errors import TomlensError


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
