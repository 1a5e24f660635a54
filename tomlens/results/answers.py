"""The result of `ask`."""

import json
from collections import defaultdict
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from jaxtyping import Float
from plotly.graph_objects import Figure

from tomlens.errors import counted
from tomlens.plots.bars import interval_bars
from tomlens.plots.theme import Title
from tomlens.results.result import Result
from tomlens.results.statistics import NOTHING, Estimate, mean_estimate, share
from tomlens.stories.items import plain
from tomlens.stories.question import FALSE_BELIEF, INVALID, TRUE_BELIEF, Question, letters, orders

# The choice in an order that a question with fewer options does not have.
NOT_ASKED = -2


class Measure(NamedTuple):
    """A value for each question or pair of twins, averaged over the orders of its options."""

    values: Float[np.ndarray, "unit setting"]
    groups: np.ndarray


class Answers(Result):
    """Replies to questions, in every order of their options. An invalid reply is wrong."""

    _kind = "answers"
    _axis = "question"

    @staticmethod
    def _read_item(text: str) -> Question:
        return Question(**json.loads(text))

    @property
    def questions(self) -> list[Question]:
        return self._items

    @cached_property
    def rates(self) -> dict[str, Estimate]:
        """Shares: "accuracy", "invalid", and for twins "true_belief", "false_belief", "both"."""
        return {name: self._rate(name, 0) for name in self._measures if name != "margin"}

    def replies(self) -> pd.DataFrame:
        """A row for each question, order and setting, with any generated text."""
        table = self._data.drop_dims("text", errors="ignore").to_dataframe().reset_index()
        table = table[table["choice"] != NOT_ASKED].reset_index(drop=True)
        by_number = dict(zip(self._data["question"].values.tolist(), self.questions, strict=True))
        asked = [by_number[number] for number in table["question"]]
        found = zip(asked, table["order"], table["choice"], strict=True)
        table["chosen"] = [None if c == INVALID else orders(q)[o][c] for q, o, c in found]
        table["answer"] = [question.answer for question in asked]
        return table.assign(right=table["chosen"] == table["answer"])

    def plot(self) -> Figure:
        title = Title("Answers to the questions", [*self._headline(), *self.notes])
        series = {"share": pd.DataFrame(self.rates.values())}
        figure = interval_bars(
            [n.replace("_", " ") for n in self.rates], series, title, "", "share"
        )
        return figure.update_yaxes(range=[0, 1.02])

    @classmethod
    def _plot_together(cls, results: Mapping[str, Self]) -> Figure:
        series = {
            name: pd.DataFrame([result.rates.get(name, NOTHING) for result in results.values()])
            for name in ("accuracy", "both", "invalid")
        }
        title = Title(
            "Answers to the questions", [str(next(iter(results.values())).record["model"])]
        )
        return interval_bars(list(results), series, title, "", "share")

    @cached_property
    def _measures(self) -> dict[str, Measure]:
        choice = self._data["choice"].transpose("question", "setting", "order").values
        right, asked = np.zeros(choice.shape, bool), choice != NOT_ASKED
        for index, question in enumerate(self.questions):
            keys = [options.index(question.answer) for options in orders(question)]
            right[index, :, : len(keys)] = choice[index, :, : len(keys)] == keys

        def measure(values: np.ndarray, members: list[int]) -> Measure:
            total = np.where(asked[members], values, 0).sum(-1)
            return Measure(total / asked[members].sum(-1), self._groups[members])

        measures = {}
        true, false = self._twins
        if true:
            measures["both"] = measure(right[true] & right[false], true)
        conditions = [(question.meta or {}).get("condition") for question in self.questions]
        for condition in (TRUE_BELIEF, FALSE_BELIEF):
            if members := [n for n, found in enumerate(conditions) if found == condition]:
                measures[condition] = measure(right[members], members)
                measures[f"invalid_{condition}"] = measure(choice[members] == INVALID, members)
        # BigToM's two backward controls are one text, which must count once.
        texts = {(q.text, q.options, q.answer): n for n, q in enumerate(self.questions)}
        distinct = sorted(texts.values())
        measures["accuracy"] = measure(right[distinct], distinct)
        measures["invalid"] = measure(choice[distinct] == INVALID, distinct)
        if "margin" in self._data:
            measures["margin"] = measure(self._data["margin"].values[distinct], distinct)
        return measures

    @cached_property
    def _twins(self) -> tuple[list[int], list[int]]:
        found: dict[object, dict[object, list[int]]] = defaultdict(lambda: defaultdict(list))
        for index, (question, group) in enumerate(zip(self.questions, self._groups, strict=True)):
            meta = dict(question.meta or {})
            condition = str(meta.pop("condition", None))
            rest = json.dumps(meta, sort_keys=True, default=plain)
            found[group, len(question.options), rest][condition].append(index)
        twins = [
            t for of in found.values() for t in zip(of[TRUE_BELIEF], of[FALSE_BELIEF], strict=False)
        ]
        return [true for true, _ in twins], [false for _, false in twins]

    @property
    def _lead(self) -> str:
        """A push towards one answer trades true belief for false, which "both" is proof against."""
        return "both" if "both" in self._measures else "accuracy"

    def _rate(self, name: str, settings: int | list[int]) -> Estimate:
        """Of one setting, or the mean of several."""
        values, groups = self._measures[name]
        values = values[:, np.atleast_1d(settings)].mean(1)
        estimate = mean_estimate(values, groups, self._seed)
        # Resampling scenarios that all agree would claim certainty.
        return share(values, groups) if name != "margin" and estimate.value in (0, 1) else estimate

    def _cautions(self) -> list[str]:
        notes, choice = super()._cautions(), self._data["choice"].isel(setting=0).values
        chosen = choice[choice >= 0]
        if len(chosen) >= 10 and (counts := np.bincount(chosen)).max() >= 0.9 * len(chosen):
            notes.append(
                f"The model picks {letters(len(counts))[counts.argmax()]!r} in "
                f"{counts.max() / len(chosen):.0%} of its valid replies, whichever option that is."
            )
        guess = np.mean([1 / len(question.options) for question in self.questions])
        if (invalid := self.rates["invalid"].value) >= 0.5:
            notes.append(
                f"{invalid:.0%} of the generated replies name no one option. See .replies()."
            )
        elif not self.rates["accuracy"].low > guess + 1e-9 and self._lead == "accuracy":
            notes.append(f"An accuracy of {self.rates['accuracy']} is not shown to beat guessing.")
        elif self._lead == "both" and not self.rates["both"].low > guess**2:
            notes.append(
                f"Both beliefs are right in {self.rates['both']}: no better than guessing."
            )
        return notes

    def _table(self) -> pd.DataFrame:
        return pd.DataFrame(
            [(name, *estimate) for name, estimate in self.rates.items()],
            columns=["rate", "value", "low", "high"],
        )

    def _headline(self) -> list[str]:
        asked = (
            f"{counted(len(self.questions), 'question')} by {self.record['arguments']['method']}"
        )
        return [f"{self.record['model']}: {asked}; {self._lead} {self.rates[self._lead]}"]
