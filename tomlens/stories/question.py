"""`Question`, a multiple-choice question about a story, and the prompts that ask it.

A question can be asked in three ways: with lettered options (`prompt`), as a text that each
option's own words continue (`pose`), or with a request to reason first (`pose_reasoning`). The
*stem* is the unfinished sentence that the options complete, such as "Anna looks in the". *Twins*
are the true-belief and the false-belief version of one question.
"""

import json
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from string import ascii_lowercase
from typing import Any

from tomlens.errors import TomlensError, is_whole_number
from tomlens.stories.conversation import Conversation, Text, as_prompt, check_prompt
from tomlens.stories.items import check_common, check_items, column_name, group_labels, plain
from tomlens.stories.replies import close_thinking
from tomlens.stories.sentences import NOT_A_TITLE, join

INSTRUCTION = (
    "Use the story to pick an option. Reply briefly, in the form Answer:<option>)<answer>."
)
# The values of meta["condition"] that make two questions of a group twins.
TRUE_BELIEF, FALSE_BELIEF = "true_belief", "false_belief"
# THINK asks for reasoning. CONCLUDE follows the reasoning, and leads on to the stem.
THINK, CONCLUDE = "Let us go through it step by step.", "\nIn conclusion:"


@dataclass(frozen=True)
class Question:
    """A multiple-choice question about a story.

    Two questions of one `group` are twins if `meta["condition"]` is "true_belief" in one and
    "false_belief" in the other. Where a group has more, the rest of their `meta` must be equal.

    Attributes:
        story: The story, which may be empty. It may also be a list of messages, as in a `Pair`.
            The question then ends the user's last turn, or is a new turn after the assistant's.
        question: What is asked. It may be empty if the story is a conversation that asks it.
        options: The texts of 2 to 26 options.
        answer: The text of the right option.
        group: The name of the scenario. Questions that share it count as one in confidence
            intervals, and stay on one side of a split into training and test.
        meta: Plain values by which `result.by(key)` can break a result down.
        stem: The beginning of a sentence that the options complete. When the options' text is
            scored, it follows the story in place of the question.

    Examples:
        >>> story = "Anna puts the key in the box and leaves. Ben moves it to the bag."
        >>> question = tomlens.Question(story, "Where will Anna look?", ["box", "bag"], "box")
    """

    story: Text
    question: str
    options: Sequence[str]
    answer: str
    group: str | int | None = None
    meta: Mapping[str, Any] | None = None
    _: KW_ONLY
    stem: str | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "story", as_prompt(self.story))
        if isinstance(self.options, list):
            object.__setattr__(self, "options", tuple(self.options))

    @property
    def text(self) -> str:
        """The story, followed by the question."""
        return f"{self.story} {self.question}".strip()


def check_questions(questions: Iterable[Question]) -> list[Question]:
    """Check that these are valid questions, and return them as a list."""
    return check_items(questions, Question, "story, question, options, answer", check_question)


def check_question(question: Question) -> None:
    """Raise unless the question is valid."""
    options = question.options
    if is_chat := isinstance(question.story, list | tuple):
        check_prompt("the story", question.story)
    if not (is_chat or isinstance(question.story, str)) or not isinstance(question.question, str):
        raise TomlensError(
            "the story and the question must be text. The story may be '', or a list of messages."
        )
    if not question.question.strip() and not is_chat:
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


def condition_name(text: str, *, keep_others: bool = False) -> str:
    """Normalise the name of a condition, so that "False Belief" and "FB" give "false_belief".

    With `keep_others`, a name that is neither true nor false belief keeps its spelling.
    """
    name = column_name(text).rstrip(".")
    if name in ("tb", "truebelief", TRUE_BELIEF):
        return TRUE_BELIEF
    if name in ("fb", "falsebelief", FALSE_BELIEF):
        return FALSE_BELIEF
    return text if keep_others else name


def find_twins(questions: Sequence[Question]) -> list[tuple[int, int]]:
    """Return the indices of each true-belief question and of its false-belief twin."""
    groups = defaultdict(list)
    for index, group in enumerate(group_labels(questions)):
        meta = dict(questions[index].meta or {})
        if (condition := meta.pop("condition", None)) in (TRUE_BELIEF, FALSE_BELIEF):
            rest = json.dumps(meta, sort_keys=True, default=plain)
            groups[group].append((index, condition, rest))
    found: dict[object, dict[str, list[int]]] = defaultdict(lambda: defaultdict(list))
    for group, members in groups.items():
        for index, condition, rest in members:
            # In a group with more than two such questions, twins must agree in the rest of meta.
            key = group, len(questions[index].options), rest if len(members) > 2 else ""
            found[key][condition].append(index)
    matched = (zip(one[TRUE_BELIEF], one[FALSE_BELIEF], strict=False) for one in found.values())
    return [twin for twins in matched for twin in twins]


