"""Attention in which many cells read one copy of the keys and values that they share."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from tomlens.edits.sites import SCORES
from tomlens.engine.fast.parts import Block, Rotation, soft_capped
from tomlens.engine.runners.jobs import fit_keys

Heads = Float[Tensor, "row head d_head"]
Weights = Float[Tensor, "kv_head cell query key"]
# A prefix of under so many times a cell's own tokens is copied for each, to use the fused kernel.
_WORTH_A_COPY = 4


@dataclass
class Group:
    """Cells that compute the same tokens of one text, after the same unedited prefix."""

    rows: Int[Tensor, "cell own"]
    prefix: Int[Tensor, " shared"]
    # Positions of the prefix, then of a cell's own tokens.
    positions: Int[Tensor, " key"]
    # 0 for the prompt; the answer and the foil are branches that must not see each other.
    branches: Int[Tensor, " key"]
    _hidden: dict[tuple[int | None, torch.device], Tensor] = field(default_factory=dict)

    def hidden(self, window: int | None, device: torch.device) -> Bool[Tensor, "own key"]:
        if (window, device) not in self._hidden:
            own = slice(len(self.prefix), None)
            distance = self.positions[own, None] - self.positions
            apart = (self.branches != 0) & (self.branches[own, None] != self.branches)
            hidden = (distance < 0) | apart
            hidden = hidden if window is None else hidden | (distance >= window)
            self._hidden[window, device] = hidden.to(device)
        return self._hidden[window, device]


def rotate(x: Heads, rotation: Rotation | None) -> Heads:
    if rotation is None:
        return x
    cos, sin = (table[: len(x)].to(x.device) for table in rotation)
    width = cos.shape[-1]
    first, second = x[..., :width].chunk(2, dim=-1)
    turned = (x[..., :width] * cos).addcmul_(torch.cat([-second, first], dim=-1), sin).to(x.dtype)
    return turned if width == x.shape[-1] else torch.cat([turned, x[..., width:]], dim=-1)


def attend(
    block: Block,
    qkv: tuple[Heads, Heads, Heads],
    unedited: tuple[Heads, Heads],
    active: Sequence[tuple[Group, int]],
    taps: Mapping[str, Callable[[Tensor], Tensor]],
) -> Heads:
    """The z of every row. `active` gives each group with the number of its cells that run."""
    q, k, v = qkv
    z, members = torch.empty_like(q), []
    for group, cells in active:
        rows = group.rows[:cells]
        if taps or block.soft_cap or len(group.prefix) >= _WORTH_A_COPY * rows.shape[1]:
            members.append((group, rows))
        else:
            z[rows] = _attend_fused(block, qkv, unedited, group, rows)

    def tapped(site: str, parts: Iterable[Weights]) -> Iterable[Weights]:
        if site not in taps:
            return parts
        listed = list(zip((rows for _, rows in members), parts, strict=True))
        by_row = q.new_zeros(*q.shape[:2], max(w.shape[-1] for _, w in listed))
        for rows, w in listed:
            by_row[rows] = fit_keys(_by_row(w, rows), by_row.shape[-1])
        by_row = taps[site](by_row)
        return [_by_kv_head(by_row[..., : w.shape[-1]], rows, len(w)) for rows, w in listed]

    scores = tapped(SCORES, (_scores(block, q, k, unedited[0], *member) for member in members))
    precise = torch.promote_types(q.dtype, torch.float32)
    weights = tapped("pattern", (s.softmax(-1, dtype=precise).to(q.dtype) for s in scores))

    for (group, rows), w in zip(members, weights, strict=True):
        shared, kv_heads = len(group.prefix), len(w)
        own = _by_kv_head(v, rows, kv_heads)
        mixed = w[..., shared:] * own if rows.shape[1] == 1 else w[..., shared:] @ own
        values = unedited[1][group.prefix].transpose(0, 1)
        mixed += (w[..., :shared].flatten(1, 2) @ values).view_as(mixed)
        z[rows] = _by_row(mixed, rows)
    return z


def _attend_fused(
    block: Block,
    qkv: tuple[Heads, Heads, Heads],
    unedited: tuple[Heads, Heads],
    group: Group,
    rows: Int[Tensor, "cell own"],
) -> Float[Tensor, "cell own head d"]:
    q, k, v = (x.index_select(0, rows.flatten().to(x.device)).unflatten(0, rows.shape) for x in qkv)
    k, v = (
        torch.cat([shared[group.prefix].expand(len(rows), -1, -1, -1), own], dim=1)
        for shared, own in zip(unedited, (k, v), strict=True)
    )
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    visible = ~group.hidden(block.window, q.device)
    z = scaled_dot_product_attention(q, k, v, visible, scale=block.scale, enable_gqa=True)
    return z.transpose(1, 2)


def _scores(
    block: Block, q: Heads, k: Heads, unedited_k: Heads, group: Group, rows: Tensor
) -> Weights:
    kv_heads, (cells, n_own) = k.shape[1], rows.shape
    queries, keys = _by_kv_head(q, rows, kv_heads), _by_kv_head(k, rows, kv_heads)
    # A batch of one-row products is far slower than the same sums done elementwise.
    own = (queries * keys).sum(-1, keepdim=True) if n_own == 1 else queries @ keys.mT
    shared = queries.flatten(1, 2) @ unedited_k[group.prefix].permute(1, 2, 0)
    scores = torch.cat([shared.unflatten(1, queries.shape[1:3]), own], dim=-1).mul_(block.scale)
    scores = soft_capped(scores, block.soft_cap)
    by_token = scores.view(kv_heads, cells, n_own, -1, scores.shape[-1])
    by_token.masked_fill_(group.hidden(block.window, q.device)[:, None], -torch.inf)
    return scores


def _by_kv_head(
    x: Float[Tensor, "row head d"], rows: Int[Tensor, "cell own"], kv_heads: int
) -> Float[Tensor, "kv_head cell query d"]:
    """Gather a group's rows. Heads that share keys become further queries of one product."""
    # Rows first: a selection from a transposed view copies every row of the batch.
    picked = (
        x.index_select(0, rows.flatten().to(x.device)).unflatten(1, (kv_heads, -1)).transpose(0, 1)
    )
    return picked.reshape(kv_heads, len(rows), -1, x.shape[-1])


