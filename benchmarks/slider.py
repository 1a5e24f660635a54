"""Time a move of the explorer's slider, beside the same calls with nothing kept between moves."""

import argparse
from statistics import median
from time import perf_counter

from workload import describe_machine, make_pairs

import tomlens
from tomlens.engine.fast import prefix_cache as stems
from tomlens.explorer.worker import the_worker


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--pairs", type=int, default=8)
    args = parser.parse_args()

    explorer, shown = tomlens.explore(tomlens.load_model(args.model), make_pairs(args.pairs)), {}
    explorer.observe(
        lambda change: shown.update({change.name: perf_counter()}), ["_scores", "_replies"]
    )
    explorer._action, explorer._heads = "steer", [[8, 6], [9, 9], [10, 0]]
    the_worker().wait()
    print(describe_machine())
    for name, room in {"kept": stems.MOST_BYTES, "not kept": -1}.items():
        stems.MOST_BYTES, times = room, []
        explorer._session.stems.clear()
        for strength in range(2, 9):
            start, explorer._strength = perf_counter(), float(strength)
            the_worker().wait()
            times.append((shown["_scores"] - start, shown["_replies"] - start))
        scores, reply = map(median, zip(*times[1:], strict=True))
        print(f"Unedited pass {name}: probabilities in {scores:.2f} s, the reply in {reply:.2f} s")


if __name__ == "__main__":
    main()