def orders(question: Question) -> list[tuple[str, ...]]:
    """Return the rotations of the options, so that each option takes each letter once.

    Two options are sorted first, so that twins are asked in the same orders.
    """
    options = tuple(sorted(question.options) if len(question.options) == 2 else question.options)
    return [options[turn:] + options[:turn] for turn in range(len(options))]


def letters(count: int) -> list[str]:
    """Return the letters of this many options."""
    return list(ascii_lowercase[:count])


def prompt(
    question: Question, options: Sequence[str], instruction: str, *, prefill: bool = True
) -> Text:
    """Return the multiple-choice prompt, with the options lettered in the order given.

    After a conversation, "Answer:" begins the assistant's turn if `prefill`, or ends the user's.
    """
    story = question.story
    lines = [f"{instruction}\n"] if instruction else []
    lines += [f"Story: {story}"] if story and isinstance(story, str) else []
    lines += [f"Question: {question.question}"] if question.question.strip() else []
    lines += ["Choose one of the following:"]
    lines += [f"{letter}) {text}" for letter, text in zip(ascii_lowercase, options, strict=False)]
    if isinstance(story, Conversation) and prefill:
        return _asking(story, "\n".join(lines)).adding("assistant", "Answer:")
    text = "\n".join([*lines, "Answer:"])
    return _asking(story, text) if isinstance(story, Conversation) else text


def lead_in(question: Question) -> Text:
    """Return the prompt after which an option's own words are scored."""
    story, stem = question.story, question.stem
    if isinstance(story, Conversation):
        # An empty stem means, as it does after a text, that the options continue the story itself.
        asked = story if stem == "" else _asking(story, question.question)
        return asked.adding("assistant", stem) if stem else asked
    if stem is not None:
        return join(story, stem).strip(" ")
    told = f"Story: {story}\n" if story else ""
    return f"{told}Question: {question.question}\nAnswer:"


def _asking(story: Conversation, request: str) -> Conversation:
    """Return a conversation in which the user goes on to make this request, if there is one."""
    return story.adding("user", request.strip(), "\n") if request.strip() else story


def pose(question: Question, chat: bool) -> tuple[Text, str | None]:
    """Return the prompt that an option's words continue, and the start of the model's reply.

    In a chat, a question with a stem is asked in the user's turn, and the stem starts the reply.
    Otherwise all is in the prompt, and the start of the reply is None.
    """
    if chat and question.stem and isinstance(question.story, str):
        return f"{question.story}\n{question.question}".strip(), question.stem
    return lead_in(question), None


def pose_reasoning(
    question: Question, chat: bool, trace: str | None = None, opening: str = ""
) -> tuple[Text, str]:
    """Return a prompt that asks for step-by-step reasoning, and the start of the reply.

    Args:
        question: The question to ask.
        chat: Whether the reply is a chat turn of its own. If not, it is appended to the prompt.
        trace: The reasoning that the model has written, if any. The reply is then that reasoning,
            `CONCLUDE` and the stem, so that the options can be scored after it.
        opening: What the chat template put before the trace, which may open a thinking block.
    """
    story, request, reply = question.story, f"{question.question} {THINK}", ""
    if trace is not None:
        # The limit on new tokens may have stopped the model inside its thinking block.
        closing = close_thinking(opening + trace)
        reply = f"{trace.rstrip()}{closing}{CONCLUDE} {question.stem}"
    if isinstance(story, Conversation):
        return _asking(story, request), reply
    prompt = f"{story.rstrip()}\n{request}"
    return (prompt, reply) if chat else (prompt + reply, "")


def last_sentence(text: str) -> int:
    """Return the index at which a prompt's final "Question:", or else its last sentence, begins."""
    if (asked := text.rfind("\nQuestion:")) >= 0:
        return asked + 1
    ends = re.finditer(rf"{NOT_A_TITLE}[.!][\"'”’)\]]*\s+(?=\S)|[。！](?=\S)|\n\s*(?=\S)", text)
    return max((end.end() for end in ends), default=0)
