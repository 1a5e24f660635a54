"""`Pair`, the clean and corrupt prompts that most methods take, with its checks and its spans.

A *span* is a named stretch of both prompts, such as the sentence in which they differ, so that a
method can patch or read there. A *part* says where a span lies in one prompt. A pair holds only
text, and is tokenized later by the engine.
"""

import json
import re
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from tomlens.errors import TomlensError, is_whole_number
from tomlens.stories.answers import Answer, answer_strings, as_answer, check_answer
from tomlens.stories.conversation import Range as Range
from tomlens.stories.conversation import Text, as_prompt, check_prompt, without_roles
from tomlens.stories.items import check_common, check_items

Part = str | Range
PAIR_TEXTS = ("clean", "corrupt", "answer", "foil")
# The methods' argument `at`, which chooses token positions, takes these words as well as the names
# of spans. So no span may have one of these names.
RESERVED_NAMES = ("each", "spans", "last", "all", "reply", "everywhere")


@dataclass(frozen=True)
class Pair:
    """A clean and a corrupt prompt that differ in one respect, and the answer to each.

    Attributes:
        clean: The prompt after which `answer` is right. It is a text, or a list of messages such
            as `{"role": "user", "content": "..."}`, in which each turn is a span and a last turn of
            the assistant is left open.
        corrupt: The prompt after which `foil` is right.
        answer: The right continuation of the clean prompt, or a list or set of acceptable ones,
            whose probabilities add.
        foil: The continuation that the answer is compared with, or several.
        spans: Maps a name to `(part of clean, part of corrupt)`, or to one part for both. A part is
            a substring that occurs once, or a `(start, end)` range of characters. In a
            conversation, a range counts in `str(pair.clean)` or `str(pair.corrupt)`.
        group: The name of the scenario. Pairs that share it count as one in confidence intervals,
            and stay on one side of a split into training and test.
        meta: Plain values by which `result.by(key)` can break a result down.
        same_answer: Marks a control: `answer` is right after both prompts.
        controls: Variants of this pair by name, such as ones that test for a shortcut. `evaluate`
            runs them beside it.

    Examples:
        >>> story = "Anna {} as Ben moves the key from the box to the bag. She looks in the"
        >>> clean, corrupt = story.format("sleeps"), story.format("watches")
        >>> pair = tomlens.Pair(clean, corrupt, "box", "bag", spans={"cue": ("sleeps", "watches")})
    """

    clean: Text
    corrupt: Text
    answer: Answer
    foil: Answer
    spans: Mapping[str, Part | tuple[Part, Part]] | None = None
    group: str | int | None = None
    meta: Mapping[str, Any] | None = None
    _: KW_ONLY
    same_answer: bool = False
    controls: Mapping[str, "Pair"] | None = None

    def __post_init__(self) -> None:
        converters = as_prompt, as_prompt, as_answer, as_answer
        for field, convert in zip(PAIR_TEXTS, converters, strict=True):
            object.__setattr__(self, field, convert(getattr(self, field)))

    def __repr__(self) -> str:
        texts = ", ".join(map(repr, (self.clean, self.corrupt, self.answer, self.foil)))
        return f"Pair({texts}{', same_answer=True' if self.same_answer else ''})"


def check_pairs(pairs: Pair | Iterable[Pair]) -> list[Pair]:
    """Check that these are valid pairs, and return them as a list."""
    return check_items(pairs, Pair, "clean, corrupt, answer, foil", check_pair)


def check_pair(pair: Pair) -> None:
    """Raise unless the pair is valid. These checks need no model or tokenizer."""
    checks = check_prompt, check_prompt, check_answer, check_answer
    for field, check in zip(PAIR_TEXTS, checks, strict=True):
        check(field, getattr(pair, field))
    clean, corrupt = (
        p.rstrip(" ") if isinstance(p, str) else p for p in (pair.clean, pair.corrupt)
    )
    if clean == corrupt:
        raise TomlensError("the clean and corrupt prompts are identical. Change one of them.")
    accepted = [answer.split() for answer in answer_strings(pair.answer)]
    for foil in answer_strings(pair.foil):
        if foil.split() in accepted:
            raise TomlensError(f"the answer and the foil are both {foil!r}. Make them differ.")
    check_common(pair, ("spans", "meta", "controls"))
    span_ranges(pair)
    for name, control in (pair.controls or {}).items():
        if not isinstance(control, Pair):
            raise TomlensError(f"the control {name!r} is {control!r}. Give it as a Pair.")


