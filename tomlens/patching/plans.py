"""A sweep, checked and laid out as passes, before anything runs."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import product
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Bool, Float

from tomlens.engine.columns import choose_columns, column_tokens, count_unpatched
from tomlens.engine.edits import Edit, Job, Pass, Scores
from tomlens.engine.experiment import CLEAN, CORRUPT, EDITED, METRIC, unedited_data
from tomlens.engine.sites import layer_axis
from tomlens.engine.tokens import TokenPair
from tomlens.patching.rules import Rule, Side, swap
from tomlens.stories.pair import Pair

Chosen = Bool[np.ndarray, "layer column head"]
Estimates = Float[np.ndarray, "pair layer column head"]


@dataclass
class Plan:
    """`kept` indexes the pairs that are swept."""

    rule: Rule
    pairs: list[Pair]
    groups: list[str]
    kept: list[int]
    layers: list[int]
    side: Side

    @property
    def tokens(self) -> list[TokenPair]:
        return [self.rule.pairs[index] for index in self.kept]

    @cached_property
    def heads(self) -> Sequence[int | None]:
        count = self.rule.experiment.adapter.heads(self.rule.site)
        return [None] if count is None else range(count)

    @property
    def shape(self) -> tuple[int, int, int]:
        return len(self.layers), len(self.rule.columns.names), len(self.heads)

    @cached_property
    def has_ceiling(self) -> bool:
        columns = self.rule.columns
        of_kept = replace(columns, by_pair=[columns.by_pair[index] for index in self.kept])
        return self.rule.ablation is None and count_unpatched(self.tokens, of_kept) > 0

    def count(self, chosen: Chosen) -> int:
        return int(chosen.sum()) + self.has_ceiling * len(self.layers)

    def passes(self, chosen: Chosen) -> Iterator[list[Pass]]:
        """For each pair: the chosen cells, then any ceilings."""
        places = [
            (
                column,
                self.layers[y],
                [self.heads[h] for h in np.flatnonzero(chosen[y, column]).tolist()],
            )
            for y, column in np.argwhere(chosen.any(2)).tolist()
        ]
        # A block's parts can bring in what unpatched tokens hold, so their bound lies after it.
        stream = "resid" if self.rule.site == "resid" else "resid_post"
        for index in self.kept:
            edits = [e for place in places for e in self.rule.edits(index, self.side, *place)]
            if self.has_ceiling:
                edits += self._everything(index, stream, self.layers)
            item = self.rule.item(index, self.side)
            yield [Pass(item, (edit,)) for edit in edits]

    def guesses(self) -> Iterator[Job]:
        """For each pair, what to estimate: all heads of each layer and column at once."""
        rule = self.rule
        for index in self.kept:
            item, places = rule.item(index, self.side), product(self.layers, range(self.shape[1]))
            edits = (rule.edits(index, self.side, column, y, [None]) for y, column in places)
            path = None if rule.ablation else self._everything(index, "resid", [0])[0]
            yield Job(rule.item(index, "clean"), [Pass(item, tuple(e)) for e in edits], path)

    def data(
        self, done: Sequence[int], scores: Scores, chosen: Chosen, changes: Estimates | None
    ) -> xr.Dataset:
        """Of the pairs at these places in `kept`. Cells that were not chosen get their estimate."""
        rule, columns, kept = self.rule, self.rule.columns, [self.kept[n] for n in done]
        coords: dict[str, Any] = {"layer": layer_axis(rule.site, self.layers)}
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
            words = column_tokens(rule.experiment.encoder, rule.pairs, columns)
            data.coords["token"] = "position", words
        return data

    def _everything(self, index: int, site: str, layers: Sequence[int]) -> list[Edit]:
        pair = self.rule.pairs[index]
        aligned = swap(pair, choose_columns([pair], "all").by_pair[0][0], self.side)
        return [Edit(site, layer, None, *aligned) for layer in layers]
