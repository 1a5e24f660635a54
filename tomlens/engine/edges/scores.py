"""Estimates the effect of every edge, by edge attribution with integrated gradients (EAP-IG).

The method is that of Hanna, Pezzelle and Belinkov (2024). An edge's score is its sender's clean
output minus its corrupt one, times the gradient of the metric at its receiver's input. The gradient
is averaged over runs whose embeddings lie between those of the two prompts.

The runs are ordinary ones, with no copy of the residual stream for each head. Gradients are taken
at the queries, keys and values, averaged there, and only then carried back to the stream.
"""

from collections.abc import Iterator
from itertools import groupby
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor

from tomlens.engine.edges.layers import Layer
from tomlens.engine.edges.sides import Sides
from tomlens.engine.runners.metrics import Metric
from tomlens.errors import TomlensError

Gradients = Float[Tensor, "receiver pair token d_model"]
NO_GRADIENT = (
    "The metric has no gradient, so no edge can be scored by it. Use one that is a smooth function "
    "of the logits, such as 'logit_diff'."
)


class _Block(NamedTuple):
    """What one block read and computed in the runs, or the gradients at those places."""

    inputs: Float[Tensor, "run pair token input d_head"]
    outputs: Float[Tensor, "run pair token head d_head"]
    mlp_reads: Float[Tensor, "run pair token d_model"]


def score_edges(
    sides: Sides, metric: Metric, steps: int, runs_at_once: int
) -> Float[Tensor, "pair span edge"]:
    """Estimate how much each edge adds to the metric by carrying its clean value."""
    graph, changes = sides.graph, _changes(sides)
    scores = changes.new_zeros(len(sides.lineups), len(graph.spans), graph.per_span)
    stretches = list(_stretches(sides))

    def add(receiver: int, gradients: Gradients) -> Float[Tensor, "pair span receiver sender"]:
        """Score the edges into some receivers that read the same senders, and return their view."""
        start, senders = graph.starts[receiver], graph.reach[receiver]
        edges = scores[..., start : start + len(gradients) * senders].unflatten(-1, (-1, senders))
        for pair, span, tokens in stretches:
            read, written = gradients[:, pair, tokens], changes[:senders, pair, tokens]
            edges[pair, span].addmm_(read.flatten(1), written.flatten(1).T)
        return edges

    shares = (torch.arange(steps).to(changes) + 0.5) / steps
    for some in shares.split(runs_at_once):
        at_logits, by_layer = _gradients(sides, metric, some, steps)
        add(graph.first_receiver(graph.n_layers), at_logits.sum(0)[None])
        for number in reversed(range(graph.n_layers)):
            stream, inputs, found = by_layer.pop()
            add(graph.first_receiver(number + 1) - 1, found.mlp_reads.sum(0)[None])
            at_heads = _carry_back(sides.layers[number], stream, inputs, found.inputs)
            from_embedding = add(graph.first_receiver(number), at_heads)[..., 0]
            if sides.is_shifted:
                _add_length_effects(sides, number, at_heads, found.outputs.sum(0), from_embedding)
    return scores


def _stretches(sides: Sides) -> Iterator[tuple[int, int, slice]]:
    """Yield each run of tokens that lie in one span, as its pair, its span and its tokens."""
    for pair, (lineup, spans) in enumerate(zip(sides.lineups, sides.spans.tolist(), strict=True)):
        for span, members in groupby(range(lineup.rows), spans.__getitem__):
            tokens = list(members)
            yield pair, span, slice(tokens[0], tokens[-1] + 1)


def _changes(sides: Sides) -> Float[Tensor, "sender pair token d_model"]:
    """Each sender's clean output minus its corrupt one."""
    graph, clean, corrupt = sides.graph, sides.clean, sides.corrupt
    embedding = clean["resid", 0] - corrupt["resid", 0]
    changes = embedding.new_empty(len(graph.senders), *embedding.shape)
    changes[0] = embedding
    for number, layer in enumerate(sides.layers):
        first, norm = graph.first_sender(number), layer.write_norm
        heads = changes[first : first + graph.n_heads]
        z = (clean["head", number] - corrupt["head", number]).flatten(0, 1).transpose(0, 1)
        torch.bmm(z, layer.writing(slice(None)), out=heads.flatten(1, 2))
        if norm.eps is None:
            heads *= norm.gain
        else:
            # The norm takes all heads together, so each is changed from halfway between the sides.
            middle = (clean.heads_sum(number) + corrupt.heads_sum(number)) / 2
            heads.copy_(norm(middle + heads / 2) - norm(middle - heads / 2))
        changes[first + graph.n_heads] = clean["mlp", number] - corrupt["mlp", number]
    return changes


