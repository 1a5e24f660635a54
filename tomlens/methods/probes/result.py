"""The result of `probe`."""

import json
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Bool, Float
from plotly.graph_objects import Figure

from tomlens.edits.steering import Steering
from tomlens.errors import TomlensError, check_choice, check_count, counted, is_whole_number
from tomlens.methods.probes import figures as probe_figures
from tomlens.methods.probes import steering as probe_steering
from tomlens.methods.probes import word_counts
from tomlens.results.cells import Cell, Cells, label
from tomlens.results.result import Result
from tomlens.results.statistics import (
    CHANGE_OF_SHARE,
    Estimate,
    groups_to_beat,
    mean_estimate,
    share,
)
from tomlens.stories.statement import SPLITS, Label, Statement

VIEWS = ("oracle", "protagonist", "joint")
SLICES = "slices"
# Indices along the layer and head axes. A site with no heads has one.
Index = tuple[int, int]


class Probes(Result):
    """A probe for each head or layer. `statements` are the stimuli."""

    kind = "probes"
    item_axis = "statement"

    @staticmethod
    def read_item(text: str) -> Statement:
        return Statement(**json.loads(text))

    @property
    def statements(self) -> list[Statement]:
        return self.items

    @property
    def target(self) -> str:
        return self.record["target"]

    @property
    def classes(self) -> list[Label]:
        return self.record["classes"][self.target]

    def view(self, target: str) -> Self:
        """The probes of another target that was fitted too: "oracle", "protagonist" or "joint"."""
        check_choice("target among these probes", target, self.record["classes"])
        return type(self)(self.data, self.items, self.record | {"target": target})

    @cached_property
    def accuracy(self) -> xr.DataArray:
        """Over `layer` and `head`, on every statement in the rotation that tests it.

        Statements with splits of their own, and applied probes, have one test split.
        """
        return self._labelled(self.correct.sum(0) / (len(self.correct) or np.nan)).rename(
            "accuracy"
        )

    def accuracy_on(self, split: str) -> xr.DataArray:
        """Of the kept probes on "fit", "select" or "test". The first two are as first fitted."""
        check_choice("split", split, SPLITS)
        if split == "test":
            right = self._split_right
            return self._labelled(right.sum(0) / (len(right) or np.nan)).rename("accuracy")
        return self._labelled(self._own[f"{split}_accuracy"].values).rename("accuracy")

    @cached_property
    def interval(self) -> xr.DataArray:
        """The 95% interval of `accuracy`, along `bound`."""
        cells = np.ndindex(self.correct.shape[1:])
        bounds = [self._share(self.correct[:, layer, head])[1:] for layer, head in cells]
        shaped = np.reshape(bounds, (*self.correct.shape[1:], 2))
        return self._labelled(shaped, bound=["low", "high"]).rename("interval")

    @property
    def weights(self) -> xr.DataArray:
        """Over `layer`, `head`, `class` and `unit`. Each row points towards its class."""
        rows = self._own["weights"].values[:, :, : len(self.classes)]
        axes = {"class": self.classes, "unit": range(rows.shape[-1])}
        return self._labelled(rows.copy(), **axes).rename("weights")

    def top(self, k: int | None = None) -> Cells:
        """The k heads (10 by default) that are best on select; ties go to the earlier one."""
        rows = [layer * self._shape[1] + head for layer, head in self.ranking(k, 10)]
        table, arguments = self._table().iloc[rows].reset_index(drop=True), self.record["arguments"]
        chosen_on = {f"group {g}" for groups in self.record["groups"].values() for g in groups}
        shared = {"site": arguments["site"], "at": arguments["at"], "head": None, "position": None}
        shared |= {"chosen_on": frozenset(chosen_on), "_columns": 1, "linked": True}
        dims = list(self.accuracy.dims)
        found: list[Any] = table[[*dims, "accuracy"]].to_dict("records")
        return Cells([Cell(tuple(row[d] for d in dims), **(shared | row)) for row in found], table)

    @cached_property
    def best(self) -> Estimate:
        """The test accuracy of the head that is best on select, chosen anew in each rotation."""
        return self._share(self._best_right)

    @cached_property
    def shuffled(self) -> pd.DataFrame:
        """For each run with shuffled labels: its best head, and that head's accuracies."""
        own, rows = self._own, []
        for number, flat in enumerate(own["shuffled_cell"].values.tolist()):
            cell = divmod(flat, self._shape[1])
            if self._is_crossed:
                right = own["crossed_shuffled"].values[:, number]
            else:
                features = self.data["activations"].values[self.tested, cell[0], cell[1]]
                probe = (own[f"shuffled_{part}"].values[number] for part in ("weights", "bias"))
                labels = np.random.default_rng([self.seed, number]).permutation(self._test_labels)
                right = self._linear(features, *probe).argmax(-1) == labels
            select = own["shuffled_select"].values[number]
            rows.append((self.cell_name(cell), select, self._share(right).value))
        return pd.DataFrame(rows, columns=["best", "select", "accuracy"])

    @cached_property
    def baselines(self) -> dict[str, Estimate]:
        """The test accuracy of probes on which words are present, with no model."""
        return {name: self._share(right) for name, right in self._baseline_right.items()}

    @cached_property
    def advantage(self) -> Estimate:
        """How far the best head is above the best of those baselines, statement by statement."""
        words = self._baseline_right[self.best_baseline].astype(float)
        return mean_estimate(
            self._best_right - words, self.groups[self.tested], self.seed, CHANGE_OF_SHARE
        )

    @property
    def verdict(self) -> str:
        if not self.tested.any():
            return f"Not tested: no statement of a new scenario has the label {self.target!r}."
        facts = (
            f"the best on select, {self.best_name}, tests at {self.best}; "
            f"chance {self.chance:.2f}, shuffled labels up to {self.shuffled_top:.2f}, word "
            f"counts {self.baselines[self.best_baseline].value:.2f}"
        )
        if self.chance < 1 and (needed := groups_to_beat(self.chance)) > self.counted_groups:
            had = self.counted_groups
            return f"Not tested: it takes {needed} test scenarios, and there are {had}; {facts}."
        if not self.best.low > max(self.chance, self.shuffled["accuracy"].mean()) or (
            self.best.value <= self.shuffled_top
        ):
            return f"Not shown to be decodable: {facts}."
        if self.advantage.low > 0:
            return f"Decodable beyond word counts: {facts}."
        return f"Decodable, but not shown to beat word counts: {facts}."

    def steering(
        self,
        k: int | None = None,
        alpha: float = 10.0,
        variant: str | None = None,
        *,
        heads: Iterable[tuple[int, int]] | Iterable[int] | None = None,
        toward: Label | None = None,
        at: Any = "reply",
        seed: int = 0,
    ) -> Steering:
        """Add alpha × sigma × theta to the top k heads (16 by default), or to the `heads` given.

        Theta is a probe's direction, and sigma the spread along it of the statements outside test.

        Args:
            variant: "joint" (towards true for the protagonist and false in fact), "protagonist",
                "minus_oracle", or "random" (the joint probe's heads, directions from `seed`). By
                default it pushes this probe towards its class 1, or the class `toward`.
        """
        return probe_steering.build(self, k, alpha, variant, heads, toward, at, seed)

    def plot(self, kind: str = "accuracy", *, head: tuple[int, int] | int | None = None) -> Figure:
        """A plotly figure of the test statements.

        Args:
            kind: "accuracy", by layer and head; "controls", the best head beside its controls;
                "views", oracle against protagonist for each head; or "plane", the activations of
                one `head` (the best) along its probes.
        """
        return probe_figures.draw(self, kind, head)

    @classmethod
    def plot_together(cls, results: Mapping[str, Self]) -> Figure:
        return probe_figures.controls(results)

    @cached_property
    def _own(self) -> xr.Dataset:
        return self.data.sel(target=self.target)

    @property
    def _shape(self) -> Index:
        return self.data.sizes["layer"], self.data.sizes["head"]

    @property
    def _has_heads(self) -> bool:
        return self.record["arguments"]["site"] in ("head", "q", "k", "v", SLICES)

    @property
    def splits(self) -> np.ndarray:
        return self.data["split"].values

    @property
    def _is_crossed(self) -> bool:
        """Whether the splits were rotated, so that every statement was tested once."""
        return "crossed_right" in self.data

    @cached_property
    def in_test_split(self) -> Bool[np.ndarray, " statement"]:
        return (self.splits == "test") & (self._own["labels"].values >= 0)

    @property
    def tested(self) -> Bool[np.ndarray, " statement"]:
        return self.in_test_split | self._is_crossed

    @property
    def best_name(self) -> str:
        """Of the head that is best on select, or of the one that most rotations chose."""
        if not self._is_crossed:
            return self.cell_name(self.ranking(1)[0])
        counts = np.bincount(self._own["crossed_cell"].values)
        name = self.cell_name(divmod(int(counts.argmax()), self._shape[1]))
        return name if np.count_nonzero(counts) == 1 else f"such as {name}"

    @property
    def _test_labels(self) -> np.ndarray:
        return self._own["labels"].values[self.tested]

    @property
    def counted_groups(self) -> int:
        return len(set(self.groups[self.tested]))

    @cached_property
    def _split_right(self) -> Bool[np.ndarray, "tested layer head"]:
        """Of the kept probes, on their own test split."""
        rows, activations = self.in_test_split, self.data["activations"].values
        right = np.empty((rows.sum(), *self._shape), bool)
        for layer, head in np.ndindex(self._shape):
            scores = self._scores(activations[rows, layer, head], (layer, head))
            right[:, layer, head] = scores.argmax(-1) == self._own["labels"].values[rows]
        return right

    @property
    def correct(self) -> Bool[np.ndarray, "tested layer head"]:
        return self._own["crossed_right"].values if self._is_crossed else self._split_right

    @property
    def _best_right(self) -> Bool[np.ndarray, " tested"]:
        if self._is_crossed:
            by_probe = self.correct.reshape(len(self.correct), -1)
            return by_probe[np.arange(len(by_probe)), self._own["crossed_cell"].values]
        layer, head = self.ranking(1)[0]
        return self.correct[:, layer, head]

    @cached_property
    def _baseline_right(self) -> dict[str, Bool[np.ndarray, " tested"]]:
        if self._is_crossed:
            words = self._own["crossed_words"].values.T
            return dict(zip(self.data["baseline"].values.tolist(), words, strict=True))
        texts = [s.text for s, tested in zip(self.items, self.tested, strict=True) if tested]
        table = word_counts.presence(texts, self.data["feature"].values.tolist())
        probes = zip(self._own["word_weights"].values, self._own["word_bias"].values, strict=True)
        right = [self._linear(table, *probe).argmax(-1) == self._test_labels for probe in probes]
        return dict(zip(self.data["baseline"].values.tolist(), right, strict=True))

    @property
    def best_baseline(self) -> str:
        return max(self.baselines, key=lambda name: self.baselines[name].value)

    @property
    def chance(self) -> float:
        """The accuracy of always naming the commonest class."""
        return np.bincount(self._test_labels, minlength=1).max() / (self.tested.sum() or np.nan)

    @property
    def shuffled_top(self) -> float:
        return self.shuffled["accuracy"].max()

    def _scores(
        self, features: Float[np.ndarray, "item unit"], cell: Index
    ) -> Float[np.ndarray, "item n_classes"]:
        return self._linear(features, *(self._own[n].values[cell] for n in ("weights", "bias")))

    def _linear(self, features: np.ndarray, weights: np.ndarray, bias: np.ndarray) -> np.ndarray:
        """Targets share one class axis, of which this one fills the start."""
        return (features @ weights.T + bias)[:, : len(self.classes)]

    def _share(self, right: Bool[np.ndarray, " tested"]) -> Estimate:
        return share(right, self.groups[self.tested])

    def ranking(self, k: int | None, default: int = 1) -> list[Index]:
        order = np.argsort(-self._own["select_accuracy"].values.ravel(), kind="stable")
        check_count("k", k := min(default, len(order)) if k is None else k)
        if k > len(order):
            what = counted(len(order), "head" if self._has_heads else "layer")
            raise TomlensError(f"k is {k}, but there are probes for only {what}. Lower k.")
        return [divmod(flat, self._shape[1]) for flat in order[:k].tolist()]

    def cell_indices(self, heads: Any) -> list[Index]:
        """From one or more `(layer, head)`, or layers where the site has no heads."""
        is_one = isinstance(heads, tuple) and self._has_heads and all(map(is_whole_number, heads))
        layers, cells = self.data["layer"].values.tolist(), []
        for one in [heads] if is_one or not isinstance(heads, Iterable) else heads:
            index = tuple(one) if isinstance(one, Iterable) else (one,)
            if len(index) != 1 + self._has_heads or not all(map(is_whole_number, index)):
                wanted = "(layer, head)" if self._has_heads else "a layer"
                raise TomlensError(f"{one!r} does not name a probe. Give {wanted}.")
            layer, head = (*index, 0)[:2]
            if layer not in layers or not 0 <= head < self._shape[1]:
                heads_had = f", heads 0 to {self._shape[1] - 1}" if self._has_heads else ""
                raise TomlensError(
                    f"There is no probe {one!r}. Choose from layers {layers}{heads_had}."
                )
            cells.append((layers.index(layer), int(head)))
        if not cells:
            raise TomlensError("heads is empty. Name at least one.")
        return list(dict.fromkeys(cells))

    def class_number(self, toward: Label | None) -> int:
        if toward is None and 1 in self.classes:
            return self.classes.index(1)
        if toward not in self.classes:
            listed = ", ".join(map(repr, self.classes))
            raise TomlensError(f"Set toward to one of the classes of {self.target!r}: {listed}.")
        return self.classes.index(toward)

    def cell_name(self, cell: Index) -> str:
        return label(self.data["layer"].values[cell[0]], cell[1] if self._has_heads else None, None)

    def _labelled(self, values: np.ndarray, **axes: Any) -> xr.DataArray:
        coords = {name: self.data[name] for name in ("layer", "head")} | axes
        array = xr.DataArray(values, coords, list(coords))
        return array if self._has_heads else array.squeeze("head", drop=True)

    def _table(self) -> pd.DataFrame:
        columns = {name: self.accuracy_on(name) for name in SPLITS[:2]} | {
            "accuracy": self.accuracy
        }
        columns |= {name: self.interval.sel(bound=name, drop=True) for name in ("low", "high")}
        return xr.Dataset(columns).to_dataframe(self.accuracy.dims).reset_index()

    def _shown(self) -> pd.DataFrame:
        return self.top(min(5, self.accuracy.size)).to_frame()

    def _name(self) -> str:
        arguments = self.record["arguments"]
        method = arguments["method"].replace("_", "-")
        return f"{self.target}: {method} probes on {arguments['site']} at {arguments['at']!r}"

    def headline(self) -> list[str]:
        counts = ", ".join(f"{(self.splits == name).sum()} {name}" for name in SPLITS)
        if self._is_crossed:
            counts = f"{self.counted_groups} scenarios, each tested once; {len(self.items)}"
        if "source" in self.record:
            counts = f"fitted elsewhere; {self.tested.sum()} test"
        return [f"{self.record['model']}, {self._name()}; {counts} statements", self.verdict]
