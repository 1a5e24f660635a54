"""Checks that something fitted on one model is not used on another.

That may be a probe, a steering (vectors added to activations), a mask (a set of heads, neurons or
residual dimensions to ablate, called its *units*) or a LoRA adapter. Each stores the model's
*identity*: its sizes and a few numbers from its weights. `check_fitted_on` compares that with the
model in use.

The comparison has to survive rounding, and TransformerLens's *weight processing*, which centres
some weights and folds the norms into others without changing the model's predictions.
"""

from collections.abc import Iterable, Sequence
from itertools import product
from operator import attrgetter
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from tomlens.engine.model.description import ADAPTERS
from tomlens.engine.model.precision import is_packed
from tomlens.engine.model.view import ModelView
from tomlens.errors import TomlensError
from tomlens.private_names import unwrapped_name

# Rounding to bfloat16 moves a sample by about 0.2%, and float16 loses the smallest weights.
_TOLERANCE, _SMALLEST = 0.01, 1e-6
# Once centred, the matrices that write to the residual stream are the same under any weight
# processing. Those that read from it are not, since norms are folded into them.
_WRITING = ("attn.W_O", "mlp.W_out")
_READING = ("attn.W_Q", "attn.W_K", "attn.W_V", "mlp.W_in", "mlp.W_gate")
# Identities are cached by view. A view lives for one call, which may check many edits.
_IDENTITIES: WeakKeyDictionary[ModelView, dict[str, Any]] = WeakKeyDictionary()


def identify(view: ModelView) -> dict[str, Any]:
    """Return a model's identity, to store with what is fitted on it: sizes and samples of weights.

    A name is no proof, since folders move and fine-tunes keep it. Two models are compared on the
    samples that both have. Samples under TransformerLens's names, such as "attn.W_O", can be
    compared between a TransformerBridge and a HookedTransformer. Samples under the model's own
    parameter names cover every weight.
    """
    if view not in _IDENTITIES:
        cfg, folded = view.cfg, "folded " if view.is_processed else ""
        samples = {name: _sample_blocks(view, name) for name in _WRITING}
        samples |= {folded + name: _sample_blocks(view, name) for name in _READING}
        samples["embedding"] = _sample_embedding(view)
        if view.is_processed:
            for layer, name in product(range(view.n_layers), (*_WRITING, *_READING)):
                samples[f"folded {layer}.{name}"] = _sample_blocks(view, name, [layer], 2)
            samples["folded unembedding"] = _sample(view.model.unembed.W_U.T[:64])
        else:
            for name, weight in view.root.named_parameters():
                samples[unwrapped_name(name).replace(".base_layer", "")] = _sample(weight)
        _IDENTITIES[view] = {
            "model": cfg.model_name,
            "sizes": [view.n_layers, view.n_heads, cfg.d_head, cfg.d_model],
            "processed": view.is_processed,
            "weights": {name: sample for name, sample in samples.items() if sample},
        }
        # An adapter may change the weights by less than rounding does, or stay apart from them.
        if adapter := ADAPTERS.get(view.model):
            _IDENTITIES[view]["adapter"] = adapter
    return _IDENTITIES[view]


def check_fitted_on(view: ModelView, identities: Iterable[dict[str, Any]], what: str) -> None:
    """Raise an error unless the model matches each of these stored identities.

    `what` begins the error's sentence, as in "This steering was".
    """
    for theirs in identities:
        if "units" in theirs:  # only a mask has this: its site, layers and units per layer
            _check_mask(view, theirs)
        if "model" not in theirs:
            continue
        if fault := _difference(ours := identify(view), theirs):
            what = "This mask was" if "units" in theirs else what
            raise TomlensError(
                f"{what} fitted on another model, {theirs['model']!r}: {ours['model']!r} differs "
                f"in its {fault}. Load that model, or fit again on this one."
            )
        if theirs.get("same_processing") and theirs["processed"] != view.is_processed:
            raise TomlensError(
                f"{what} fitted under another weight processing, which shifts activations. Load "
                "the model as it was then, or fit again."
            )


def _check_mask(view: ModelView, theirs: dict[str, Any]) -> None:
    """Refuse a mask that was made for other sizes, or under another weight processing."""
    site, *shape = theirs["units"]
    if shape != (ours := [view.n_layers, view.units(site)]):
        raise TomlensError(
            f"This mask is from another model: it has {shape[0]} layers of {shape[1]} units, and "
            f"{view.cfg.model_name!r} has {ours[0]} of {ours[1]}. Localize again on this one."
        )
    if theirs.get("processed", view.is_processed) != view.is_processed:
        raise TomlensError(
            "This mask was made under another weight processing, which shifts the residual "
            "stream. Load the model as it was then, or localize again."
        )


def _difference(ours: dict[str, Any], theirs: dict[str, Any]) -> str | None:
    """Return in what two identities differ: "sizes", "adapter", "weights", "name", or None."""
    if ours["sizes"] != theirs["sizes"]:
        return "sizes"
    if ours.get("adapter") != theirs.get("adapter"):
        return "adapter"
    shared = ours["weights"].keys() & theirs["weights"].keys()
    for a, b in ((ours["weights"][name], theirs["weights"][name]) for name in shared):
        allowed = _TOLERANCE * np.linalg.norm(b) + _SMALLEST
        if len(a) != len(b) or np.linalg.norm(np.subtract(a, b)) > allowed:
            return "weights"
    return None if shared or ours["model"] == theirs["model"] else "name"


def _sample(weight: Tensor, columns: int = 2) -> list[float] | None:
    """Return a few numbers of a weight's first and last rows; None if quantized or offloaded."""
    if is_packed(weight) or weight.is_meta or not weight.numel():
        return None
    rows = torch.atleast_2d(weight.detach()).flatten(0, -2)
    if len(rows) < 4:
        picked = rows.flatten()[:: max(1, rows.numel() // 8)].float()
    else:
        rows = rows[[0, 1, -2, -1]].float()
        picked = (rows - rows.mean(-1, keepdim=True))[:, :: max(1, rows.shape[1] // columns)]
    return [float(f"{number:.4g}") for number in picked.flatten().tolist()]


def _sample_blocks(
    view: ModelView, name: str, layers: Sequence[int] = (), columns: int = 16
) -> list[float] | None:
    """Sample the weight of this name in some layers: by default the first, middle and last."""
    sample = []
    for layer in layers or sorted({0, view.n_layers // 2, view.n_layers - 1}):
        try:
            of_layer = _sample(attrgetter(name)(view.model.blocks[layer]), columns)
        except (AttributeError, NotImplementedError, RuntimeError, TypeError, ValueError):
            return None
        if of_layer is None:
            return None
        sample += of_layer
    return sample


def _sample_embedding(view: ModelView) -> list[float] | None:
    """Sample the embedding, scaled to norm 1, since only one model class scales Gemma's."""
    embedding = getattr(view.model.embed, "W_E", None)
    # Early rows only, since tokens may have been added at the end.
    sample = None if embedding is None else _sample(embedding[:64], columns=16)
    return np.divide(sample, np.linalg.norm(sample) or 1).round(5).tolist() if sample else None