def span_ranges(pair: Pair) -> dict[str, tuple[Range, Range]]:
    """Return each span's range of characters in the clean prompt and in the corrupt one."""
    ranges = {}
    for name, parts in (pair.spans or {}).items():
        check_span_name(name)
        clean = corrupt = parts
        if isinstance(parts, tuple | list) and len(parts) == 2 and not is_range(parts):
            clean, corrupt = parts  # type: ignore[assignment]
        ranges[name] = (
            locate_part(name, clean, pair.clean, "clean"),
            locate_part(name, corrupt, pair.corrupt, "corrupt"),
        )
    return ranges


def check_span_name(name: str) -> str:
    """Return a span's name, unless it is one of the reserved names."""
    if name in RESERVED_NAMES:
        raise TomlensError(f"a span is named {name!r}, which is a value of `at`. Rename it.")
    return name


def is_range(part: Any) -> bool:
    """Whether a part of a span is given as a `(start, end)` range of characters."""
    return isinstance(part, tuple | list) and len(part) == 2 and all(map(is_whole_number, part))


def locate_part(name: str, part: Any, prompt: Text, side: str) -> Range:
    """Return the range of characters of a substring or range. `name` and `side` are for errors."""
    text = without_roles(prompt)
    if is_range(part):
        start, end = int(part[0]), int(part[1])
        if not 0 <= start < end <= len(text):
            raise TomlensError(
                f"span {name!r} is the range {(start, end)}, but the {side} prompt has "
                f"{len(text)} characters. Give a range with 0 <= start < end <= {len(text)}."
            )
        return start, end
    if part == "":
        raise TomlensError(
            f"span {name!r} is empty in the {side} prompt. Add a neighbouring word to both parts."
        )
    if not isinstance(part, str):
        raise TomlensError(
            f"span {name!r} is {part!r}. Give a substring, a (start, end) range, or one of "
            "those for each prompt."
        )
    start = text.find(part)
    if start < 0:
        raise TomlensError(
            f"span {name!r}: {part!r} is missing from the {side} prompt. Where the prompts "
            "differ, give (part of clean, part of corrupt)."
        )
    if text.find(part, start + 1) >= 0:
        raise TomlensError(
            f"span {name!r}: {part!r} occurs more than once in the {side} prompt. Quote more of "
            "it, or give a (start, end) range."
        )
    return start, start + len(part)


def split_shared_words(*answers: str) -> tuple[str, tuple[str, ...]]:
    """Return the whole words that all answers begin with, and the non-empty rest of each."""
    stripped, end = [answer.strip() for answer in answers], 0
    answer = stripped[0]
    for word in re.finditer(r"\S+(?=\s)", answer):
        if len({other[: word.end() + 1] for other in stripped}) > 1:
            break
        end = word.end()
    return answer[:end], tuple(other[end:] for other in stripped)


def scenarios(pair: Pair) -> set[str]:
    """Return a pair's prompts and group. Two pairs that share any of them are not independent."""
    prompts = {str(pair.clean), str(pair.corrupt)}
    return prompts | (set() if pair.group is None else {f"group {pair.group}"})


def from_json(text: str) -> Pair:
    """Rebuild a pair from the text that `to_json` of `items.py` wrote."""
    return from_fields(json.loads(text))


def from_fields(fields: dict[str, Any]) -> Pair:
    """Rebuild a pair from its fields as JSON holds them, with lists in place of tuples."""
    for key, convert in {"spans": _tuples, "controls": from_fields}.items():
        if fields.get(key) is not None:
            fields = fields | {key: {name: convert(v) for name, v in fields[key].items()}}
    return Pair(**fields)


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value
