"""Runs the model exactly, with each edge carrying either its sender's output or its corrupt value.

A run names some edges, and either *keeps* them, so that all others are corrupt, or *cuts* them, so
that only they are. It starts from the side that most edges carry, and computes only the tokens and
receivers whose input then differs.
"""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from tomlens.engine.edges.layers import Layer, Norm
from tomlens.engine.edges.sides import Outputs, Sides, Stream
from tomlens.results.graph import Ends


class _NormedHeads(NamedTuple):
    """A layer whose heads pass through one norm, and so do not simply add.

    Each receiver gets the norm of its own mixture of their outputs. That is a sum with weights that
    depend on the mixture's size, which follows from the products of its parts.

    Attributes:
        columns: Where its heads stand among the senders that the run uses.
        base: The centred sum of the heads' outputs that the mixture starts from.
        products: The mean products of `base` and each head's change with each other.
    """

    columns: slice
    norm: Norm
    base: Float[Tensor, "row d_model"]
    products: Float[Tensor, "row part part"]


class PatchedRun:
    """One run of some pairs, which keeps or cuts some edges."""

    def __init__(self, sides: Sides, edges: Ends, *, keep: bool) -> None:
        self._sides, self._graph, self._keep = sides, sides.graph, keep
        self._side = sides.corrupt if keep else sides.clean
        self._embedding = sides.clean["resid", 0] - sides.corrupt["resid", 0]
        self._senders, columns = np.unique(edges.sender, return_inverse=True)
        self._receivers, rows = np.unique(edges.receiver, return_inverse=True)
        # 1 for an edge that is kept, and -1 for one that is cut.
        signs = np.zeros((len(self._graph.spans), len(self._receivers), len(self._senders)), "f4")
        signs[edges.span, rows, columns] = 1 if keep else -1
        self._signs = torch.from_numpy(signs).to(self._embedding)
        # Each sender's output in this run, minus its corrupt one.
        self._changes = self._embedding.new_zeros(
            sides.spans.numel(), len(self._senders), self._embedding.shape[-1]
        )
        self._normed: list[_NormedHeads] = []
        # How far cuts have moved the whole residual stream. Kept edges do not move it.
        self._drift = torch.zeros_like(self._embedding)

    def final(self) -> Stream:
        """Run the model, and return the stream that the logits read."""
        graph, side = self._graph, self._side
        for number, layer in enumerate(self._sides.layers):
            before = self._drift
            self._run_heads(number, layer)
            moved = self._read(
                graph.first_receiver(number + 1) - 1, before if graph.parallel else self._drift
            )
            if number == graph.n_layers - 1:
                moved = moved * self._sides.is_scored[..., None]
            unpatched = side["mlp", number]
            output = _where_moved(layer.mlp, side.mlp_reads(number), moved, unpatched)
            column, used = self._used(self._senders, graph.first_sender(number + 1) - 1, 1)
            if used:
                change = output - self._sides.corrupt["mlp", number]
                self._changes[:, column.start] = change.flatten(0, 1)
            if not self._keep:
                self._drift = self._drift + (output - unpatched)
        return side[self._sides.final] + self._read(
            graph.first_receiver(graph.n_layers), self._drift
        )

    def _run_heads(self, number: int, layer: Layer) -> None:
        sides, side, graph = self._sides, self._side, self._graph
        rows, patched = self._used(self._receivers, graph.first_receiver(number), 3 * graph.n_heads)
        z = unpatched = side["head", number]
        if patched or self._drift.any():
            stream, (inputs, attended) = side.heads_read(number), side.attention(number)
            inputs = _where_moved(layer.inputs, stream, self._drift, inputs)
            if patched and (moved := self._mix(rows, self._embedding + sides.shift)).any():
                stream = (stream + self._drift)[:, :, None]
                normed = layer.read_norm(stream + moved) - layer.read_norm(stream)
                change = torch.einsum("ptim,idm->ptid", normed, layer.reading(patched))
                inputs[:, :, patched] += change * moved.any(-1, keepdim=True)
            z = z + (sides.attend(number, inputs[None])[0] - attended)
            self._switch_remainders(number, rows, patched, z)
        self._write_heads(number, layer, z)
        if not self._keep:
            flat, output = unpatched.flatten(2), side["attn", number]
            written = _where_moved(
                lambda x: layer.attention_output(x[:, None]), flat, z.flatten(2) - flat, output
            )
            self._drift = self._drift + (written - output)

    def _switch_remainders(self, number: int, rows: slice, patched: list[int], z: Outputs) -> None:
        """Take out the remainder that kept edges carry, or put in what cut ones do (`sides.py`)."""
        first_value = 2 * self._graph.n_heads
        heads = [place - first_value for place in patched if place >= first_value]
        if self._sides.is_shifted and heads and self._senders[0] == 0:
            remainder, shares = self._sides.remainder(number)
            signs = self._signs[:, rows.stop - len(heads) : rows.stop, 0]
            carried = (shares[:, :, heads] * signs.T).sum(-1, keepdim=True)
            z[:, :, heads] -= carried * remainder[:, :, heads]

    def _write_heads(self, number: int, layer: Layer, z: Outputs) -> None:
        """Note the change in what each head writes, if an edge of this run starts there."""
        graph, corrupt, norm = self._graph, self._sides.corrupt, layer.write_norm
        columns, heads = self._used(self._senders, graph.first_sender(number), graph.n_heads)
        change = (z - corrupt["head", number])[:, :, heads].flatten(0, 1)
        if not change.any():
            return
        written = norm.centred(torch.einsum("rhd,hdm->rhm", change, layer.writing(heads)))
        self._changes[:, columns] = written * norm.gain
        if norm.eps is not None:
            start = corrupt["head", number] if self._keep else z
            base = norm.centred(layer.apply(layer.block.o, start.flatten(2))).flatten(0, 1)
            parts = torch.cat([base[:, None], written], dim=1)
            self._normed.append(_NormedHeads(columns, norm, base, parts @ parts.mT / base.shape[1]))

    def _read(self, receiver: int, drift: Stream) -> Stream:
        """How far the stream that an MLP or the logits read is from the unpatched one."""
        row, used = self._used(self._receivers, receiver, 1)
        return drift + self._mix(row, self._embedding)[:, :, 0] if used else drift

    def _mix(self, rows: slice, embedding: Stream) -> Float[Tensor, "pair token receiver d_model"]:
        """What the run's edges add to the streams of receivers that read the same senders."""
        count = np.searchsorted(self._senders, self._graph.reach[self._receivers[rows.start]])
        if self._senders[0] == 0:
            self._changes[:, 0] = embedding.flatten(0, 1)
        weights = self._signs[:, rows, :count][self._sides.spans.flatten()]
        rescaled, bases = [], []
        for columns, norm, base, products in self._normed:
            if columns.stop <= count:
                mixture = torch.nn.functional.pad(weights[..., columns], (1, 0), value=1)
                scale = norm.scale((mixture @ products * mixture).sum(-1, keepdim=True))
                weights[..., columns] *= scale
                rescaled.append(scale - norm.scale(products[:, :1, :1]))
                bases.append(base * norm.gain)
        moved = weights @ self._changes[:, :count]
        if bases:
            moved.baddbmm_(torch.cat(rescaled, dim=-1), torch.stack(bases, dim=1))
        return moved.unflatten(0, self._sides.spans.shape)

    @staticmethod
    def _used(used: np.ndarray, first: int, count: int) -> tuple[slice, list[int]]:
        """Of `count` nodes from `first` on: where the used ones stand, and which they are."""
        places = slice(*np.searchsorted(used, [first, first + count]).tolist())
        return places, (used[places] - first).tolist()


def _where_moved(
    function: Callable[[Tensor], Tensor], x: Tensor, moved: Tensor, known: Tensor
) -> Tensor:
    """`function(x + moved)`, computed only for the tokens that moved. The rest is `known`."""
    result, tokens = known.clone(), moved.any(-1)
    if tokens.any():
        result[tokens] = function(x[tokens] + moved[tokens])
    return result
