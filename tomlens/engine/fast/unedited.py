"""The run of a tree of texts under their own changes alone, which passes start and copy from."""

from collections import defaultdict
from collections.abc import Collection, Sequence

import torch
from jaxtyping import Float
from torch import Tensor

from tomlens.engine.edits import Tokens
from tomlens.engine.fast.attention import Group
from tomlens.engine.fast.block import from_heads, up_to_heads
from tomlens.engine.fast.parts import Parts
from tomlens.engine.fast.tree import TokenTree
from tomlens.engine.schedule import Schedule


class Unedited:
    """Runs as far as the wanted (site, layer) values, and keeps only those, a row per node."""

    def __init__(self, parts: Parts, tree: TokenTree, wanted: Collection[tuple[str, int]]) -> None:
        self.tree = tree
        self.values: dict[tuple[str, int], Tensor] = {}
        self._wanted, self._schedule = wanted, Schedule(tree.changes)

        positions = parts.adapter.indices(tree.positions)
        rotation, active = parts.rotation(positions), _groups(parts, tree, positions)
        # Texts that differ only in their changes have the same embeddings.
        texts = list(dict.fromkeys(branch.tokens for branch in tree.branches))
        embedded = dict(zip(texts, embed(parts, texts), strict=True))
        resid = torch.cat([embedded[b.tokens][b.start : len(b.tokens)] for b in tree.branches])
        del embedded

        for layer in range(max(layer for _, layer in wanted) + 1):
            resid = self("resid", layer, resid)
            z = up_to_heads(parts, layer, resid, rotation, active, None, self)
            resid = self("resid_post", layer, from_heads(parts, layer, resid, z, self))

    def __call__(self, site: str, layer: int, values: Tensor) -> Tensor:
        if self._schedule.wants(site, layer):
            # A copy, since one block's output is kept and is also the next one's input.
            values = self._schedule(site, layer, values.clone())
        if (site, layer) in self._wanted:
            self.values[site, layer] = values
        return values

    def wants(self, site: str, layer: int) -> bool:
        return (site, layer) in self._wanted or self._schedule.wants(site, layer)


def embed(parts: Parts, texts: Sequence[Tokens]) -> Float[Tensor, "text pos d_model"]:
    """The model's own way into block 0, whatever it adds or scales."""
    longest = max(map(len, texts))
    padded = [text + text[-1:] * (longest - len(text)) for text in texts]
    return parts.adapter.run(parts.adapter.indices(padded), stop_at_layer=0)


def _groups(parts: Parts, tree: TokenTree, positions: Tensor) -> list[tuple[Group, int]]:
    """Branches of one length from one node, such as a prompt's steerings, attend together."""
    siblings = defaultdict(list)
    for branch in tree.branches:
        parent = branch.path[branch.start - 1] if branch.start else None
        siblings[parent, len(branch.path)].append(branch)
    groups = []
    for branches in siblings.values():
        path, start = parts.adapter.indices(branches[0].path), branches[0].start
        own = parts.adapter.indices([branch.path[start:] for branch in branches])
        groups.append((Group(own, path[:start], positions[path], torch.zeros_like(path)), len(own)))
    return groups
