"""Turns a Hugging Face model in memory, with or without peft's adapters, into a TransformerBridge.

`load_model` (`loading.py`) comes here with the user's own model, or with one that it has loaded
itself in order to quantize or adapt it. The bridge's logits are compared with the model's own, so a
change to the model that TransformerLens would pass by is an error, and not a wrong result.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from threading import RLock
from typing import Any

import torch
from torch import Tensor, nn
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoProcessor, PreTrainedModel, PreTrainedTokenizerBase

from tomlens.engine.model import adapters
from tomlens.engine.model.description import ADAPTERS, REVISIONS
from tomlens.engine.model.fingerprints import digest
from tomlens.engine.model.precision import HALF, is_packed
from tomlens.engine.model.sharing import copy_sharing_weights, watch_shared_weights
from tomlens.engine.model.tokenizer_choice import GivenTokenizer, check_tokenizer, choose_tokenizer
from tomlens.engine.model.view import Model
from tomlens.errors import TomlensError, first_line
from tomlens.private_names import forward_hooks

# Held while `no_installs` has replaced a method of transformers, which all threads share.
_LOADING = RLock()
# How far the bridge's logits may be from the model's own, as a share of their standard deviation.
# In half precision, merging and another order of operations move them by a few hundredths.
_TOLERANCE, _HALF_TOLERANCE = 1e-3, 0.2


def wrap_users_model(
    given: nn.Module,
    tokenizer: GivenTokenizer | None,
    device: str | torch.device | None,
    dtype: torch.dtype | None,
) -> Model:
    """Return a bridge on a copy of the user's model, which shares the weights that it can."""
    original = _unwrapped(given)
    for config in adapters.active_configs(original):
        adapters.check_kind(config)
    inner = _language_model(original)
    source = inner.name_or_path or inner.config.name_or_path
    chosen = choose_tokenizer(tokenizer, [(source, None)])
    kinds, adapter_hash = adapters.describe_adapters(original)
    copy = copy_sharing_weights(original)
    _place(copy, device, dtype)
    model = wrap(copy, chosen, is_tokenizer_given=tokenizer is not None)
    watch_shared_weights(model, original)
    name = " + ".join(filter(None, [source or type(inner).__name__, kinds]))
    model.cfg.model_name, ADAPTERS[model] = f"{name} (in memory)", adapter_hash
    # Its name and commit would be the same after fine-tuning, so a hash of its weights stands in.
    weights = (w for w in original.parameters() if type(w) is nn.Parameter and not w.is_meta)
    REVISIONS[model] = f"weights {digest((adapter_hash, *weights))[:16]}"
    return model


