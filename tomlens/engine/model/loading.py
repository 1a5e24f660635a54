"""Loads models by name, from a folder or from memory, and tells beforehand how large one is.

`load_model` is the public `tomlens.load_model`. By default it returns a *bridge*: TransformerLens's
TransformerBridge, which wraps a Hugging Face model and adds hooks. The weights stay "unprocessed",
that is, TransformerLens neither centres them nor folds the norms into them. A model in memory, an
adapted one and a quantized one become a bridge in `wrapping.py`. The command line calls `footprint`
before it loads a model, to check the name and the memory needed.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple

import torch
from huggingface_hub import errors as hub
from huggingface_hub import is_offline_mode, try_to_load_from_cache
from safetensors import SafetensorError
from torch import nn
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.supported_models import MODEL_ALIASES, OFFICIAL_MODEL_NAMES
from transformer_lens.utilities.architectures import classify_model_config
from transformers import AutoConfig, AutoModelForCausalLM, PretrainedConfig
from transformers.utils import find_adapter_config_file

from tomlens.engine.model import adapters
from tomlens.engine.model.description import ADAPTERS, REVISIONS
from tomlens.engine.model.quantized import Quantization, quantization_config
from tomlens.engine.model.tokenizer_choice import GivenTokenizer, check_tokenizer, choose_tokenizer
from tomlens.engine.model.view import Model
from tomlens.engine.model.wrapping import no_installs, wrap, wrap_users_model
from tomlens.errors import TomlensError, check_choice, first_line

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def load_model(
    name: str | PathLike[str] | nn.Module,
    *,
    tokenizer: GivenTokenizer | None = None,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    quantization: Quantization | None = None,
    revision: str | None = None,
    hooked: bool = False,
    device_map: str | Mapping[str, str | int] | None = None,
) -> Model:
    """Load a model from huggingface.co, from a folder or from memory, with its weights unprocessed.

    A model in memory is left as it was. The result shares its weights, so load it again after you
    train it further.

    Args:
        name: A name on huggingface.co, one of TransformerLens's aliases, or a folder that
            `save_pretrained` wrote, of a model or of a peft adapter. Or the model itself: a causal
            language model of transformers, or a PeftModel.
        tokenizer: A Hugging Face tokenizer, its name or its folder. By default it is the one saved
            with the adapter, or else with the model.
        device: Where the model runs, such as "cpu". By default that is a CUDA GPU if there is
            one, and otherwise the CPU. A model in memory stays where it is.
        dtype: "float32", "bfloat16" or "float16", or the same as a torch dtype. By default it
            is the type that the model has or was saved in, and float32 for a HookedTransformer.
        quantization: "4bit" (NF4) or "8bit", which need bitsandbytes, or any quantization config
            of transformers. An adapter's base model is quantized, and the adapter is not.
        revision: A branch, tag or commit of the model or adapter on huggingface.co.
        hooked: Load a HookedTransformer, which needs TransformerLens 3.9.
        device_map: In place of `device`: "auto" spreads the layers over all GPUs, as accelerate
            does, and a dict says where each goes.

    Returns:
        A TransformerBridge or, with `hooked=True`, a HookedTransformer, in evaluation mode.

    Examples:
        >>> model = tomlens.load_model("gpt2")
        >>> logits = model("Anna thinks the key is in the")
    """
    if dtype is not None:
        check_choice("dtype", str(dtype).removeprefix("torch."), DTYPES)
        dtype = DTYPES[str(dtype).removeprefix("torch.")]
    _check_placement(device, device_map, hooked)
    if isinstance(name, nn.Module):
        if hooked or any(one is not None for one in (quantization, revision, device_map)):
            raise TomlensError(
                "quantization, revision, device_map and hooked say how to load a name or a folder. "
                "Leave them out for a model in memory, which is taken as it is."
            )
        return wrap_users_model(name, tokenizer, device, dtype)
    if not isinstance(name, str | PathLike):
        raise TomlensError(
            f"Cannot load a {type(name).__name__}. Give a model's name, its folder, a causal "
            "language model of transformers, or a PeftModel."
        )
    name = _official_name(os.path.expanduser(name))
    if hooked:
        _check_hooked(name, quantization)
    source = _find(name, revision)
    dtype = dtype or (torch.float32 if hooked else _stored_dtype(source.config))
    options: dict[str, Any] = {"dtype": dtype}
    options |= {"revision": source.revision} if source.revision else {}
    device = default_device() if device is None else device
    options |= {"device": device} if device_map is None else {"device_map": device_map}
    if quantization is not None:
        options["quantization_config"] = quantization_config(quantization, dtype)
    if quantization is not None or source.adapter is not None:
        return _load_and_wrap(name, revision, source, tokenizer, options)

    options |= {} if tokenizer is None else {"tokenizer": choose_tokenizer(tokenizer)}
    with _explained(name, revision):
        if hooked:
            from transformer_lens import HookedTransformer

            model = HookedTransformer.from_pretrained_no_processing(name, **options)
        else:
            with no_installs():
                model = TransformerBridge.boot_transformers(name, **options)
    if source.config is not None:
        check_tokenizer(model.tokenizer, source.config, tokenizer is not None)
    REVISIONS[model] = source.commit()
    return model.eval()


class _Source(NamedTuple):
    """Where a model's weights are. For an adapter, all but `adapter` are of its base model.

    Attributes:
        config: None for a model such as gelu-2l, whose config only TransformerLens reads.
        adapter: The adapter's peft config, if there is one.
    """

    name: str
    revision: str | None
    config: PretrainedConfig | None
    adapter: Any = None

    def commit(self) -> str | None:
        """Return the commit that was downloaded. Its files lie in a folder of that name."""
        config_file = _cached_file(self.name, "config.json", self.revision)
        return config_file.parent.name if config_file else self.revision


def _load_and_wrap(
    name: str,
    revision: str | None,
    source: _Source,
    tokenizer: GivenTokenizer | None,
    options: dict[str, Any],
) -> Model:
    """Load a model with transformers, since TransformerLens can neither quantize nor adapt it."""
    chosen = choose_tokenizer(tokenizer, [(name, revision), (source.name, source.revision)])
    if "device" in options:
        options["device_map"] = {"": torch.empty(0, device=options.pop("device")).device}
    with _explained(source.name, source.revision, "quantization_config" in options):
        loaded = AutoModelForCausalLM.from_pretrained(
            source.name, attn_implementation="eager", trust_remote_code=False, **options
        )
    label, commit, adapter_hash = source.name, source.commit(), None
    if source.adapter is not None:
        loaded, files_hash = adapters.add_saved_adapter(loaded, name, source.adapter, revision)
        _, adapter_hash = adapters.describe_adapters(loaded)
        label = f"{source.name} + {name}"
        commit = " + ".join(filter(None, [commit, f"adapter {files_hash[:16]}"]))
    model = wrap(loaded, chosen, is_tokenizer_given=tokenizer is not None)
    model.cfg.model_name, REVISIONS[model], ADAPTERS[model] = label, commit, adapter_hash
    return model


def _check_placement(device: str | torch.device | None, device_map: object, hooked: bool) -> None:
    if device_map is not None and (hooked or str(device or "cpu") != "cpu"):
        raise TomlensError("device_map places a bridge by itself. Leave out device and hooked.")
    if isinstance(device_map, str):
        check_choice("device_map", device_map, ("auto", "balanced", "balanced_low_0", "sequential"))
    try:
        torch.empty(0, device=device)
    except (AssertionError, ImportError, RuntimeError) as error:
        raise TomlensError(
            f"Cannot use device {device!r} ({first_line(error)}). Try 'cpu'."
        ) from None


def _check_hooked(name: str, quantization: Quantization | None) -> None:
    if not version("transformer-lens").startswith("3."):
        raise TomlensError(
            "TransformerLens 4 has no HookedTransformer. Leave out hooked=True, or install "
            "tomlens with its extra 'hooked'."
        )
    if name not in OFFICIAL_MODEL_NAMES:
        raise TomlensError(
            f"A HookedTransformer loads only the models that TransformerLens lists, such as "
            f"'gpt2', and {name!r} is not among them. Leave out hooked=True."
        )
    if quantization is not None:
        raise TomlensError("Only a bridge can be quantized. Leave out hooked=True.")


@contextmanager
def _explained(name: str, revision: str | None, is_quantized: bool = False) -> Iterator[None]:
    """Turn the errors of loading a model's weights into one that gives the cause and a remedy."""
    try:
        yield
    except torch.OutOfMemoryError as error:
        raise TomlensError(
            f"Model {name!r} does not fit the GPU. Load it in bfloat16, quantize it, "
            "spread it with device_map='auto', or keep it off the GPU with device='cpu'."
        ) from error
    except (ImportError, OSError, RuntimeError, SafetensorError, ValueError) as error:
        remedy = (
            "Its quantization needs a library, such as bitsandbytes, and hardware that this "
            "supports. Install that, or leave out quantization."
            if is_quantized and not isinstance(error, OSError | SafetensorError)
            else "It must be a causal language model that TransformerLens supports, with "
            "undamaged weights, and with its tokenizer unless you give tokenizer=."
        )
        raise TomlensError(
            f"Cannot load model {name!r}. {_hub_fault(error, revision) or remedy} "
            f"({first_line(error)})"
        ) from error


