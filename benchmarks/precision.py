"""Half precision against float32: the error of a head sweep's effects, and its peak memory.

The error is the root mean square, over pairs and heads, of the difference between the effects in
bfloat16 and in float32. It is given for widened weights and for native products.
With --memory it loads only the bfloat16 model, sweeps it, and gives this process's peak memory.
"""

import argparse
import os
import resource
import warnings

import numpy as np
from workload import describe_machine, make_pairs, timed

import tomlens


def effects(model: object, pairs: list[tomlens.Pair]) -> tuple[np.ndarray, float | None]:
    """Each pair's effect of each head in layers 14 to 29, and the error that the result reports."""
    sweep = tomlens.patch(model, pairs, "head", layers=range(14, 30), progress=False)
    return (sweep.scores - sweep.corrupt).values, sweep.record["rounding_noise"]


def errors(n_pairs: int) -> None:
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    pairs = tomlens.stories.belief_vs_reality(n_pairs, wording="knows")
    exact, _ = effects(tomlens.load_model(name, dtype="float32"), pairs)
    print(f"The effects have an rms of {np.sqrt(np.mean(exact**2)):.2g}.")
    model = tomlens.load_model(name, dtype="bfloat16")
    for way in ("widened", "native"):
        os.environ["TOMLENS_HALF"] = way
        found, reported = effects(model, pairs)
        error = np.sqrt(np.mean((found - exact) ** 2))
        print(f"{way}: rms error {error:.2g}; the result reports up to {reported:.2g}", flush=True)


def memory(name: str, n_pairs: int) -> None:
    model = tomlens.load_model(name, dtype="bfloat16")
    seconds, _ = timed(tomlens.patch, model, make_pairs(n_pairs), "head", progress=False)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    print(
        f"{name}, {n_pairs} pairs: {seconds:.0f} s with the first checks, peak {peak / 1e9:.1f} GB"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=4)
    parser.add_argument("--memory", metavar="MODEL")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", category=tomlens.TomlensWarning)
    print(describe_machine())
    memory(args.memory, args.pairs) if args.memory else errors(args.pairs)
