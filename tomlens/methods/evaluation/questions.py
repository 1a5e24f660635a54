"""Asks a model multiple-choice questions, for `evaluate` and for the studies that edit a model.

A question is asked in every *order*: its options are rotated so that each takes each letter once,
which cancels a liking for one letter. A *setting* is one set of edits, such as a steering at one
strength. A *scenario*, or group, is the questions about one story. The engine holds a single prompt
as a `TokenPair`, of which only `clean` is used here.
"""

from collections.abc import Iterable, Sequence
from functools import partial
from itertools import groupby
from typing import Any

import numpy as np
import xarray as xr
from jaxtyping import Float

from tomlens.edits.base import Edits
from tomlens.engine.run import scoring
from tomlens.engine.run.experiment import Experiment
from tomlens.engine.run.generation import check_room, generate_texts
from tomlens.engine.run.loop import Piece
from tomlens.engine.text.tokens import TokenPair
from tomlens.errors import TomlensError, check_choice, check_count
from tomlens.methods.evaluation.results.answers import NOT_ASKED, Answers, AnswersArguments
from tomlens.results.statistics import best_options
from tomlens.stories.items import group_labels, name_item
from tomlens.stories.question import Question, check_questions, letters, orders, pose, prompt
from tomlens.stories.replies import open_thinking, parse_reply

METHODS = ("likelihood", "generation", "text")
MAX_NEW_TOKENS = 20
# Prompts of one scenario run together, since they share most of their text. This caps a batch.
_MAX_BATCH = 24
_DIMS = ("question", "setting", "order")


class QuestionScorer:
    """Asks the model a fixed set of multiple-choice questions.

    Creating it checks and tokenizes the questions, and runs no forward pass. Its arguments are
    those of `evaluate`.
    """

    def __init__(
        self,
        experiment: Experiment,
        questions: Iterable[Question],
        method: str,
        instruction: str,
        max_new_tokens: int = MAX_NEW_TOKENS,
    ) -> None:
        self.experiment, self.questions = experiment, check_questions(questions)
        check_choice("method", method, METHODS)
        check_count("max_new_tokens", max_new_tokens)
        if not isinstance(instruction, str):
            raise TomlensError(f"instruction must be text, not {instruction!r}.")
        self._arguments = AnswersArguments(method=method, instruction=instruction)
        # An option's own words are scored with no list of options, so they have one order.
        self._orders = [orders(q)[: 1 if method == "text" else None] for q in self.questions]
        # The (question index, order index) of each prompt.
        self._asked = [(n, o) for n, of in enumerate(self._orders) for o in range(len(of))]

        prompts, lone, format = [], experiment.encoder.lone, experiment.encoder.format
        may_think = format.thinking and method == "generation"
        prefill = format.prefill and not (format.reply_start or may_think)
        for index, order in self._asked:
            question, options = self.questions[index], self._orders[index][order]
            name = name_item(index, question)
            if method == "text":
                text, reply = pose(question, format.chat)
                prompts.append(lone(text, name, options, reply=reply, whole=True))
            else:
                answers = letters(len(options)) if method == "likelihood" else []
                text = prompt(question, options, instruction, prefill=prefill)
                prompts.append(lone(text, name, answers))
        self._prompts = experiment.place(prompts)
        if method == "generation":
            self._arguments["max_new_tokens"] = int(max_new_tokens)
            check_room(experiment, self._prompts, max_new_tokens)
        # A chat template may have opened a thinking block, which the reply then continues.
        is_invited = may_think or not (format.prefill or format.reply_start)
        openings = (experiment.encoder.render.opening(q.story) for q in self.questions)
        self._openings = [open_thinking(opening) if is_invited else "" for opening in openings]

    def score(self, settings: Sequence[Edits], label: str, **coords: Any) -> Answers:
        """Ask every question in every setting, where a setting is one set of edits.

        The part of a prompt that no setting changes is computed once for them all.

        Args:
            settings: The edits of each setting.
            label: The name on the progress bar.
            **coords: Labels for the `setting` axis of the result, each with a value per setting.
        """
        for edits in settings:
            self.experiment.binder.check(edits)
        shape = len(self.questions), len(settings), max(map(len, self._orders))
        coords = {name: ("setting", values) for name, values in coords.items()}
        coords["question"] = np.arange(len(self.questions))
        coords["group"] = "question", group_labels(self.questions)
        data = xr.Dataset({"choice": (_DIMS, np.full(shape, NOT_ASKED))}, coords)
        if self._arguments["method"] == "generation":
            self._choose_by_reply(data, settings)
        else:
            self._choose_by_score(data, settings, label)
        record = self.experiment.record(self.questions, self._arguments)
        return Answers(data, self.questions, record)

    def _choose_by_score(self, data: xr.Dataset, settings: Sequence[Edits], label: str) -> None:
        """Fill in the most probable option, and the right option's lead over the best wrong one."""
        groups, asked = group_labels(self.questions), [index for index, _ in self._asked]
        scenarios = [groups[index] for index in asked]
        score = partial(
            score_under_settings, self.experiment, self._prompts, scenarios, settings, label
        )
        choice = data["choice"].values
        data["margin"] = _DIMS, np.zeros(choice.shape, np.float32)
        if self._arguments["method"] == "text":
            scores = score(normalised=True)
            for row, one in enumerate(self._prompts):
                lengths = list(map(len, one.clean.item.answers))
                scores[row, :, : len(lengths)] /= lengths
        else:
            scores = score(with_mass=True)
            # The mass is the probability of replying with any letter, in the first setting.
            scores, mass = scores[..., :-1], scores[:, 0, -1]
            data["answer_mass"] = "question", np.bincount(asked, mass) / np.bincount(asked)
        margin = data["margin"].values
        for (index, order), found in zip(self._asked, scores, strict=True):
            key = self._orders[index][order].index(self.questions[index].answer)
            choice[index, :, order] = best_options(found)
            margin[index, :, order] = found[:, key] - np.delete(found, key, 1).max(1)

    def _choose_by_reply(self, data: xr.Dataset, settings: Sequence[Edits]) -> None:
        """Fill in each greedy reply, and the option that it names."""
        placed = _place_each(self.experiment, self._prompts, settings)
        replies = generate_texts(self.experiment, placed, self._arguments["max_new_tokens"])
        choice, texts = data["choice"].values, np.full(data["choice"].shape, "", object)
        by_prompt = np.array(replies, object).reshape(-1, len(settings))
        for (index, order), found in zip(self._asked, by_prompt, strict=True):
            options, opening = self._orders[index][order], self._openings[index]
            choice[index, :, order] = [parse_reply(opening + text, options) for text in found]
            texts[index, :, order] = found
        data.coords["reply"] = _DIMS, texts


