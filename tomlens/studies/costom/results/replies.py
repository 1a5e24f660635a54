"""`Replies`, the result of `costom.respond`, and the base class of all results on dialogues.

`respond` has a model write each dialogue's next turn, which a *judge* function scores on
`CRITERIA`. The model also answers the dialogue's *offers*, questions with three trades as options.
It reads either the text ("direct") or only the hidden states of a run on that text ("bridge"). The
*scaffold* is an optional prompt to consider the partner first.
"""

from collections.abc import Mapping
from typing import Any, Self, TypedDict

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from tomlens.errors import counted
from tomlens.plots.forest import forest
from tomlens.plots.theme import Title
from tomlens.results.breakdown import shared_notes
from tomlens.results.record import Record
from tomlens.results.result import Result
from tomlens.results.statistics import NOTHING, SHARE, Estimate, mean_estimate, share
from tomlens.stories.dialogues.dialogue import Dialogue, from_json

CRITERIA = ("ToM reasoning", "coherence", "strategy")


class DialogueResult(Result):
    """A result whose stimuli are dialogues."""

    item_axis = "dialogue"
    read_item = staticmethod(from_json)

    @property
    def dialogues(self) -> list[Dialogue]:
        """The dialogues that were run."""
        return self.items


class RepliesArguments(TypedDict):
    """The stored arguments of `costom.respond`. `judge` is a name, or None for no judge."""

    mode: str
    layer: int | None
    scaffold: bool
    judge: str | None
    max_new_tokens: int


class Replies(DialogueResult):
    """A model's next turn in each dialogue, with a judge's scores and its accuracy on offers."""

    kind = "replies"
    record: Record[RepliesArguments]

    @property
    def texts(self) -> list[str]:
        """The reply in each dialogue."""
        return self.data["reply"].values.tolist()

    @property
    def mode(self) -> str:
        """How the replies were made: "bridge" from transferred states, or "direct" from text."""
        return self.record["arguments"]["mode"]

    @property
    def offer_accuracy(self) -> Estimate:
        """How often the model prefers the right one of three offers. Chance is 1/3.

        The right offer gives up what the speaker believes the partner wants most.
        """
        right, asked = self.data["right"].values, self.data["offers"].values
        hits = np.concatenate([np.arange(n) < r for r, n in zip(right, asked, strict=True)])
        return share(hits, np.repeat(self.groups, asked))

    @property
    def scores(self) -> dict[str, Estimate]:
        """The judge's mean score on each criterion, from 0 to 1. It is empty with no judge."""
        judged: Any = self.data["scores"].values.T if "scores" in self.data else []
        both = zip(CRITERIA, judged, strict=False)
        return {name: mean_estimate(values, self.groups, self.seed, SHARE) for name, values in both}

    def plot(self) -> Figure:
        """A forest plot of the accuracy of offers and of the judge's scores."""
        title = Title("The next turn", [*self.headline(), *self.notes])
        return forest({"": self.forest_rows()}, title)

    @classmethod
    def plot_together(cls, results: Mapping[str, Self]) -> Figure:
        series = {f"{name} ({one.mode})": one.forest_rows() for name, one in results.items()}
        return forest(series, Title("The next turn", shared_notes(results)))

    def forest_rows(self) -> pd.DataFrame:
        """The measures as the table that `forest` draws."""
        rows = [("offers", "share", "accuracy", *self.offer_accuracy, 1 / 3)]
        rows += [("judge", "share", name, *score, np.nan) for name, score in self.scores.items()]
        return pd.DataFrame(rows, columns=["section", "unit", "name", *Estimate._fields, "chance"])

    def _table(self) -> pd.DataFrame:
        frame = pd.DataFrame({"group": self.groups, "mode": self.mode, "reply": self.texts})
        frame["offers"] = self.data["offers"].values
        frame["offers right"] = self.data["right"].values
        if "scores" in self.data:
            frame[list(CRITERIA)] = self.data["scores"].values
        return frame

    def _shown(self) -> pd.DataFrame:
        return self._table().drop(columns="mode").head(8)

    def _remarks(self) -> list[str]:
        notes = super()._remarks()
        if self.scores:
            notes.append("Judges differ, and small ones are weak: compare rankings, not scores.")
        return notes

    def headline(self) -> list[str]:
        arguments, offers = self.record["arguments"], int(self.data["offers"].sum())
        mode = f"bridge from layer {arguments['layer']}" if self.mode == "bridge" else self.mode
        prompt = "scaffolded" if arguments["scaffold"] else "neutral"
        measures = [f"{name} {score}" for name, score in self.scores.items()]
        if self.offer_accuracy is not NOTHING:
            measures.insert(0, f"offers {self.offer_accuracy} right of {offers}, by chance 0.33")
        count = counted(len(self.items), "dialogue")
        return [f"{self.record['model']}: {count}, {mode}, {prompt} prompt", "; ".join(measures)]
