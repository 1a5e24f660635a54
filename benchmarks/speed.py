"""Time tomlens.patch beside its peers, check that their numbers agree, and write the docs' table.

tomlens runs the whole sweep, from text to result. A peer's cells all cost one full pass, so a
sample of them is timed and scaled to the grid. In each round all take their turn.
"""

import argparse
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch
from peers import PEERS, Task, make_task
from transformers import AutoModelForCausalLM
from workload import MODELS, SWEEPS, describe_machine, make_pairs, timed

import tomlens

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
SCREEN = 30
TOLERANCE = 1e-3


@torch.no_grad()
def time_peer(name: str, task: Task, sweep: tomlens.Sweep, n_cells: int) -> tuple[float, float]:
    """Seconds for the whole grid, and the largest difference from the sweep in the sample."""
    grid = sweep.scores.mean("pair").values
    # Half of them the strongest, so that agreement does not rest on cells with no effect.
    strongest = np.argsort(-abs(sweep.raw.values).ravel())
    drawn = np.random.default_rng(0).permutation(strongest[n_cells // 2 :])
    sample = [*strongest[: n_cells // 2], *drawn][:n_cells]
    cells = [divmod(int(cell), grid.shape[1]) for cell in sample]
    caching, run = timed(PEERS[name], task)
    seconds, values = timed(run, cells)
    error = float(np.abs(values - grid.flat[sample]).max())
    if not error < TOLERANCE:
        raise SystemExit(
            f"{name} differs from tomlens by {error:.1e}, on {task.site} at {task.at}."
        )
    return caching + seconds / len(cells) * grid.size, error


def row(
    label: str, cost: Any, ours: list[float], theirs: dict[str, list[float]], check: str
) -> str:
    seconds, cells = median(ours), []
    for times in theirs.values():
        ratios = np.divide(times, ours)
        cells.append(f"{median(ratios):.1f}× ({min(ratios):.1f} to {max(ratios):.1f})")
    share = cost.flops / seconds / cost.rate
    timing = f"{cost.flops / 1e12:.2f} | {seconds:.1f} s | {cost.seconds:.1f} s | {share:.0%}"
    return f"| {label} | {timing} | {' | '.join(cells)} | {check} |"


def rows(name: str, args: argparse.Namespace) -> Iterator[str]:
    model, pairs = tomlens.load_model(name, device=args.device), make_pairs(args.pairs)
    native = None
    if set(args.peers) != {"TransformerLens"}:
        native = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(args.device)
    # No side is timed cold. This is also tomlens's one check of the model.
    warm = tomlens.patch(model, pairs[:1], "head", progress=False)
    for peer in args.peers:
        time_peer(peer, make_task(model, native, pairs[:1], "head", "last"), warm, 1)

    for label in args.sweeps:
        site, at = SWEEPS[label]
        task, options = make_task(model, native, pairs, site, at), {"at": at, "progress": False}
        ours, screening, errors, theirs = [], [], [], {peer: [] for peer in args.peers}
        for _ in range(args.repeats):
            seconds, sweep = timed(tomlens.patch, model, pairs, site, engine="fast", **options)
            ours.append(seconds)
            for peer in args.peers:
                seconds, error = time_peer(peer, task, sweep, args.cells)
                theirs[peer].append(seconds)
                errors.append(error)
            if at == "all":
                seconds, screened = timed(
                    tomlens.patch, model, pairs, site, screen=SCREEN, **options
                )
                screening.append(seconds)
        cost = tomlens.patch_cost(model, pairs, site, **options)
        model_name = name.split("/")[-1]
        yield row(f"{model_name} | {label}", cost, ours, theirs, f"within {max(errors):.0e}")
        if screening:
            cost = tomlens.patch_cost(model, pairs, site, screen=SCREEN, **options)
            found = sum(not screened.estimated.values[cell] for cell in sweep.top(10))
            check = f"{found} of the top 10"
            yield row(f"{model_name} | the same, `screen={SCREEN}`", cost, screening, theirs, check)
    args.rate = cost.rate


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--sweeps", nargs="+", default=list(SWEEPS), choices=list(SWEEPS))
    parser.add_argument("--peers", nargs="+", default=list(PEERS), choices=list(PEERS))
    parser.add_argument("--pairs", type=int, default=8)
    parser.add_argument("--cells", type=int, default=6, help="each peer's sample in a round")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--write", action="store_true", help=f"put the table in {PAGE.name}")
    args = parser.parse_args()
    warnings.filterwarnings("ignore", "The (model|gap)", tomlens.TomlensWarning)

    columns = [
        "Model",
        "Sweep",
        "TFLOP",
        "tomlens",
        "Forecast",
        "Of matmul rate",
        *args.peers,
        "Check",
    ]
    table = [f"| {' | '.join(columns)} |", "|---" * len(columns) + "|"]
    print(*table, sep="\n")
    for line in (line for name in args.models for line in rows(name, args)):
        table.append(line)
        print(line, flush=True)
    peers = describe_machine(*["nnsight"] * ("nnsight" in args.peers))
    method = (
        f"{peers}.\nIts matmul rate was {args.rate / 1e9:.0f} GFLOP/s. {args.pairs} pairs; medians "
        f"and ranges of {args.repeats} rounds, with {args.cells} cells of each peer in each."
    )
    print(method)
    if args.write:
        text = "\n".join(["", method, "", *table, ""])
        marked = r"(?s)(?<=<!-- speed.py -->).*(?=<!-- end -->)"
        PAGE.write_text(re.sub(marked, lambda _: text, PAGE.read_text()))


if __name__ == "__main__":
    main()
