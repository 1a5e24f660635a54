"""Models by name or from a folder, and what loading one will cost."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import try_to_load_from_cache
from safetensors import SafetensorError
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.supported_models import MODEL_ALIASES, OFFICIAL_MODEL_NAMES
from transformers import AutoConfig, AutoModelForCausalLM, PretrainedConfig

from tomlens.engine.adapter import REVISIONS, Model
from tomlens.errors import TomlensError, check_choice

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def load_model(
    name: str | PathLike[str],
    *,
    device: str | torch.device = "cpu",
    dtype: str | torch.dtype = "float32",
    revision: str | None = None,
    hooked: bool = False,
    device_map: str | Mapping[str, str | int] | None = None,
) -> Model:
    """Load a model from huggingface.co or a folder, as a TransformerBridge on unprocessed weights.

    `hooked=True` gives a HookedTransformer instead, which needs TransformerLens 3.9.
    `device_map="auto"` spreads the layers over all GPUs, as accelerate does; a dict places them.
    """
    name = _official(str(name))
    check_choice("dtype", str(dtype).removeprefix("torch."), DTYPES)
    dtype = DTYPES[str(dtype).removeprefix("torch.")]
    if hooked and not version("transformer-lens").startswith("3."):
        raise TomlensError(
            "TransformerLens 4 has no HookedTransformer. Leave out hooked=True, or install "
            "tomlens with its extra 'hooked'."
        )
    if hooked and name not in OFFICIAL_MODEL_NAMES:
        raise TomlensError(
            f"A HookedTransformer loads only the models that TransformerLens lists, such as "
            f"'gpt2', and {name!r} is not among them. Leave out hooked=True."
        )
    if device_map is not None and (hooked or str(device) != "cpu"):
        raise TomlensError("device_map places a bridge by itself. Leave out device and hooked.")
    if isinstance(device_map, str):
        check_choice("device_map", device_map, ("auto", "balanced", "balanced_low_0", "sequential"))
    try:
        torch.empty(0, device=device)
    except (AssertionError, ImportError, RuntimeError) as error:
        raise TomlensError(f"Cannot use device {device!r} ({_gist(error)}). Try 'cpu'.") from None
    _config(name, revision)

    options: dict[str, Any] = {"dtype": dtype} | ({"revision": revision} if revision else {})
    options |= {"device": device} if device_map is None else {"device_map": device_map}
    try:
        if hooked:
            from transformer_lens import HookedTransformer

            model = HookedTransformer.from_pretrained_no_processing(name, **options)
        else:
            model = TransformerBridge.boot_transformers(name, **options)
    except (OSError, RuntimeError, SafetensorError, ValueError) as error:
        raise TomlensError(
            f"Cannot load model {name!r} ({_gist(error)}). It must be a causal language model "
            "that TransformerLens supports, with its tokenizer and undamaged weights."
        ) from error
    config_file = _cached(name, "config.json", revision)
    REVISIONS[model] = config_file.parent.name if config_file else revision
    return model.eval()


@dataclass(frozen=True)
class Footprint:
    parameters: int
    stored_bytes: int
    is_local: bool


def footprint(name: str) -> Footprint:
    """Reads only the model's configuration."""
    name = _official(name)
    config = _config(name, None)
    try:
        with torch.device("meta"):
            parameters = AutoModelForCausalLM.from_config(config).num_parameters()
    except ValueError:
        raise TomlensError(f"{name!r} is not a causal language model. Choose another.") from None
    weights = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")
    is_local = Path(name).is_dir() or any(_cached(name, file) for file in weights)
    stored = config.dtype if isinstance(config.dtype, torch.dtype) else torch.float32
    return Footprint(parameters, parameters * stored.itemsize, is_local)


def _official(name: str) -> str:
    """TransformerLens has names of its own, such as "gpt2-small"."""
    matches = [official for official, aliases in MODEL_ALIASES.items() if name in aliases]
    if not matches:
        return name
    # A folder of that name wins, but TransformerLens would still take its bare name for the alias.
    return str(Path(name).resolve()) if Path(name).is_dir() else matches[0]


def _cached(name: str, file: str, revision: str | None = None) -> Path | None:
    """A downloaded file lies in a folder named for its commit."""
    found = None if Path(name).is_dir() else try_to_load_from_cache(name, file, revision=revision)
    return Path(found) if isinstance(found, str) else None


def _config(name: str, revision: str | None) -> PretrainedConfig:
    try:
        return AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise TomlensError(
            f"Unknown model {name!r}. Give the name of a model on huggingface.co, such as 'gpt2', "
            f"or a folder written by save_pretrained. ({_gist(error)})"
        ) from None


def _gist(error: BaseException) -> str:
    return str(error).strip().split("\n")[0][:300]
