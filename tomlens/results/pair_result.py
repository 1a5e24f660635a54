"""What results on pairs share: the model's behaviour on both prompts, and doubts about it."""

import math
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from typing import Self

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Bool, Float

from tomlens.disk import FilePath
from tomlens.errors import TomlensError, counted
from tomlens.results import storage
from tomlens.results.record import hash_stimuli
from tomlens.results.result import Result
from tomlens.results.statistics import FLOAT32_NOISE, NOTHING, Estimate, ratio_estimate, share
from tomlens.stories.items import group_labels
from tomlens.stories.pair import Pair, from_json

# Guessing gets both sides right this often.
CHANCE = 0.25
# An effect below this share of the gap counts as none, however steady it is.
LEAST_EFFECT = 1e-3
_ROWS_AT_ONCE = 20_000


def right_sides(
    pairs: Sequence[Pair],
    clean: Float[np.ndarray, "pair *x"],
    corrupt: Float[np.ndarray, "pair *x"],
) -> dict[str, Bool[np.ndarray, "pair *x"]]:
    """From margins of the answer over the foil. A tie is wrong."""
    sign = np.array([1 if pair.same_answer else -1 for pair in pairs])
    right = {"clean": clean > 0, "corrupt": (corrupt.T * sign).T > 0}
    return right | {"both": right["clean"] & right["corrupt"]}


