"""The models, sweeps and pairs that the benchmarks share."""

import ctypes
import gc
import platform
import re
import statistics
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoModelForCausalLM, LlamaConfig, PreTrainedTokenizerFast

import tomlens
from tomlens.engine.model.building import END, START, make_vocabulary

MODELS = ("gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
SWEEPS = {
    "heads, last token": ("head", "last"),
    "residual, layer × token": ("resid", "each"),
    "heads, all positions": ("head", "all"),
}
_SIZES = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
    "vocab_size",
)
# The sizes of Llama-3.2-1B, Llama-3-8B and Qwen2.5-32B. All three are built as a Llama.
SHAPES = {
    "1B": dict(zip(_SIZES, (16, 2048, 8192, 32, 8, 64, 128256), strict=True)),
    "8B": dict(zip(_SIZES, (32, 4096, 14336, 32, 8, 128, 128256), strict=True)),
    "32B": dict(zip(_SIZES, (64, 5120, 27648, 40, 8, 128, 152064), strict=True)),
}
_START = "{name1} puts the {thing} in the {place1} on the shelf, and then, after a while, {name1}"
_END = "the room. {name2} moves the {thing} to the {place2}. {name1} thinks the {thing} is in the"


def make_pairs(n: int, long: bool = False) -> list[tomlens.Pair]:
    """41 tokens with BOS, or if `long` about 400. The first half is the same on both sides."""
    filler = "{name2} hums a tune and looks at the wall. " * 18 * long
    texts = (f"{filler}{_START} {act} {_END}" for act in ("walks out of", "sits down in"))
    clean, corrupt = (text.replace("the room. ", f"the room. {filler}") for text in texts)
    template = tomlens.Pair(clean, corrupt, "{place1}", "{place2}")
    words = {
        "name": ["Anna", "Ben", "Alice", "David", "Emily", "Frank", "Jane", "Henry"],
        "thing": ["key", "coin", "ring", "ball"],
        "place": ["box", "bag", "basket", "jar"],
    }
    return tomlens.stories.from_template(template, words, n)


def random_model(
    sizes: dict[str, int], device: str, dtype: torch.dtype, stored: torch.dtype | None = None
) -> Any:
    """A Llama with random weights, made on its device, and a token for each word of the pairs.

    The weights are drawn in the type `stored`, so that a float32 twin can have the same ones.
    """
    texts = " ".join(pair.clean + " " + pair.corrupt for pair in make_pairs(64, long=True))
    vocabulary = make_vocabulary(re.findall(r"\w+", texts))
    core = Tokenizer(models.BPE(vocabulary, [], ignore_merges=True))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, bos_token=START, eos_token=END, pad_token=END
    )
    config = LlamaConfig(**sizes, bos_token_id=0, eos_token_id=1)
    config.architectures = ["LlamaForCausalLM"]
    torch.manual_seed(0)
    with torch.device(device):
        native = AutoModelForCausalLM.from_config(
            config, dtype=stored or dtype, attn_implementation="eager"
        )
    for weight in native.parameters():
        weight.data = weight.data.to(dtype)
    with TemporaryDirectory() as folder:
        config.save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        options = {"hf_model": native, "device": device, "dtype": dtype}
        return TransformerBridge.boot_transformers(folder, **options).eval()


def describe_machine(*more: str, dtype: str = "float32") -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    names = "torch", "transformer-lens", "transformers", *more
    packages = ", ".join(f"{name} {version(name)}" for name in names)
    return (
        f"{found[1] if found else platform.processor()}, {torch.get_num_threads()} threads, "
        f"{torch.backends.cpu.get_cpu_capability()}; {dtype}; {packages}"
    )


def timed(function: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[float, Any]:
    """Seconds and result. A GPU works behind Python, so it is waited for at both ends."""
    wait = torch.cuda.synchronize if torch.cuda.is_initialized() else lambda: None
    wait()
    start = perf_counter()
    result = function(*arguments, **options)
    wait()
    return perf_counter() - start, result


def timed_with_peak(
    function: Callable[..., Any], *arguments: Any, **options: Any
) -> tuple[float, float]:
    """Seconds, and megabytes at the peak above what the process held before. Linux only."""
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)  # or the call would hide in what was freed before
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    baseline = resident("VmRSS")
    return timed(function, *arguments, **options)[0], resident("VmHWM") - baseline


def take_peak(device: str) -> float:
    """Gigabytes in use at the peak since the last call, weights included. On a CPU, Linux only."""
    if device.startswith("cuda"):
        peak = torch.cuda.max_memory_allocated(device) / 1e9
        torch.cuda.reset_peak_memory_stats(device)
        return peak
    if not (reset := Path("/proc/self/clear_refs")).exists():
        return float("nan")
    peak = resident("VmHWM") / 1e3
    reset.write_text("5")
    return peak


def resident(field: str) -> float:
    return 1024e-6 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def compare(ours: Callable[[], Any], peers: list[Callable[[], Any]], repeats: int) -> str:
    """Against the fastest of the peer's settings."""
    peer = min(peers, key=lambda run: timed(run)[0]) if len(peers) > 1 else peers[0]
    runs = [(timed(ours)[0], timed(peer)[0]) for _ in range(repeats)]
    ratios = [theirs / mine for mine, theirs in runs]
    mine, theirs = map(statistics.median, zip(*runs, strict=True))
    return (
        f"{mine:.2f} s | {theirs:.1f} s | {statistics.median(ratios):.1f}× "
        f"({min(ratios):.1f} to {max(ratios):.1f})"
    )
