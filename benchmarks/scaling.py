"""A sweep's time and peak memory above the loaded model's, as pairs or tokens grow. Linux only.

Each figure comes from a new process, so that none reuses memory that another freed. Resident
memory varies by tens of megabytes with the allocator.
"""

import argparse
from concurrent.futures import ProcessPoolExecutor
from itertools import product
from multiprocessing import get_context
from typing import Any

import torch
from workload import MODELS, SWEEPS, describe_machine, make_pairs, timed_with_peak

import tomlens
from tomlens.errors import quietly


def measure(name: str, sweep: str, n: int, long: bool) -> tuple[float, float, Any]:
    """Seconds, megabytes at the peak, and what patch_cost had said."""
    model, (site, at), pairs = (
        tomlens.load_model(name, dtype="float32"),
        SWEEPS[sweep],
        make_pairs(n, long),
    )
    cost = tomlens.patch_cost(model, pairs, site, at=at)  # imports and checks, before the baseline
    with torch.no_grad():
        for weight in model.parameters():
            weight.sum()  # weights mapped from disk count only once touched
    with quietly():
        found = timed_with_peak(
            tomlens.patch, model, pairs, site, at=at, engine="fast", progress=False
        )
    return *found, cost


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--sweeps", nargs="+", default=list(SWEEPS), choices=list(SWEEPS))
    parser.add_argument("--pairs", type=int, nargs="+", default=[4, 40])
    parser.add_argument("--long", action="store_true", help="about 400 tokens in place of 41")
    args = parser.parse_args()

    print(describe_machine(), end="\n\n")
    print("| Model | Sweep | Pairs | TFLOP | Seconds (forecast) | Megabytes (forecast) |")
    print("|---|---|---|---|---|---|")
    with ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as pool:
        for name, sweep, n in product(args.models, args.sweeps, args.pairs):
            seconds, peak, cost = pool.submit(measure, name, sweep, n, args.long).result()
            print(
                f"| {name} | {sweep} | {n} | {cost.flops / 1e12:.2f} | {seconds:.1f} "
                f"({cost.seconds:.1f}) | {peak:.0f} ({cost.memory / 1e6:.0f}) |",
                flush=True,
            )


if __name__ == "__main__":
    main()
