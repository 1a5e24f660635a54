"""Time `select` beside SciPy's vectorised tests, and `localize` on n and on 10 n stimuli."""

import argparse
import tracemalloc
import warnings
from functools import partial

import numpy as np
from scipy import stats
from workload import MODELS, compare, describe_machine, timed

import tomlens
from tomlens import localizers


def with_scipy(target: np.ndarray, control: np.ndarray, paired: bool, dtype: type) -> np.ndarray:
    """The test alone, with no correction and no ranking."""
    x, y = (np.abs(side, dtype=dtype) for side in (target, control))
    return (stats.ttest_rel(x, y) if paired else stats.ttest_ind(x, y, equal_var=False)).statistic


def selection(repeats: int) -> None:
    values = np.random.default_rng(0).standard_normal((1400, 32, 4096), np.float32)
    print("| Test | tomlens | SciPy | Ratio (range) | Largest difference in t |")
    print("|---|---|---|---|---|")
    for name, cut, ids in (("Welch", 600, None), ("Paired", 700, (range(700), range(700)))):
        sides = values[:cut], values[cut:]
        ours = partial(localizers.select, *sides, ids=ids)
        peers = [partial(with_scipy, *sides, bool(ids), dtype) for dtype in (float, np.float32)]
        difference = np.abs(ours().t.values - peers[0]()).max()
        print(f"| {name} | {compare(ours, peers, repeats)} | {difference:.0e} |", flush=True)


def scaling(n: int, device: str) -> None:
    model = tomlens.load_model(MODELS[0], device=device, dtype="float32")
    run = partial(localizers.localize, model, localizers="GB simple", progress=False)
    run(n=4)
    print(f"\n| Stimuli in {MODELS[0]} | Time | Peak memory outside the model |\n|---|---|---|")
    for size in (n, 10 * n):
        seconds = timed(run, n=size)[0]
        tracemalloc.start()
        run(n=size)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(f"| {2 * size} | {seconds:.1f} s | {peak / 1e6:.1f} MB |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["selection", "scaling"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--n", type=int, default=64)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    warnings.simplefilter("ignore", tomlens.TomlensWarning)
    print(describe_machine(), end="\n\n")
    if args.only != "scaling":
        selection(args.repeats)
    if args.only != "selection":
        scaling(args.n, args.device)


if __name__ == "__main__":
    main()
