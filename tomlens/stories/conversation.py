"""`Conversation`, a prompt that is a list of chat messages, and helpers for prompts of either kind.

A message is a dict with a "role" and a "content", as Hugging Face's chat templates take it. Each
message is a *turn*. A last turn of the assistant is *open*: the answer continues it.

`str(prompt)` is the plain text of any prompt. For a conversation it has a line for each turn, such
as "user: Where is the key?". Spans are ranges of characters in that text. The model never reads it,
since the engine applies the model's own chat template to the messages.
"""

import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

from tomlens.errors import TomlensError, as_list
from tomlens.stories.items import check_text, check_unicode
from tomlens.stories.sentences import join

Range = tuple[int, int]
Message = dict[str, Any]
# A string, or a list of messages. `Any` lets a type checker accept the list where it is passed.
Text = str | Any
ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")


class Conversation(list[Message]):
    """A list of valid messages, which can be hashed and which prints as its plain text."""

    def __str__(self) -> str:
        return "\n".join(f"{message['role']}: {message['content']}" for message in self)

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(str(self))

    @property
    def is_open(self) -> bool:
        """Whether the last turn is the assistant's, so that the answer continues it."""
        return self[-1]["role"] == "assistant"

    @property
    def ranges(self) -> list[Range]:
        """Where the content of each turn is in the plain text."""
        ranges, end = [], -1
        for message in self:
            start = end + len(f"\n{message['role']}: ")
            end = start + len(message["content"])
            ranges.append((start, end))
        return ranges

    @property
    def names(self) -> list[str]:
        """The name of each turn's span: "system", "user 1", "assistant 1", "user 2" and so on."""
        names, seen = [], Counter[str]()
        for role in (message["role"] for message in self):
            seen[role] += 1
            names.append(role if (role, seen[role]) == ("system", 1) else f"{role} {seen[role]}")
        return names

    def with_contents(self, contents: list[str]) -> "Conversation":
        """Return a copy in which the turns have these contents."""
        return Conversation(m | {"content": text} for m, text in zip(self, contents, strict=True))

    def adding(self, role: str, text: str, separator: str | None = None) -> "Conversation":
        """Return a copy that ends in `text`: in the last turn if it has this role, or in a new one.

        By default the text is joined to that turn as an answer is to its prompt.
        """
        *earlier, last = self
        if last["role"] != role:
            return Conversation([*self, {"role": role, "content": text}])
        old = last["content"]
        content = join(old, text) if separator is None else old + separator + text
        return Conversation([*earlier, last | {"content": content}])


def as_prompt(given: Any) -> Any:
    """Return a list of valid messages as a `Conversation`, and anything else as it is."""
    if not isinstance(given, list | tuple) or _fault(given):
        return given
    return Conversation(map(dict, given))


def is_messages(given: Any) -> bool:
    """Whether a value is meant as one conversation, rather than as a list of several prompts."""
    return isinstance(given, list | tuple) and any(isinstance(one, Mapping) for one in given)


def list_prompts(given: Any) -> list[Any]:
    """Return one prompt or item, or many, as a list. A list of messages counts as one prompt."""
    listed = as_list(given)
    return [listed] if is_messages(listed) else listed


def check_prompt(name: str, prompt: Any) -> None:
    """Raise unless the field `name` holds some text, or a list of valid messages."""
    if isinstance(prompt, Mapping):
        raise TomlensError(f"{name} is a single dict. Give a conversation as a list of messages.")
    if not isinstance(prompt, list | tuple):
        check_text(name, prompt)
    elif fault := _fault(prompt):
        raise TomlensError(f"{name} {fault}")
    else:
        check_unicode(prompt)


def _fault(messages: list[Any] | tuple[Any, ...]) -> str:
    """Return what is wrong with a list of messages, and the remedy, or "" if nothing is."""
    example = "Write each as {'role': 'user', 'content': 'some text'}."
    if not messages:
        return f"has no messages. {example}"
    for index, message in enumerate(messages):
        if not isinstance(message, Mapping):
            return f"has a {type(message).__name__} as message {index}. {example}"
        role, content = message.get("role"), message.get("content")
        if not role:
            return f"has no role in message {index}. {example}"
        if role not in ROLES:
            return f"has the role {role!r} in message {index}. Use one of: {', '.join(ROLES)}."
        if not isinstance(content, str):
            return f"has the content {content!r} in message {index}. {example}"
        # An empty system message turns off a template's own, and an open turn may be yet to begin.
        is_open = role == "assistant" and index == len(messages) - 1
        if not content.strip() and not (len(messages) > 1 and (role == "system" or is_open)):
            return f"has no text in message {index}. Give it some, or remove the message."
        try:
            json.dumps(dict(message))
        except (TypeError, ValueError) as error:
            return f"cannot be saved, because of message {index} ({error}). {example}"
    return ""


def without_roles(prompt: Text) -> str:
    """Return a prompt's plain text with line breaks over the roles, so that offsets stay valid."""
    if not isinstance(prompt, Conversation):
        return prompt
    return "\n".join("\n" * len(f"{m['role']}: ") + m["content"] for m in prompt)


def continued(prompt: Text, answer: str) -> Text:
    """Return a prompt followed by an answer, which in a conversation is the assistant's."""
    if isinstance(prompt, Conversation):
        return prompt.adding("assistant", answer)
    return join(prompt, answer)


def is_turn(name: str) -> bool:
    """Whether a span has the name of a turn, such as "user 2"."""
    role, _, number = name.partition(" ")
    return name == "system" or (role in ROLES and number.isdigit())


def turn_ranges(prompt: Text) -> dict[str, Range]:
    """Return the span of each turn that has text. A prompt that is a string has none."""
    if not isinstance(prompt, Conversation):
        return {}
    turns = zip(prompt.names, prompt.ranges, prompt, strict=True)
    return {name: where for name, where, message in turns if message["content"].strip()}


def matched_turns(clean: Text, corrupt: Text) -> dict[str, tuple[Range, Range]]:
    """Return the spans of the turns that correspond in two prompts, by their names in the first.

    Where one conversation has more turns, turns of the same role are matched from the end, where
    the question is, and then from the start. A turn with no partner has no span.
    """
    if not isinstance(clean, Conversation) or not isinstance(corrupt, Conversation):
        return {}
    left, right = list(turn_ranges(clean).items()), list(turn_ranges(corrupt).items())
    matched = []
    for end in (-1, 0):
        while left and right and left[end][0].split()[0] == right[end][0].split()[0]:
            (name, ours), (_, theirs) = left.pop(end), right.pop(end)
            matched.append((name, (ours, theirs)))
    return dict(sorted(matched, key=lambda turn: turn[1]))
