"""Reads adapters that the peft library made, such as LoRAs, and merges them into a model.

peft replaces some of a model's modules with *layers* of its own, each of which holds the original
as its `base_layer`. TransformerLens passes some of those by, so most are merged into the weights.
Merging is exact only in float32: in half precision it rounds a small update away. There, and on
quantized weights, a LoRA stays a layer wherever TransformerLens calls it.

peft is optional, so it is imported only once an adapter has been found.
"""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from torch import Tensor, nn

from tomlens.engine.model.fingerprints import digest
from tomlens.engine.model.hook_check import is_unmerged_adapter
from tomlens.engine.model.lora import require_peft
from tomlens.engine.model.precision import HALF, is_packed
from tomlens.errors import TomlensError, first_line

# TransformerLens calls these projections as they are. It splits a fused one, as in GPT-2.
_CALLED = re.compile(r"\.(q|k|v|o|gate|up|down)_proj$")
_EMBEDDING = re.compile(r"\.(embed_tokens|embed_in|wte|word_embeddings)\.(base_layer\.)?weight$")
_SERVED = "tomlens takes adapters that change weights, such as LoRA, DoRA and IA3."


def read_adapter_config(name: str, revision: str | None) -> Any:
    """Return the peft config of a saved adapter, or raise an error if it cannot be served."""
    peft = require_peft("An adapter")
    try:
        config = peft.PeftConfig.from_pretrained(name, revision=revision)
    except (KeyError, OSError, TypeError, ValueError) as error:
        raise TomlensError(
            f"Cannot read the adapter_config.json of {name!r}. Save the adapter again with peft's "
            f"save_pretrained. ({first_line(error)})"
        ) from error
    check_kind(config)
    return config


def check_kind(config: Any) -> None:
    """Raise an error unless this peft config is of a language model's adapter that is served."""
    if config.task_type not in (None, "CAUSAL_LM"):
        raise TomlensError(
            f"This adapter is for the task {_word(config.task_type)}, so its model is not a causal "
            "language model. Give one that was trained with task_type='CAUSAL_LM'."
        )
    if config.is_prompt_learning or config.is_adaption_prompt:
        raise TomlensError(
            f"A {_word(config.peft_type)} adapter adds virtual tokens of its own to a prompt, so "
            f"positions would be misread. {_SERVED}"
        )
    if getattr(config, "alora_invocation_tokens", None) or config.peft_type in ("XLORA", "POLY"):
        raise TomlensError(f"What this adapter does depends on the prompt or the task. {_SERVED}")


def add_saved_adapter(base: Any, name: str, config: Any, revision: str | None) -> tuple[Any, str]:
    """Put a saved adapter on its base model. Return the PeftModel, and a hash of what was read."""
    peft = require_peft("An adapter")
    if not any(Path(name).glob("adapter_model.*")) and Path(name).is_dir():
        raise TomlensError(f"The adapter {name!r} has no adapter_model.safetensors. Save it again.")
    try:
        weights = peft.load_peft_weights(name, device="cpu", revision=revision)
        # If tokens were added for training, the adapter holds the whole, longer embedding.
        for rows in {len(weight) for key, weight in weights.items() if _EMBEDDING.search(key)}:
            base.resize_token_embeddings(rows, mean_resizing=False)
        adapted = peft.PeftModel(base, config)
        outcome = adapted.load_adapter(name, "default", revision=revision)
        # peft itself would go on, with only a part of the adapter.
        if stray := [*outcome.missing_keys, *outcome.unexpected_keys]:
            raise ValueError(f"{len(stray)} weights have no counterpart, such as {stray[0]}")
    except (OSError, RuntimeError, SafetensorError, ValueError) as error:
        raise TomlensError(
            f"Cannot put the adapter {name!r} on {base.name_or_path!r}. Its weights must be "
            f"undamaged, and trained on that model. ({first_line(error)})"
        ) from error
    return adapted, digest(sorted(weights.items()))


