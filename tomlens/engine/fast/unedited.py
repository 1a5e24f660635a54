"""The run of a tree of texts under their own changes alone, which passes start and copy from."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from functools import cache, partial

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from tomlens.edits.sites import NEURON
from tomlens.engine.editing.schedule import Schedule
from tomlens.engine.fast.attention import Group, attend, attend_masked
from tomlens.engine.fast.block import KEYS, attention_taps, from_heads, project
from tomlens.engine.fast.parts import Parts
from tomlens.engine.fast.tree import TokenTree
from tomlens.engine.runners.jobs import Item, TokenEdits, fit_keys, shared_length

# A shorter common beginning costs less to compute again than to keep.
_WORTH_KEEPING = 8
# Up to so many nodes, attention over the whole tree with a mask beats attention by branch.
_FOR_ONE_CALL = 512
_AFTER_HEADS = ("attn", NEURON, "mlp", "resid_post")


@dataclass
class Trunk:
    """What all texts of a tree began with, such as an instruction, kept for the next tree."""

    tokens: list[tuple[int, TokenEdits]] = field(default_factory=list)
    values: dict[tuple[str, int], Tensor] = field(default_factory=dict)
    # If the next tree is built to begin with all of these values' nodes: how many they are.
    nodes: int = 0


class Unedited:
    """Runs as far as the wanted (site, layer) values, and keeps only those, a row per node."""

    def __init__(
        self,
        parts: Parts,
        tree: TokenTree,
        wanted: Collection[tuple[str, int]],
        earlier: Trunk | None = None,
        scored: Collection[int] | None = None,
    ) -> None:
        """With `scored`, only those nodes go on after the last attention. The rest get zeros."""
        self.parts, self.tree = parts, tree
        self.values: dict[tuple[str, int], Tensor] = {}
        layers = range(max(layer for _, layer in wanted) + 1)
        self._wanted, self._kept = wanted, {*wanted, *((s, n) for s in (KEYS, "v") for n in layers)}
        self._earlier = earlier or Trunk()
        tokens = [] if self._earlier.nodes else tree.trunk
        self.trunk = Trunk(tokens if len(tokens) >= _WORTH_KEEPING else [])
        # The first nodes, whose values are taken from the earlier trunk.
        is_whole = self._kept <= self._earlier.values.keys()
        known = (self._earlier.nodes or shared_length(tokens, self._earlier.tokens)) * is_whole
        # A trunk may have skipped the end of the last block, so no scored node is taken from it.
        self._known = known = min(known, *scored) if scored else known
        self._schedule = Schedule(tree.changes[known:])

        positions = parts.view.indices(tree.positions)
        rotation = parts.rotation(positions[known:])
        groups = cache(partial(_groups, parts, tree, positions, known))
        visible = cache(partial(_visible, tree, positions, known))
        # Texts that differ only in their changes have the same embeddings.
        texts = list(dict.fromkeys(branch.tokens for branch in tree.branches))
        embedded = dict(zip(texts, parts.view.embed(texts), strict=True))
        resid = torch.cat([embedded[b.tokens][b.start : len(b.tokens)] for b in tree.branches])
        resid = resid[known:]
        del embedded

        for layer in layers:
            block = parts.blocks[layer]
            resid = self("resid", layer, block.receive(resid))
            q, k, v = project(parts, layer, resid, rotation, self)
            k, v = self._whole((KEYS, layer), k), self._whole(("v", layer), v)
            # A weight of 0 times a value of NaN is NaN, which would spread to texts that never
            # read that token. So it is left out here, and only its real readers get NaN.
            total = k.sum((1, 2), dtype=torch.float32) + v.sum((1, 2), dtype=torch.float32)
            is_broken = ~total.isfinite()
            if has_broken := not total.is_meta and bool(is_broken.any()):
                k, v = (x.masked_fill(is_broken[:, None, None], 0) for x in (k, v))
            if not (block.soft_cap or self.wants("pattern", layer)) and len(tree) <= _FOR_ONE_CALL:
                z = attend_masked(block, q, k, v, visible(block.window))
            else:
                own = q, k[known:], v[known:]
                z = attend(block, own, (k, v), groups(), attention_taps(self, layer))
            if has_broken:
                z[(visible(block.window).to(z.device) & is_broken).any(1)] = torch.nan
            if layer == layers[-1] and not any((site, layer) in wanted for site in _AFTER_HEADS):
                self("head", layer, z)
                break
            if layer == len(parts.blocks) - 1 and scored and self._may_skip(layer):
                self._finish(layer, resid, z, scored)
                break
            resid = self("resid_post", layer, from_heads(parts, layer, resid, z, self))
        self._earlier = Trunk()

    def logits(self, item: Item) -> Float[Tensor, " vocab"]:
        final = self.values["resid_post", len(self.parts.blocks) - 1]
        resid = final[None, self.tree.slots[item][item.last]]
        return self.parts.logits(self.parts.final_norm(resid), None)[0]

    def _may_skip(self, layer: int) -> bool:
        """Changes, and sites inside the block's second half, count on having every row."""
        is_changed = any(self._schedule.wants(site, layer) for site in ("head", *_AFTER_HEADS))
        is_read = any((site, layer) in self._wanted for site in _AFTER_HEADS[:-1])
        return not (is_changed or is_read)

    def _finish(self, layer: int, resid: Tensor, z: Tensor, scored: Collection[int]) -> None:
        rows = self.parts.view.indices(sorted(scored)) - self._known
        z, final = self("head", layer, z), torch.zeros_like(resid)
        final[rows] = from_heads(self.parts, layer, resid[rows], z[rows], Schedule(()))
        self("resid_post", layer, final)

    def __call__(self, site: str, layer: int, values: Tensor) -> Tensor:
        key = site, layer
        if self._schedule.wants(*key):
            # A copy, since one block's output is kept and is also the next one's input.
            values = self._schedule(site, layer, values.clone())
        if key in self._wanted:
            self.values[key] = self._whole(key, values)
        if key in self._kept and (length := len(self.trunk.tokens)):
            self.trunk.values[key] = self._whole(key, values[: length - self._known]).clone()
        return values

    def wants(self, site: str, layer: int) -> bool:
        return (site, layer) in self._wanted or self._schedule.wants(site, layer)

    def _whole(self, key: tuple[str, int], values: Tensor) -> Tensor:
        if not self._known:
            return values
        known = self._earlier.values[key][: self._known]
        return torch.cat(
            [fit_keys(known, values.shape[-1]) if key[0] == "pattern" else known, values]
        )


