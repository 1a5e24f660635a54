"""Finds a model's false-belief circuit, and tests it on held-out stories, wordings and controls.

    python benchmarks/belief_circuit.py allenai/OLMo-2-0425-1B-Instruct --pairs 16 --out olmo

It prints the time of the search and of the held-out test, and saves each result under --out. After
an interrupt, the same command goes on from the work that was done.
"""

import argparse
from pathlib import Path
from time import perf_counter

import tomlens
from tomlens.stories import control, false_belief


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--pairs", type=int, default=16, help="to search on, and as many to test")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--size", type=int, help="also test so many edges on other stories")
    arguments = parser.parse_args()
    model, out, n = tomlens.load_model(arguments.model), arguments.out, arguments.pairs

    def run(name: str, method: object, *given: object, **options: object) -> object:
        start = perf_counter()
        result = method(model, *given, checkpoint=out / "checkpoints" / name, **options)
        print(f"\n{name}: {perf_counter() - start:.0f} s\n{result!r}", flush=True)
        result.save(out / f"{name}.tomlens")
        return result

    pairs = false_belief(2 * n, seed=3, wording="kitchen", order="plain")
    train, test = pairs[:n], pairs[n:]
    circuit = run("circuit", tomlens.find_circuit, train, control=control(train, "non_mental"))
    run("held out", tomlens.evaluate_circuit, circuit.top(200), test)
    if not arguments.size:
        return

    few = test[:8]
    others = {name: control(few, name) for name in ("bystander", "non_mental")}
    for wording in ("sees", "knows"):
        others[f"wording {wording}"] = false_belief(8, seed=4, wording=wording, order="plain")
    quick = {"n_random": 1, "area": False}
    edges = circuit.top(arguments.size)
    for name, stories in {"same wording": few, **others}.items():
        run(name, tomlens.evaluate_circuit, edges, stories, sizes=[len(edges)], **quick)
    if not circuit.why_uncontrolled and (specific := circuit.top(200, specific=True)):
        for name, stories in {"same wording": few, **others}.items():
            sizes = [len(specific)]
            run(
                f"specific, {name}",
                tomlens.evaluate_circuit,
                specific,
                stories,
                sizes=sizes,
                **quick,
            )


if __name__ == "__main__":
    main()