def _gradients(
    sides: Sides, metric: Metric, shares: Float[Tensor, " run"], steps: int
) -> tuple[Tensor, list[tuple[Tensor, Tensor, _Block]]]:
    """Run the model with embeddings that are these shares of the way from corrupt to clean.

    Returns the gradient at the logits' input and, for each layer, the stream that its heads read,
    their inputs, and its gradients. The gradients of all `steps` runs add up to their mean.
    """
    corruption = 1 - shares[:, None, None, None]
    clean, corrupt = sides.clean["resid", 0], sides.corrupt["resid", 0]
    numbers = range(len(sides.layers))
    remainders = [sides.remainder(n)[0] for n in numbers] if sides.is_shifted else []
    streams, blocks = [], []
    with sides.parts.view.differentiable():
        resid = (clean + corruption * (corrupt - clean)).requires_grad_()
        for number, layer in enumerate(sides.layers):
            streams.append(resid - corruption * sides.shift if remainders else resid)
            z = sides.attend(number, inputs := layer.inputs(streams[-1]))
            z = z + corruption[..., None] * remainders[number] if remainders else z
            mid = resid + layer.attention_output(z)
            # A view, whose gradient is that through the MLP alone.
            mlp_reads = (resid if sides.graph.parallel else mid).view_as(mid)
            if number < numbers[-1]:
                resid = mid + layer.mlp(mlp_reads)
            else:  # nothing reads the other tokens after this
                resid = mid.clone()
                resid[:, sides.is_scored] += layer.mlp(mlp_reads[:, sides.is_scored])
            blocks.append(_Block(inputs, z, mlp_reads))
        score = sides.score(resid, [metric]).sum() / steps
        if not score.requires_grad:
            raise TomlensError(NO_GRADIENT)
        at_logits, *found = torch.autograd.grad(score, [resid, *(x for b in blocks for x in b)])
    return at_logits, [
        (streams[n].detach(), blocks[n].inputs.detach(), _Block(*found[3 * n : 3 * n + 3]))
        for n in numbers
    ]


def _carry_back(layer: Layer, stream: Tensor, inputs: Tensor, gradient: Tensor) -> Gradients:
    """From the runs' gradients at the heads' inputs, get their sum at each input's own stream.

    The norm's derivative is a scaling, less a part along the stream. Both are applied where the
    tensors are narrow, so that the wide result is written once for all runs.
    """
    norm = layer.read_norm
    centred = norm.centred(stream)
    scale = norm.scale(centred.square().mean(-1, keepdim=True))
    scaled = (gradient * scale[..., None]).sum(0).flatten(0, 1)
    wide = torch.bmm(scaled.transpose(0, 1), layer.reading(range(scaled.shape[1]))).mul_(norm.gain)
    if norm.is_centred:
        wide -= wide.mean(-1, keepdim=True)
    if norm.eps is not None:
        along = (gradient * (inputs - layer.constant_inputs)).sum(-1) * scale**2 / stream.shape[-1]
        along, centred = along.flatten(1, 2), centred.flatten(1, 2)
        wide -= torch.bmm(along.permute(1, 2, 0), centred.transpose(0, 1)).transpose(0, 1)
    return wide.unflatten(1, stream.shape[1:3])


def _add_length_effects(
    sides: Sides,
    layer: int,
    at_heads: Gradients,
    at_outputs: Float[Tensor, "pair token head d_head"],
    from_embedding: Float[Tensor, "pair span input"],
) -> None:
    """In the embedding's edges into a layer's heads, leave out the shift and add the remainder."""
    in_span = torch.nn.functional.one_hot(sides.spans, len(sides.graph.spans)).to(at_heads)
    from_embedding += torch.einsum("ipt,pts->psi", (at_heads * sides.shift).sum(-1), in_span)
    remainder, shares = sides.remainder(layer)
    effects = torch.einsum("pth,pths->psh", (at_outputs * remainder).sum(-1), shares)
    from_embedding[..., -sides.graph.n_heads :] -= effects
