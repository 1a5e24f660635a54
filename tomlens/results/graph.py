"""`Graph`: the edges of a transformer, with their names and their order in arrays.

A *node* is the embedding, a head, an MLP or the logits. Each *sender* (a node other than the
logits) adds its output to the residual stream, and each *receiver* (a head's query, key or value,
an MLP, or the logits) reads the sum of all senders before it. An *edge* is one sender's part in
what one receiver reads, at the tokens of one *span*, a named stretch of the prompt.
"""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Int

from tomlens.errors import TomlensError

EMBED, LOGITS, INPUTS = "embed", "logits", ("q", "k", "v")
# The span of a graph that pools all tokens, and that of the tokens which lie in no named span.
ALL, OTHER = "all", "other"
_NODE = re.compile(r"L(\d+)H(\d+)|MLP(\d+)")
Numbers = Int[np.ndarray, " edge"]


class Ends(NamedTuple):
    """Some edges, as the numbers of their spans, their receivers and their senders."""

    span: Numbers
    receiver: Numbers
    sender: Numbers


def node_name(layer: int, head: int | None) -> str:
    """The name of a head, such as "L18H12", or with no head that of an MLP, such as "MLP3"."""
    return f"MLP{layer}" if head is None else f"L{layer}H{head}"


def read_node(name: object) -> tuple[int, int | None] | None:
    """The layer and the head (None for an MLP) that a name stands for. None if it is neither."""
    if not (isinstance(name, str) and (found := _NODE.fullmatch(name))):
        return None
    return (int(found[3]), None) if found[3] else (int(found[1]), int(found[2]))


@dataclass(frozen=True)
class Graph:
    """All edges of one model, at some spans.

    Senders and receivers are numbered in the order in which the model runs them. Edges are numbered
    by span, then by receiver, and then by sender. Saved results rely on this order.

    Attributes:
        parallel: Whether a layer's MLP runs beside its heads, and so does not read them.
        spans: The names of the spans. The logits are read in the last one.
    """

    n_layers: int
    n_heads: int
    parallel: bool
    spans: tuple[str, ...]

    @cached_property
    def senders(self) -> list[str]:
        """The embedding, and then each layer's heads and MLP."""
        heads = *range(self.n_heads), None
        return [EMBED, *(node_name(n, head) for n in range(self.n_layers) for head in heads)]

    @cached_property
    def receivers(self) -> list[tuple[str, str]]:
        """Each layer's queries, keys, values and MLP, and then the logits, as (node, input)."""
        inputs = [*((head, into) for into in INPUTS for head in range(self.n_heads)), (None, "")]
        layers = range(self.n_layers)
        return [*((node_name(n, h), into) for n in layers for h, into in inputs), (LOGITS, "")]

    def first_sender(self, layer: int) -> int:
        """The number of a layer's first head among the senders. Its MLP follows its heads."""
        return 1 + layer * (self.n_heads + 1)

    def first_receiver(self, layer: int) -> int:
        """The number of a layer's first query among the receivers, or that of the logits."""
        return layer * (3 * self.n_heads + 1)

    @cached_property
    def reach(self) -> Int[np.ndarray, " receiver"]:
        """How many senders each receiver reads. They are always the first ones."""
        layer, place = np.divmod(np.arange(len(self.receivers)), 3 * self.n_heads + 1)
        own_heads = self.n_heads * (place == 3 * self.n_heads) * (not self.parallel)
        return 1 + layer * (self.n_heads + 1) + own_heads

    @cached_property
    def starts(self) -> Int[np.ndarray, " receiver"]:
        """The number, within a span, of each receiver's first edge."""
        return self.reach.cumsum() - self.reach

    @property
    def per_span(self) -> int:
        """How many numbers the edges of one span take."""
        return int(self.reach.sum())

    @cached_property
    def is_edge(self) -> Bool[np.ndarray, " number"]:
        """Which numbers stand for an edge: all but those into the logits before the last span."""
        is_edge = np.ones((len(self.spans), self.per_span), bool)
        is_edge[:-1, self.starts[-1] :] = False
        return is_edge.ravel()

    def ends(self, numbers: Numbers) -> Ends:
        """The spans, receivers and senders of the edges with these numbers."""
        span, within = np.divmod(numbers, self.per_span)
        receiver = np.searchsorted(self.starts, within, side="right") - 1
        return Ends(span, receiver, within - self.starts[receiver])

    def numbers(self, sender: str, receiver: str, into: str, span: str) -> list[int]:
        """Check an edge's names, and return its number. The span "all" gives one in each span."""
        senders, receivers = self._by_name
        nodes = (
            f"This model's nodes are 'embed', L0H0 to {self.senders[-2]}, MLP0 to "
            f"{self.senders[-1]}, and 'logits'."
        )
        for node in (sender, receiver):
            if node not in senders and node != LOGITS:
                raise TomlensError(f"there is no node {node!r}. {nodes}")
        if receiver != EMBED and (receiver, into) not in receivers:
            wanted = "'q', 'k' or 'v'" if (receiver, "q") in receivers else "empty"
            raise TomlensError(f"into is {into!r}. For {receiver} it must be {wanted}.")
        to = receivers.get((receiver, into))
        if to is None or senders.get(sender, np.inf) >= self.reach[to]:
            raise TomlensError(
                f"it runs backwards, since {receiver} does not come after {sender}. Give the "
                "earlier node first."
            )
        if span != ALL and span not in self.spans:
            listed = ", ".join(map(repr, self.spans))
            raise TomlensError(f"these pairs have no span {span!r}. Theirs are {listed}.")
        spans = range(len(self.spans)) if span == ALL else [self.spans.index(span)]
        found = (n * self.per_span + int(self.starts[to]) + senders[sender] for n in spans)
        if not (numbers := [number for number in found if self.is_edge[number]]):
            raise TomlensError("the logits are read at the last token. Use the span 'last'.")
        return numbers

    @cached_property
    def _by_name(self) -> tuple[dict[str, int], dict[tuple[str, str], int]]:
        senders = {name: number for number, name in enumerate(self.senders)}
        return senders, {name: number for number, name in enumerate(self.receivers)}
