"""The result of `costom.trace`."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from typing import Self

import numpy as np
import pandas as pd
import xarray as xr
from jaxtyping import Float
from plotly.graph_objects import Figure

from tomlens.errors import counted
from tomlens.plots.panels import line_panels
from tomlens.plots.theme import Title
from tomlens.results import statistics
from tomlens.results.breakdown import shared_notes
from tomlens.results.statistics import ALPHA, CHANGE_OF_SHARE, FEWEST_TO_FLIP, SHARE, Estimate
from tomlens.stories.dialogues.dialogue import NON_MENTAL, OFFER, STATES, YES_NO, Ask, Dialogue
from tomlens.stories.dialogues.minds import LEVELS
from tomlens.studies.costom.results.replies import DialogueResult

CONDITIONS = ("bridge", "donor", "plain text", "unpatched")
_MAJORITY = "majority"
# As observed, and then with each conversation left out.
Draws = Float[np.ndarray, "draw layer condition"]


def traced(dialogue: Dialogue) -> list[Ask]:
    return [ask for ask in dialogue.asks if ask.state != OFFER]


def select_layer(gain: Sequence[float], low: Sequence[float]) -> int | None:
    """The place of the largest gain, the first of equals, if its interval lies above zero."""
    best = int(np.argmax(np.round(gain, 12)))
    return best if low[best] > 0 else None


def _gain(values: Float[np.ndarray, " draw"], seed: int, alpha: float) -> Estimate:
    """A conversation's gain is a mean over dozens of questions, so it is far from its limits."""
    is_constant = np.ptp(values) < statistics.FLOAT32_NOISE
    return statistics.jackknife(values, seed, CHANGE_OF_SHARE if is_constant else None, alpha)


