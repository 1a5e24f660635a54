"""`AnswerSet`, several acceptable strings in place of a pair's one answer or one foil.

Their probabilities add. `answer_strings` lists the strings of an answer of either kind, and
`str(answer)` shows either kind to a reader.
"""

from collections.abc import Callable, Set
from typing import Any

from tomlens.errors import TomlensError
from tomlens.stories.items import check_text, check_unicode

# A string, or a list or set of them. `Any` lets a type checker accept those where they are passed.
Answer = str | Any


class AnswerSet(list[str]):
    """A list of strings, equal to any collection of the same ones, that prints as "box / crate"."""

    def __str__(self) -> str:
        return " / ".join(self)

    def __eq__(self, other: object) -> bool:
        return _is_strings(other) and set(self) == set(other)  # type: ignore[call-overload]

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:  # type: ignore[override]
        return hash(frozenset(self))


def as_answer(given: Any) -> Any:
    """Return a list, tuple or set of strings as an `AnswerSet`, and anything else as it is."""
    if not _is_strings(given):
        return given
    return AnswerSet(sorted(given) if isinstance(given, Set) else given)


def answer_strings(answer: Answer) -> tuple[str, ...]:
    """Return the strings of an answer or a foil, of which there may be only one."""
    return (answer,) if isinstance(answer, str) else tuple(answer)


def map_answer(change: Callable[[str], str], answer: Answer) -> Answer:
    """Return an answer of the same kind, with `change` applied to each of its strings."""
    return change(answer) if isinstance(answer, str) else AnswerSet(map(change, answer))


def check_answer(name: str, answer: Any) -> None:
    """Raise unless the field `name` holds some text, or one or more texts."""
    if not isinstance(answer, list | tuple | Set):
        check_text(name, answer)
    elif not answer or not all(isinstance(text, str) and text.strip() for text in answer):
        raise TomlensError(f"{name} is {answer!r}. Give one or more strings, each with some text.")
    check_unicode(answer)


def _is_strings(given: Any) -> bool:
    return isinstance(given, list | tuple | Set) and all(isinstance(one, str) for one in given)
