"""What the readings of unedited runs share: both prompts of each pair, and a labelled result."""

from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import numpy as np
import xarray as xr
from torch import Tensor

from tomlens.edits.sites import layer_axis
from tomlens.engine.model.view import Model
from tomlens.engine.run.activations import prompt_pieces, read_prompts
from tomlens.engine.run.experiment import Experiment
from tomlens.engine.run.options import RunOptions
from tomlens.engine.run.scoring import score_pairs, unedited_data
from tomlens.engine.runners.jobs import Positions
from tomlens.engine.text.columns import Columns, column_tokens
from tomlens.errors import TomlensError
from tomlens.methods.attribution.result import SIDES, Readings
from tomlens.stories.pair import Pair, check_pairs

R = TypeVar("R", bound=Readings)


class Reader:
    """`prompts` has clean, then corrupt, for each pair."""

    def __init__(self, model: Model, pairs: Iterable[Pair], options: RunOptions) -> None:
        self.pairs = check_pairs(pairs)
        self.experiment = Experiment(model, **options | {"metric": "first_token"})
        self.encoded = self.experiment.encode(self.pairs)
        self.prompts = [prompt for pair in self.encoded for prompt in pair.prompts]
        self.pieces = prompt_pieces(self.encoded)

    def check_first_tokens(self) -> None:
        for pair in self.encoded:
            if len({answer[0] for answer in pair.clean.item.answers}) == 1:
                raise TomlensError(
                    f"In {pair.name}: the answer and the foil begin with the same token, and only "
                    "first tokens are read. Choose words that begin differently."
                )

    def tokens(self, columns: Columns, *, allow_empty: bool) -> list[list[Positions]]:
        """For each prompt, the positions of each column."""
        found = [
            [getattr(c, side) for c in of_pair] for of_pair in columns.by_pair for side in SIDES
        ]
        for index, of_prompt in enumerate(found):
            if not allow_empty and not all(of_prompt):
                raise TomlensError(
                    f"In {self.encoded[index // 2].name}: a column of at={columns.at!r} has no "
                    "token. Use named spans, or pairs of one layout."
                )
        return found

    def behaviour(self) -> xr.Dataset:
        return unedited_data(self.pairs, score_pairs(self.experiment, "evaluate", self.encoded))

    def read(
        self, site: str, layers: list[int], keep: Callable[[int, Tensor], Tensor]
    ) -> np.ndarray:
        return np.stack(
            read_prompts(self.experiment, f"read {site}", self.pieces, site, layers, keep)
        )

    def by_side(self, values: np.ndarray) -> np.ndarray:
        return values.reshape(len(self.pairs), len(SIDES), *values.shape[1:])

    def result(
        self,
        kind: type[R],
        data: xr.Dataset,
        values: Any,
        axis: str,
        layers: list[int],
        columns: Columns | None = None,
        **arguments: Any,
    ) -> R:
        """`values` is over prompt, layer, then head and position where they apply."""
        coords: dict[str, Any] = {"side": list(SIDES), "layer": layer_axis(axis, layers)}
        if heads := self.experiment.view.heads(axis):
            coords["head"] = range(heads)
        if columns and columns.swept:
            coords["position"] = columns.names
        data = data.assign(values=(("pair", *coords), self.by_side(values))).assign_coords(coords)
        if columns and columns.at == "each":
            data.coords["token"] = (
                "position",
                column_tokens(self.experiment.encoder, self.encoded, columns),
            )
        arguments |= {"layers": layers, "ablation": None, "direction": arguments["reading"]}
        record = self.experiment.record(self.pairs, arguments)
        return kind(
            data, self.pairs, record | {"notes": columns.notes if columns else []}
        ).issue_warnings()
