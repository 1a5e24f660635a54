"""Compare probing six spans with probing one: the model's passes, and then the whole call.

The passes are counted in the tokens that the model computes, and timed. The whole call also
fits a set of probes and word counts for each position, so it grows with their number.
"""

import argparse
from functools import partial
from unittest.mock import patch

from workload import describe_machine, timed

import tomlens
from tomlens.engine.fast import runner
from tomlens.engine.run.experiment import Experiment
from tomlens.methods.probes.features import collect


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--pairs", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    model = tomlens.load_model(args.model, device=args.device, dtype="float32")
    statements = tomlens.stories.statements(tomlens.stories.false_belief(args.pairs))
    layers = list(range(model.cfg.n_layers))

    def read(at: str) -> None:
        collect(Experiment(model, progress=False), statements, "head", at, layers)

    tomlens.activations(model, "The first use of a model checks it.", "head", progress=False)
    print(describe_machine())
    print(f"\n{args.model}, every head, {len(statements)} statements\n")
    print("| at | Passes, tokens | Passes, s | Whole call, s |\n|---|---|---|---|")
    found = {}
    for at in ("last", "witness", "spans"):
        with patch.object(runner, "UneditedRun", wraps=runner.UneditedRun) as runs:
            read(at)
        tokens = sum(len(call.args[1]) for call in runs.call_args_list)
        seconds = min(timed(read, at)[0] for _ in range(args.repeats))
        whole = timed(partial(tomlens.probe, model, statements, "condition", progress=False), at=at)
        found[at] = tokens, seconds, whole[0]
        print(f"| {at} | {' | '.join(f'{round(number, 1)}' for number in found[at])} |", flush=True)
    for one in ("last", "witness"):
        ratios = (f"{a / b:.2f}×" for a, b in zip(found["spans"], found[one], strict=True))
        print(f"| spans over {one} | {' | '.join(ratios)} |")


if __name__ == "__main__":
    main()
