"""Sets of questions or pairs, scored by the mean log-probability of each option's tokens."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from jaxtyping import Bool, Float

from tomlens.edits.base import Edits
from tomlens.engine.run.experiment import Experiment
from tomlens.errors import TomlensError, naming
from tomlens.methods.evaluation.questions import score_options
from tomlens.results.statistics import best_options
from tomlens.stories.items import group_labels, name_item
from tomlens.stories.pair import Pair
from tomlens.stories.question import pose
from tomlens.stories.views import check_stimuli

# By the mean and by the sum of log-probabilities; and for pairs, by the mean within each context.
MEASURES = ("right", "right_by_sum", "both_right")


class ScoredSet:
    """Checked and tokenized when made."""

    def __init__(self, experiment: Experiment, name: str, items: Any) -> None:
        self._experiment, self.name, lone = experiment, name, experiment.encoder.lone
        with naming(f"The set {name!r}"):
            self.items = check_stimuli(items)
            prompts = []
            for index, item in enumerate(self.items):
                where = name_item(index, item)
                if not isinstance(item, Pair):
                    text, reply = pose(item, experiment.encoder.format.chat)
                    prompts.append(lone(text, where, item.options, reply=reply, whole=True))
                elif item.same_answer:
                    raise TomlensError(f"{where} is a control, whose answer stays. Leave it out.")
                else:
                    answers = item.answer, item.foil
                    prompts += [
                        lone(t, where, answers, whole=True) for t in (item.clean, item.corrupt)
                    ]
        self._prompts, self.groups = experiment.place(prompts), group_labels(self.items)
        self._is_pairs = isinstance(self.items[0], Pair)

    @property
    def chance(self) -> float:
        """Where a pair's answers compete, its two comparisons are one toss of a coin."""
        return 0.5 if self._is_pairs else float(np.mean([1 / len(q.options) for q in self.items]))

    @property
    def format(self) -> str:
        if self._is_pairs:
            return "two contexts"
        return "multiple choice" if self.items[0].stem is None else "completion"

    def score(self, edits: Edits) -> Float[np.ndarray, "item measure"]:
        scenarios = np.repeat(self.groups, 1 + self._is_pairs).tolist()
        sums = score_options(self._experiment, self._prompts, scenarios, [edits], self.name, True)[
            :, 0
        ]
        means = sums.copy()
        for row, prompt in zip(means, self._prompts, strict=True):
            row[: len(prompt.clean.item.answers)] /= list(map(len, prompt.clean.item.answers))
        if self._is_pairs:
            means, sums = means.reshape(-1, 2, 2), sums.reshape(-1, 2, 2)
            return np.stack([across_contexts(means), across_contexts(sums), both_right(means)], 1)
        keys = [question.options.index(question.answer) for question in self.items]
        return np.stack([wins(means, keys), wins(sums, keys), np.full(len(keys), np.nan)], 1)


def wins(
    scores: Float[np.ndarray, "item option"], keys: Sequence[int]
) -> Bool[np.ndarray, " item"]:
    return best_options(scores) == keys


def across_contexts(scores: Float[np.ndarray, "pair context answer"]) -> Bool[np.ndarray, " pair"]:
    """Each answer is likelier after its own context than after the other."""
    return (scores[:, 0, 0] > scores[:, 1, 0]) & (scores[:, 1, 1] > scores[:, 0, 1])


def both_right(scores: Float[np.ndarray, "pair context answer"]) -> Bool[np.ndarray, " pair"]:
    return (scores[:, 0, 0] > scores[:, 0, 1]) & (scores[:, 1, 1] > scores[:, 1, 0])
