"""The clean and the corrupt values of a few pairs, laid out on the tokens of their clean prompts.

Tensors have the axes `pair` and `token`. They start at the first token in which a pair's prompts
differ, and are padded at the end. The tokens before that only lend their keys and values.

If the prompts differ in length, three things keep both ends exact, so that a run with every edge
corrupt gives the corrupt prompt's score:

- A clean token with no partner keeps its clean values.
- The *shift*, the change in a token's position embedding, is kept out of what heads read. It would
  otherwise move a query away from its keys.
- A head's *remainder* is what its real corrupt output has beyond its output from corrupt inputs on
  the clean prompt's tokens. It is the effect of the tokens that only one prompt has. It is carried
  by the edges from the embedding into that head's value, and is shared among the spans of those
  tokens by the attention that the head pays to them.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import product
from weakref import proxy

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from tomlens.engine.edges.layers import Layer
from tomlens.engine.edges.lineup import Lineup
from tomlens.engine.fast.attention import pattern, softmax
from tomlens.engine.fast.block import KEYS, QUERIES, rotated
from tomlens.engine.fast.logits import Logits
from tomlens.engine.fast.parts import Parts
from tomlens.engine.fast.tree import TokenTree
from tomlens.engine.fast.unedited import UneditedRun
from tomlens.engine.model.output_head import soft_capped
from tomlens.engine.runners.jobs import Item
from tomlens.engine.runners.metrics import Metric, evaluated
from tomlens.results.graph import Graph

Stream = Float[Tensor, "pair token d_model"]
Outputs = Float[Tensor, "pair token head d_head"]
_MAX_LOGITS = 2**26


class Side:
    """The unpatched values of one side, clean or corrupt, at the clean prompts' tokens."""

    def __init__(self, sides: "Sides", nodes: Int[Tensor, "pair token"], shift: Stream) -> None:
        # A weak reference, so that a batch is freed as soon as it is done.
        self._sides, self._nodes, self._shift = proxy(sides), nodes, shift
        self._attention: dict[int, tuple[Tensor, Outputs]] = {}

    def __getitem__(self, key: tuple[str, int]) -> Float[Tensor, "pair token *site"]:
        return self._sides.read(key, self._nodes)

    def heads_read(self, layer: int) -> Stream:
        """The stream that a layer's heads read."""
        return self["resid", layer] - self._shift

    def mlp_reads(self, layer: int) -> Stream:
        """The stream that a layer's MLP reads."""
        resid = self["resid", layer]
        return resid if self._sides.graph.parallel else resid + self["attn", layer]

    def attention(self, layer: int) -> tuple[Float[Tensor, "pair token input d_head"], Outputs]:
        """The inputs of a layer's heads, and their outputs from those, without the remainder."""
        if layer not in self._attention:
            inputs = self._sides.layers[layer].inputs(self.heads_read(layer))
            self._attention[layer] = inputs, self._sides.attend(layer, inputs[None])[0]
        return self._attention[layer]

    def heads_sum(self, layer: int) -> Stream:
        """The sum of what a layer's heads write, before any norm on it."""
        own = self._sides.layers[layer]
        return own.apply(own.block.o, self["head", layer].flatten(-2))


