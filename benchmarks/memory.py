"""Peak memory of a sweep above the loaded model's, for n and for 10 n pairs. Linux only.

Each figure comes from a new process, so that none reuses memory that another freed. Resident
memory varies by tens of megabytes with the allocator, so live tensors are counted as well.
"""

import argparse
import ctypes
import gc
import re
import weakref
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from workload import MODELS, SWEEPS, describe_machine, make_pairs

import tomlens


def resident(field: str) -> float:
    return 1024e-6 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


class LiveTensors(TorchDispatchMode):
    """The most bytes that tensors made inside the block hold at one time."""

    def __init__(self, weights: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self.known = {weight.untyped_storage().data_ptr() for weight in weights}
        self.live = self.peak = 0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, torch.Tensor):
                self._count(tensor.untyped_storage())
        return result

    def _count(self, storage: torch.UntypedStorage) -> None:
        if (address := storage.data_ptr()) not in self.known:
            self.known.add(address)
            self.live += storage.nbytes()
            self.peak = max(self.peak, self.live)
            weakref.finalize(storage, self._release, address, storage.nbytes())

    def _release(self, address: int, size: int) -> None:
        self.known.discard(address)
        self.live -= size


def measure(name: str, sweep: str, n: int) -> tuple[float, float, float]:
    """Megabytes: resident at the peak, in live tensors at the peak, and in the result's scores."""
    model, (site, at), pairs = tomlens.load_model(name), SWEEPS[sweep], make_pairs(n)
    patch = tomlens.patch  # imports now, before the baseline
    with torch.no_grad():
        for weight in model.parameters():
            weight.sum()  # weights mapped from disk count only once touched
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)  # or the sweep would hide in what loading freed
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    baseline = resident("VmRSS")
    with LiveTensors(model.original_model.parameters()) as tensors:
        result = patch(model, pairs, site, at=at, engine="fast", progress=False)
    return resident("VmHWM") - baseline, tensors.peak * 1e-6, result.scores.nbytes * 1e-6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--pairs", type=int, default=4)
    args = parser.parse_args()

    sizes = (args.pairs, 10 * args.pairs)
    print(describe_machine(), end="\n\n")
    print(f"Megabytes, for {sizes[0]} → {sizes[1]} pairs\n")
    print("| Model | Sweep | Resident | Live tensors | Scores |")
    print("|---|---|---|---|---|")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in args.models:
            for sweep in SWEEPS:
                few, many = (pool.submit(measure, name, sweep, n).result() for n in sizes)
                cells = [
                    f"{a:.{d}f} → {b:.{d}f}" for a, b, d in zip(few, many, (0, 1, 3), strict=True)
                ]
                print(f"| {name} | {sweep} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
