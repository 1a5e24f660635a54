"""`patch_cost`: what a sweep will take, said before it starts."""

import inspect
from collections.abc import Iterable
from typing import Any, NamedTuple, cast

import numpy as np

from tomlens.engine.model.view import Model
from tomlens.engine.run.costs import Counter, matmul_rate
from tomlens.engine.run.options import RunOptions
from tomlens.engine.run.scoring import pair_job
from tomlens.errors import check_options
from tomlens.methods.patching.patch import Design, patch, prepare
from tomlens.stories.pair import Pair

# The share of the matmul rate that each engine reaches on a CPU, and seconds of Python for a cell.
_SHARE, _PER_CELL = {"fast": 0.75, "reference": 0.45}, 5e-5


class Cost(NamedTuple):
    """`flops` is counted. `seconds` and `memory`, in bytes beside the model, are estimates."""

    cells: int
    pairs: int
    engine: str
    flops: float
    # FLOP/s of a plain matrix product on this machine, as measured.
    rate: float
    seconds: float
    memory: float

    def __repr__(self) -> str:
        units = [(3600, "hours"), (60, "minutes"), (1, "seconds")]
        size, unit = next((both for both in units if self.seconds >= 2 * both[0]), units[-1])
        return (
            f"{self.cells:,} cells × {self.pairs:,} pairs on the {self.engine} engine: "
            f"{self.flops / 1e12:.3g} TFLOP at {self.rate / 1e9:.0f} GFLOP/s, about "
            f"{self.seconds / size:.1f} {unit} and {self.memory / 1e9:.2f} GB beside the model"
        )


def patch_cost(model: Model, pairs: Iterable[Pair], site: str, **options: Any) -> Cost:
    """The cost of `patch` with the same arguments, which are checked as it would check them.

    With only="correct" it counts all pairs, and with a checkpoint also those that are done.
    """
    signature = inspect.signature(patch)
    check_options("patch_cost", options, signature.parameters)
    given = {name: options.get(name, one.default) for name, one in signature.parameters.items()}
    design = Design(*(given[name] for name in Design._fields))
    common = {name: given[name] for name in RunOptions.__annotations__} | {"checkpoint": None}
    plan, _ = prepare(model, pairs, site, design, cast(RunOptions, common))
    experiment, screen = plan.replacement.experiment, design.screen
    if plan.replacement.ablation == "mean":
        plan.replacement.ablation = "zero"  # the same passes, with no means to read first
    engine = experiment.runner.name
    is_whole = experiment.metric_name not in ("logit_diff", "first_token")
    counter = Counter(experiment.view, is_whole)
    count = counter.fast if engine == "fast" else counter.reference

    chosen = np.ones(plan.shape, bool)
    if screen is not None and screen < chosen.size:
        # Which cells will be verified is not known yet, so they are spread evenly.
        chosen = np.zeros(plan.shape, bool)
        chosen.flat[((np.arange(screen) + 0.5) * chosen.size / max(screen, 1)).astype(int)] = True
    load = count(pair_job(pair, plan.passes(chosen, n)) for n, pair in enumerate(plan.tokens))
    if screen is not None:
        load = load.then(
            count(map(plan.estimate_job, range(len(plan.kept))), design.gradient_steps)
        )
    rate, cells = matmul_rate(experiment.view), chosen.size * len(plan.kept)
    seconds = (
        load.flops / rate / _SHARE[engine] + _PER_CELL * cells
    ) / experiment.loop.processes.size
    # Scores are held about six times over while a result is put together.
    memory = load.memory + 24 * cells
    return Cost(chosen.size, len(plan.kept), engine, load.flops, rate, seconds, memory)
