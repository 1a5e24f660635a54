"""Whether a model is the one that something was fitted on."""

from collections.abc import Iterable
from operator import attrgetter
from typing import Any

import numpy as np

from tomlens.engine.adapter import Adapter
from tomlens.errors import TomlensError

# Rounding to bfloat16 moves the sample by about 0.2%.
_TOLERANCE = 0.01
# Centred, the matrices that write are the same under any weight processing; the others are not.
_WRITING, _READING = ("attn.W_O", "mlp.W_out"), ("attn.W_Q", "attn.W_V")


def identify(adapter: Adapter) -> dict[str, Any]:
    """Sizes and samples of weights. A name is no proof: folders move, and fine-tunes keep it."""
    cfg, names = adapter.cfg, _WRITING if adapter.is_processed else _WRITING + _READING
    return {
        "model": cfg.model_name,
        "sizes": [adapter.n_layers, adapter.n_heads, cfg.d_head, cfg.d_model],
        "processed": adapter.is_processed,
        "weights": {name: sample for name in names if (sample := _sample(adapter, name))},
    }


def check_fitted_on(adapter: Adapter, identities: Iterable[dict[str, Any]], what: str) -> None:
    ours = None
    for theirs in identities:
        if "units" in theirs:
            _check_mask(adapter, theirs)
        if "model" not in theirs:
            continue
        ours = ours or identify(adapter)
        if fault := _difference(ours, theirs):
            what = "This mask was" if "units" in theirs else what
            raise TomlensError(
                f"{what} fitted on another model, {theirs['model']!r}: {ours['model']!r} differs "
                f"in its {fault}. Load that model, or fit again on this one."
            )


def _check_mask(adapter: Adapter, theirs: dict[str, Any]) -> None:
    site, *shape = theirs["units"]
    if shape != (ours := [adapter.n_layers, adapter.units(site)]):
        raise TomlensError(
            f"This mask is from another model: it has {shape[0]} layers of {shape[1]} units, and "
            f"{adapter.cfg.model_name!r} has {ours[0]} of {ours[1]}. Localize again on this one."
        )
    if theirs.get("processed", adapter.is_processed) != adapter.is_processed:
        raise TomlensError(
            "This mask was made under another weight processing, which shifts the residual "
            "stream. Load the model as it was then, or localize again."
        )


def _difference(ours: dict[str, Any], theirs: dict[str, Any]) -> str | None:
    if ours["sizes"] != theirs["sizes"]:
        return "sizes"
    shared = ours["weights"].keys() & theirs["weights"].keys()
    for a, b in ((ours["weights"][name], theirs["weights"][name]) for name in shared):
        if len(a) != len(b) or np.linalg.norm(np.subtract(a, b)) > _TOLERANCE * np.linalg.norm(b):
            return "weights"
    return None if shared or ours["model"] == theirs["model"] else "name"


def _sample(adapter: Adapter, name: str) -> list[float] | None:
    sample = []
    for layer in sorted({0, adapter.n_layers // 2, adapter.n_layers - 1}):
        try:
            rows = attrgetter(name)(adapter.model.blocks[layer]).detach().flatten(0, -2)
            rows = rows[[0, 1, -2, -1]].float().cpu()
        except (AttributeError, NotImplementedError, RuntimeError, ValueError):
            return None
        centred = rows - rows.mean(-1, keepdim=True)
        sample += centred[:, :: max(1, rows.shape[1] // 16)].flatten().tolist()
    return sample