def wrap(outer: Any, tokenizer: PreTrainedTokenizerBase, is_tokenizer_given: bool) -> Model:
    """Return a bridge on a Hugging Face model or a PeftModel, which is changed in place."""
    inner = _language_model(outer.eval())
    embedding = inner.get_input_embeddings().weight
    check_tokenizer(tokenizer, inner.config, is_tokenizer_given)
    _set_for_inference(inner)
    adapters.copy_adapted_weights(inner)
    device, dtype = "cpu" if embedding.is_meta else embedding.device, embedding.dtype
    tokens = torch.tensor([[(1009 + 211 * n) % len(embedding) for n in range(5)]], device=device)
    expected = _logits(outer, tokens)
    adapters.merge_adapters(inner)
    place = {} if getattr(inner, "hf_device_map", None) else {"device": device}
    try:
        with no_installs():
            model = TransformerBridge.boot_transformers(
                inner.name_or_path, hf_model=inner, tokenizer=tokenizer, **place
            )
    except (AssertionError, AttributeError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise TomlensError(
            f"TransformerLens cannot wrap this {type(inner).__name__} ({first_line(error)}). It "
            "needs an architecture that it supports and, where the query, key and value "
            "projections are fused, may need them without quantization."
        ) from error
    model.cfg.dtype = dtype
    is_rounded = any(w.dtype in HALF or is_packed(w) for w in inner.parameters())
    gap = (_logits(model.eval(), tokens) - expected).square().mean().sqrt() / expected.std()
    if gap > (_HALF_TOLERANCE if is_rounded else _TOLERANCE):
        raise TomlensError(
            f"In TransformerLens this model's logits differ from its own by {gap:.1%}, so "
            "another model would be measured. It may have a hook, a patched forward method or an "
            "adapter that TransformerLens passes by. Remove that, or merge it into the weights."
        )
    return model


def _unwrapped(given: nn.Module) -> nn.Module:
    """Return the Hugging Face model or PeftModel, without a wrapper such as torch.compile's."""
    if any(type(module).__module__.startswith("transformer_lens") for module in given.modules()):
        raise TomlensError(
            "This model is in TransformerLens already. Give the TransformerBridge or "
            "HookedTransformer straight to tomlens's methods, with no load_model."
        )
    for module in given.modules():
        if isinstance(module, PreTrainedModel) or type(module).__module__.startswith("peft."):
            return module
    return given


def _language_model(outer: nn.Module) -> Any:
    """Return the Hugging Face model itself, or raise an error if it is no causal language model."""
    inner = next((one for one in outer.modules() if isinstance(one, PreTrainedModel)), None)
    if inner is None or not inner.can_generate() or inner.config.is_encoder_decoder:
        raise TomlensError(
            f"A {type(outer if inner is None else inner).__name__} is not a causal language model "
            "of transformers. Load yours with AutoModelForCausalLM.from_pretrained."
        )
    return inner


def _place(copy: Any, device: str | torch.device | None, dtype: torch.dtype | None) -> None:
    """Cast and move the copy of a user's model. Buffers, such as rotary angles, keep their type."""
    inner = _language_model(copy)
    needs_cast = dtype not in (None, inner.get_input_embeddings().weight.dtype)
    places = {weight.device for weight in copy.parameters()}
    needs_move = device is not None and places != {torch.empty(0, device=device).device}
    is_spread = len(set(getattr(inner, "hf_device_map", {}).values())) > 1
    is_quantized = getattr(inner, "is_quantized", False) or any(map(is_packed, copy.parameters()))
    if (needs_move and (is_spread or is_quantized)) or (needs_cast and is_quantized):
        raise TomlensError(
            "A quantized model, or one that is spread over devices, stays as it was loaded. Leave "
            "out device and dtype, or give them to from_pretrained."
        )
    if needs_cast:
        for weight in copy.parameters():
            weight.data = weight.data.to(dtype)
    if needs_move:
        vars(inner).pop("hf_device_map", None)
        copy.to(device)


def _set_for_inference(model: Any) -> None:
    """Undo the settings for training, and give the model those that it has when loaded by name."""
    # Gradient checkpointing leaves hooks on the embedding, and transformers removes only the last.
    hooks = forward_hooks(model.get_input_embeddings())
    for key, hook in list(hooks.items()):
        if getattr(hook, "__name__", "").startswith("make_inputs_require_grad"):
            del hooks[key]
    model.set_attn_implementation("eager")  # the others compute no attention pattern
    model.config.get_text_config().use_cache = model.config.output_attentions = True
    # TransformerLens goes by this name, which a config keeps from the checkpoint or lacks.
    known = (cls for cls in type(model).__mro__ if cls.__module__.startswith("transformers"))
    model.config.architectures = [next(known).__name__]


@torch.no_grad()
def _logits(model: Any, tokens: Tensor) -> Tensor:
    """Run either kind of model once."""
    try:
        output = model(tokens, attention_mask=torch.ones_like(tokens))
    except (IndexError, KeyError, RuntimeError, TypeError, ValueError) as error:
        raise TomlensError(
            f"This model fails on a short text ({first_line(error)}). Check that it has all its "
            "weights, and remove any hooks of yours until it is loaded."
        ) from error
    return getattr(output, "logits", output).float().cpu()


@contextmanager
def no_installs() -> Iterator[None]:
    """Keep TransformerLens from running pip, which can replace the user's torch.

    It installs torchvision whenever a multimodal model's image processor fails to load. tomlens
    reads only text, so here such a processor loads as None.
    """

    def processor_or_none(*given: Any, **options: Any) -> Any:
        try:
            return original.__get__(None, AutoProcessor)(*given, **options)
        except Exception:
            return None

    with _LOADING:
        original = vars(AutoProcessor)["from_pretrained"]
        AutoProcessor.from_pretrained = processor_or_none
        try:
            yield
        finally:
            AutoProcessor.from_pretrained = original
