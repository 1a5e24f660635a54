"""Time the scoring of all edges beside the same estimate written with TransformerLens's hooks.

The peer gives each head its own input, as TransformerLens offers, and takes the gradients there. It
runs the pairs in batches, with frozen weights, unembeds two tokens at the last position only, and
multiplies by the senders' changes once for all steps. Its fastest batch size is used.
"""

import argparse
import warnings
from functools import partial
from typing import Any

import numpy as np
import torch
from workload import compare, describe_machine, make_pairs, timed_with_peak

import tomlens

STEPS = 5


def peer_batch(model: Any, pairs: list[tomlens.Pair]) -> torch.Tensor:
    """The scores summed over the pairs, in the order of tomlens's edges."""
    layers, heads = range(model.cfg.n_layers), model.cfg.n_heads
    written = ["blocks.0.hook_resid_pre"]
    written += [f"blocks.{n}.{at}" for n in layers for at in ("attn.hook_result", "hook_mlp_out")]
    inputs = ("hook_q_input", "hook_k_input", "hook_v_input", "hook_mlp_in")
    read = [f"blocks.{n}.{at}" for n in layers for at in inputs]
    run = partial(model.run_with_hooks, stop_at_layer=len(layers))

    def by_node(values: torch.Tensor) -> torch.Tensor:
        return values if values.ndim == 4 else values[:, :, None]

    @torch.no_grad()
    def outputs(tokens: torch.Tensor) -> torch.Tensor:
        kept = []
        run(tokens, fwd_hooks=[(name, lambda x, hook: kept.append(by_node(x))) for name in written])
        return torch.cat(kept, dim=2)

    clean, corrupt = (model.to_tokens([getattr(p, s) for p in pairs]) for s in ("clean", "corrupt"))
    changes = outputs(clean)
    embedding = changes[:, :, 0].clone()
    changes -= outputs(corrupt)
    words = [[model.to_single_token(f" {word}") for word in (p.answer, p.foil)] for p in pairs]
    directions = model.W_U.T[torch.tensor(words)].diff(dim=1)[:, 0].neg().detach()

    totals: list[Any] = [0] * (len(read) + 1)
    for step in range(STEPS):
        between = (embedding - (step + 0.5) / STEPS * changes[:, :, 0]).requires_grad_()
        taps: list[torch.Tensor] = []

        def tap(x: torch.Tensor, hook: Any, taps: list[torch.Tensor] = taps) -> torch.Tensor:
            taps.append(x.view_as(x))
            return taps[-1]

        hooks = [(written[0], lambda x, hook, new=between: new), *((name, tap) for name in read)]
        final = run(clean, fwd_hooks=hooks)
        score = (model.ln_final(final[:, -1:])[:, 0] * directions).sum() / STEPS
        found = torch.autograd.grad(score, [*taps, final])
        totals = [total + by_node(one) for total, one in zip(totals, found, strict=True)]

    reaches = [1 + n * (heads + 1) + heads * (at == inputs[-1]) for n in layers for at in inputs]
    return torch.cat(
        [
            torch.einsum("bprd,bpsd->rs", total, changes[:, :, :reach]).flatten()
            for total, reach in zip(totals, [*reaches, None], strict=True)
        ]
    )


def peer(model: Any, pairs: list[tomlens.Pair], batch: int) -> np.ndarray:
    starts = range(0, len(pairs), batch)
    return sum(peer_batch(model, pairs[start : start + batch]) for start in starts).numpy()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--pairs", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args()
    print(describe_machine())
    warnings.simplefilter("ignore", tomlens.TomlensWarning)  # GPT-2 fails these stories
    model, hooked, pairs = *map(tomlens.load_model, ["gpt2"] * 2), make_pairs(arguments.pairs)
    hooked.original_model.requires_grad_(False)
    for option in ("attn_result", "split_qkv_input", "hook_mlp_in"):
        getattr(hooked, f"set_use_{option}")(True)

    def ours(pairs: list[tomlens.Pair]) -> Any:
        return tomlens.find_circuit(model, pairs, at="all", verify=0, progress=False)

    theirs = peer(hooked, pairs[:2], 2)
    distance = abs(ours(pairs[:2]).data["scores"].values.sum(0) - theirs).max()
    print(f"The scores differ by at most {distance:.1e}, and reach {abs(theirs).max():.2f}.")
    peers = {batch: partial(peer, hooked, pairs, batch) for batch in (2, 4, 8)}
    measured = {batch: timed_with_peak(run) for batch, run in peers.items()}
    for batch, (seconds, peak) in measured.items():
        print(f"The peer in batches of {batch}: {seconds:.1f} s, and {peak:.0f} MB at its peak")
    best = peers[min(measured, key=measured.__getitem__)]
    print("tomlens | peer | ratio:", compare(partial(ours, pairs), [best], arguments.repeats))
    for count in (len(pairs), 10 * len(pairs)):
        peak, stored = timed_with_peak(ours, make_pairs(count))[1], 4e-6 * count * len(theirs)
        print(f"tomlens on {count} pairs: {peak:.0f} MB at its peak, {stored:.0f} MB of it scores")


if __name__ == "__main__":
    main()