def _visible(
    tree: TokenTree, positions: Tensor, known: int, window: int | None
) -> Bool[Tensor, "row node"]:
    """A node sees itself and its ancestors."""
    on_one_path = torch.zeros(len(tree), len(tree), dtype=torch.bool, device=positions.device)
    for branch in tree.branches:
        first = branch.path[branch.start]
        on_one_path[first : branch.path[-1] + 1, branch.path] = True
    distance = positions[:, None] - positions
    return (on_one_path & (distance >= 0) & (distance < (window or len(tree))))[known:]


def _groups(
    parts: Parts, tree: TokenTree, positions: Tensor, known: int
) -> list[tuple[Group, int]]:
    """Branches of one length from one node, such as a prompt's steerings, attend together."""
    siblings = defaultdict(list)
    for branch in tree.branches:
        start, end = max(branch.start, bisect_left(branch.path, known)), len(branch.path)
        if start < end:
            siblings[branch.path[start - 1] if start else None, start, end].append(branch)
    groups = []
    for (_, start, _), branches in siblings.items():
        path = parts.view.indices(branches[0].path)
        own = parts.view.indices([branch.path[start:] for branch in branches]) - known
        groups.append((Group(own, path[:start], positions[path], torch.zeros_like(path)), len(own)))
    return groups
