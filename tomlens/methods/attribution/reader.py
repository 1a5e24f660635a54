"""`Reader` has the steps that `logit_lens`, `attention` and `attribute` have in common.

Each of them makes a `Reader`, reads some values from every prompt, and hands those to `result`. A
pair has two prompts, its *sides*: clean and corrupt. It also has an *answer* and a competing word,
the *foil*. A *column* is a place in the text that is read as a unit, such as a token or a named
span.
"""

from collections.abc import Iterable
from typing import Any, TypeVar, Unpack

import numpy as np
import xarray as xr

from tomlens.edits.sites import layer_axis
from tomlens.engine.model.view import Model
from tomlens.engine.run.activations import prompt_pieces
from tomlens.engine.run.experiment import Experiment
from tomlens.engine.run.options import RunOptions
from tomlens.engine.run.scoring import score_pairs, unedited_data
from tomlens.engine.runners.jobs import Positions
from tomlens.engine.text.columns import Columns, column_tokens
from tomlens.errors import TomlensError
from tomlens.methods.attribution.result import SIDES, Reading, Readings, ReadingsArguments
from tomlens.stories.pair import Pair, check_pairs

R = TypeVar("R", bound=Readings)


class Reader:
    """Prepares both prompts of each pair for reading, and makes a result of what was read.

    Attributes:
        experiment: The call's model, tokenizer and edits.
        encoded: The tokenized pairs.
        prompts: The clean and then the corrupt prompt of each pair, in one list.
        pieces: A unit of work for each of those prompts, for the loop that runs and saves them.
    """

    def __init__(self, model: Model, pairs: Iterable[Pair], options: RunOptions) -> None:
        self.pairs = check_pairs(pairs)
        self.experiment = Experiment(model, **options | {"metric": "first_token"})
        self.encoded = self.experiment.encode(self.pairs)
        self.prompts = [prompt for pair in self.encoded for prompt in pair.prompts]
        self.pieces = prompt_pieces(self.encoded)

    def check_first_tokens(self) -> None:
        """Refuse a pair whose answer and foil begin with the same token."""
        for pair in self.encoded:
            item = pair.clean.item
            firsts = [answer[0] for answer in item.answers]
            if set(firsts[: item.accepted]) & set(firsts[item.accepted :]):
                raise TomlensError(
                    f"In {pair.name}: the answer and the foil begin with the same token, and only "
                    "first tokens are read. Choose words that begin differently."
                )

    def tokens(self, columns: Columns, *, allow_empty: bool) -> list[list[Positions]]:
        """For each prompt, the token positions of each column."""
        found = [[getattr(c, side) for c in own] for own in columns.by_pair for side in SIDES]
        for index, of_prompt in enumerate(found):
            if not allow_empty and not all(of_prompt):
                raise TomlensError(
                    f"In {self.encoded[index // 2].name}: a column of at={columns.at!r} has no "
                    "token. Use named spans, or pairs of one layout."
                )
        return found

    def unedited(self) -> xr.Dataset:
        """Score both prompts of each pair with no patches. Every result on pairs stores that."""
        return unedited_data(self.pairs, score_pairs(self.experiment, "evaluate", self.encoded))

    def by_side(self, values: np.ndarray) -> np.ndarray:
        """Split the first axis, over prompts, into pair and side."""
        return values.reshape(len(self.pairs), len(SIDES), *values.shape[1:])

    def result(
        self,
        kind: type[R],
        data: xr.Dataset,
        values: Any,
        axis: str,
        layers: list[int],
        columns: Columns | None = None,
        **read: Unpack[Reading],
    ) -> R:
        """Label `values`, which are over prompt, layer, and any head and position, as a result.

        `data` is what `unedited` gave, and `axis` is the site that the layer axis is named after.
        """
        coords: dict[str, Any] = {"side": list(SIDES), "layer": layer_axis(axis, layers)}
        if heads := self.experiment.view.heads(axis):
            coords["head"] = range(heads)
        if columns and columns.swept:
            coords["position"] = columns.names
        data = data.assign(values=(("pair", *coords), self.by_side(values))).assign_coords(coords)
        if columns and columns.at == "each":
            words = column_tokens(self.experiment.encoder, self.encoded, columns)
            data.coords["token"] = "position", words
        stored = ReadingsArguments(**read, layers=layers, ablation=None, direction=read["reading"])
        record = self.experiment.record(self.pairs, stored, columns.notes if columns else [])
        return kind(data, self.pairs, record).issue_warnings()
