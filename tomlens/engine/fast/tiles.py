"""Attention for a whole batch in one call: the fast engine's form for a GPU (`device.py`).

A batch has one *row* for each token that it computes, and the rows come in *spans*: the ends of
texts. A span's rows attend to each other, and to its *prefix*, the tokens before it. The prefix's
keys and values are those of the *unedited run*, which has a row for each *node* of a prefix tree.

The rows of all spans of one text are cut into *tiles* of equal size. A tile's keys are one copy of
the prefix, followed by its spans' own keys, and a mask keeps the spans apart. All indices are made
once for a batch, so a layer costs the same few operations however many spans there are.
"""

from bisect import bisect_left
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from tomlens.edits.sites import SCORES
from tomlens.engine.fast.attention import Heads, softmax
from tomlens.engine.fast.parts import Block
from tomlens.engine.model.output_head import soft_capped

# Larger tiles copy a prefix less often, but compute more scores that the mask then hides.
_TILE_ROWS = 64
Weights = Float[Tensor, "tile kv_head slot group key"]


class Text(NamedTuple):
    """The tokens of a text. A token's index in these lists is its *place*.

    Attributes:
        nodes: The node of each token. Only those in a prefix are read.
        branches: 0 in the prompt, and otherwise the number of the token's answer. All answers
            follow the prompt, and must not see each other.
    """

    nodes: Sequence[int]
    positions: Sequence[int]
    branches: Sequence[int]


class Span(NamedTuple):
    """Consecutive rows, which hold the places from `start` to `end` of the text with this key."""

    text: Hashable
    start: int
    end: int


class _Indices(NamedTuple):
    """What `Tiles` needs on a device. A *slot* is the room for one row in a tile."""

    rows: Tensor  # [tile, slot]: the row in each slot
    sources: Tensor  # [tile, key]: each key's index among the nodes, followed by the rows
    places: Tensor  # [tile, 1, key]: each key's place in the text
    tile_of: Tensor  # [row]
    slot_of: Tensor  # [row]
    reads: Tensor  # [tile, slot, key]: whether a row attends to a key, if there is no window
    positions: Tensor  # [tile, slot, 1]
    key_positions: Tensor  # [tile, 1, key]


