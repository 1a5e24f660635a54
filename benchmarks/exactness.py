"""The largest difference between the fast and the reference engine, on pretrained models.

The pairs differ in length and have answers of several tokens. The reference also runs with only
its batch's shape changed, which shows what rounding alone does to the model.
"""

import argparse

import numpy as np
from workload import MODELS, describe_machine

import tomlens
from tomlens.engine.model.view import ModelView
from tomlens.engine.runners.jobs import Job, Pass
from tomlens.engine.runners.metrics import logit_diff
from tomlens.engine.runners.reference import ReferenceRunner
from tomlens.engine.text.tokens import Encoder

PAIRS = [
    tomlens.Pair(
        f"{name} leaves a key in the {old}. It is moved to the {new}. {name} does not see this. "
        f"{name} looks in the",
        f"{name} leaves a key in the {old}. It is moved to the {new}. {name} sees this. "
        f"{name} looks in the",
        old,
        new,
    )
    for name, old, new in [("Anna", "red box", "rucksack"), ("Ben", "jar", "bag")]
]


def rounding(view: ModelView) -> float:
    encoded = Encoder(view, tomlens.Format()).pairs(PAIRS)
    jobs = [Job(p.clean.item, [Pass(p.clean.item), Pass(p.corrupt.item)]) for p in encoded]
    one, three = (ReferenceRunner(view, n).score(jobs, [logit_diff], int) for n in (1, 3))
    return float(np.abs(np.subtract(one, three)).max())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=[*MODELS, "EleutherAI/pythia-70m"])
    print(describe_machine(), end="\n\n")
    print("| Model | Fast against reference | Reference against itself |\n|---|---|---|")
    for name in parser.parse_args().models:
        model, differences = tomlens.load_model(name, dtype="float32"), []
        for site, at in (("resid", "spans"), ("mlp", "all"), ("head", "last")):
            options = {"at": at, "layers": model.cfg.n_layers // 2, "progress": False}
            fast, slow = (
                tomlens.patch(model, PAIRS, site, engine=engine, **options).scores
                for engine in ("fast", "reference")
            )
            differences.append(abs(fast - slow).max().item())
        print(f"| {name} | {max(differences):.0e} | {rounding(ModelView(model)):.0e} |", flush=True)


if __name__ == "__main__":
    main()