class Trace(DialogueResult):
    """How well each layer's states can be read, beside what needs no reading."""

    kind = "trace"

    @cached_property
    def accuracy(self) -> xr.DataArray:
        """Over `layer`, `condition` and `state`. `.to_frame()` has agents, levels and intervals."""
        states = self._asks.groupby("state", sort=False)
        values = [self.correct[rows.index].mean(0) for _, rows in states]
        coords = {"layer": self.data["layer"], "condition": [*CONDITIONS, _MAJORITY]}
        coords["state"] = [state for state, _ in states]
        return xr.DataArray(np.stack(values, -1), coords, list(coords), "accuracy")

    @cached_property
    def gain(self) -> xr.DataArray:
        """Bridge minus donor, averaged over the mental states."""
        return self._gain["value"].rename("gain")

    @cached_property
    def interval(self) -> xr.DataArray:
        """Of `gain`, over conversations, at the level 1 − 0.05 / the number of layers."""
        return self._gain[["low", "high"]].to_dataarray("bound").T.rename("interval")

    @property
    def layer(self) -> int | None:
        """The layer of largest gain, or None where no layer is readable."""
        place = select_layer(self.gain.values.tolist(), self._gain["low"].values.tolist())
        return (
            None if place is None or self.counted_groups < FEWEST_TO_FLIP else self._layers[place]
        )

    @property
    def verdict(self) -> str:
        best = self._gain.isel(layer=int(np.argmax(self.gain.values.round(12))))
        gain = Estimate(*(best[name].item() for name in ("value", "low", "high")))
        if (groups := self.counted_groups) < FEWEST_TO_FLIP:
            return (
                f"Not tested: it takes {FEWEST_TO_FLIP} conversations, and there are {groups}. The "
                f"best layer, {best['layer'].item()}, gains {gain} over the donor."
            )
        if self.layer is None:
            return (
                f"There is no readable layer: the best, {best['layer'].item()}, gains {gain} over "
                "the donor."
            )
        return f"Layer {self.layer} is the most readable: it gains {gain} over the donor."

    def plot(self) -> Figure:
        table, panels = self._found[self._found["measure"] == "accuracy"], {}
        for (state, agent), rows in table.groupby(["state", "agent"], sort=False):
            panels[str(state), f"{state}: {agent}"] = {
                str(name): line.set_index("layer")[["value", "low", "high"]]
                for name, line in rows.groupby("condition", sort=False)
            }
        title = Title("Reading mental states through the bridge", [*self.headline(), *self.notes])
        return line_panels(panels, title, self._axis_title, "accuracy", banded=2, limits=(0, 1))

    @classmethod
    def plot_together(cls, results: Mapping[str, Self]) -> Figure:
        lines = {name: one._gain.to_dataframe() for name, one in results.items()}
        title = Title("Gain of the bridge over the donor", shared_notes(results))
        axis = next(iter(results.values()))._axis_title
        return line_panels({("", ""): lines}, title, axis, "gain", banded=len(lines))

    @property
    def _layers(self) -> list[int]:
        return self.data["layer"].values.tolist()

    @property
    def _axis_title(self) -> str:
        return f"layer ({self.data['layer'].attrs['hook']})"

    @cached_property
    def _asks(self) -> pd.DataFrame:
        """A row for each question. One with no agent is known by its part."""
        rows = [
            (
                n,
                place,
                a.state,
                a.agent or a.part,
                a.part,
                a.options.index(a.answer),
                a.options == YES_NO,
            )
            for n, dialogue in enumerate(self.items)
            for place, a in enumerate(traced(dialogue))
        ]
        columns = ["dialogue", "place", "state", "agent", "part", "answer", "yes_no"]
        return pd.DataFrame(rows, columns=columns)

    @cached_property
    def _chosen(self) -> np.ndarray:
        """Over question, layer and condition, with each question's commonest answer as the last."""
        asks = self._asks
        chosen = self.data["choice"].values[asks["dialogue"], :, :, asks["place"]]
        usual = asks.groupby(["state", "agent", "part"])["answer"].transform(lambda a: a.mode()[0])
        majority = np.broadcast_to(usual.to_numpy()[:, None, None], (*chosen.shape[:2], 1))
        return np.concatenate([chosen, majority], axis=2)

    @cached_property
    def correct(self) -> np.ndarray:
        return self._chosen == self._asks["answer"].to_numpy()[:, None, None]

    @property
    def _weights(self) -> Float[np.ndarray, "draw group"]:
        return statistics.leave_outs(self.counted_groups, self.seed)

    def _total(self, weights: np.ndarray, dialogues: pd.Series, values: np.ndarray) -> Draws:
        sums = np.zeros((weights.shape[1], *values.shape[1:]))
        np.add.at(sums, np.unique(self.groups, return_inverse=True)[1][dialogues], values)
        return np.tensordot(weights, sums, 1)

    def _mean(self, weights: np.ndarray, dialogues: pd.Series, values: np.ndarray) -> Draws:
        total = partial(self._total, weights, dialogues)
        with np.errstate(invalid="ignore"):
            return total(values) / total(np.ones((len(values), 1, 1)))

    def _gain_in(self, states: Sequence[str]) -> xr.Dataset:
        weights, gains = self._weights, []
        for _, rows in self._asks[self._asks["state"].isin(states)].groupby("state"):
            right = self.correct[rows.index].astype(int)
            gains.append(self._mean(weights, rows["dialogue"], right[..., :1] - right[..., 1:2]))
        drawn = np.mean(gains, axis=0)[..., 0].T
        found = [_gain(of_layer, self.seed, ALPHA / len(drawn)) for of_layer in drawn]
        columns = zip(Estimate._fields, np.transpose(found), strict=True)
        return xr.Dataset({n: ("layer", v) for n, v in columns}, {"layer": self.data["layer"]})

    @cached_property
    def _gain(self) -> xr.Dataset:
        present = set(self._asks["state"]) - {NON_MENTAL}
        return self._gain_in(sorted(present & set(STATES) or present))

    def _measures(self, rows: pd.DataFrame, weights: np.ndarray) -> Iterator[tuple[str, Draws]]:
        yield "accuracy", self._mean(weights, rows["dialogue"], self.correct[rows.index])
        levels = rows[rows["part"].isin(LEVELS)]
        for level, part in levels.groupby("part", sort=False):
            yield str(level), self._mean(weights, part["dialogue"], self.correct[part.index])
        whole = levels[levels.groupby("dialogue")["part"].transform("size") == len(LEVELS)]
        if len(whole):
            exact = (
                self.correct[whole.index].reshape(-1, len(LEVELS), *self.correct.shape[1:]).all(1)
            )
            yield (
                "exact match",
                self._mean(weights, whole["dialogue"][:: len(LEVELS)], np.asarray(exact)),
            )
        if len(labels := rows[rows["yes_no"]]):
            f1 = partial(self._f1, partial(self._total, weights))
            yield "micro F1", f1(labels)
            by_label = np.ma.masked_invalid([f1(part) for _, part in labels.groupby("part")])
            yield "macro F1", by_label.mean(0).filled(np.nan)

    def _f1(self, total: Callable[[pd.Series, np.ndarray], Draws], rows: pd.DataFrame) -> Draws:
        """Undefined for a label that is neither present nor predicted."""
        said, gold = self._chosen[rows.index] == 0, (rows["answer"].to_numpy() == 0)[:, None, None]
        with np.errstate(invalid="ignore"):
            hits = total(rows["dialogue"], said & gold)
            return 2 * hits / total(rows["dialogue"], said.astype(int) + gold)

    @cached_property
    def _found(self) -> pd.DataFrame:
        weights, found = self._weights, []
        for (state, agent), rows in self._asks.groupby(["state", "agent"], sort=False):
            for measure, drawn in self._measures(rows, weights):
                found += [
                    (
                        layer,
                        condition,
                        state,
                        agent,
                        measure,
                        *statistics.jackknife(drawn[:, y, x], self.seed, SHARE),
                    )
                    for y, layer in enumerate(self._layers)
                    for x, condition in enumerate([*CONDITIONS, _MAJORITY])
                ]
        columns = ["layer", "condition", "state", "agent", "measure", *Estimate._fields]
        return pd.DataFrame(found, columns=columns)

    def _table(self) -> pd.DataFrame:
        return self._found.copy()

    def _shown(self) -> pd.DataFrame:
        transfer = (
            self.accuracy.sel(condition="bridge", drop=True).to_dataset("state").to_dataframe()
        )
        return (
            self._gain.to_dataframe().rename(columns={"value": "gain"}).join(transfer).reset_index()
        )

    def warnings(self) -> list[str]:
        notes = super().warnings()
        if self.layer is None or len(self._layers) < 3 or NON_MENTAL not in self.accuracy["state"]:
            return notes
        other = self._gain_in([NON_MENTAL])["value"].values
        if other.std() and self.gain.std() and (r := np.corrcoef(other, self.gain)[0, 1]) > 0.5:
            notes.append(
                f"The gain on non-mental questions has the same shape (r = {r:.2f}), so this "
                "trace describes the bridge, and does not locate mental states."
            )
        return notes

    def _remarks(self) -> list[str]:
        few = [f"No layer counts as readable on under {FEWEST_TO_FLIP} conversations."]
        apart = abs(self.data["tokens"] - self.data["donor_tokens"]).mean().item()
        note = f"A donor is the dialogue nearest in length: {apart:.1f} tokens off on average."
        return (
            super()._remarks() + few * (self.counted_groups < FEWEST_TO_FLIP) + [note] * bool(apart)
        )

    def headline(self) -> list[str]:
        count = counted(len(self.items), "dialogue")
        return [f"{self.record['model']}: {count}, through the bridge", self.verdict]
