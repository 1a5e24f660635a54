"""One edge, patched with TransformerLens's hooks alone, to judge tomlens by."""

import torch

from tests.by_hand import NAMES
from tomlens.results.graph import read_node


def run(model, tokens, hooks, site=None, layer=0):
    """The last logits or, given a site, its values. `hooks` maps (site, layer) to a function."""
    kept, hooks = [], list(hooks.items())
    if site:
        hooks.append(((site, layer), lambda value: kept.append(value) or value))
    named = [(f"blocks.{n}.{NAMES[s]}", lambda v, hook, f=f: f(v)) for (s, n), f in hooks]
    logits = model.run_with_hooks(tokens, fwd_hooks=named)
    return kept[0] if site else logits[0, -1]


def site_of(sender):
    if sender == "embed":
        return "resid", 0, None
    layer, head = read_node(sender)
    return "mlp" if head is None else "head", layer, head


@torch.no_grad()
def change(model, clean, corrupt, sender, links, start=0.0):
    """How the stream changes as a sender alone goes from clean (0) to corrupt (1) at linked tokens.

    The other heads of its layer stand at `start`.
    """
    site, layer, head = site_of(sender)
    own, other = (run(model, tokens, {}, site, layer) for tokens in (clean, corrupt))
    step, (here, there) = torch.zeros_like(own), map(list, zip(*links, strict=True))
    step[:, here] = other[:, there] - own[:, here]
    if head is None:
        return step

    def written(share):
        z = own + start * step
        z[:, :, head] = (own + share * step)[:, :, head]
        return run(model, clean, {("head", layer): lambda _: z}, "attn", layer)

    return written(1.0) - written(0.0)


def logits(model, tokens, receiver, into, added, hooks):
    """The logits when one receiver alone reads the stream with something added."""
    if receiver == "logits":
        return run(model, tokens, hooks | {("resid_post", model.cfg.n_layers - 1): added.add})
    layer, head = read_node(receiver)
    before = hooks.get(("resid", layer), lambda value: value)
    moved = hooks | {("resid", layer): lambda value: before(value) + added}
    if head is None:
        moved = moved if model.cfg.parallel_attn_mlp else hooks | {("attn", layer): added.add}
        output = run(model, tokens, moved, "mlp", layer)
        return run(model, tokens, hooks | {("mlp", layer): lambda _: output})

    def taking(new, heads):
        def hook(value):
            value = value.clone()
            value[:, :, heads] = new[:, :, heads]
            return value

        return hook

    read = run(model, tokens, moved, into, layer)
    # With grouped queries, the other heads of the group keep the old key or value.
    group = model.cfg.n_heads // read.shape[2]
    z = run(model, tokens, hooks | {(into, layer): taking(read, head // group)}, "head", layer)
    heads = slice(head % group, None, group)
    return run(model, tokens, hooks | {("head", layer): taking(z, heads)})


def difference(model, pair, of):
    answer, foil = (
        model.to_tokens(f" {w}", prepend_bos=False)[0, 0] for w in (pair.answer, pair.foil)
    )
    return of[answer] - of[foil]


@torch.no_grad()
def exact(model, pair, edge, links):
    """What the logit difference loses when the edge is corrupt at these (clean, corrupt) tokens."""
    clean, corrupt = model.to_tokens(pair.clean), model.to_tokens(pair.corrupt)
    added = change(model, clean, corrupt, edge[0], links)
    lost = run(model, clean, {}) - logits(model, clean, *edge[1:3], added, {})
    return float(difference(model, pair, lost))


def estimate(model, pair, edge, links, steps):
    """The same, estimated by integrated gradients."""
    clean, corrupt = model.to_tokens(pair.clean), model.to_tokens(pair.corrupt)
    added, total = change(model, clean, corrupt, edge[0], links, start=0.5), 0
    own, other = (run(model, tokens, {}, "resid").detach() for tokens in (clean, corrupt))
    for step in range(steps):
        between = own + (step + 0.5) / steps * (other - own)
        size = own.new_zeros((), requires_grad=True)
        hooks = {("resid", 0): lambda _, between=between: between}
        score = difference(model, pair, logits(model, clean, *edge[1:3], size * added, hooks))
        total -= float(torch.autograd.grad(score, size)[0]) / steps
    return total
