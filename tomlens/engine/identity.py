"""Whether a model is the one that something was fitted on."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from tomlens.engine.adapter import Adapter
from tomlens.errors import TomlensError

# Rounding to bfloat16 moves the sample by about 0.2%.
_TOLERANCE = 0.01


def identify(adapter: Adapter) -> dict[str, Any]:
    """Sizes and a sample of weights. A name is no proof: folders move, and fine-tunes keep it."""
    cfg = adapter.cfg
    sizes = [adapter.n_layers, adapter.n_heads, cfg.d_head, cfg.d_model]
    return {"model": cfg.model_name, "sizes": sizes, "weights": _sample(adapter)}


def check_fitted_on(adapter: Adapter, identities: Iterable[dict[str, Any]], what: str) -> None:
    ours = None
    for theirs in identities:
        ours = ours or identify(adapter)
        if ours["sizes"] != theirs["sizes"]:
            fault = "sizes"
        elif ours["weights"] and theirs["weights"]:
            distance = np.linalg.norm(np.subtract(ours["weights"], theirs["weights"]))
            fault = "weights" if distance > _TOLERANCE * np.linalg.norm(theirs["weights"]) else ""
        else:
            fault = "name" if ours["model"] != theirs["model"] else ""
        if fault:
            raise TomlensError(
                f"{what} fitted on another model, {theirs['model']!r}: {ours['model']!r} differs "
                f"in its {fault}. Load that model, or fit again on this one."
            )


def _sample(adapter: Adapter) -> list[float] | None:
    """Of W_O, centred, which every class of model and every weight processing agree on."""
    sample = []
    for layer in sorted({0, adapter.n_layers // 2, adapter.n_layers - 1}):
        try:
            weights = adapter.model.blocks[layer].attn.W_O.detach()[[0, -1], :2].float().cpu()
        except (AttributeError, NotImplementedError, RuntimeError, ValueError):
            return None
        centred = weights - weights.mean(-1, keepdim=True)
        sample += centred[..., :: max(1, adapter.cfg.d_model // 16)].flatten().tolist()
    return sample
