"""Multiple-choice questions in every order of their options, under any number of edits."""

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
from tomlens.methods.evaluation.results.answers import NOT_ASKED, Answers
from tomlens.results.statistics import best_options
from tomlens.stories.items import group_labels, name_item
from tomlens.stories.question import (
    Question,
    check_questions,
    letters,
    orders,
    pose,
    prompt,
)
from tomlens.stories.replies import open_thinking, parse_reply

METHODS = ("likelihood", "generation", "text")
MAX_NEW_TOKENS = 20
# Prompts of one scenario run together, since they share most of their text; at most so many.
_TOGETHER = 24


class QuestionScorer:
    """Questions, checked and tokenized. Nothing runs until `sit`."""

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
        self._arguments: dict[str, Any] = {"method": method, "instruction": instruction}
        # An option's own words are scored with no list of options, so they have one order.
        self._orders = [orders(q)[: 1 if method == "text" else None] for q in self.questions]
        self._asked = [(n, o) for n, of in enumerate(self._orders) for o in range(len(of))]

        prompts, lone = [], experiment.encoder.lone
        for index, order in self._asked:
            question, options = self.questions[index], self._orders[index][order]
            name = name_item(index, question)
            if method == "text":
                text, reply = pose(question, experiment.encoder.format.chat)
                prompts.append(lone(text, name, options, reply=reply, whole=True))
            else:
                answers = letters(len(options)) if method == "likelihood" else []
                prompts.append(lone(prompt(question, options, instruction), name, answers))
        self._prompts = experiment.place(prompts)
        if method == "generation":
            self._arguments["max_new_tokens"] = int(max_new_tokens)
            check_room(experiment, self._prompts, max_new_tokens)
        # Where the model may think, its template may have opened the thinking for it.
        format = experiment.encoder.format
        may_think = format.thinking or not (format.prefill or format.reply_start)
        self._opening = open_thinking(experiment.encoder.render.generation_prompt) * may_think

    def score(self, settings: Sequence[Edits], label: str, **coords: Any) -> Answers:
        """What the settings leave unchanged of a prompt is computed once for them all."""
        for edits in settings:
            self.experiment.binder.check(edits)
        shape, dims = (
            (len(self.questions), len(settings), max(map(len, self._orders))),
            ("question", "setting", "order"),
        )
        choice, detail = np.full(shape, NOT_ASKED), np.zeros(shape, np.float32)
        coords = {name: ("setting", values) for name, values in coords.items()}
        coords |= {
            "question": np.arange(shape[0]),
            "group": ("question", group_labels(self.questions)),
        }

        is_generated = self._arguments["method"] == "generation"
        texts = np.full(shape, "", object)
        replies, mass = (
            (self._generate(settings), None) if is_generated else self._score(settings, label)
        )
        for (index, order), reply in zip(self._asked, replies, strict=True):
            options = self._orders[index][order]
            if is_generated:
                choice[index, :, order] = [parse_reply(self._opening + t, options) for t in reply]
                texts[index, :, order] = reply
                continue
            key = options.index(self.questions[index].answer)
            choice[index, :, order] = best_options(reply)
            detail[index, :, order] = reply[:, key] - np.delete(reply, key, 1).max(1)

        data = xr.Dataset({"choice": (dims, choice)}, coords)
        data = (
            data.assign_coords(reply=(dims, texts))
            if is_generated
            else data.assign(margin=(dims, detail))
        )
        if mass is not None:
            asked = np.array([index for index, _ in self._asked])
            data["answer_mass"] = "question", np.bincount(asked, mass) / np.bincount(asked)
        return Answers(
            data, self.questions, self.experiment.record(self.questions, self._arguments)
        )

    def _score(self, settings: Sequence[Edits], label: str) -> tuple[np.ndarray, np.ndarray | None]:
        """The options' scores and, for letters, how probable any letter is in the first setting."""
        groups = group_labels(self.questions)
        scenarios = [groups[index] for index, _ in self._asked]
        score = partial(score_options, self.experiment, self._prompts, scenarios, settings, label)
        if self._arguments["method"] != "text":
            scores = score(with_mass=True)
            return scores[..., :-1], scores[:, 0, -1]
        scores = score(normalised=True)
        for row, one in enumerate(self._prompts):
            lengths = list(map(len, one.clean.item.answers))
            scores[row, :, : len(lengths)] /= lengths
        return scores, None

    def _generate(self, settings: Sequence[Edits]) -> np.ndarray:
        placed = _under(self.experiment, self._prompts, settings)
        replies = generate_texts(self.experiment, placed, self._arguments["max_new_tokens"])
        return np.array(replies, object).reshape(len(self._prompts), len(settings))


def score_options(
    experiment: Experiment,
    prompts: Sequence[TokenPair],
    scenarios: Sequence[str],
    settings: Sequence[Edits],
    label: str,
    normalised: bool = False,
    with_mass: bool = False,
) -> Float[np.ndarray, "prompt setting option"]:
    """Summed log-probabilities; unless `normalised`, plus what a prompt's options share.

    `with_mass` adds a last column: the probability of beginning any of the options.
    """
    size, batches = max(4, _TOGETHER // len(settings)), []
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
        lambda index: [one.clean.item for one in _under(experiment, batches[index], settings)],
        normalised=normalised,
        with_mass=with_mass,
    )
    return np.concatenate(found).reshape(len(prompts), len(settings), -1)


def _under(
    experiment: Experiment, prompts: Sequence[TokenPair], settings: Sequence[Edits]
) -> list[TokenPair]:
    """Each prompt in turn, under each setting."""
    placed = [experiment.binder.place(prompts, edits) for edits in settings]
    return [one for of_prompt in zip(*placed, strict=True) for one in of_prompt]
