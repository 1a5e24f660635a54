"""`ask`: multiple-choice questions in every order of their options, under any number of edits."""

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import Any

import numpy as np
import xarray as xr

from tomlens.engine.adapter import Model
from tomlens.engine.edits import Job, Pass
from tomlens.engine.experiment import Experiment
from tomlens.engine.metrics import option_score
from tomlens.engine.prompt_format import Format
from tomlens.engine.tokens import TokenPair
from tomlens.errors import TomlensError, check_choice, check_count
from tomlens.results.answers import NOT_ASKED, Answers
from tomlens.results.edits import Edits, GivenEdits
from tomlens.stories.items import group_labels, name_item
from tomlens.stories.question import (
    INSTRUCTION,
    Question,
    check_questions,
    letters,
    orders,
    parse_reply,
    prompt,
)

METHODS = ("likelihood", "generation")
MAX_NEW_TOKENS = 20
# Prompts that run together: enough for twins in both orders, which share most of their text.
_TOGETHER = 4


def ask(
    model: Model,
    questions: Iterable[Question],
    *,
    method: str = "likelihood",
    edits: GivenEdits = None,
    instruction: str = INSTRUCTION,
    max_new_tokens: int = MAX_NEW_TOKENS,
    format: Format | None = None,
    engine: str = "auto",
    seed: int = 0,
    progress: bool = True,
) -> Answers:
    """Ask each question once for every order of its options. See `.rates`.

    Args:
        method: "likelihood" takes the most probable letter. "generation" reads a greedy reply,
            which may be invalid.
        instruction: The text that opens each prompt.
    """
    experiment = Experiment(
        model, format=format, engine=engine, progress=progress, seed=seed, edits=edits
    )
    exam = Exam(experiment, questions, method, instruction, max_new_tokens)
    return exam.sit([Edits()], "ask")._warned()


class Exam:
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
        self._asked = [(n, o) for n, q in enumerate(self.questions) for o in range(len(q.options))]

        prompts = []
        for index, question in enumerate(self.questions):
            answers = letters(len(question.options)) if method == "likelihood" else []
            for options in orders(question):
                text, name = prompt(question, options, instruction), name_item(index, question)
                prompts.append(experiment.encoder.lone(text, name, answers))
        self._prompts = experiment.place(prompts)
        if method == "generation":
            self._arguments["max_new_tokens"] = int(max_new_tokens)
            experiment.check_room(self._prompts, max_new_tokens)

    def sit(self, settings: Sequence[Edits], label: str, **coords: Any) -> Answers:
        """What the settings leave unchanged of a prompt is computed once for them all."""
        for edits in settings:
            self.experiment.binder.check(edits)
        most = max(len(question.options) for question in self.questions)
        shape, dims = (len(self.questions), len(settings), most), ("question", "setting", "order")
        choice, detail = np.full(shape, NOT_ASKED), np.zeros(shape, np.float32)
        coords = {name: ("setting", values) for name, values in coords.items()}
        coords |= {
            "question": np.arange(shape[0]),
            "group": ("question", group_labels(self.questions)),
        }

        is_generated = self._arguments["method"] == "generation"
        texts = np.full(shape, "", object)
        replies = self._generate(settings) if is_generated else self._score(settings, label, most)
        for (index, order), reply in zip(self._asked, replies, strict=True):
            options = orders(self.questions[index])[order]
            if is_generated:
                choice[index, :, order] = [parse_reply(text, options) for text in reply]
                texts[index, :, order] = reply
                continue
            key = options.index(self.questions[index].answer)
            choice[index, :, order] = reply.argmax(1)
            detail[index, :, order] = reply[:, key] - np.delete(reply, key, 1).max(1)

        data = xr.Dataset({"choice": (dims, choice)}, coords)
        data = (
            data.assign_coords(reply=(dims, texts))
            if is_generated
            else data.assign(margin=(dims, detail))
        )
        return Answers(
            data, self.questions, self.experiment.record(self.questions, **self._arguments)
        )

    def _under(self, prompts: Sequence[TokenPair], settings: Sequence[Edits]) -> list[TokenPair]:
        """Each prompt in turn, under each setting."""
        placed = [self.experiment.binder.place(prompts, edits) for edits in settings]
        return [one for of_prompt in zip(*placed, strict=True) for one in of_prompt]

    def _score(self, settings: Sequence[Edits], label: str, most: int) -> np.ndarray:
        """Over prompt, setting and letter."""

        def jobs() -> Iterator[Job]:
            for start in range(0, len(self._prompts), _TOGETHER):
                placed = self._under(self._prompts[start : start + _TOGETHER], settings)
                yield Job(placed[0].clean.item, [Pass(one.clean.item) for one in placed])

        metrics = [partial(option_score, option) for option in range(most)]
        with self.experiment.bar(label, len(self._prompts) * len(settings), " passes") as bar:
            scores = np.concatenate(self.experiment.runner.score(jobs(), metrics, bar.update))
        first = next(jobs())
        lasts = [len(run.item.answers) - 1 for run in first.passes]
        self.experiment.measure_noise(
            first, scores[: len(lasts), 0] - scores[range(len(lasts)), lasts]
        )
        scores = scores.reshape(len(self._prompts), len(settings), most)
        for one, of_prompt in zip(self._prompts, scores, strict=True):
            if not np.isfinite(of_prompt[:, : len(one.clean.item.answers)]).all():
                raise TomlensError(
                    f"In {one.name}: a score is not finite. Weaken the edits or, in float16, load "
                    "the model in bfloat16 or float32."
                )
        return scores

    def _generate(self, settings: Sequence[Edits]) -> np.ndarray:
        placed = self._under(self._prompts, settings)
        replies = self.experiment.generate(placed, self._arguments["max_new_tokens"])
        return np.array(replies, object).reshape(len(self._prompts), len(settings))
