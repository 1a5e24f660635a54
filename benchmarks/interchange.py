"""Time a layer sweep of two lookback experiments beside one full pass for each layer.

The peer runs all cases as one batch with no gradients, after one pass that caches the
counterfactuals, and unembeds only the last token. Neither side filters the cases.
"""

import argparse
import statistics
from functools import partial
from typing import Any

import numpy as np
import torch
from workload import describe_machine, timed

import tomlens
from tomlens import lookbacks

EXPERIMENTS = {"1": "answer_pointer", "3": "binding_address"}


def links(model: Any, case: tomlens.Case, name: str) -> tuple[list[int], list[int]]:
    """The positions that are written, and those that they are taken from. All cases line up."""
    if name == "answer_pointer":
        return [-1], [-1]
    starts = (case.ranges("original")[f"state_{k}"][0][0] for k in (1, 2))
    first, second = (model.to_tokens(case.original[: start - 1]).shape[1] for start in starts)
    return [first, first + 1, second, second + 1], [second, second + 1, first, first + 1]


@torch.no_grad()
def time_peer(model: Any, result: Any, name: str, sample: int) -> tuple[float, bool]:
    """Seconds for all layers, from a sample of them, and whether the top tokens agree."""
    cases, depth = result.cases, model.cfg.n_layers
    original, other = (
        model.to_tokens([getattr(c, s) for c in cases]) for s in ("original", "counterfactual")
    )
    names, (to, of) = (
        [f"blocks.{n}.hook_resid_post" for n in range(depth)],
        links(model, cases[0], name),
    )
    caching, (_, cache) = timed(
        model.run_with_cache, other, names_filter=names, stop_at_layer=depth
    )

    def top_words(layer: int) -> list[str]:
        def write(resid: torch.Tensor, hook: Any) -> torch.Tensor:
            resid[:, to] = cache[names[layer]][:, of]
            return resid

        resid = model.run_with_hooks(
            original, fwd_hooks=[(names[layer], write)], stop_at_layer=depth
        )
        tokens = model.unembed(model.ln_final(resid[:, -1:])).argmax(-1)
        return [word.strip().lower() for word in model.to_string(tokens)]

    layers = np.linspace(0, depth - 1, sample).astype(int)
    seconds, words = timed(lambda: [top_words(layer) for layer in layers])
    return caching + seconds / sample * depth, words == result.words[:, layers].values.T.tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--cases", type=int, default=8)
    parser.add_argument("--layers", type=int, default=4, help="the peer's sample")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()

    model = tomlens.load_model(args.model, device=args.device, dtype="float32")
    # With no instruction, which only tomlens would share between prompts.
    options = {"instruction": "", "only": None, "engine": "fast", "progress": False}
    warm = lookbacks.run(model, "answer_pointer", args.cases, **options)
    time_peer(model, warm, "answer_pointer", 1)
    length = model.to_tokens(warm.cases[0].original).shape[1]
    print(f"{describe_machine()}\n{args.model}: {args.cases} cases of {length} tokens\n")
    print(
        "| Experiment | tomlens | Peer | Ratio (range) | Same top tokens |\n|---|---|---|---|---|"
    )
    for number, name in EXPERIMENTS.items():
        runs = []
        for _ in range(args.repeats):
            ours, result = timed(partial(lookbacks.run, model, name, args.cases, **options))
            theirs, agrees = time_peer(model, result, name, args.layers)
            runs.append((ours, theirs, theirs / ours, agrees))
        ours, theirs, ratio, _ = map(statistics.median, zip(*runs, strict=True))
        _, _, ratios, agreed = zip(*runs, strict=True)
        print(
            f"| {number}, `{name}` | {ours:.1f} s | {theirs:.0f} s | {ratio:.1f}× "
            f"({min(ratios):.1f} to {max(ratios):.1f}) | {'yes' if all(agreed) else 'NO'} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
