"""`SweepPlan` lists the forward passes of one call of `patch`, and labels their scores.

Such a call is a *sweep*. For each pair of a clean and a corrupt prompt, it makes one pass for each
*cell*: a layer, a *column* (a token or a named span) and perhaps a *part*, which is a head, a
neuron or a feature of a sparse autoencoder. With *screening*, all cells are estimated from
gradients, and only the `chosen` ones get a pass. If the prompts differ in length, some tokens have
no *partner* in the other prompt and stay unpatched. One more pass for each layer then measures the
*ceiling*: the effect of patching every token that has a partner.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Bool, Float

from tomlens.edits.sites import NEURON, layer_axis
from tomlens.engine.run.scoring import CLEAN, CORRUPT, EDITED, METRIC, unedited_data
from tomlens.engine.runners.jobs import Job, Pass, Patch, PlacedEdits, Scores, TokenEdit
from tomlens.engine.text.columns import choose_columns, column_tokens, count_unpatched
from tomlens.engine.text.tokens import TokenPair
from tomlens.methods.patching.applied import AppliedEdits, Index
from tomlens.methods.patching.features import FeaturePatches
from tomlens.methods.patching.replacement import Replacement, Side, swap
from tomlens.results.cells import Cell
from tomlens.stories.pair import Pair

Chosen = Bool[np.ndarray, "layer column part"]
Estimates = Float[np.ndarray, "pair layer column part"]


@dataclass
class SweepPlan:
    """A sweep whose arguments are checked, laid out as passes before anything runs.

    Attributes:
        replacement: Makes the patch of each cell.
        pairs: All pairs that were given.
        groups: For each of them, a name that the pairs of one story share.
        kept: The indices of the pairs that are swept. only="correct" leaves some out.
        side: The prompt that is run and patched.
        windows: For each of the `layers`, the layers that are patched together.
        features: In a sweep of features, makes the edits that patch them.
        applied: With `apply`, has the edits that take the place of the patches.
    """

    replacement: Replacement
    pairs: list[Pair]
    groups: list[str]
    kept: list[int]
    layers: list[int]
    side: Side
    windows: list[list[int]]
    features: FeaturePatches | None = None
    applied: AppliedEdits | None = None
    _changing: dict[int, Chosen] = field(default_factory=dict)

    @property
    def tokens(self) -> list[TokenPair]:
        """The tokenized pairs that are swept."""
        return [self.replacement.pairs[index] for index in self.kept]

    @cached_property
    def axis(self) -> str | None:
        """What the parts are: "head", "neuron" or "feature". It is None for whole layers."""
        if self.features or self.replacement.site == NEURON:
            return "feature" if self.features else "neuron"
        return "head" if self.replacement.experiment.view.heads(self.replacement.site) else None

    @cached_property
    def shape(self) -> tuple[int, int, int]:
        """The numbers of layers, token columns and parts."""
        replacement = self.replacement
        parts = replacement.experiment.view.units(replacement.site) if self.axis else 1
        parts = self.features.dictionary.size if self.features else parts
        return len(self.layers), len(replacement.columns.names), parts

    def cells(self) -> dict[Index, Cell]:
        """Every cell, as the function `apply` gets it."""
        columns, found = self.replacement.columns, {}
        common: dict[str, Any] = {"site": self.replacement.site, "at": columns.at, "linked": False}
        common |= {"columns": len(columns.names), "chosen_on": frozenset()}
        common |= {"dictionary": self.features.dictionary.given} if self.features else {}
        has_windows = any(window[1:] for window in self.windows)
        for row, column, part in product(*map(range, self.shape)):
            place: dict[str, Any] = {"layer": self.layers[row]}
            place |= {self.axis: part} if self.axis else {}
            place |= {"position": columns.names[column]} if columns.swept else {}
            window = tuple(self.windows[row]) if has_windows else ()
            found[row, column, part] = Cell(tuple(place.values()), window=window, **place, **common)
        return found

    def prepare(self) -> None:
        """Make the reads and checks that need the model. Call it before asking for passes."""
        if self.features:
            self.features.prepare([self.side])
        else:
            self.replacement.prepare(self._all_layers)

    @cached_property
    def has_ceiling(self) -> bool:
        """Whether some swept tokens have no partner, so that `Sweep.ceiling` is measured."""
        columns = self.replacement.columns
        of_kept = replace(columns, by_pair=[columns.by_pair[index] for index in self.kept])
        return self.replacement.ablation is None and count_unpatched(self.tokens, of_kept) > 0

    def needed(self, chosen: Chosen, number: int) -> Chosen:
        """Those of the chosen cells that need a pass for the pair at `kept[number]`.

        That is all of them, except the features that would be left as they are.
        """
        if not self.features:
            return chosen
        if (index := self.kept[number]) not in self._changing:
            columns = range(self.shape[1])
            changed = np.array([[self.features.changed(index, self.side, n) for n in columns]])
            self._changing[index] = changed | self._always_changing
        return chosen & self._changing[index]

    def count(self, chosen: Chosen, number: int) -> int:
        """The number of `passes`."""
        return int(self.needed(chosen, number).sum()) + len(self.layers) * self.has_ceiling

    def passes(self, chosen: Chosen, number: int) -> list[Pass]:
        """The passes of the pair at `kept[number]`: one for each needed cell, then the ceilings."""
        index, passes = self.kept[number], self._cell_passes(chosen, number)
        if self.has_ceiling:
            # Attention can bring in what unpatched tokens hold, so for the parts of a block the
            # ceiling is measured after the block.
            stream = "resid" if self.replacement.site == "resid" else "resid_post"
            patches = self._aligned_patches(index, stream, [window[-1] for window in self.windows])
            passes += [Pass(self.replacement.item(index, self.side), (one,)) for one in patches]
        return passes

    def estimate_job(self, number: int) -> Job:
        """The work from which gradients estimate every cell of the pair at `kept[number]`.

        One patch for each layer and column covers all heads or neurons, but edits are estimated
        cell by cell. `path` turns the patched prompt's embeddings into the other prompt's, for
        integrated gradients.
        """
        replacement, index = self.replacement, self.kept[number]
        item = replacement.item(index, self.side)
        if self.features or self.applied:
            # A job needs a pass, even if no feature changes. So a last one edits no token.
            idle = TokenEdit(replacement.site, self.layers[0], None, lambda values: values)
            passes = self._cell_passes(np.ones(self.shape, bool), number)
            passes.append(Pass(item, edits=(PlacedEdits((idle,), frozenset(), False),)))
        else:
            cells = product(self._all_layers, range(self.shape[1]))
            patches = (replacement.patches(index, self.side, at, y, [None]) for y, at in cells)
            passes = [Pass(item, tuple(one)) for one in patches]
        path = None if replacement.ablation else self._aligned_patches(index, "resid", [0])[0]
        return Job(replacement.item(index, "clean"), passes, path)

    def estimates(self, found: Sequence[np.ndarray]) -> Estimates:
        """Lay out what the runner found for each pair's `estimate_job`."""
        changes = np.zeros((len(found), *self.shape), np.float32)
        members = [list(map(self._all_layers.index, window)) for window in self.windows]
        for number, (own, one) in enumerate(zip(changes, found, strict=True)):
            if self.features or self.applied:
                own[self.needed(np.ones(self.shape, bool), number)] = one[:-1, 0]
            else:
                own[:] = [one.reshape(-1, *self.shape[1:])[rows].sum(0) for rows in members]
        return changes

    def data(
        self,
        done: Sequence[int],
        scores: Sequence[Scores],
        chosen: Chosen,
        changes: Estimates | None,
    ) -> xr.Dataset:
        """Label the scores of the pairs at the indices `done` of `kept`, as a `Sweep` holds them.

        The cells that screening did not choose get their estimate from `changes`.
        """
        replacement, columns = self.replacement, self.replacement.columns
        kept, axis = [self.kept[n] for n in done], self.axis or "part"
        coords: dict[str, Any] = {"layer": layer_axis(replacement.site, self.layers)}
        coords |= {axis: np.arange(self.shape[2])} if self.axis else {}
        coords |= {"position": columns.names} if columns.swept else {}

        def labelled(values: np.ndarray) -> xr.DataArray:
            dims = ("pair", "layer", axis, "position")[-values.ndim :]
            array = xr.DataArray(values.swapaxes(-1, -2).copy(), dims=dims)
            return array.squeeze([dim for dim in (axis, "position") if dim not in coords])

        unedited = np.stack([one[: EDITED.start] for one in scores])
        data = unedited_data([self.pairs[index] for index in kept], unedited)
        base = unedited[:, CORRUPT if self.side == "corrupt" else CLEAN, METRIC]
        grid = np.zeros((len(kept), *self.shape), np.float32) + base[:, None, None, None]
        if changes is not None:
            grid += changes[list(done)]
            data["estimate"], data.coords["estimated"] = labelled(grid), labelled(~chosen)
        for own, number, one in zip(grid, done, scores, strict=True):
            needed = self.needed(chosen, number)
            own[needed] = one[EDITED, METRIC][: needed.sum()]
        data = data.assign(scores=labelled(grid)).assign_coords(coords)
        if self.has_ceiling:
            ceilings = [one[-len(self.layers) :, METRIC] for one in scores]
            data["ceiling"] = ("pair", "layer"), np.stack(ceilings)
        data = data.assign_coords(pair=kept, group=("pair", [self.groups[index] for index in kept]))
        if columns.at == "each":
            words = column_tokens(replacement.experiment.encoder, replacement.pairs, columns)
            data.coords["token"] = "position", words
        if self.features:  # it stays with the data in memory, for `.top(k)`, and is never saved
            data.attrs["dictionary"] = self.features.dictionary.given
        return data

    @cached_property
    def _all_layers(self) -> list[int]:
        """The layers of all windows."""
        return sorted(set().union(*self.windows))

    @cached_property
    def _always_changing(self) -> Chosen:
        """The cells of features whose applied edits may have an effect while they are inactive."""
        always = np.full(self.shape, self.applied is not None)
        for cell in self.applied.need_activity if self.applied else ():
            always[cell] = False
        return always

    def _cell_passes(self, chosen: Chosen, number: int) -> list[Pass]:
        """The pass of each needed cell, in the order of the grid."""
        index, needed, passes = self.kept[number], self.needed(chosen, number), []
        item = self.replacement.item(index, self.side)
        for row, column in np.argwhere(needed.any(2)).tolist():
            parts, where = np.flatnonzero(needed[row, column]).tolist(), (index, self.side, column)
            if self.applied:
                edits = (self.applied.at((row, column, part), index) for part in parts)
                passes += [Pass(item, edits=one) for one in edits]
            elif self.features:
                passes += [Pass(item, edits=one) for one in self.features.each(*where, parts)]
            else:
                heads = parts if self.axis else [None]
                by_layer = (self.replacement.patches(*where, y, heads) for y in self.windows[row])
                passes += [Pass(item, patches) for patches in zip(*by_layer, strict=True)]
        return passes

    def _aligned_patches(self, index: int, site: str, layers: Sequence[int]) -> list[Patch]:
        """For each layer, the patch of a site at every token that has a partner."""
        pair = self.replacement.pairs[index]
        aligned = swap(pair, choose_columns([pair], "all").by_pair[0][0], self.side)
        return [Patch(site, layer, None, *aligned) for layer in layers]
