"""Attention for the fast engine, in which many reruns read one copy of the keys they share.

The fast engine runs all prompts once with no patches, as a prefix tree whose *nodes* are tokens.
That is the *unedited run*. A *rerun* computes a patched prompt again, from its first changed token
on. Those tokens are its *own*, and each is one *row* of the tensors here.

A rerun's own tokens attend to each other, and to the *prefix*, the tokens before them. The keys and
values of the prefix come from the unedited run. `batch.py` and `unedited.py` call `attend` on
a CPU. On a GPU they use `tiles.py`.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from tomlens.edits.sites import SCORES
from tomlens.engine.fast.parts import Block, Rotation
from tomlens.engine.model.output_head import soft_capped
from tomlens.engine.runners.jobs import fit_keys

Heads = Float[Tensor, "row head d_head"]
Weights = Float[Tensor, "kv_head rerun query key"]
# Returns the heads' outputs. It takes the arguments of `attend`, except the groups.
Attention = Callable[
    [
        Block,
        tuple[Heads, Heads, Heads],
        tuple[Heads, Heads],
        Mapping[str, Callable[[Tensor], Tensor]],
    ],
    Heads,
]
# torch's fused attention kernel needs a copy of the prefix for each rerun. That pays while the
# prefix is shorter than this many times a rerun's own tokens.
_MAX_PREFIX_RATIO = 4


@dataclass
class Group:
    """Reruns that compute the same tokens of one text, and so can attend in one call.

    The unedited run uses groups too, for branches of its tree that start at the same node.

    Attributes:
        rows: For each rerun, the batch's rows that hold its own tokens.
        prefix: The tree's nodes for the tokens before those, which are read from the unedited run.
        positions: The position of each key: first the prefix, then a rerun's own tokens.
        branches: For each key, 0 in the prompt and otherwise the number of its answer. All answers
            follow the prompt in one rerun, and must not see each other.
    """

    rows: Int[Tensor, "rerun own"]
    prefix: Int[Tensor, " shared"]
    positions: Int[Tensor, " key"]
    branches: Int[Tensor, " key"]
    _hidden: dict[tuple[int | None, torch.device], Tensor] = field(default_factory=dict)

    def hidden(self, window: int | None, device: torch.device) -> Bool[Tensor, "own key"]:
        """Return the attention mask, which is True where a token may not attend to a key."""
        if (window, device) not in self._hidden:
            own = slice(len(self.prefix), None)
            distance = self.positions[own, None] - self.positions
            apart = (self.branches != 0) & (self.branches[own, None] != self.branches)
            hidden = (distance < 0) | apart
            hidden = hidden if window is None else hidden | (distance >= window)
            self._hidden[window, device] = hidden.to(device)
        return self._hidden[window, device]


def rotate(x: Heads, rotation: Rotation | None) -> Heads:
    """Apply the rotary position embedding, if any. It may cover only part of each head."""
    if rotation is None:
        return x
    cos, sin = (table[: len(x)].to(x.device) for table in rotation)
    width = cos.shape[-1]
    first, second = x[..., :width].chunk(2, dim=-1)
    turned = (x[..., :width] * cos).addcmul_(torch.cat([-second, first], dim=-1), sin).to(x.dtype)
    return turned if width == x.shape[-1] else torch.cat([turned, x[..., width:]], dim=-1)


def softmax(block: Block, scores: Tensor, heads: tuple[int, ...]) -> Tensor:
    """Turn scores into attention weights, in float32 at least.

    `heads` is the shape in which a number for each head lines up with the axes before the keys.
    """
    precise = torch.promote_types(scores.dtype, torch.float32)
    if block.sinks is None:
        return scores.softmax(-1, dtype=precise)
    sinks = block.sinks.to(precise).view(*heads, 1).expand(*scores.shape[:-1], 1)
    return torch.cat([scores.to(precise), sinks], dim=-1).softmax(-1)[..., :-1].contiguous()


def attend(
    block: Block,
    qkv: tuple[Heads, Heads, Heads],
    unedited: tuple[Heads, Heads],
    active: Sequence[tuple[Group, int]],
    hooks: Mapping[str, Callable[[Tensor], Tensor]],
) -> Heads:
    """Return the output of the heads, z, for every row.

    Args:
        block: The block whose attention this is.
        qkv: The queries, keys and values of the rows.
        unedited: The keys and values of the unedited run, for each node of the tree.
        active: Each group, with how many of its reruns have joined the batch so far.
        hooks: Functions that read or edit the attention scores or the pattern, by site.
    """
    q, k, v = qkv
    # `members` collects the groups whose weights are computed below, without the fused kernel.
    z, members = torch.empty_like(q), []
    for group, count in active:
        rows = group.rows[:count]
        if hooks or block.needs_scores or len(group.prefix) >= _MAX_PREFIX_RATIO * rows.shape[1]:
            members.append((group, rows))
        else:
            z[rows] = _attend_fused(block, qkv, unedited, group, rows)

    def hooked(site: str, parts: Iterable[Weights]) -> Iterable[Weights]:
        """Pass all groups' weights through the site's hook, which wants one tensor by row."""
        if site not in hooks:
            return parts
        listed = list(zip((rows for _, rows in members), parts, strict=True))
        by_row = q.new_zeros(*q.shape[:2], max(w.shape[-1] for _, w in listed))
        for rows, w in listed:
            by_row[rows] = fit_keys(_by_row(w, rows), by_row.shape[-1])
        by_row = hooks[site](by_row)
        return [_by_kv_head(by_row[..., : w.shape[-1]], rows, len(w)) for rows, w in listed]

    scores = hooked(SCORES, (_scores(block, q, k, unedited[0], *member) for member in members))
    per_kv_head = q.shape[1] // k.shape[1]
    by_head = (s.unflatten(2, (-1, per_kv_head)) for s in scores)
    shape = k.shape[1], 1, 1, per_kv_head
    weights = hooked(
        "pattern", (softmax(block, s, shape).flatten(2, 3).to(q.dtype) for s in by_head)
    )

    for (group, rows), w in zip(members, weights, strict=True):
        shared, kv_heads = len(group.prefix), len(w)
        own = _by_kv_head(v, rows, kv_heads)
        mixed = w[..., shared:] * own if rows.shape[1] == 1 else w[..., shared:] @ own
        values = unedited[1][group.prefix].transpose(0, 1)
        mixed += (w[..., :shared].flatten(1, 2) @ values).view_as(mixed)
        z[rows] = _by_row(mixed, rows)
    return z


def _attend_fused(
    block: Block, qkv: Sequence[Heads], unedited: Sequence[Heads], group: Group, rows: Tensor
) -> Float[Tensor, "rerun own head d"]:
    """Attend with torch's fused kernel, for which each rerun gets a copy of the prefix."""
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
    """Return a group's masked attention scores: first for the prefix, then for its own tokens."""
    kv_heads, (n_reruns, n_own) = k.shape[1], rows.shape
    queries, keys = _by_kv_head(q, rows, kv_heads), _by_kv_head(k, rows, kv_heads)
    # A batch of one-row products is far slower than the same sums done elementwise.
    own = (queries * keys).sum(-1, keepdim=True) if n_own == 1 else queries @ keys.mT
    shared = queries.flatten(1, 2) @ unedited_k[group.prefix].permute(1, 2, 0)
    scores = torch.cat([shared.unflatten(1, queries.shape[1:3]), own], dim=-1).mul_(block.scale)
    scores = soft_capped(scores, block.soft_cap)
    by_token = scores.view(kv_heads, n_reruns, n_own, -1, scores.shape[-1])
    by_token.masked_fill_(group.hidden(block.window, q.device)[:, None], -torch.inf)
    return scores


