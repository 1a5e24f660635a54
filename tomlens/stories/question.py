"""A multiple-choice question, and the prompts that ask it."""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from string import ascii_lowercase
from typing import Any

from tomlens.errors import TomlensError, is_whole_number
from tomlens.stories.items import check_common, check_items, column_name, group_labels, plain
from tomlens.stories.replies import close_thinking
from tomlens.stories.sentences import join

INSTRUCTION = (
    "Use the story to pick an option. Reply briefly, in the form Answer:<option>)<answer>."
)
# The values of meta["condition"] that make two questions of a group twins.
TRUE_BELIEF, FALSE_BELIEF = "true_belief", "false_belief"
# What stands before a trace of reasoning, and between it and the stem.
THINK, CONCLUDE = "Let us go through it step by step.", "\nIn conclusion:"


@dataclass(frozen=True)
class Question:
    """A question on a story, which may be empty. `answer` is the text of the right option.

    Two questions of one `group` are twins if `meta["condition"]` is "true_belief" in one and
    "false_belief" in the other. Where a group has more, the rest of their `meta` must be equal.

    Args:
        stem: A sentence's beginning that the options complete. Where their text is scored, it
            follows the story in place of the question.
    """

    story: str
    question: str
    options: Sequence[str]
    answer: str
    group: str | int | None = None
    meta: Mapping[str, Any] | None = None
    _: KW_ONLY
    stem: str | None = None

    def __post_init__(self) -> None:
        if isinstance(self.options, list):
            object.__setattr__(self, "options", tuple(self.options))

    @property
    def text(self) -> str:
        return f"{self.story} {self.question}".strip()


def check_questions(questions: Iterable[Question]) -> list[Question]:
    return check_items(questions, Question, "story, question, options, answer", check_question)


def check_question(question: Question) -> None:
    options = question.options
    if not isinstance(question.story, str) or not isinstance(question.question, str):
        raise TomlensError("the story and the question must be text. The story may be ''.")
    if not question.question.strip():
        raise TomlensError("the question is empty. Give it some text.")
    is_texts = isinstance(options, tuple) and all(isinstance(o, str) and o.strip() for o in options)
    if not is_texts or not 2 <= len(options) <= len(ascii_lowercase):
        raise TomlensError(f"the options are {options!r}. Give a list of 2 to 26 texts.")
    if len({option.strip() for option in options}) < len(options):
        raise TomlensError("two options are the same. Make them differ.")
    if question.answer not in options:
        hint = ", not its number" if is_whole_number(question.answer) else ""
        raise TomlensError(
            f"the answer {question.answer!r} is not an option. Give the right option's text{hint}."
        )
    if not isinstance(question.stem, str | None):
        raise TomlensError(f"the stem is {question.stem!r}. Give text, or None.")
    check_common(question, ("meta",))


_SPELLINGS = {
    **dict.fromkeys(("fb", "falsebelief"), FALSE_BELIEF),
    **dict.fromkeys(("tb", "truebelief"), TRUE_BELIEF),
}


def condition_name(text: str, *, keep_others: bool = False) -> str:
    """ "False Belief" and "FB" are one condition."""
    name = column_name(text).rstrip(".")
    name = _SPELLINGS.get(name, name)
    return text if keep_others and name not in (TRUE_BELIEF, FALSE_BELIEF) else name


def find_twins(questions: Sequence[Question]) -> list[tuple[int, int]]:
    """The indices of each true-belief question and its false-belief twin."""
    groups = defaultdict(list)
    for index, group in enumerate(group_labels(questions)):
        meta = dict(questions[index].meta or {})
        if (condition := meta.pop("condition", None)) in (TRUE_BELIEF, FALSE_BELIEF):
            groups[group].append(
                (index, condition, json.dumps(meta, sort_keys=True, default=plain))
            )
    found: dict[object, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for group, members in groups.items():
        for index, condition, rest in members:
            key = group, len(questions[index].options), rest if len(members) > 2 else ""
            found[key][condition].append(index)
    return [
        t for of in found.values() for t in zip(of[TRUE_BELIEF], of[FALSE_BELIEF], strict=False)
    ]


def orders(question: Question) -> list[tuple[str, ...]]:
    """Each option takes each letter once. Two are sorted first, so that twins agree."""
    options = tuple(sorted(question.options) if len(question.options) == 2 else question.options)
    return [options[turn:] + options[:turn] for turn in range(len(options))]


def letters(count: int) -> list[str]:
    return list(ascii_lowercase[:count])


def prompt(question: Question, options: Sequence[str], instruction: str) -> str:
    lines = [f"{instruction}\n"] if instruction else []
    lines += [f"Story: {question.story}"] if question.story else []
    lines += [f"Question: {question.question}", "Choose one of the following:"]
    lines += [f"{letter}) {text}" for letter, text in zip(ascii_lowercase, options, strict=False)]
    return "\n".join([*lines, "Answer:"])


def lead_in(question: Question) -> str:
    """The text after which an option's own words are scored."""
    if question.stem is not None:
        return join(question.story, question.stem).strip(" ")
    story = f"Story: {question.story}\n" if question.story else ""
    return f"{story}Question: {question.question}\nAnswer:"


def pose(question: Question, chat: bool) -> tuple[str, str | None]:
    """The prompt, and how the reply begins. In a chat, the stem is the assistant's."""
    if chat and question.stem:
        return f"{question.story}\n{question.question}".strip(), question.stem
    return lead_in(question), None


def pose_reasoning(
    question: Question, chat: bool, trace: str | None = None, opening: str = ""
) -> tuple[str, str]:
    """As `pose`, but asking for reasoning; or with the trace, leading on to the answer.

    `opening` is what the chat template put before the trace, which may open a thinking block.
    """
    prompt = f"{question.story.rstrip()}\n{question.question} {THINK}"
    reply = ""
    if trace is not None:
        # A budget may cut a thinking model off inside its own tags.
        closing = close_thinking(opening + trace)
        reply = f"{trace.rstrip()}{closing}{CONCLUDE} {question.stem}"
    return (prompt, reply) if chat else (prompt + reply, "")


def last_sentence(text: str) -> int:
    """Where the sentence that is to be finished begins, or the "Question:" that it answers."""
    if (asked := text.rfind("\nQuestion:")) >= 0:
        return asked + 1
    ends = re.finditer(
        r"(?<!\b[DM][rs])(?<!\bMrs)[.!][\"'”’)\]]*\s+(?=\S)|[。！](?=\S)|\n\s*(?=\S)", text
    )
    return max((end.end() for end in ends), default=0)
