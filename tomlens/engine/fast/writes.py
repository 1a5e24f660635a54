"""`Writes`: the patches of all reruns in a batch, gathered so that many take one operation.

A *rerun* is the part of a patched pass that the fast engine computes (`batch.py`), with one *row*
for each token. A patch overwrites some rows at a *hook point*, a kind of activation in one layer.
It copies from *nodes*, the rows of the run with no patches, or else brings its own values.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import product

import numpy as np
import torch
from torch import Tensor

from tomlens.engine.fast.tree import TokenTree
from tomlens.engine.model.view import SiteLayer
from tomlens.engine.runners.jobs import Copy, Hide, Patch, fit_keys


@dataclass
class _Alike:
    """Patches at one hook point that differ only in where they read and write.

    Attributes:
        first: One of them, which stands for the kind of all.
        links: Three numbers for each token: its row, its head, and the node that it copies or the
            key that it hides.
        given: The new values, if the patches bring tensors.
        index: The links on the device, once all are known.
    """

    first: Patch
    links: list[int] = field(default_factory=list)
    given: list[Tensor] = field(default_factory=list)
    index: Sequence[Tensor] = ()


class Writes:
    """The patches of a batch, by hook point. Their indices go to the device at once, beforehand.

    Args:
        placed: Each patch, with the row of each of its positions.
        tree: The texts that patches copy from.
        indices: Makes a tensor of indices on the model's device.
    """

    def __init__(
        self,
        placed: Iterable[tuple[Patch, Sequence[int]]],
        tree: TokenTree,
        indices: Callable[[np.ndarray], Tensor],
    ) -> None:
        self._at: dict[SiteLayer, dict[object, _Alike]] = defaultdict(dict)
        for patch, rows in placed:
            new, head, here = patch.new, patch.head, self._at[patch.site, patch.layer]
            if isinstance(new, Copy):
                kind: object = Copy
                source = tree.nodes_of[new.item]
                links: Iterable[tuple[int, int]]
                links = zip(rows, [source[p] for p in new.positions], strict=True)
            elif isinstance(new, Hide):
                kind, links = Hide, product(rows, new.keys)
            else:
                kind = (new.shape[1:], new.device) if isinstance(new, Tensor) else new
                links = product(rows, [0])
            if (alike := here.get((kind, head is None))) is None:
                alike = here[kind, head is None] = _Alike(patch)
            for row, origin in links:
                alike.links += row, head or 0, origin
            if isinstance(new, Tensor):
                given = new if head is None else new[:, head]
                alike.given.append(given.expand(len(rows), *given.shape[1:]))
        if groups := [alike for here in self._at.values() for alike in here.values()]:
            joined = indices(np.concatenate([alike.links for alike in groups]).reshape(-1, 3))
            parts = joined.split([len(alike.links) // 3 for alike in groups])
            for alike, part in zip(groups, parts, strict=True):
                alike.index = part.unbind(1)

    def __contains__(self, key: SiteLayer) -> bool:
        return key in self._at

    def apply(self, key: SiteLayer, values: Tensor, unedited: Mapping[SiteLayer, Tensor]) -> None:
        """Write the patches at this hook point into its values."""
        for alike in self._at[key].values():
            (rows, heads, origins), new = alike.index, alike.first.new
            head = () if alike.first.head is None else (heads,)
            if isinstance(new, Hide):
                values[rows, :, origins] = values.new_full((), -torch.inf)
            elif isinstance(new, Copy | Tensor):
                new = torch.cat(alike.given) if alike.given else unedited[key][origins, *head]
                new = fit_keys(new, values.shape[-1]) if key[0] == "pattern" else new
                values[rows, *head] = new.to(values)
            else:
                values[rows, *head] = values.new_full((), new)