class Tiles:
    """The layout of a batch's attention.

    Args:
        texts: The texts, by the keys that the spans give.
        spans: The spans, in the order of their rows.
        n_nodes: The number of rows in the unedited run.
    """

    def __init__(self, texts: Mapping[Hashable, Text], spans: Sequence[Span], n_nodes: int) -> None:
        numbers = {key: number for number, key in enumerate(texts)}
        text, start, end = np.array([(numbers[key], *ends) for key, *ends in spans]).T
        self._longest = int(end.max())
        table = np.zeros((3, len(texts), self._longest), np.int64)
        for number, lists in enumerate(texts.values()):
            table[:, number, : len(lists[0])] = lists
        nodes, positions, branches = table

        # From here on, arrays by row are sorted by text, and `row` leads back to the batch's order.
        span = np.repeat(np.arange(len(spans)), end - start)
        place = np.arange(len(span)) + (end - np.cumsum(end - start))[span]
        row = np.argsort(text[span], kind="stable")
        span, place = span[row], place[row]
        text, start = text[span], start[span]
        slot = (np.arange(len(row)) - np.searchsorted(text, text)) % _TILE_ROWS
        first = np.flatnonzero(slot == 0)
        last, shared = np.append(first[1:], len(row)) - 1, np.maximum.reduceat(start, first)
        # Rows join a batch in order, so this puts first the tiles that are needed first.
        order = np.argsort(row[first])
        first, last, shared = (by_tile[order, None] for by_tile in (first, last, shared))
        self._first_rows: list[int] = row[first[:, 0]].tolist()
        tile_of = np.argsort(order)[np.cumsum(slot == 0) - 1]

        # Spare slots repeat a tile's last row. Its first span may have begun in an earlier tile.
        query = np.minimum(first + np.arange(slot.max() + 1), last)
        first_key = first - (place - start)[first]
        column = np.arange((shared + last + 1 - first_key).max())
        is_shared, own = column < shared, first_key + column - shared
        is_spare, own = own > last, own.clip(0, last)
        key_place = np.where(is_shared, column, place[own])
        of_key, of_query = (text[first], key_place), (text[query], place[query])
        sources = np.where(is_shared, nodes[of_key], n_nodes + row[own])
        key_span = np.select([is_shared, is_spare], [-1, -2], span[own])
        self._by_row = np.stack([tile_of, slot])[:, np.argsort(row)]
        by_slot = [one[query] for one in (row, span, start, place)]
        self._by_slot = np.stack([*by_slot, positions[of_query], branches[of_query]])
        self._by_key = np.stack([sources, key_span, key_place, positions[of_key], branches[of_key]])
        self._indices: dict[torch.device, _Indices] = {}
        self._masks: dict[tuple[torch.device, int | None, int], Tensor] = {}

    def attend(
        self,
        block: Block,
        qkv: tuple[Heads, Heads, Heads],
        unedited: tuple[Heads, Heads],
        hooks: Mapping[str, Callable[[Tensor], Tensor]],
    ) -> Heads:
        """As `attention.attend`. The rows are those of the first few spans, or of all."""
        q, at = qkv[0], self._on(qkv[0].device)
        n_rows, kv_heads = len(q), qkv[1].shape[1]
        count, group = bisect_left(self._first_rows, n_rows), q.shape[1] // kv_heads
        k, v = (torch.cat(both) for both in zip(unedited, qkv[1:], strict=True))
        # A row that has not joined yet borrows the last row's values. No row that has reads it.
        rows, sources = at.rows[:count].clamp(max=n_rows - 1), at.sources[:count]
        sources = sources.clamp(max=len(k) - 1)
        # A weight of 0 times a value of NaN is NaN, which would spread to rows that never read that
        # token. So NaN moves from the keys and values into the mask, where only its readers get it.
        total = k.detach().sum((1, 2), dtype=torch.float32) + v.detach().sum((1, 2))
        bias = total.mul_(0).to(q.dtype)[sources][:, None, None]
        mask = bias.masked_fill(self._hidden(q.device, block.window, group)[:count], -torch.inf)
        k, v = (x.nan_to_num(0, 0, 0)[sources].transpose(1, 2) for x in (k, v))
        # Heads that share keys become further queries: with a mask, CUDA's fused kernels need that.
        queries = q.unflatten(1, (kv_heads, group))[rows].transpose(1, 2).flatten(2, 3)
        joined = at.tile_of[:n_rows], slice(None), at.slot_of[:n_rows]

        if not (hooks or block.needs_scores):
            z = scaled_dot_product_attention(queries, k, v, mask, scale=block.scale)
            return z.unflatten(2, (-1, group))[joined].flatten(1, 2)

        def hooked(site: str, weights: Weights, unread: float) -> Weights:
            """Pass weights through the site's hook, which wants them by row and by place."""
            if site not in hooks:
                return weights
            # Keys that a row does not read go to a spare place at the end.
            places = at.places[:count].where(at.reads[:count], self._longest)
            places = places[:, None, :, None].expand_as(weights)
            placed = weights.new_full((*weights.shape[:-1], self._longest + 1), unread)
            by_row = placed.scatter(-1, places, weights)[..., :-1][joined].flatten(1, 2)
            by_row = pad(hooks[site](by_row), (0, 1), value=unread)
            return by_row.unflatten(1, (kv_heads, group))[rows].transpose(1, 2).gather(-1, places)

        scores = soft_capped(queries @ k.mT * block.scale, block.soft_cap) + mask
        scores = hooked(SCORES, scores.unflatten(2, (-1, group)), -torch.inf)
        weights = hooked("pattern", softmax(block, scores, (kv_heads, 1, group)).to(q.dtype), 0)
        return (weights.flatten(2, 3) @ v).unflatten(2, (-1, group))[joined].flatten(1, 2)

    def _on(self, device: torch.device) -> _Indices:
        """Return the indices on a device. The mask is large, so it is computed there."""
        if device not in self._indices:
            arrays = self._by_row, self._by_slot[..., None], self._by_key[:, :, None]
            by_row, by_slot, by_key = (torch.as_tensor(one, device=device) for one in arrays)
            row, span, start, place, position, branch = by_slot
            source, key_span, key_place, key_position, key_branch = by_key
            is_own = (key_span == span) & (key_place <= place)
            is_own &= (key_branch == 0) | (key_branch == branch)
            reads = is_own | ((key_span == -1) & (key_place < start))
            tile_of, slot_of = by_row
            self._indices[device] = _Indices(
                row[..., 0],
                source[:, 0],
                key_place,
                tile_of,
                slot_of,
                reads,
                position,
                key_position,
            )
        return self._indices[device]

    def _hidden(
        self, device: torch.device, window: int | None, group: int
    ) -> Bool[Tensor, "tile 1 query key"]:
        """Return where a query may not attend. Each row has `group` queries for a key's head."""
        if (device, window, group) not in self._masks:
            at = self._on(device)
            reads = at.reads & (at.key_positions > at.positions - window) if window else at.reads
            self._masks[device, window, group] = (~reads).repeat_interleave(group, dim=1)[:, None]
        return self._masks[device, window, group]