def _by_row(
    x: Float[Tensor, "kv_head cell query d"], rows: Int[Tensor, "cell own"]
) -> Float[Tensor, "cell own head d"]:
    return x.unflatten(2, (rows.shape[1], -1)).permute(1, 2, 0, 3, 4).flatten(2, 3)


def attend_masked(
    block: Block, q: Heads, k: Heads, v: Heads, visible: Bool[Tensor, "row key"]
) -> Heads:
    """All rows against all keys in one call, which is quickest for a few hundred."""
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    z = scaled_dot_product_attention(
        q, k, v, visible.to(q.device), scale=block.scale, enable_gqa=True
    )
    return z[0].transpose(0, 1).contiguous()


def pattern(
    block: Block, q: Heads, k: Heads, queries: Sequence[int]
) -> Float[Tensor, "query head key"]:
    """Some rows of the attention pattern of one text, whose tokens are the rows of q and k."""
    by_kv_head = q[list(queries)].unflatten(1, (k.shape[1], -1))
    scores = torch.einsum("qghd,kgd->qghk", by_kv_head, k).flatten(1, 2) * block.scale
    distance = q.new_tensor(queries, dtype=torch.long)[:, None] - torch.arange(
        len(k), device=q.device
    )
    hidden = (distance < 0) | (distance >= (block.window or len(k)))
    scores = soft_capped(scores, block.soft_cap).masked_fill(hidden[:, None], -torch.inf)
    return scores.softmax(-1, dtype=torch.promote_types(q.dtype, torch.float32))