def _by_kv_head(
    x: Float[Tensor, "row head d"], rows: Int[Tensor, "rerun own"], kv_heads: int
) -> Float[Tensor, "kv_head rerun query d"]:
    """Gather a group's rows by key-value head. Heads that share keys become further queries."""
    # Rows first: a selection from a transposed view copies every row of the batch.
    picked = x.index_select(0, rows.flatten().to(x.device)).unflatten(1, (kv_heads, -1))
    return picked.transpose(0, 1).reshape(kv_heads, len(rows), -1, x.shape[-1])


def _by_row(
    x: Float[Tensor, "kv_head rerun query d"], rows: Int[Tensor, "rerun own"]
) -> Float[Tensor, "rerun own head d"]:
    """Undo the layout of `_by_kv_head`."""
    return x.unflatten(2, (rows.shape[1], -1)).permute(1, 2, 0, 3, 4).flatten(2, 3)


def attend_masked(
    block: Block, q: Heads, k: Heads, v: Heads, visible: Bool[Tensor, "row key"]
) -> Heads:
    """Attend from all rows to all keys in one masked call: quickest for a few hundred rows."""
    q, k, v = (x.transpose(0, 1)[None] for x in (q, k, v))
    visible = visible.to(q.device)
    z = scaled_dot_product_attention(q, k, v, visible, scale=block.scale, enable_gqa=True)
    return z[0].transpose(0, 1).contiguous()


def pattern(
    block: Block, q: Heads, k: Heads, queries: Sequence[int]
) -> Float[Tensor, "query head key"]:
    """Return one text's attention pattern at the positions `queries`. Its tokens are the rows."""
    by_kv_head = q[list(queries)].unflatten(1, (k.shape[1], -1))
    scores = torch.einsum("qghd,kgd->qghk", by_kv_head, k).flatten(1, 2) * block.scale
    positions = torch.arange(len(k), device=q.device)
    distance = positions.new_tensor(queries)[:, None] - positions
    hidden = (distance < 0) | (distance >= (block.window or len(k)))
    scores = soft_capped(scores, block.soft_cap).masked_fill(hidden[:, None], -torch.inf)
    return softmax(block, scores, (-1,))