def active_configs(model: nn.Module) -> list[Any]:
    """Return the peft configs of a PeftModel's adapters, or of those that transformers loaded."""
    configs = getattr(model, "peft_config", {})
    if (layer := next((one for _, one in _layers(model)), None)) is not None:
        active = [] if layer.disable_adapters else layer.active_adapters
        return [config for name, config in configs.items() if name in active]
    return list(configs.values())


def describe_adapters(model: nn.Module) -> tuple[str, str | None]:
    """Return the kinds of the active adapters, such as "LORA", and a hash of what they add."""
    found: list[Any] = []
    for _, layer in _layers(model):
        if _is_tuner(layer) and not layer.disable_adapters:
            for adapter in layer.active_adapters:
                weights = [w for n, w in layer.named_parameters() if adapter in n.split(".")]
                found += [weight.float() for weight in weights if not weight.is_meta]
                found.append(getattr(layer, "scaling", {}).get(adapter) if weights else None)
    found = [one for one in found if one is not None]
    kinds = " + ".join(_word(config.peft_type) for config in active_configs(model))
    return kinds, digest(found) if found else None


def copy_adapted_weights(model: nn.Module) -> None:
    """Give the model its own copy of each adapter, and of each weight that merging will change.

    Those weights may be shared with the user's model, or tied to each other, as an embedding and
    an unembedding are. An adapter's own weights are small, and change if its training goes on.
    """
    for name, layer in _layers(model):
        base = layer.get_base_layer() if _is_tuner(layer) else nn.Identity()
        for weight in {*layer.parameters()} - {*base.parameters()}:
            weight.data = weight.data.clone()
        # A layer that is merged and switched off subtracts its update when it next runs.
        is_settled = _is_tuner(layer) and layer.merged != layer.disable_adapters
        if not is_settled and not _stays(name, layer):
            for key, weight in list(base.named_parameters(recurse=False)):
                setattr(base, key, nn.Parameter(weight.detach().clone(), weight.requires_grad))


def merge_adapters(model: nn.Module) -> None:
    """Replace peft's layers with plain ones, except those that stay. This changes the model."""
    for name, layer in list(_layers(model)):
        if _stays(name, layer):
            continue
        is_on = not layer.disable_adapters
        try:
            if hasattr(layer, "unload_and_optionally_merge_module"):
                plain = layer.unload_and_optionally_merge_module(is_on, False, None)
            else:
                if is_unmerged_adapter(layer):
                    layer.merge()
                plain = layer.get_base_layer()
        except (NotImplementedError, RuntimeError, TypeError, ValueError) as error:
            raise TomlensError(
                f"The adapter of {name} cannot be merged ({first_line(error)}). {_SERVED}"
            ) from error
        model.set_submodule(name, plain)


def _stays(name: str, layer: Any) -> bool:
    """Whether a peft layer is left in the model, since merging would round its update."""
    if not _is_tuner(layer) or not is_unmerged_adapter(layer):
        return False
    base = layer.get_base_layer()
    weights: list[Tensor] = [*base.parameters(recurse=False), *base.buffers(recurse=False)]
    if any(is_packed(weight) or weight.is_meta for weight in weights):
        return True
    is_plain_lora = hasattr(layer, "lora_A") and not layer.lora_variant
    return is_plain_lora and bool(_CALLED.search(name)) and weights[0].dtype in HALF


def _layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, Any]]:
    """Yield the outermost of peft's layers, with their names."""
    for name, child in module.named_children():
        is_wrapper = any(cls.__name__ == "AuxiliaryTrainingWrapper" for cls in type(child).__mro__)
        if is_wrapper or _is_tuner(child):
            yield prefix + name, child
        else:
            yield from _layers(child, f"{prefix}{name}.")


def _is_tuner(module: nn.Module) -> bool:
    """Whether a module adds an update to a base layer. peft's other layers hold a tuned copy."""
    return any(cls.__name__ == "BaseTunerLayer" for cls in type(module).__mro__)


def _word(kind: Any) -> str:
    """Return the text of a member of one of peft's enums, which a saved config holds as text."""
    return getattr(kind, "value", kind)