class PairResult(Result):
    item_axis = "pair"
    read_item = staticmethod(from_json)

    @property
    def pairs(self) -> list[Pair]:
        return self.items

    @property
    def clean(self) -> xr.DataArray:
        """The unpatched metric of each clean prompt."""
        return self.data["clean"]

    @property
    def corrupt(self) -> xr.DataArray:
        """The unpatched metric of each corrupt prompt."""
        return self.data["corrupt"]

    @cached_property
    def accuracy(self) -> dict[str, Estimate]:
        """The unedited model's share right on "clean", on "corrupt", and on "both"."""
        return {side: share(right, self.groups) for side, right in self.correct.items()}

    @cached_property
    def gap(self) -> Estimate:
        """The mean of clean − corrupt."""
        return self._ratio(self._gaps, np.ones(len(self.pairs)))

    def __add__(self, other: Self) -> Self:
        """One result on the pairs of both, which must have been run in the same way.

        A function of your own, as a metric or an edit, is compared by its name alone.
        """
        if type(other) is not type(self) or self.parts or other.parts:
            return NotImplemented
        if "kept" in self.record or "kept" in other.record:
            raise TomlensError("With only='correct', run all the pairs in one call.")
        if "<lambda>" in self.record["metric"]:
            raise TomlensError("Two lambdas cannot be shown to be one metric. Define it with def.")
        for name in ("model", "format", "metric", "edits"):
            if self.record.get(name) != other.record.get(name):
                raise TomlensError(f"The results differ in {name}. Run all the pairs in one call.")
        ours, theirs = self._poolable(other), other._poolable(self)
        pairs = [*self.pairs, *other.pairs]
        try:
            data = xr.concat([ours, theirs], "pair", "minimal", "minimal", "override", join="exact")
        except ValueError as error:
            raise TomlensError(
                "The results have other cells. Run all the pairs in one call."
            ) from error
        data = data.assign_coords(pair=range(len(pairs)), group=("pair", group_labels(pairs)))
        records = self.record, other.record
        record = self.record | {
            "stimuli_hash": hash_stimuli(pairs),
            "notes": list(dict.fromkeys(note for one in records for note in one.get("notes", []))),
            "rounding_noise": max(one["rounding_noise"] or 0 for one in records) or None,
        }
        return type(self)(data, pairs, record)

    def _poolable(self, other: Self) -> xr.Dataset:
        """This result's scores, if they can stand beside the other's."""
        arguments = self.record["arguments"]
        if (
            arguments != other.record["arguments"]
            or "screen" in arguments
            or set(self.data) != set(other.data)
        ):
            raise TomlensError("The results were run in other ways. Run all the pairs in one call.")
        return self.data

    @property
    def why_untested(self) -> str:
        """Why no interval or test can be given, if only right answers were kept of a guesser."""
        if not (kept := self.record.get("kept")):
            return ""
        groups = self.record.get("groups_given", kept["of"])
        accuracy = share(np.array([self.both_right]), np.arange(groups))
        # A model that follows the wrong cue is wrong on both sides as often as it is right on both.
        decided = kept["pairs"] + self.record.get("both_wrong", kept["of"] - kept["pairs"])
        count = math.ceil(groups * decided / kept["of"])
        if accuracy.low > CHANCE and (
            share(np.array([kept["pairs"] / decided]), np.arange(count)).low > 1 / 2
        ):
            return ""
        return (
            f"Not tested: the model's accuracy, {accuracy:.0%}, is not shown to beat guessing, so "
            "only='correct' may have kept its lucky guesses. Use more pairs, or all of them."
        )

    def _ratio(
        self, top: Float[np.ndarray, " pair"], bottom: Float[np.ndarray, " pair"]
    ) -> Estimate:
        estimate = ratio_estimate(top, bottom, self.groups, self.seed)
        return NOTHING._replace(value=estimate.value) if self.why_untested else estimate

    def _remarks(self) -> list[str]:
        notes = super()._remarks()
        if len({(frozenset([p.clean, p.corrupt]), p.answer, p.foil) for p in self.pairs}) < len(
            self.pairs
        ):
            notes.append("Some pairs repeat. Copies count as one scenario.")
        options = (sorted([p.answer.split(), p.foil.split()], key=len) for p in self.pairs)
        if any(longer[: len(shorter)] == shorter for shorter, longer in options):
            # Such pairs are refused when they are scored, but a saved result may hold them.
            notes.append("Where one answer begins the other, the shorter always wins. End both.")
        return notes

    def to_frame(self, *, per_pair: bool = False) -> pd.DataFrame:
        """The summary as a table, or with `per_pair` the scores behind it."""
        return pd.concat(self._pair_tables(), ignore_index=True) if per_pair else self._table()

    def to_csv(self, path: FilePath, *, per_pair: bool = False, overwrite: bool = False) -> Path:
        """Write `to_frame(per_pair=...)`. Only an unchanged export is replaced unasked."""
        tables = self._pair_tables() if per_pair else [self._table()]
        return storage.write_csv(path, tables, overwrite)

    def _doubts(self) -> list[str]:
        """What the model's behaviour says against reading edits at face value."""
        doubts = [self.why_untested] if self.why_untested else []
        if (both := self.both_right) < 0.5:
            doubts.append(
                f"The model mostly fails this task ({both:.0%} right on both sides), so these "
                "effects may not show how it is solved."
            )
        if self.answers_stay:
            doubts.append("The answer stays in these pairs: read raw, not shares of the gap.")
        elif not self.gap.excludes_zero:
            doubts.append("The gap is not shown to differ from zero: read raw, not shares of it.")
        if self.gap.value < 0 and self.record["metric"] != "kl" and not self.answers_stay:
            doubts.append(
                "The gap is negative, so a positive share moves away from the answer. Check that "
                "answer and foil are the right way round."
            )
        return doubts

    def warnings(self) -> list[str]:
        return [*super().warnings(), *self._doubts()]

    @property
    def can_normalize(self) -> bool:
        return self.gap.excludes_zero and not self.answers_stay

    @property
    def _gaps(self) -> Float[np.ndarray, " pair"]:
        return self.clean.values.astype(float) - self.corrupt.values

    @property
    def correct(self) -> dict[str, Bool[np.ndarray, " pair"]]:
        margins = self.data["clean_margin"].values, self.data["corrupt_margin"].values
        right = right_sides(self.pairs, *margins)
        # Noise has no right answer of its own.
        return right | {"both": right["clean"]} if self._noise else right

    @property
    def _noise(self) -> float | None:
        return self.record["arguments"].get("noise")

    @property
    def hits(self) -> Bool[np.ndarray, " pair"]:
        return self.correct["both"]

    @property
    def answers_stay(self) -> bool:
        return all(pair.same_answer for pair in self.pairs)

    @property
    def both_right(self) -> float:
        """The model's accuracy, before any choice of the pairs that it gets right."""
        kept = self.record.get("kept")
        return kept["pairs"] / kept["of"] if kept else self.accuracy["both"].value

    @property
    def is_part_of_kept(self) -> bool:
        """Then its own accuracy is unknown: the pairs that were left out are not stored."""
        return "kept" in self.record and self.record["kept"]["pairs"] != len(self.pairs)

    @property
    def noise_floor(self) -> float:
        """The largest raw effect that counts as none: rounding, or next to nothing of the gap."""
        rounding = FLOAT32_NOISE * max(1, float(abs(self.clean).mean()))
        return max(self.record["rounding_noise"] or rounding, LEAST_EFFECT * abs(self._gaps).mean())

    @property
    def _scale(self) -> Float[np.ndarray, " pair"]:
        return self._gaps if self.can_normalize else np.ones(len(self.pairs))

    @property
    def scale_name(self) -> str:
        return "share of the gap" if self.can_normalize else f"raw {self.record['metric']}"

    def _estimate(self, changes: Float[np.ndarray, " pair"]) -> Estimate:
        return self._ratio(changes, self._scale)

    def task_summary(self) -> str:
        count, right = counted(len(self.pairs), "pair"), f"both sides right {self.both_right:.0%}"
        if self._noise:
            right = f"{self.both_right:.0%} right before noise of {self._noise:g} deviations"
        if kept := self.record.get("kept"):
            count, right = f"{count} (only those right)", f"{right} of {kept['of']}"
            right += " in the whole run" * self.is_part_of_kept
        return f"{count}, {right}, gap {self.gap}"

    def _pair_parts(self) -> list[tuple["PairResult", dict[str, str]]]:
        """The results whose scores make the table per pair, each with columns that name it."""
        return [(self, {})]

    def _pair_tables(self) -> Iterator[pd.DataFrame]:
        """The table per pair in pieces with the same columns, since it can outgrow memory."""
        parts = self._pair_parts()
        first_rows = (next(part._own_pair_tables(1)).assign(**more) for part, more in parts)
        columns = list(dict.fromkeys(column for table in first_rows for column in table))
        for part, more in parts:
            for table in part._own_pair_tables(_ROWS_AT_ONCE):
                yield table.assign(**more).reindex(columns=columns)

    def _own_pair_tables(self, rows: int) -> Iterator[pd.DataFrame]:
        columns = [*sorted(set(self.data.coords) - set(self.data.dims), key=str), *self.data]
        texts = [
            {"clean_prompt": p.clean, "corrupt_prompt": p.corrupt, "answer": p.answer}
            | {"foil": p.foil, **{f"meta.{key}": value for key, value in (p.meta or {}).items()}}
            for p in self.pairs
        ]
        of_pairs, dims = pd.DataFrame(texts, index=self.data["pair"].values), self._dims()
        step = max(1, rows * len(texts) // math.prod(self.data.sizes[dim] for dim in dims))
        for start in range(0, len(texts), step):
            some = self.data.isel(pair=slice(start, start + step))
            yield some.to_dataframe(dims)[columns].reset_index().join(of_pairs, on="pair")

    def _dims(self) -> list[Hashable]:
        return list(max(self.data.values(), key=lambda variable: variable.ndim).dims)
