"""Time tomlens.patch beside transformer_lens.patching, and check that their numbers agree.

tomlens runs the whole sweep, from text to result. The peer runs all pairs as one batch with no
gradients. Its cells all cost one full pass, so a sample of them is timed and scaled to the grid.
"""

import argparse
import statistics
from contextlib import redirect_stderr
from io import StringIO
from typing import Any

import numpy as np
import pandas as pd
import torch
from transformer_lens import patching, utilities
from workload import MODELS, SWEEPS, describe_machine, make_pairs, timed

import tomlens

PEERS = {
    ("head", "last"): ("z", patching.layer_pos_head_vector_patch_setter),
    ("resid", "each"): ("resid_pre", patching.layer_pos_patch_setter),
    ("head", "all"): ("z", patching.layer_head_vector_patch_setter),
}


@torch.no_grad()
def time_peer(model: Any, sweep: tomlens.Sweep, n_cells: int) -> tuple[float, float]:
    """Seconds for the whole grid, and the largest difference from the sweep in the sample."""
    pairs, arguments = sweep.pairs, sweep.record["arguments"]
    name, setter = PEERS[arguments["site"], arguments["at"]]
    clean, corrupt = (model.to_tokens([getattr(p, s) for p in pairs]) for s in ("clean", "corrupt"))
    tokens = [[model.to_single_token(f" {word}") for word in (p.answer, p.foil)] for p in pairs]
    options = torch.tensor(tokens, device=clean.device)

    def metric(logits: torch.Tensor) -> torch.Tensor:
        picked = logits[:, -1].gather(1, options)
        return (picked[:, 0] - picked[:, 1]).mean()

    grid = sweep.scores.mean("pair").values
    sample = np.random.default_rng(0).choice(grid.size, min(n_cells, grid.size), replace=False)
    layers, columns = np.unravel_index(sample, grid.shape)
    position = {"pos": clean.shape[1] - 1} if arguments["at"] == "last" else {}
    index = pd.DataFrame({"layer": layers, **position, "column": columns})

    names = [utilities.get_act_name(name, layer) for layer in range(model.cfg.n_layers)]
    caching, (_, cache) = timed(model.run_with_cache, clean, names_filter=names)
    with redirect_stderr(StringIO()):
        run = patching.generic_activation_patch
        seconds, values = timed(run, model, corrupt, cache, metric, setter, name, index_df=index)
    error = np.abs(values.cpu().numpy() - grid[layers, columns]).max()
    return caching + seconds / len(sample) * grid.size, float(error)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--pairs", type=int, default=4)
    parser.add_argument("--cells", type=int, default=24, help="the peer's sample")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    pairs = make_pairs(args.pairs)
    print(describe_machine())
    print(f"{args.pairs} pairs; the peer is timed on {args.cells} cells; medians of {args.repeats}")
    for name in args.models:
        model = tomlens.load_model(name, device=args.device)
        clean, corrupt = model.to_tokens([pairs[0].clean, pairs[0].corrupt])
        first = int((clean != corrupt).nonzero()[0])
        print(f"\n{name}: {len(clean)} tokens, first difference at {first}\n")
        # Neither side is timed cold. This is also tomlens's one check of the model.
        time_peer(model, tomlens.patch(model, pairs, "head", progress=False), 2)

        print("| Sweep | Cells | tomlens | Peer | Ratio (range) | Largest difference |")
        print("|---|---|---|---|---|---|")
        for label, (site, at) in SWEEPS.items():
            runs = []
            for _ in range(args.repeats):
                options = {"at": at, "engine": "fast", "progress": False}
                ours, sweep = timed(tomlens.patch, model, pairs, site, **options)
                theirs, error = time_peer(model, sweep, args.cells)
                runs.append((ours, theirs, theirs / ours, error))
            ours, theirs, ratio, _ = map(statistics.median, zip(*runs, strict=True))
            _, _, ratios, errors = zip(*runs, strict=True)
            print(
                f"| {label} | {sweep.effect.size} | {ours:.2f} s | {theirs:.0f} s | {ratio:.1f}× "
                f"({min(ratios):.1f} to {max(ratios):.1f}) | {max(errors):.0e} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