def default_device() -> str:
    """Return where a model goes unless the user says: a CUDA GPU if there is one, or the CPU."""
    return "cuda" if torch.cuda.is_available() else "cpu"


class Footprint(NamedTuple):
    """The size of a model that is not loaded yet.

    Attributes:
        stored_bytes: The size of its weights on disk.
        is_local: Whether the weights are on this machine already.
    """

    parameters: int
    stored_bytes: int
    is_local: bool


def footprint(name: str) -> Footprint:
    """Return the size of a model, or of an adapter's base, or 0 if its config cannot be read."""
    name, _, config, _ = _find(_official_name(os.path.expanduser(name)), None)
    if config is None:
        return Footprint(0, 0, False)
    try:
        with torch.device("meta"):
            parameters = AutoModelForCausalLM.from_config(config).num_parameters()
    except ValueError:
        raise TomlensError(f"{name!r} is not a causal language model. Choose another.") from None
    weights = ("model.safetensors", "model.safetensors.index.json", "pytorch_model.bin")
    is_local = Path(name).is_dir() or any(_cached_file(name, file) for file in weights)
    return Footprint(parameters, parameters * _stored_dtype(config).itemsize, is_local)


def _stored_dtype(config: PretrainedConfig | None) -> torch.dtype:
    """Return the type that a model was saved in, or float32 if its config names none of ours."""
    named = () if config is None else (config.dtype, config.get_text_config().dtype)
    return next((one for one in named if one in DTYPES.values()), torch.float32)