def score_under_settings(
    experiment: Experiment,
    prompts: Sequence[TokenPair],
    scenarios: Sequence[str],
    settings: Sequence[Edits],
    label: str,
    normalised: bool = False,
    with_mass: bool = False,
) -> Float[np.ndarray, "prompt setting option"]:
    """The summed log-probability of each option of each prompt, under each set of edits.

    Args:
        experiment: The call's model, tokenizer and options.
        prompts: The tokenized prompts, with their options as answers.
        scenarios: The scenario of each prompt. Neighbours of one scenario share a batch.
        settings: The sets of edits.
        label: The name on the progress bar.
        normalised: If False, a prompt's options share an unknown offset. That is faster.
        with_mass: Add a last column: the probability of beginning any of the options.
    """
    size, batches = max(4, _MAX_BATCH // len(settings)), []
    for _, members in groupby(range(len(prompts)), scenarios.__getitem__):
        together = [prompts[index] for index in members]
        batches += [together[start : start + size] for start in range(0, len(together), size)]

    def piece(batch: list[TokenPair]) -> Piece:
        names = [one.name for one in batch for _ in settings]
        return Piece(names, [one.clean.item for one in batch], len(names))

    found = scoring.score_options(
        experiment,
        label,
        list(map(piece, batches)),
        lambda index: [one.clean.item for one in _place_each(experiment, batches[index], settings)],
        normalised=normalised,
        with_mass=with_mass,
    )
    return np.concatenate(found).reshape(len(prompts), len(settings), -1)


def _place_each(
    experiment: Experiment, prompts: Sequence[TokenPair], settings: Sequence[Edits]
) -> list[TokenPair]:
    """A copy of each prompt for each setting, with that setting's edits placed on its tokens."""
    placed = [experiment.binder.place(prompts, edits) for edits in settings]
    return [one for of_prompt in zip(*placed, strict=True) for one in of_prompt]
