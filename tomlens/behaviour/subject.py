"""A model as the subject of a test."""

from collections.abc import Sequence
from dataclasses import dataclass

from tomlens.engine.experiment import Experiment
from tomlens.engine.tokens import TokenPair
from tomlens.evaluation.questions import score_options
from tomlens.results.edits import Edits
from tomlens.stories.items import group_labels, name_item
from tomlens.stories.question import Question, pose, pose_reasoning


@dataclass
class ModelSubject:
    """`budget` is the tokens of reasoning before each answer; with 0 there is none."""

    experiment: Experiment
    budget: int = 0
    # Questions whose options have unequal numbers of tokens, which favours the shortest.
    uneven: int = 0

    def think(self, questions: Sequence[Question]) -> list[str]:
        if not self.budget:
            return [""] * len(questions)
        prompts = self._encode(
            questions, [pose_reasoning(q, self._is_chat) for q in questions], False
        )
        return self._continue(prompts, self.budget)

    def score(self, questions: Sequence[Question], traces: Sequence[str]) -> list[Sequence[float]]:
        posed = [
            pose_reasoning(q, self._is_chat, trace) if trace else pose(q, self._is_chat)
            for q, trace in zip(questions, traces, strict=True)
        ]
        prompts = self._encode(questions, posed, True)
        self.uneven += sum(len(set(map(len, p.clean.item.answers))) > 1 for p in prompts)
        scores = score_options(self.experiment, prompts, group_labels(questions), [Edits()], "test")
        return [s[0, : len(q.options)].tolist() for s, q in zip(scores, questions, strict=True)]

    def write(self, texts: Sequence[str], tokens: int) -> list[str]:
        lone = [self.experiment.encoder.lone(text, f"text {n}") for n, text in enumerate(texts)]
        return self._continue(self.experiment.place(lone), tokens)

    @property
    def _is_chat(self) -> bool:
        return self.experiment.encoder.format.chat

    def _encode(
        self, questions: Sequence[Question], posed: Sequence[tuple[str, str]], with_options: bool
    ) -> list[TokenPair]:
        lone = self.experiment.encoder.lone
        prompts = [
            lone(text, name_item(index, q), q.options if with_options else (), reply=reply)
            for index, (q, (text, reply)) in enumerate(zip(questions, posed, strict=True))
        ]
        return self.experiment.place(prompts)

    def _continue(self, prompts: Sequence[TokenPair], tokens: int) -> list[str]:
        """A prompt that several questions share is continued once."""
        distinct = {prompt.clean.item: prompt for prompt in prompts}
        texts = self.experiment.generate(list(distinct.values()), tokens)
        made = dict(zip(distinct, texts, strict=True))
        return [made[prompt.clean.item] for prompt in prompts]
