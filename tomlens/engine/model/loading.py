"""Loads models by name or from a folder, and tells beforehand how large one is.

`load_model` is the public `tomlens.load_model`. By default it returns a *bridge*: TransformerLens's
TransformerBridge, which wraps a Hugging Face model and adds hooks. The weights stay "unprocessed",
that is, TransformerLens neither centres them nor folds the norms into them. The command line calls
`footprint` before it loads a model, to check the name and the memory needed.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.metadata import version
from os import PathLike
from pathlib import Path
from threading import RLock
from typing import Any, NamedTuple

import torch
from huggingface_hub import errors as hub
from huggingface_hub import is_offline_mode, try_to_load_from_cache
from safetensors import SafetensorError
from transformer_lens.model_bridge import TransformerBridge
from transformer_lens.supported_models import MODEL_ALIASES, OFFICIAL_MODEL_NAMES
from transformers import AutoConfig, AutoModelForCausalLM, AutoProcessor, PretrainedConfig

from tomlens.engine.model.description import REVISIONS
from tomlens.engine.model.view import Model
from tomlens.errors import TomlensError, check_choice

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
# Held while `_no_installs` has replaced a method of transformers, which all threads share.
_LOADING = RLock()


def load_model(
    name: str | PathLike[str],
    *,
    device: str | torch.device | None = None,
    dtype: str | torch.dtype | None = None,
    revision: str | None = None,
    hooked: bool = False,
    device_map: str | Mapping[str, str | int] | None = None,
) -> Model:
    """Load a model from huggingface.co or from a folder, with its weights unprocessed.

    Args:
        name: A name on huggingface.co, one of TransformerLens's aliases, or a folder that
            `save_pretrained` wrote.
        device: Where the model runs, such as "cpu". By default that is a CUDA GPU if there is
            one, and otherwise the CPU.
        dtype: "float32", "bfloat16" or "float16", or the same as a torch dtype. By default it
            is the type that the model was saved in, and float32 for a HookedTransformer.
        revision: A branch, tag or commit of the model on huggingface.co.
        hooked: Load a HookedTransformer, which needs TransformerLens 3.9.
        device_map: In place of `device`: "auto" spreads the layers over all GPUs, as accelerate
            does, and a dict says where each goes.

    Returns:
        A TransformerBridge or, with `hooked=True`, a HookedTransformer, in evaluation mode.

    Examples:
        >>> model = tomlens.load_model("gpt2")
        >>> logits = model("Anna thinks the key is in the")
    """
    name = _official_name(os.path.expanduser(name))
    if dtype is not None:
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
    if device_map is not None and (hooked or str(device or "cpu") != "cpu"):
        raise TomlensError("device_map places a bridge by itself. Leave out device and hooked.")
    if isinstance(device_map, str):
        check_choice("device_map", device_map, ("auto", "balanced", "balanced_low_0", "sequential"))
    device = default_device() if device is None else device
    try:
        torch.empty(0, device=device)
    except (AssertionError, ImportError, RuntimeError) as error:
        raise TomlensError(
            f"Cannot use device {device!r} ({_first_line(error)}). Try 'cpu'."
        ) from None
    config = _config(name, revision)
    dtype = dtype or (torch.float32 if hooked else _stored_dtype(config))

    options: dict[str, Any] = {"dtype": dtype} | ({"revision": revision} if revision else {})
    options |= {"device": device} if device_map is None else {"device_map": device_map}
    try:
        if hooked:
            from transformer_lens import HookedTransformer

            model = HookedTransformer.from_pretrained_no_processing(name, **options)
        else:
            with _no_installs():
                model = TransformerBridge.boot_transformers(name, **options)
    except (ImportError, OSError, RuntimeError, SafetensorError, ValueError) as error:
        if isinstance(error, torch.OutOfMemoryError):
            raise TomlensError(
                f"Model {name!r} does not fit the GPU. Load it in bfloat16, spread it with "
                "device_map='auto', or keep it off the GPU with device='cpu'."
            ) from error
        remedy = _hub_fault(error, revision) or (
            "It must be a causal language model that TransformerLens supports, with its tokenizer "
            "and undamaged weights."
        )
        raise TomlensError(
            f"Cannot load model {name!r}. {remedy} ({_first_line(error)})"
        ) from error
    config_file = _cached_file(name, "config.json", revision)
    # A downloaded file lies in a folder that is named for its commit.
    REVISIONS[model] = config_file.parent.name if config_file else revision
    return model.eval()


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
    """Return a model's size from its config alone, or 0 if only TransformerLens reads that."""
    name = _official_name(os.path.expanduser(name))
    if (config := _config(name, None)) is None:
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


def _config(name: str, revision: str | None) -> PretrainedConfig | None:
    """Load a model's config, or raise an error that says why it cannot be loaded.

    Returns None for a model such as gelu-2l, whose config only TransformerLens reads.
    """
    try:
        return AutoConfig.from_pretrained(name, revision=revision, trust_remote_code=False)
    except (OSError, ValueError) as error:
        if fault := _hub_fault(error, revision):
            raise TomlensError(f"Cannot load model {name!r}. {fault}") from error
        if _needs_remote_code(error):
            raise TomlensError(
                f"The model {name!r} comes with code of its own, which tomlens does not run. If "
                "you trust it, give trust_remote_code=True to TransformerBridge.boot_transformers."
            ) from None
        if isinstance(error, ValueError) and name in OFFICIAL_MODEL_NAMES:
            return None
        if Path(name, "adapter_config.json").is_file():
            raise TomlensError(
                f"{name!r} holds an adapter, not a model. Merge it into its model with peft's "
                "merge_and_unload(), and save that with save_pretrained."
            ) from None
        raise TomlensError(
            f"Unknown model {name!r}. Give the name of a model on huggingface.co, such as 'gpt2', "
            "or a folder written by save_pretrained. A private model needs `hf auth login`. "
            f"({_first_line(error)})"
        ) from None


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


@contextmanager
def _no_installs() -> Iterator[None]:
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


def _first_line(error: BaseException) -> str:
    return str(error).strip().split("\n")[0][:300]
