"""The unedited run of a tree of texts, which edited passes start from and copy from."""

from collections.abc import Collection

import torch
from torch import Tensor

from tomlens.engine.fast.attention import Group
from tomlens.engine.fast.block import Resid, from_heads, up_to_heads
from tomlens.engine.fast.parts import Parts
from tomlens.engine.fast.tree import TokenTree


class Unedited:
    """Runs as far as the wanted (site, layer) values, and keeps only those, a row per node."""

    def __init__(self, parts: Parts, tree: TokenTree, wanted: Collection[tuple[str, int]]) -> None:
        self.tree = tree
        self.values: dict[tuple[str, int], Tensor] = {}
        self._wanted = wanted

        indices = parts.adapter.indices
        positions = indices(tree.positions)
        rotation = parts.rotation(positions)
        active = []
        for branch in tree.branches:
            path = indices(branch.path)
            own, prefix = path[None, branch.start :], path[: branch.start]
            active.append((Group(own, prefix, positions[path], torch.zeros_like(path)), 1))

        resid = _embed(parts, tree)
        for layer in range(max(layer for _, layer in wanted) + 1):
            z = up_to_heads(parts, layer, self("resid", layer, resid), rotation, active, None, self)
            resid = self("resid_post", layer, from_heads(parts, layer, resid, z, self))

    def __call__(self, site: str, layer: int, values: Tensor) -> Tensor:
        if self.wants(site, layer):
            self.values[site, layer] = values
        return values

    def wants(self, site: str, layer: int) -> bool:
        return (site, layer) in self._wanted


def _embed(parts: Parts, tree: TokenTree) -> Resid:
    """The model's own way into block 0, whatever it adds or scales."""
    longest = max(len(branch.tokens) for branch in tree.branches)
    padded = [b.tokens + b.tokens[-1:] * (longest - len(b.tokens)) for b in tree.branches]
    embedded = parts.adapter.run(parts.adapter.indices(padded), stop_at_layer=0)
    return torch.cat(
        [row[b.start : len(b.tokens)] for row, b in zip(embedded, tree.branches, strict=True)]
    )
