"""A pair of prompts with two answers, and the checks that need no model."""

import json
import re
from collections.abc import Hashable, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from tomlens.errors import TomlensError, is_whole_number

Range = tuple[int, int]
Part = str | Range
# Values of `at`, which also takes a span's name.
RESERVED_NAMES = ("each", "spans", "last", "all")


@dataclass(frozen=True)
class Pair:
    """Two prompts and two answers: `answer` is right after `clean`, `foil` after `corrupt`.

    Args:
        spans: Maps a name to `(part of clean, part of corrupt)`, or to one part for both. A part
            is a substring that occurs once, or a `(start, end)` range of characters.
        group: The scenario. Intervals and splits keep a group together.
        meta: Plain values by which `result.by(key)` can break a result down.
        same_answer: Marks a control: `answer` is right after both prompts.
        controls: Variants of this pair by name, which `evaluate` runs beside it.
    """

    clean: str
    corrupt: str
    answer: str
    foil: str
    spans: Mapping[str, Part | tuple[Part, Part]] | None = None
    group: str | int | None = None
    meta: Mapping[str, Any] | None = None
    _: KW_ONLY
    same_answer: bool = False
    controls: Mapping[str, "Pair"] | None = None

    def __repr__(self) -> str:
        texts = ", ".join(map(repr, (self.clean, self.corrupt, self.answer, self.foil)))
        return f"Pair({texts}{', same_answer=True' if self.same_answer else ''})"


def name_pair(index: int, pair: Pair) -> str:
    """How an error refers to a pair."""
    text = str(pair.clean)
    return f"pair {index} ({text if len(text) <= 40 else text[:37] + '...'!r})"


def check_pairs(pairs: Pair | Iterable[Pair]) -> list[Pair]:
    if isinstance(pairs, str) or not isinstance(pairs, Pair | Iterable):
        raise TomlensError(f"Expected a list of tomlens.Pair, not a {type(pairs).__name__}.")
    listed = [pairs] if isinstance(pairs, Pair) else list(pairs)
    if not listed:
        raise TomlensError("There are no pairs. Give at least one tomlens.Pair.")
    for index, pair in enumerate(listed):
        if not isinstance(pair, Pair):
            raise TomlensError(
                f"Item {index} is a {type(pair).__name__}, not a pair. "
                "Make it with tomlens.Pair(clean, corrupt, answer, foil)."
            )
        try:
            _check(pair)
        except TomlensError as error:
            raise TomlensError(f"In {name_pair(index, pair)}: {error}") from None
    return listed


def _check(pair: Pair) -> None:
    for field in ("clean", "corrupt", "answer", "foil"):
        text = getattr(pair, field)
        if not isinstance(text, str) or not text.strip():
            raise TomlensError(f"{field} is {text!r}. Give it some text.")
    if pair.clean.rstrip(" ") == pair.corrupt.rstrip(" "):
        raise TomlensError("the clean and corrupt prompts are identical. Change one of them.")
    if pair.answer.split() == pair.foil.split():
        raise TomlensError(f"the answer and the foil are both {pair.foil!r}. Make them differ.")
    if not (pair.group is None or isinstance(pair.group, str) or is_whole_number(pair.group)):
        raise TomlensError(f"the group is {pair.group!r}. Use a string or a whole number.")
    for field in ("spans", "meta", "controls"):
        mapping = getattr(pair, field)
        if mapping is not None and not (
            isinstance(mapping, Mapping) and all(isinstance(key, str) for key in mapping)
        ):
            raise TomlensError(f"{field} must be a dict whose keys are strings.")
    span_ranges(pair)
    try:
        to_json(pair)
    except (TypeError, ValueError) as error:
        raise TomlensError(
            f"meta cannot be saved ({error}). Use strings, numbers, lists and dicts."
        ) from None


def span_ranges(pair: Pair) -> dict[str, tuple[Range, Range]]:
    """Each span's characters in the clean and in the corrupt prompt."""
    ranges = {}
    for name, parts in (pair.spans or {}).items():
        if name in RESERVED_NAMES:
            raise TomlensError(f"a span is named {name!r}, which is a value of `at`. Rename it.")
        clean = corrupt = parts
        if isinstance(parts, tuple | list) and len(parts) == 2 and not _is_range(parts):
            clean, corrupt = parts  # type: ignore[assignment]
        ranges[name] = (
            _locate(name, clean, pair.clean, "clean"),
            _locate(name, corrupt, pair.corrupt, "corrupt"),
        )
    return ranges


def _is_range(part: Any) -> bool:
    return isinstance(part, tuple | list) and len(part) == 2 and all(map(is_whole_number, part))


def _locate(name: str, part: Any, text: str, side: str) -> Range:
    if _is_range(part):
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


def split_shared_words(answer: str, foil: str) -> tuple[str, tuple[str, str]]:
    """The whole words that both begin with, and the rest of each, which is never empty."""
    answer, foil, end = answer.strip(), foil.strip(), 0
    for word in re.finditer(r"\S+(?=\s)", answer):
        if foil[: word.end() + 1] != answer[: word.end() + 1]:
            break
        end = word.end()
    return answer[:end], (answer[end:], foil[end:])


def group_labels(pairs: Iterable[Pair]) -> list[str]:
    """A pair with no group is a group of its own, named for its place in the list."""
    return [f"#{i}" if pair.group is None else str(pair.group) for i, pair in enumerate(pairs)]


def scenarios(pair: Pair) -> set[str]:
    """Two pairs that share any of these are not independent: the group, and the prompts."""
    return {pair.clean, pair.corrupt} | (set() if pair.group is None else {f"group {pair.group}"})


def meta_values(pairs: Iterable[Pair], key: str) -> list[Hashable]:
    values = []
    for index, pair in enumerate(pairs):
        meta = pair.meta or {}
        if key not in meta:
            raise TomlensError(
                f"The meta of {name_pair(index, pair)} has no key {key!r}. "
                f"Its keys are: {', '.join(map(repr, meta)) or 'none'}."
            )
        value = meta[key]
        # Saving turns a tuple into a list; both must give the same key.
        is_nested = isinstance(value, list | tuple | dict)
        values.append(json.dumps(value, default=_plain) if is_nested else value)
    return values


def to_json(pair: Pair) -> str:
    """All that a result keeps of a pair: its controls belong to results of their own."""
    fields = {name: value for name, value in vars(pair).items() if name != "controls"}
    return json.dumps(fields, default=_plain)


def from_json(text: str) -> Pair:
    fields = json.loads(text)
    if fields["spans"] is not None:
        fields["spans"] = {name: _tuples(parts) for name, parts in fields["spans"].items()}
    return Pair(**fields)


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")
