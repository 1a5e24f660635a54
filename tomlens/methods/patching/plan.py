"""`SweepPlan` lists the forward passes of one call of `patch`, and labels their scores.

Such a call is a *sweep*. For each pair of a clean and a corrupt prompt, it makes one pass for each
*cell*: a layer, a *column* (a token or a named span) and perhaps a head. With *screening*, all
cells are estimated from gradients, and only the `chosen` ones get a pass. If the prompts differ in
length, some tokens have no *partner* in the other prompt and stay unpatched. One more pass for each
layer then measures the *ceiling*: the effect of patching every token that has a partner.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Bool, Float

from tomlens.edits.sites import layer_axis
from tomlens.engine.run.scoring import CLEAN, CORRUPT, EDITED, METRIC, unedited_data
from tomlens.engine.runners.jobs import Job, Pass, Patch, Scores
from tomlens.engine.text.columns import choose_columns, column_tokens, count_unpatched
from tomlens.engine.text.tokens import TokenPair
from tomlens.methods.patching.replacement import Replacement, Side, swap
from tomlens.stories.pair import Pair

Chosen = Bool[np.ndarray, "layer column head"]
Estimates = Float[np.ndarray, "pair layer column head"]


@dataclass
class SweepPlan:
    """A sweep whose arguments are checked, laid out as passes before anything runs.

    Attributes:
        replacement: Makes the patch of each cell.
        pairs: All pairs that were given.
        groups: For each of them, a name that the pairs of one story share.
        kept: The indices of the pairs that are swept. only="correct" leaves some out.
        side: The prompt that is run and patched.
    """

    replacement: Replacement
    pairs: list[Pair]
    groups: list[str]
    kept: list[int]
    layers: list[int]
    side: Side

    @property
    def tokens(self) -> list[TokenPair]:
        """The tokenized pairs that are swept."""
        return [self.replacement.pairs[index] for index in self.kept]

    @cached_property
    def heads(self) -> Sequence[int | None]:
        """The heads of the site, or `[None]` if it has none."""
        count = self.replacement.experiment.view.heads(self.replacement.site)
        return [None] if count is None else range(count)

    @property
    def shape(self) -> tuple[int, int, int]:
        """The numbers of layers, token columns and heads."""
        return len(self.layers), len(self.replacement.columns.names), len(self.heads)

    @cached_property
    def has_ceiling(self) -> bool:
        """Whether some swept tokens have no partner, so that `Sweep.ceiling` is measured."""
        columns = self.replacement.columns
        of_kept = replace(columns, by_pair=[columns.by_pair[index] for index in self.kept])
        return self.replacement.ablation is None and count_unpatched(self.tokens, of_kept) > 0

    def count(self, chosen: Chosen) -> int:
        """The number of patched passes for each pair."""
        return int(chosen.sum()) + (len(self.layers) if self.has_ceiling else 0)

    def passes(self, chosen: Chosen, number: int) -> list[Pass]:
        """The passes of the pair at `kept[number]`: one for each chosen cell, then the ceilings."""
        index, patches = self.kept[number], []
        for row, column in np.argwhere(chosen.any(2)).tolist():
            heads = [self.heads[head] for head in np.flatnonzero(chosen[row, column]).tolist()]
            patches += self.replacement.patches(index, self.side, column, self.layers[row], heads)
        if self.has_ceiling:
            # Attention can bring in what unpatched tokens hold, so for the parts of a block the
            # ceiling is measured after the block.
            stream = "resid" if self.replacement.site == "resid" else "resid_post"
            patches += self._aligned_patches(index, stream, self.layers)
        item = self.replacement.item(index, self.side)
        return [Pass(item, (patch,)) for patch in patches]

    def estimate_job(self, number: int) -> Job:
        """The work from which gradients estimate every cell of the pair at `kept[number]`.

        It has one patch for each layer and column, which covers all heads. `path` turns the patched
        prompt's embeddings into the other prompt's, for integrated gradients.
        """
        replacement, index = self.replacement, self.kept[number]
        item, cells = replacement.item(index, self.side), product(self.layers, range(self.shape[1]))
        patches = (replacement.patches(index, self.side, column, y, [None]) for y, column in cells)
        path = None if replacement.ablation else self._aligned_patches(index, "resid", [0])[0]
        return Job(replacement.item(index, "clean"), [Pass(item, tuple(p)) for p in patches], path)

    def data(
        self, done: Sequence[int], scores: Scores, chosen: Chosen, changes: Estimates | None
    ) -> xr.Dataset:
        """Label the scores of the pairs at the indices `done` of `kept`, as a `Sweep` holds them.

        The cells that screening did not choose get their estimate from `changes`.
        """
        replacement, columns = self.replacement, self.replacement.columns
        kept = [self.kept[n] for n in done]
        coords: dict[str, Any] = {"layer": layer_axis(replacement.site, self.layers)}
        coords |= {} if self.heads[0] is None else {"head": list(self.heads)}
        coords |= {"position": columns.names} if columns.swept else {}

        def labelled(values: np.ndarray) -> xr.DataArray:
            dims = ("pair", "layer", "head", "position")[-values.ndim :]
            array = xr.DataArray(values.swapaxes(-1, -2).copy(), dims=dims)
            return array.squeeze([dim for dim in ("head", "position") if dim not in coords])

        data = unedited_data([self.pairs[index] for index in kept], scores)
        edited, n_cells = scores[:, EDITED, METRIC], int(chosen.sum())
        grid = np.empty((len(kept), *self.shape), np.float32)
        if changes is not None:
            base = scores[:, CORRUPT if self.side == "corrupt" else CLEAN, METRIC]
            grid[:] = base[:, None, None, None] + changes[list(done)]
            data["estimate"], data.coords["estimated"] = labelled(grid), labelled(~chosen)
        grid[:, chosen] = edited[:, :n_cells]
        data = data.assign(scores=labelled(grid)).assign_coords(coords)
        if self.has_ceiling:
            data["ceiling"] = ("pair", "layer"), edited[:, n_cells:].copy()
        data = data.assign_coords(pair=kept, group=("pair", [self.groups[index] for index in kept]))
        if columns.at == "each":
            words = column_tokens(replacement.experiment.encoder, replacement.pairs, columns)
            data.coords["token"] = "position", words
        return data

    def _aligned_patches(self, index: int, site: str, layers: Sequence[int]) -> list[Patch]:
        """For each layer, the patch of a site at every token that has a partner."""
        pair = self.replacement.pairs[index]
        aligned = swap(pair, choose_columns([pair], "all").by_pair[0][0], self.side)
        return [Patch(site, layer, None, *aligned) for layer in layers]
