"""The result of `evaluate` on questions."""

import json
from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import pandas as pd
from jaxtyping import Bool, Float, Int
from plotly.graph_objects import Figure

from tomlens.errors import counted
from tomlens.plots.forest import forest
from tomlens.plots.theme import Title
from tomlens.results.breakdown import shared_notes
from tomlens.results.result import Result
from tomlens.results.statistics import SHARE, Estimate, mean_estimate
from tomlens.stories.items import meta_values
from tomlens.stories.question import (
    FALSE_BELIEF,
    TRUE_BELIEF,
    Question,
    find_twins,
    letters,
    orders,
)
from tomlens.stories.replies import INVALID

# The choice in an order that a question with fewer options does not have.
NOT_ASKED = -2


class Measure(NamedTuple):
    """A value for each question or pair of twins, averaged over the orders of its options."""

    values: Float[np.ndarray, "unit setting"]
    groups: np.ndarray
    # What guessing gives.
    chance: float


class Answers(Result):
    """Replies to questions, in every order of their options. An invalid reply is wrong."""

    kind = "answers"
    item_axis = "question"

    @staticmethod
    def read_item(text: str) -> Question:
        return Question(**json.loads(text))

    @property
    def questions(self) -> list[Question]:
        return self.items

    @cached_property
    def rates(self) -> dict[str, Estimate]:
        """Shares: "accuracy", "invalid", and for twins "true_belief", "false_belief", "both"."""
        return {name: self._rate(name, 0) for name in self._measures if name != "margin"}

    @property
    def chance(self) -> float:
        """The accuracy of guessing."""
        return self._measures["accuracy"].chance

    def replies(self) -> pd.DataFrame:
        """A row for each question, order and setting, with any generated text."""
        scores = self.data.drop_dims("text", errors="ignore").drop_vars(
            "answer_mass", errors="ignore"
        )
        table = scores.to_dataframe().reset_index()
        table = table[table["choice"] != NOT_ASKED].reset_index(drop=True)
        by_number = dict(zip(self.data["question"].values.tolist(), self.questions, strict=True))
        asked = [by_number[number] for number in table["question"]]
        found = zip(asked, table["order"], table["choice"], strict=True)
        table["chosen"] = [None if c == INVALID else orders(q)[o][c] for q, o, c in found]
        table["answer"] = [question.answer for question in asked]
        return table.assign(right=table["chosen"] == table["answer"])

    def plot(self) -> Figure:
        title = Title("Answers to the questions", [*self.headline(), *self.notes])
        return forest({"": self._forest()}, title)

    @classmethod
    def plot_together(cls, results: Mapping[str, Self]) -> Figure:
        title = Title("Answers to the questions", shared_notes(results))
        return forest({name: result._forest() for name, result in results.items()}, title)

    def _forest(self) -> pd.DataFrame:
        table = self._table()
        table = table[~table["rate"].str.startswith("invalid") | (table["value"] > 0)]
        names = table["condition"].where(table["condition"] != "all", table["rate"])
        return table.assign(
            name=names.str.replace("_", " "), section="share of questions", unit="share"
        )

    @cached_property
    def _choices(self) -> Int[np.ndarray, "question setting order"]:
        return self.data["choice"].transpose("question", "setting", "order").values

    @cached_property
    def correct(self) -> Bool[np.ndarray, "question setting order"]:
        choice = self._choices
        right = np.zeros(choice.shape, bool)
        for index, question in enumerate(self.questions):
            keys = [o.index(question.answer) for o in orders(question)[: choice.shape[-1]]]
            right[index, :, : len(keys)] = choice[index, :, : len(keys)] == keys
        return right

    @property
    def hits(self) -> Float[np.ndarray, " question"]:
        """The share of its orders in which each question is right, in the first setting."""
        return self.correct[:, 0].sum(-1) / (self._choices[:, 0] != NOT_ASKED).sum(-1)

    @cached_property
    def _measures(self) -> dict[str, Measure]:
        choice, right, asked = self._choices, self.correct, self._choices != NOT_ASKED

        def measure(values: np.ndarray, members: list[int], guesses: int = 0) -> Measure:
            chance = np.mean([len(self.questions[n].options) ** -guesses for n in members])
            total = np.where(asked[members], values, 0).sum(-1)
            return Measure(
                total / asked[members].sum(-1), self.groups[members], chance if guesses else np.nan
            )

        measures = {}
        true, false = self._twins
        if true:
            measures["both"] = measure(right[true] & right[false], true, 2)
        conditions = [(question.meta or {}).get("condition") for question in self.questions]
        for condition in (TRUE_BELIEF, FALSE_BELIEF):
            if members := [n for n, found in enumerate(conditions) if found == condition]:
                measures[condition] = measure(right[members], members, 1)
                measures[f"invalid_{condition}"] = measure(choice[members] == INVALID, members)
        # BigToM's two backward controls are one text, which must count once.
        texts = {(q.text, q.options, q.answer): n for n, q in enumerate(self.questions)}
        distinct = sorted(texts.values())
        measures["accuracy"] = measure(right[distinct], distinct, 1)
        measures["invalid"] = measure(choice[distinct] == INVALID, distinct)
        if "margin" in self.data:
            measures["margin"] = measure(self.data["margin"].values[distinct], distinct)
        return measures

    @cached_property
    def _twins(self) -> tuple[list[int], list[int]]:
        twins = find_twins(self.questions)
        return [true for true, _ in twins], [false for _, false in twins]

    @property
    def _lead(self) -> str:
        """A push towards one answer trades true belief for false, which "both" is proof against."""
        return "both" if "both" in self._measures else "accuracy"

    def _rate(self, name: str, settings: int | list[int]) -> Estimate:
        """Of one setting, or the mean of several."""
        values, groups, _ = self._measures[name]
        values = values[:, np.atleast_1d(settings)].mean(1)
        return mean_estimate(values, groups, self.seed, None if name == "margin" else SHARE)

    def warnings(self) -> list[str]:
        notes, choice = super().warnings(), self.data["choice"].isel(setting=0).values
        notes += [self._no_verdict] if self._no_verdict else []
        chosen = choice[choice >= 0]
        has_letters = self.record["arguments"]["method"] != "text"
        if (
            has_letters
            and len(chosen) >= 10
            and (counts := np.bincount(chosen)).max() >= 0.9 * len(chosen)
        ):
            notes.append(
                f"The model picks {letters(len(counts))[counts.argmax()]!r} in "
                f"{counts.max() / len(chosen):.0%} of its valid replies, whichever option that is."
            )
        guess = self.chance
        if (invalid := self.rates["invalid"].value) >= 0.5:
            notes.append(f"{invalid:.0%} of the replies name no one option. See .replies().")
        elif not self.rates["accuracy"].low > guess + 1e-9 and self._lead == "accuracy":
            notes.append(f"An accuracy of {self.rates['accuracy']} is not shown to beat guessing.")
        elif self._lead == "both" and not self.rates["both"].low > self._measures["both"].chance:
            notes.append(
                f"Both beliefs are right in {self.rates['both']}: no better than guessing."
            )
        return notes

    def _table(self) -> pd.DataFrame:
        """Every rate, then the accuracy in each further condition."""
        rated = [("all", self, name) for name in self.rates]
        if all("condition" in (question.meta or {}) for question in self.questions):
            parts = (
                self.by("condition")
                if len(set(meta_values(self.questions, "condition"))) > 1
                else {}
            )
            rated += [
                (str(c), part, "accuracy") for c, part in parts.items() if c not in self.rates
            ]
        rows = [
            (
                condition,
                name,
                *part.rates[name],
                part._measures[name].chance,
                len(part._measures[name].groups),
            )
            for condition, part, name in rated
        ]
        return pd.DataFrame(
            rows, columns=["condition", "rate", "value", "low", "high", "chance", "count"]
        )

    def headline(self) -> list[str]:
        asked = (
            f"{counted(len(self.questions), 'question')} by {self.record['arguments']['method']}"
        )
        rates = [
            f"{name} {self.rates[name]}" for name in ("accuracy", "both") if name in self.rates
        ]
        return [f"{self.record['model']}: {asked}; {'; '.join(rates)}"]
