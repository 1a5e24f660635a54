"""Peak resident memory of a sweep above the loaded model's, for n and for 10 n pairs. Linux only.

Each figure comes from a new process, so that none reuses memory that another freed.
"""

import argparse
import ctypes
import gc
import re
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import torch
from workload import MODELS, SWEEPS, describe_machine, make_pairs

import tomlens


def resident(field: str) -> float:
    return 1024e-6 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])


def measure(name: str, sweep: str, n: int) -> tuple[float, float]:
    """Megabytes at the peak, and in the result's scores."""
    model, (site, at), pairs = tomlens.load_model(name), SWEEPS[sweep], make_pairs(n)
    patch = tomlens.patch  # imports now, before the baseline
    with torch.no_grad():
        for weight in model.parameters():
            weight.sum()  # weights mapped from disk count only once touched
    gc.collect()
    ctypes.CDLL("libc.so.6").malloc_trim(0)  # or the sweep would hide in what loading freed
    Path("/proc/self/clear_refs").write_text("5")  # resets this process's peak
    baseline = resident("VmRSS")
    result = patch(model, pairs, site, at=at, engine="fast", progress=False)
    return resident("VmHWM") - baseline, result.scores.nbytes * 1e-6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--pairs", type=int, default=4)
    args = parser.parse_args()

    sizes = (args.pairs, 10 * args.pairs)
    print(describe_machine(), end="\n\n")
    print(f"| Model | Sweep | {sizes[0]} pairs | {sizes[1]} pairs | Scores of {sizes[1]} |")
    print("|---|---|---|---|---|")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in args.models:
            for sweep in SWEEPS:
                few, many = (pool.submit(measure, name, sweep, n).result() for n in sizes)
                cells = (f"{few[0]:.0f} MB", f"{many[0]:.0f} MB", f"{many[1]:.2f} MB")
                print(f"| {name} | {sweep} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
