"""The models, sweeps and pairs that the benchmarks share."""

import ctypes
import gc
import platform
import re
import statistics
from collections.abc import Callable
from importlib.metadata import version
from pathlib import Path
from time import perf_counter
from typing import Any

import torch

import tomlens

MODELS = ("gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct")
SWEEPS = {
    "heads, last token": ("head", "last"),
    "residual, layer × token": ("resid", "each"),
    "heads, all positions": ("head", "all"),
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


def describe_machine(*more: str) -> str:
    info = Path("/proc/cpuinfo")
    found = re.search(r"model name\s*: (.*)", info.read_text() if info.exists() else "")
    names = "torch", "transformer-lens", "transformers", *more
    packages = ", ".join(f"{name} {version(name)}" for name in names)
    return (
        f"{found[1] if found else platform.processor()}, {torch.get_num_threads()} threads, "
        f"{torch.backends.cpu.get_cpu_capability()}; float32; {packages}"
    )


def timed(function: Callable[..., Any], *arguments: Any, **options: Any) -> tuple[float, Any]:
    start = perf_counter()
    result = function(*arguments, **options)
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
