"""`FeaturePatches`: patches the features of a sparse autoencoder, in place of a whole activation.

A *dictionary* is such an autoencoder (`engine/editing/dictionary.py`). `Replacement` says what a
patch of the whole site would write, and where. Here that value is encoded, and only some of its
*features* are written. The other features and the dictionary's error term stay as they are.

A pair has two prompts, or *sides*, and a *column* is the tokens that are patched as a unit.
"""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from itertools import product
from typing import NamedTuple

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from tomlens.engine.editing.dictionary import Dictionary
from tomlens.engine.run.activations import read_prompts
from tomlens.engine.run.loop import Piece
from tomlens.engine.runners.jobs import Copy, Item, Patch, PlacedEdits, Positions, TokenEdit
from tomlens.methods.patching.replacement import SIDES, Replacement, Side

# Two activations of a feature that differ by less than this share are equal but for rounding.
_ROUNDING = 1e-6
# How many tokens are decoded at a time, each with another feature changed.
_ROWS_AT_ONCE = 256


class _Column(NamedTuple):
    """The tokens of one column: their activations, their features, and the features to write."""

    positions: Positions
    values: Float[Tensor, "pos unit"]
    own: Float[Tensor, "pos feature"]
    new: Float[Tensor, "pos feature"]

    @property
    def differs(self) -> Bool[Tensor, "pos feature"]:
        return (self.new - self.own).abs() > _ROUNDING * self.own.abs()


class FeaturePatches:
    """Makes the token edits that patch features, for any pair, side and column of tokens.

    Attributes:
        explained: After `prepare`, the share of the site's variance that the dictionary explains.
        notes: After `prepare`, any warnings about the dictionary.
    """

    def __init__(self, replacement: Replacement, dictionary: Dictionary) -> None:
        self.replacement, self.dictionary = replacement, dictionary
        self.explained, self.notes = np.nan, list[str]()
        self._patches: dict[tuple[int, Side, int], Patch] = {}
        # For each prompt: the positions that were read, and the activations there.
        self._read: dict[Item, tuple[Positions, Float[Tensor, "pos unit"]]] = {}
        self._encoded = lru_cache(maxsize=4)(self._encode)

    def prepare(self, sides: Sequence[Side]) -> None:
        """Check the dictionary, and read the activations that patching these sides needs."""
        replacement, site, layer = self.replacement, self.dictionary.site, self.dictionary.layer
        experiment, by_pair = replacement.experiment, replacement.columns.by_pair
        used = [
            (replacement.item(index, side), tuple(p for c in columns for p in getattr(c, side)))
            for (index, columns), side in product(enumerate(by_pair), SIDES)
        ]
        self.explained, self.notes = self.dictionary.check_fit(experiment.runner, used)
        replacement.prepare([layer], self.dictionary.encode)

        wanted, names = defaultdict[Item, set[int]](set), dict[Item, str]()
        for key in product(range(len(by_pair)), sides, range(len(by_pair[0]))):
            (patch,) = replacement.patches(*key, layer, [None])
            self._patches[key], copies = patch, [Copy(replacement.item(*key[:2]), patch.positions)]
            for copy in [*copies, patch.new] if isinstance(patch.new, Copy) else copies:
                wanted[copy.item].update(copy.positions)
                names[copy.item] = replacement.pairs[key[0]].name
        pieces = [Piece(names[item], [item]) for item in wanted]
        positions = [tuple(sorted(some or {0})) for some in wanted.values()]
        found = read_prompts(
            experiment, f"read {site}", pieces, site, [layer], lambda _, x: x[0], positions
        )
        for item, at, values in zip(wanted, positions, found, strict=True):
            self._read[item] = at, torch.tensor(values, device=experiment.view.device)

    def changed(self, index: int, side: Side, column: int) -> Bool[np.ndarray, " feature"]:
        """Which features a patch would change. One that is inactive in both prompts is not."""
        return self._column(index, side, column).differs.any(0).cpu().numpy()

    def each(
        self, index: int, side: Side, column: int, features: Sequence[int]
    ) -> list[tuple[PlacedEdits, ...]]:
        """For each of these features, the edits that patch it alone.

        Nothing before it is patched, so its changes are known beforehand, and are decoded together.
        """
        positions, values, _, new = tokens = self._column(index, side, column)
        numbers = torch.tensor(list(features), dtype=torch.long, device=new.device)
        edits: list[list[PlacedEdits]] = [[] for _ in features]
        links = tokens.differs[:, numbers].nonzero()
        for some in links.split(_ROWS_AT_ONCE) if len(links) else ():
            rows, patched = some[:, 0], numbers[some[:, 1]]
            with torch.no_grad():
                write = partial(_written, patched, new[rows, patched])
                changes = self.dictionary.change(values[rows], write)
            for (row, which), change in zip(some.tolist(), changes, strict=True):
                edits[which].append(self._placed(partial(_added, change), positions[row]))
        return list(map(tuple, edits))

    def together(
        self, index: int, side: Side, column: int, features: Sequence[int]
    ) -> tuple[PlacedEdits, ...]:
        """The edits that patch all these features at once, whatever is patched before them."""
        tokens = self._column(index, side, column)

        def rule(new: Float[Tensor, " feature"]) -> Callable[[Tensor], Tensor]:
            return partial(self.dictionary.edited, features, new.to)

        placed = zip(tokens.new[:, list(features)], tokens.positions, strict=True)
        return tuple(self._placed(rule(new), position) for new, position in placed)

    def _placed(self, rule: Callable[[Tensor], Tensor], position: int) -> PlacedEdits:
        edit = TokenEdit(self.dictionary.site, self.dictionary.layer, None, rule)
        return PlacedEdits((edit,), frozenset([position]), False)

    def _column(self, index: int, side: Side, column: int) -> _Column:
        patch, item = self._patches[index, side, column], self.replacement.item(index, side)

        def rows(of: Item, positions: Positions) -> list[int]:
            return list(map(self._read[of][0].index, positions))

        own, new = self._encoded(item)[rows(item, patch.positions)], patch.new
        if isinstance(new, Copy):
            new = self._encoded(new.item)[rows(new.item, new.positions)]
        new = new.to(own) if isinstance(new, Tensor) else torch.zeros_like(own)
        return _Column(patch.positions, self._read[item][1][rows(item, patch.positions)], own, new)

    @torch.no_grad()
    def _encode(self, item: Item) -> Float[Tensor, "pos feature"]:
        return self.dictionary.encode(self._read[item][1])


def _written(numbers: Tensor, new: Tensor, features: Float[Tensor, "row feature"]) -> Tensor:
    """Write one new value into each row, at that row's own feature."""
    return features.scatter(1, numbers[:, None].to(features.device), new[:, None].to(features))


def _added(change: Float[Tensor, " unit"], values: Float[Tensor, "row unit"]) -> Tensor:
    return values + change.to(values)