def _official_name(name: str) -> str:
    """Return the name on huggingface.co for an alias of TransformerLens, such as "gpt2-small"."""
    matches = [official for official, aliases in MODEL_ALIASES.items() if name in aliases]
    if not matches:
        return name
    # A folder of that name wins, but TransformerLens would still take its bare name for the alias.
    return str(Path(name).resolve()) if Path(name).is_dir() else matches[0]


def _cached_file(name: str, file: str, revision: str | None = None) -> Path | None:
    """Return the path of a model's file in the download cache, or None if it is not there."""
    found = None if Path(name).is_dir() else try_to_load_from_cache(name, file, revision=revision)
    return Path(found) if isinstance(found, str) else None


def _find(name: str, revision: str | None) -> _Source:
    """Read the config of a model, or of an adapter and of the base model that this names."""
    if not Path(name, "adapter_config.json").is_file():
        try:
            return _Source(name, revision, _config(name, revision))
        except TomlensError:
            if not _is_adapter_on_hub(name, revision):
                raise
    adapter = adapters.read_adapter_config(name, revision)
    base = _official_name(os.path.expanduser(adapter.base_model_name_or_path or ""))
    try:
        return _Source(base, adapter.revision, _config(base, adapter.revision), adapter)
    except TomlensError as error:
        raise TomlensError(
            f"The adapter {name!r} names {base!r} as its base model. If that has moved, correct "
            "base_model_name_or_path in adapter_config.json, or give load_model the result of "
            f"PeftModel.from_pretrained(base, adapter). {error}"
        ) from error


def _is_adapter_on_hub(name: str, revision: str | None) -> bool:
    try:
        return find_adapter_config_file(name, revision=revision) is not None
    except (OSError, ValueError):
        return False


def _config(name: str, revision: str | None) -> PretrainedConfig | None:
    """Load a model's config, or raise an error that says why it cannot be loaded.

    Returns None for a model such as gelu-2l, whose config only TransformerLens reads.
    """
    try:
        config = AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    except (OSError, ValueError) as error:
        if fault := _hub_fault(error, revision):
            raise TomlensError(f"Cannot load model {name!r}. {fault}") from error
        if _needs_remote_code(error):
            raise TomlensError(
                f"The model {name!r} comes with code of its own, which tomlens does not run. If "
                "you trust it, load it with transformers and trust_remote_code=True, and give the "
                "result to load_model."
            ) from None
        if isinstance(error, ValueError) and name in OFFICIAL_MODEL_NAMES:
            return None
        raise TomlensError(
            f"Unknown model {name!r}. Give the name of a model on huggingface.co, such as 'gpt2', "
            "or a folder written by save_pretrained. A private model needs `hf auth login`. "
            f"({first_line(error)})"
        ) from None
    is_classifier = any(one.endswith("Classification") for one in config.architectures or ())
    if is_classifier or classify_model_config(config) not in ("causal_lm", "multimodal"):
        raise TomlensError(f"{name!r} is not a causal language model. Choose another.")
    return config


def _needs_remote_code(error: Exception) -> bool:
    """Whether transformers refused a model that comes with its own code. Only the text tells."""
    return isinstance(error, ValueError) and "trust_remote_code" in str(error)


def _hub_fault(error: BaseException | None, revision: str | None) -> str | None:
    """Return the cause of an error and its remedy if it lies with huggingface.co, or else None.

    transformers wraps the hub's errors in its own, so the whole chain of causes is searched.
    """
    causes = []
    while error is not None:
        causes.append(error)
        error = error.__cause__ or error.__context__
    if any(isinstance(cause, hub.GatedRepoError) for cause in causes):
        return (
            "It is gated: accept its terms on its page at huggingface.co, and then log in with "
            "`hf auth login` or set HF_TOKEN."
        )
    if any(isinstance(cause, hub.RevisionNotFoundError) for cause in causes):
        return f"It has no revision {revision!r}. Give one of its branches, tags or commits."
    if not any(isinstance(cause, hub.LocalEntryNotFoundError) for cause in causes):
        return None
    if is_offline_mode():
        return "It is not downloaded yet, and offline mode is on. Unset HF_HUB_OFFLINE."
    return (
        "It is not downloaded yet, and huggingface.co cannot be reached, or refused the request. "
        "Check the name, the revision and the connection, or give a folder that holds the model."
    )
