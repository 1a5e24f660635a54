"""What results on dialogues share, and the result of `costom.respond`."""

from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pandas as pd
from plotly.graph_objects import Figure

from tomlens.errors import counted
from tomlens.plots.forest import forest
from tomlens.plots.theme import Title
from tomlens.results.breakdown import shared_notes
from tomlens.results.result import Result
from tomlens.results.statistics import NOTHING, SHARE, Estimate, mean_estimate, share
from tomlens.stories.dialogues.dialogue import Dialogue, from_json

CRITERIA = ("ToM reasoning", "coherence", "strategy")


class DialogueResult(Result):
    item_axis = "dialogue"
    read_item = staticmethod(from_json)

    @property
    def dialogues(self) -> list[Dialogue]:
        return self.items


class Replies(DialogueResult):
    """Each dialogue's next turn with its scores, and the accuracy of offers."""

    kind = "replies"

    @property
    def texts(self) -> list[str]:
        return self.data["reply"].values.tolist()

    @property
    def mode(self) -> str:
        return self.record["arguments"]["mode"]

    @property
    def offer_accuracy(self) -> Estimate:
        """How often the likeliest of three offers gives up what the partner is believed to want."""
        right, asked = self.data["right"].values, self.data["offers"].values
        hits = np.concatenate([np.arange(n) < r for r, n in zip(right, asked, strict=True)])
        return share(hits, np.repeat(self.groups, asked))

    @property
    def scores(self) -> dict[str, Estimate]:
        """The judge's mean for each criterion."""
        judged: Any = self.data["scores"].values.T if "scores" in self.data else []
        both = zip(CRITERIA, judged, strict=False)
        return {name: mean_estimate(values, self.groups, self.seed, SHARE) for name, values in both}

    def plot(self) -> Figure:
        return forest({"": self._rows()}, Title("The next turn", [*self.headline(), *self.notes]))

    @classmethod
    def plot_together(cls, results: Mapping[str, Self]) -> Figure:
        series = {f"{name} ({one.mode})": one._rows() for name, one in results.items()}
        return forest(series, Title("The next turn", shared_notes(results)))

    def _rows(self) -> pd.DataFrame:
        rows = [("offers", "share", "accuracy", *self.offer_accuracy, 1 / 3)]
        rows += [("judge", "share", name, *score, np.nan) for name, score in self.scores.items()]
        return pd.DataFrame(
            rows, columns=["section", "unit", "name", "value", "low", "high", "chance"]
        )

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
        mode = self.mode + f" from layer {arguments['layer']}" * (self.mode == "bridge")
        prompt = "scaffolded" if arguments["scaffold"] else "neutral"
        measures = [f"{name} {score}" for name, score in self.scores.items()]
        if self.offer_accuracy is not NOTHING:
            measures.insert(0, f"offers {self.offer_accuracy} right of {offers}, by chance 0.33")
        count = counted(len(self.items), "dialogue")
        return [f"{self.record['model']}: {count}, {mode}, {prompt} prompt", "; ".join(measures)]
