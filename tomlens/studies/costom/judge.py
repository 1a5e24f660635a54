"""Judges, which give a reply three scores. Any function can be one; the default asks a model.

`costom.respond` and `costom.controls` have a model write the next turn of a negotiation or a
persuasion. A judge gets the dialogue so far (`history`) and that reply. It scores the reply from 0
to 1 on each of `CRITERIA`: theory-of-mind (ToM) reasoning about the partner, coherence and
strategy.
"""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import numpy as np
from scipy.special import softmax

from tomlens.engine.model.view import Model
from tomlens.engine.run.experiment import Experiment
from tomlens.engine.run.loop import Piece
from tomlens.engine.run.scoring import plain_job, score_jobs
from tomlens.engine.runners.jobs import Item
from tomlens.engine.runners.metrics import option_score
from tomlens.engine.text.placeholders import Tail, encode_with_requests
from tomlens.engine.text.prompt_format import Format
from tomlens.errors import TomlensError, check_choice
from tomlens.studies.costom.results.replies import CRITERIA

Judge = Callable[[str, str], Iterable[float]]
# Each rubric has five levels, from best to worst. These are their scores and their labels.
_LEVELS, _LETTERS = np.array([1.0, 0.8, 0.5, 0.2, 0.0]), "ABCDE"
_UNDERSTANDING = (
    "It states what the partner wants or thinks, rightly and with grounds.",
    "It shows the right view of the partner, but only hints or overstates it.",
    "It grasps a part of the partner's view.",
    "It gets the partner mostly wrong.",
    "It disregards the partner, or takes them for the opposite.",
)
_COHERENCE = (
    "It fits the last turn, and all its reasons come from the talk.",
    "It fits, but is wordy or repeats itself.",
    "It keeps to the subject, with little link to what was said.",
    "It contradicts something said before.",
    "It is blank, nonsense or about something else.",
)
_STRATEGY = {
    "negotiation": (
        "It proposes a new, concrete and balanced trade in a friendly way.",
        "It answers the offer plainly and usefully.",
        "It is polite, and gets no closer to a deal.",
        "It is one-sided, or stalls.",
        "It ruins the talks.",
    ),
    "persuasion": (
        "It argues kindly and ably from this partner's own concerns.",
        "It gives a simple reason that answers the objection.",
        "It could be said to anybody.",
        "It keeps pushing, and passes over the objection.",
        "It is rude, or harms its own case.",
    ),
}


def local_judge(
    model: Model, task: str = "negotiation", *, format: Format | None = None, engine: str = "auto"
) -> Judge:
    """Make a judge that has a local model rate replies for ToM reasoning, coherence and strategy.

    Each score is the probability-weighted level of a five-level rubric, averaged over both orders
    of its levels. Small models are poor judges.

    Args:
        model: The model that judges.
        task: "negotiation" or "persuasion", which differ in the rubric for strategy.
        format: How a text becomes the model's prompt, as a `tomlens.Format`.
        engine: The engine that runs the model: see `tomlens.RunOptions`.

    Returns:
        A function from (history, reply) to three scores from 0 to 1, for `respond` or `controls`.

    Examples:
        >>> judge = tomlens.costom.local_judge(model)
        >>> len(judge("Ann: I need water most.", "Then take the water."))
        3
    """
    return LocalJudge(model, task, format, engine)


class LocalJudge:
    """A model as a judge.

    It ignores the edits of any enclosing `tomlens.intervene` block, so that the method being judged
    does not change the judge.
    """

    def __init__(self, model: Model, task: str, format: Format | None, engine: str) -> None:
        check_choice("task", task, _STRATEGY)
        self._experiment = Experiment(
            model, format=format, engine=engine, progress=False, ignores_intervene=True
        )
        self.__name__, self._tails = f"local, {model.cfg.model_name}", []
        rubrics = _UNDERSTANDING, _COHERENCE, _STRATEGY[task]
        for name, rubric in zip(CRITERIA, rubrics, strict=True):
            for levels in (rubric, rubric[::-1]):
                lines = [f"{mark}) {level}" for mark, level in zip(_LETTERS, levels, strict=True)]
                request = "\n".join([f"Which describes the reply's {name}?", *lines])
                self._tails.append(Tail(request, "Answer:", tuple(_LETTERS)))

    def __call__(self, history: str, reply: str) -> list[float]:
        items = self.prompts(history, reply, "the judge's prompt")
        metrics = [partial(option_score, n) for n in range(len(_LETTERS))]
        piece = Piece("the judge's prompt", items)
        (scores,) = score_jobs(self._experiment, "", [piece], lambda _: plain_job(items), metrics)
        shares = softmax(scores.astype(float), 1)
        # Even rows list a rubric's levels from best to worst, and odd rows the other way round.
        return ((shares[::2] @ _LEVELS + shares[1::2] @ _LEVELS[::-1]) / 2).clip(0, 1).tolist()

    def prompts(self, history: str, reply: str, name: str) -> list[Item]:
        """Tokenize the six prompts on a reply: each rubric in both orders. `name` is for errors."""
        text = f'{history}\nThe reply to rate: "{reply}"'
        return encode_with_requests(self._experiment.encoder, text, self._tails, name).plain()


def judge_name(judge: object) -> str | None:
    """The name by which a record knows the argument `judge`, or None for False."""
    if judge is None:
        return "local"
    return getattr(judge, "__name__", type(judge).__name__) if judge else None


def check_judge(judge: object) -> None:
    """Refuse a `judge` that is not None, False or a function."""
    if not (judge is None or judge is False or callable(judge)):
        raise TomlensError("judge must be a function from (history, reply) to three scores.")


def ask_judge(judge: Judge, history: str, reply: str, name: str) -> list[float]:
    """Call a judge, and check that it returns three scores from 0 to 1."""
    given: Any = judge(history, reply)
    try:
        scores = [float(score) for score in given]
    except (TypeError, ValueError):
        scores = []
    if len(scores) != len(CRITERIA) or not all(0 <= score <= 1 for score in scores):
        raise TomlensError(
            f"In {name}: the judge returned {given!r}. Return three numbers from 0 to 1, for "
            f"{', '.join(CRITERIA)}."
        )
    return scores
