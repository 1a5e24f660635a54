"""What results record about a model: its name, number format, size and kind.

Every result has a *record*, a dict that says how it was made. `describe` gives its fields about the
model. Both functions take a `ModelView` (`view.py`), which wraps a TransformerLens model: a
*bridge* (TransformerBridge) or a HookedTransformer.
"""

import re
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

from tomlens.engine.model.precision import is_packed

if TYPE_CHECKING:
    from tomlens.engine.model.view import ModelView

# A model does not know which commit it came from, so `load_model` notes it here.
REVISIONS: WeakKeyDictionary[Any, str | None] = WeakKeyDictionary()
# Nor does it know of an adapter that was merged into it, so `load_model` notes a hash of that.
ADAPTERS: WeakKeyDictionary[Any, str | None] = WeakKeyDictionary()


def describe(view: "ModelView") -> dict[str, Any]:
    """Return the fields of a result's record that say which model ran, and how it was loaded."""
    if view.is_bridge:
        processing = "compatibility mode" if view.is_processed else "none"
    else:
        processing = "norms folded" if view.is_processed else "norms not folded"
    return {
        "model": view.cfg.model_name,
        "model_class": "TransformerBridge" if view.is_bridge else "HookedTransformer",
        "revision": REVISIONS.get(view.model),
        **_number_format(view),
        "device": view.device.type,
        "weight_processing": processing,
    }


def traits(view: "ModelView") -> dict[str, Any]:
    """Return what studies compare models by: size, family, and whether it is instruction-tuned."""
    sizes = {name: weight.numel() for name, weight in view.root.named_parameters()}
    # A bridge keeps a fused projection beside the parts that it splits it into.
    fused = [name for name in sizes if ".qkv." in name and name.replace(".qkv.", ".q.") in sizes]
    return {
        "parameters": sum(sizes.values()) - sum(sizes[name] for name in fused),
        "family": str(view.architecture),
        "instruct": _is_instruction_tuned(view),
    }


def _is_instruction_tuned(view: "ModelView") -> bool:
    """Guess whether a model is instruction-tuned.

    It must have a chat template, but that alone proves nothing, since some base models come with
    one. So its name must also say so, or it must stop generating where the template ends a turn.
    """
    tokenizer = view.model.tokenizer
    if not (template := tokenizer.chat_template):
        return False
    # The ids of the added tokens that the template writes, such as its end-of-turn mark.
    marks = {n for n, t in tokenizer.added_tokens_decoder.items() if t.content in str(template)}
    is_named = re.search(r"instruct|chat|-it\b", str(view.cfg.model_name), re.IGNORECASE)
    stops_there = not marks or "eos_token" in str(template) or marks & view.stop_tokens()
    return bool(is_named or stops_there)


def _number_format(view: "ModelView") -> dict[str, str]:
    """Name the type of the weights and, for a quantized model, also the type it computes in."""
    dtype = str(view.dtype).removeprefix("torch.")
    scheme = getattr(getattr(view.root, "config", None), "quantization_config", None) or {}
    scheme = scheme if isinstance(scheme, dict) else vars(scheme)
    # The first weight that is stored in a quantized form, if any.
    packed = next(filter(is_packed, view.weights()), None)
    if packed is None and not scheme.get("bits"):
        return {"dtype": dtype}
    method = scheme.get("quant_method")
    method = getattr(packed, "quant_type", None) or getattr(method, "value", method)
    is_four = hasattr(packed, "quant_state") or "4" in str(method)
    bits = scheme.get("bits") or (4 if is_four else 8)
    return {"dtype": f"{bits}-bit ({method})" if method else f"{bits}-bit", "compute_dtype": dtype}
