"""Time a head sweep on the batched engine beside `transformer_lens.patching`, and compare numbers.

The model is a hybrid that the fast engine cannot serve: Qwen3.5-0.8B's layers at half their width,
with random weights and GPT-2's vocabulary. Every fourth layer has attention, and the rest are
recurrent. tomlens runs the whole sweep. The peer's cells all cost one full pass, so a sample of
them is timed and scaled to the grid.
"""

import argparse
import warnings
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
from peers import make_task, transformer_lens
from transformers import AutoModelForCausalLM, AutoTokenizer, Qwen3_5TextConfig
from workload import describe_machine, make_pairs, timed

import tomlens

TOLERANCE = 1e-4


def make_model(folder: str) -> Any:
    tokenizer = AutoTokenizer.from_pretrained("gpt2")
    config = Qwen3_5TextConfig(
        vocab_size=len(tokenizer),
        hidden_size=512,
        intermediate_size=1792,
        num_hidden_layers=24,
        num_attention_heads=8,
        num_key_value_heads=2,
        head_dim=128,
        linear_num_key_heads=8,
        linear_num_value_heads=8,
        tie_word_embeddings=True,
        eos_token_id=tokenizer.eos_token_id,
    )
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return tomlens.load_model(folder, device="cpu", dtype="float32")


@torch.no_grad()
def time_peer(model: Any, pairs: list[Any], sweep: Any, at: str, n: int) -> tuple[float, float]:
    """Seconds for the whole grid, and the largest difference in the sweep's `n` top cells."""
    cells, scores = sweep.top(n), sweep.scores.mean("pair")
    caching, run = timed(transformer_lens, make_task(model, None, pairs, "head", at))
    seconds, values = timed(run, cells)
    ours = [scores.sel(layer=layer, head=head).item() for layer, head in cells]
    error = float(np.abs(np.subtract(values, ours)).max())
    if not error < TOLERANCE:
        raise SystemExit(f"TransformerLens differs from tomlens by {error:.1e}.")
    return caching + seconds / len(cells) * scores.size, error


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=8)
    parser.add_argument("--cells", type=int, default=3, help="the peer's sample in a round")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--at", default="last", choices=["last", "all"])
    args = parser.parse_args()
    warnings.simplefilter("ignore", tomlens.TomlensWarning)

    with TemporaryDirectory() as folder:
        model, pairs = make_model(folder), make_pairs(args.pairs)
        # No side is timed cold. This is also tomlens's one check of the model.
        first, warm = timed(tomlens.patch, model, pairs[:1], "head", progress=False)
        time_peer(model, pairs[:1], warm, "last", 1)
        rounds = []
        for _ in range(args.repeats):
            ours, sweep = timed(tomlens.patch, model, pairs, "head", at=args.at, progress=False)
            rounds.append((ours, *time_peer(model, pairs, sweep, args.at, args.cells)))
        cost = tomlens.patch_cost(model, pairs, "head", at=args.at)
    ours, theirs, errors = zip(*rounds, strict=True)
    ratios, weights = np.divide(theirs, ours), model.original_model.num_parameters()
    print(
        f"Qwen3.5, {weights / 1e6:.0f}M parameters, heads at={args.at!r}, {sweep.engine} engine: "
        f"{median(ours):.1f} s (forecast {cost.seconds:.1f} s) against {median(theirs):.1f} s, "
        f"{median(ratios):.1f}× ({min(ratios):.1f} to {max(ratios):.1f}).\n"
        f"They agree within {max(errors):.0e}, on effects of up to {abs(sweep.raw).max():.0e}. "
        f"The first call, on one pair and with the checks, took {first:.1f} s.\n"
        f"{describe_machine()}.\n{args.pairs} pairs; medians and ranges of {args.repeats} rounds, "
        f"with {args.cells} cells of the peer in each."
    )


if __name__ == "__main__":
    main()