class Sides:
    """Runs both prompts of some pairs with no patch, and holds their values.

    Attributes:
        spans: The number, in the graph, of each token's span.
        is_shifted: Whether any of the pairs has tokens that do not match one for one.
        shift: The corrupt position embedding minus the clean one, or zeros.
    """

    def __init__(
        self, parts: Parts, layers: Sequence[Layer], graph: Graph, lineups: Sequence[Lineup]
    ) -> None:
        self.parts, self.layers, self.graph, self.lineups = parts, layers, graph, lineups
        self.is_shifted = any(one.is_shifted for one in lineups)
        self.final = "resid_post", len(layers) - 1
        sites = ["resid", KEYS, "v", "head", "attn", "mlp", *[QUERIES] * self.is_shifted]
        self._tree = tree = TokenTree(item for one in lineups for item in one.items)
        self._run = UneditedRun(parts, tree, {self.final, *product(sites, range(len(layers)))})

        prefix, clean, corrupt, spans, branches = (list[list[int]]() for _ in range(5))
        for one in lineups:
            ours, theirs = (tree.nodes_of[item] for item in one.items)
            both = list(zip(ours, one.partners, strict=True))[one.start :]
            prefix.append(ours[: one.start])
            clean.append(ours[one.start :])
            corrupt.append([own if partner is None else theirs[partner] for own, partner in both])
            spans.append([graph.spans.index(name) for name in one.spans[0][one.start :]])
            branches.append(_branches(one.items[0])[one.start :])
        self._prefix, own, other, self.spans = map(self._padded, (prefix, clean, corrupt, spans))
        positions = parts.view.indices(tree.positions)
        self._positions = positions[own]
        self._lay_out_keys(positions[self._prefix], self._padded(branches, -1))
        self.shift = self._position_shift(self._positions, positions[other])
        self.clean = Side(self, own, torch.zeros_like(self.shift[:1, :1]))
        self.corrupt = Side(self, other, self.shift)
        self._remainders: dict[int, tuple[Outputs, Tensor]] = {}

    def _padded(self, rows: list[list[int]], fill: int = 0) -> Int[Tensor, "pair token"]:
        tensors = [self.parts.view.indices(row) for row in rows]
        return pad_sequence(tensors, batch_first=True, padding_value=fill)

    def _lay_out_keys(self, of_prefix: Tensor, branches: Int[Tensor, "pair token"]) -> None:
        """Find how far each token is from each key, and which keys it may not see at all.

        A branch is 0 in the prompt, an answer's number in that answer, and -1 in the padding.
        """
        starts = self.parts.view.indices([one.start for one in self.lineups])
        is_padding = torch.arange(of_prefix.shape[1], device=starts.device) >= starts[:, None]
        of_keys = torch.cat([-is_padding.long(), branches], dim=1)[:, None]
        keys = torch.cat([of_prefix, self._positions], dim=1)
        self._distance = self._positions[..., None] - keys[:, None]
        self._is_hidden = (self._distance < 0) | ((of_keys != 0) & (of_keys != branches[..., None]))

    def _position_shift(self, clean: Tensor, corrupt: Tensor) -> Stream:
        view = self.parts.view
        if not (self.is_shifted and view.embeds_positions):
            return torch.zeros_like(self.read(("resid", 0), clean[:1, :1]))
        # One token throughout, so that two rows differ by their positions alone.
        (rows,) = view.embed([[0] * (1 + max(self._tree.positions))])
        return (rows[corrupt] - rows[clean]).to(self.read(("resid", 0), clean[:1, :1]))

    def read(self, key: tuple[str, int], nodes: Tensor) -> Tensor:
        """The values of a site in one layer at these nodes of the tree, in float32 at least."""
        values = self._run.values[key]
        precise = torch.promote_types(values.dtype, torch.float32)
        return values[nodes.to(values.device)].to(self.parts.view.device, precise)

    def attend(
        self, layer: int, inputs: Float[Tensor, "run pair token input d_head"]
    ) -> Float[Tensor, "run pair token head d_head"]:
        """The outputs of a layer's heads, from their queries, keys and values before rotation."""
        own, view = self.layers[layer], self.parts.view
        block, (q, k, v) = own.block, inputs.chunk(3, dim=-2)
        rotation = self.parts.rotation(self._positions.expand(q.shape[:3]).flatten())

        def key_norm(keys: Tensor) -> Tensor:
            """A norm over all heads together takes one copy of each shared key at a time."""
            copies = keys.unflatten(1, (view.n_kv_heads, -1)).transpose(1, 2)
            normed = block.k_norm(copies.flatten(0, 1).contiguous()).view(copies.shape)
            return normed.transpose(1, 2).flatten(1, 2)

        q = own.apply(lambda x: rotated(block, block.q_norm(x.contiguous()), rotation), q, 2)
        k = own.apply(lambda x: rotated(block, key_norm(x), rotation), k, 2)
        earlier = (own.for_each_head(self.read((s, layer), self._prefix)) for s in (KEYS, "v"))
        k, v = (
            torch.cat([before.expand(len(q), *before.shape), later], dim=2).transpose(2, 3)
            for before, later in zip(earlier, (k, v), strict=True)
        )
        scores = soft_capped(q.transpose(2, 3) @ k.mT * block.scale, block.soft_cap)
        is_hidden = self._is_hidden | (self._distance >= (block.window or torch.inf))
        scores = scores.masked_fill(is_hidden[:, None].to(scores.device), -torch.inf)
        weights = softmax(block, scores.to(block.device), (-1, 1)).to(v)
        return (weights @ v).transpose(2, 3)

    def remainder(self, layer: int) -> tuple[Outputs, Float[Tensor, "pair token head span"]]:
        """The remainder of each head of a layer, and the share of it that each span carries."""
        if layer not in self._remainders:
            left = self.corrupt["head", layer] - self.corrupt.attention(layer)[1]
            weights = left.new_zeros(*left.shape[:3], len(self.graph.spans))
            for index, one in enumerate(self.lineups):
                # The position alone also has an effect, which falls to where the prompts part.
                weights[index, ..., self.graph.spans.index(one.spans[0][one.start])] = 1e-12
                for span, attention in self._attention_to_unmatched(layer, one):
                    weights[index, : one.rows, :, span] += attention.to(weights) + 1e-9
            self._remainders[layer] = left, weights / weights.sum(-1, keepdim=True)
        return self._remainders[layer]

    def _attention_to_unmatched(
        self, layer: int, lineup: Lineup
    ) -> Iterator[tuple[int, Float[Tensor, "token head"]]]:
        """For each token with no partner: its span, and the attention that it gets."""
        partners = [partner or 0 for partner in lineup.partners]
        for side, queries in enumerate((range(len(partners)), partners)):
            if unmatched := lineup.unmatched(side):
                item, values = lineup.items[side], self._run.values
                nodes = self._tree.nodes_of[item][: len(item.prompt)]
                # An answer's tokens are taken to attend as the prompt's last token does.
                rows = [min(query, item.last) for query in queries[lineup.start :]]
                q, k = values[QUERIES, layer][nodes], values[KEYS, layer][nodes]
                weights = pattern(self.layers[layer].block, q, k, rows)
                for token in unmatched:
                    yield self.graph.spans.index(lineup.spans[side][token]), weights[..., token]

    @cached_property
    def is_scored(self) -> Bool[Tensor, "pair token"]:
        """Which tokens predict a token of an answer."""
        tokens = torch.arange(self.spans.shape[1], device=self.spans.device)
        ranges = [(one.items[0].last - one.start, one.rows) for one in self.lineups]
        first, end = self.parts.view.indices(ranges).T[..., None]
        return (first <= tokens) & (tokens < end)

    def score(
        self, final: Float[Tensor, "run pair token d_model"], metrics: Sequence[Metric]
    ) -> Float[Tensor, "pair run metric"]:
        """Apply metrics to the stream that the logits read."""
        normed = self.layers[-1].apply(self.parts.final_norm, final[:, self.is_scored])
        stacks = normed.split(self.is_scored.sum(1).tolist(), dim=1)
        logits, found = Logits(self.parts, stacks, _MAX_LOGITS), []
        for index, (item, _) in enumerate(one.items for one in self.lineups):
            readouts = logits.readouts(index, item, partial(self._run.logits, item))
            rows = [torch.stack([evaluated(m, *one) for m in metrics], dim=1) for one in readouts]
            found.append(torch.cat(rows))
        return torch.stack(found)


def _branches(item: Item) -> list[int]:
    """For each token of an item: 0 in the prompt, and otherwise the number of its answer."""
    later = (number for number, answer in enumerate(item.answers, 1) for _ in answer[1:])
    return [*[0] * len(item.prompt), *later]
