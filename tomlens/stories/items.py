"""Helpers for all kinds of item: pairs, statements, questions, cases and dialogues.

An *item* is one input to a method, such as a `Pair` of a clean and a corrupt prompt. Every item has
`meta`, a dict of plain values, and a `group`, which names the scenario that it tells. Items of one
group are not independent, so statistics and train-test splits treat them as one unit. The functions
here check items, read those two fields, and turn items into JSON.
"""

import json
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

from tomlens.errors import TomlensError, is_whole_number, warn

T = TypeVar("T")
_SURROGATE = re.compile("[\ud800-\udfff]")


def name_item(index: int, item: Any) -> str:
    """Return how an error message refers to an item: its kind, its index and its first words."""
    text = str(item.clean if hasattr(item, "clean") else item.text)
    noun = type(item).__name__.lower()
    return f"{noun} {index} ({text if len(text) <= 40 else text[:37] + '...'!r})"


def check_items(
    items: T | Iterable[T], kind: type[T], fields: str, check: Callable[[T], None]
) -> list[T]:
    """Run `check` on one item or many of the class `kind`, and return them as a list.

    `fields` lists the class's main arguments, for the message about an item of another type.
    """
    name, noun = f"tomlens.{kind.__name__}", kind.__name__.lower()
    if isinstance(items, kind):
        items = [items]
    if isinstance(items, str) or not isinstance(items, Iterable):
        raise TomlensError(f"Expected a list of {name}, not a {type(items).__name__}.")
    listed = list(items)
    if not listed:
        raise TomlensError(f"There are no {noun}s. Give at least one {name}.")
    for index, item in enumerate(listed):
        if not isinstance(item, kind):
            raise TomlensError(
                f"Item {index} is a {type(item).__name__}, not a {noun}. "
                f"Make it with {name}({fields})."
            )
        try:  # `errors.naming` would do, but would format the name of every valid item too
            check(item)
        except TomlensError as error:
            raise TomlensError(f"In {name_item(index, item)}: {error}") from None
    return listed


def check_text(name: str, text: Any) -> None:
    """Raise unless the field `name` holds a string that is not blank."""
    if not isinstance(text, str) or not text.strip():
        raise TomlensError(f"{name} is {text!r}. Give it some text.")


def check_common(item: Any, mappings: Iterable[str]) -> None:
    """Check an item's group and strings, and that the fields named in `mappings` are dicts."""
    if not (item.group is None or isinstance(item.group, str) or is_whole_number(item.group)):
        raise TomlensError(f"the group is {item.group!r}. Use a string or a whole number.")
    check_unicode([value for value in vars(item).values() if isinstance(value, str)])
    for field in mappings:
        mapping = getattr(item, field)
        if mapping is not None and not (
            isinstance(mapping, Mapping) and all(isinstance(key, str) for key in mapping)
        ):
            raise TomlensError(f"{field} must be a dict whose keys are strings.")
        try:
            json.dumps(mapping if field in ("meta", "labels") else None, default=plain)
        except (TypeError, ValueError) as error:
            raise TomlensError(
                f"{field} cannot be saved ({error}). Use strings, numbers, lists and dicts."
            ) from None


def check_unicode(value: Any) -> None:
    """Raise if a text, or any text nested in lists and dicts, has a lone surrogate."""
    if isinstance(value, str) and not value.isascii() and (found := _SURROGATE.search(value)):
        before = value[max(0, found.start() - 20) : found.start()]
        raise TomlensError(
            f"{found[0]!a} after {before!r} is half of a character, as when a text is cut inside "
            "an emoji. Remove it."
        )
    if isinstance(value, dict | list | tuple):
        for member in value.items() if isinstance(value, dict) else value:
            check_unicode(member)


def column_name(text: str) -> str:
    """Normalise the name of a column to lower case, with underscores between its words."""
    spaced = re.sub(r"[\s\-\ufeff\u200b]+", " ", unicodedata.normalize("NFKC", text))
    return spaced.strip().casefold().replace(" ", "_")


def group_labels(items: Iterable[Any]) -> list[str]:
    """Return each item's group as a string. An item with none is a group of its own."""
    listed = list(items)
    labels = [f"#{i}" if item.group is None else str(item.group) for i, item in enumerate(listed)]
    return merge_copies(listed, labels)


def merge_copies(items: Sequence[Any], groups: Sequence[str]) -> list[str]:
    """Return each item's group, after merging the groups that hold exactly the same prompts.

    Such groups are not independent, so they all take the name of the first.
    """
    texts: dict[str, set[Hashable]] = {}
    for place, (item, group) in enumerate(zip(items, groups, strict=True)):
        sides = (item.clean, item.corrupt) if hasattr(item, "corrupt") else ()
        options = frozenset(getattr(item, "options", ()))
        asked = getattr(item, "text", place), getattr(item, "stem", None), options
        prompts = [" ".join(str(side).split()) for side in sides]
        texts.setdefault(group, set()).update(prompts or [asked])
    firsts: dict[frozenset[Hashable], str] = {}
    names = {group: firsts.setdefault(frozenset(own), group) for group, own in texts.items()}
    return [names[group] for group in groups]


def has_key(item: Any, key: str) -> bool:
    """Whether an item's meta has this key, as it is written or as `column_name` spells it."""
    return not {key, column_name(str(key))}.isdisjoint(item.meta or {})


def meta_values(items: Iterable[Any], key: str) -> list[Hashable]:
    """Return each item's value of a key of meta, in a hashable form. Raise if one lacks it."""
    values = []
    for index, item in enumerate(items):
        meta = item.meta or {}
        name = key if key in meta else column_name(str(key))
        if name not in meta:
            raise TomlensError(
                f"The meta of {name_item(index, item)} has no key {key!r}. "
                f"Its keys are: {', '.join(map(repr, meta)) or 'none'}."
            )
        value = meta[name]
        # Saving turns a tuple into a list; both must give the same key.
        is_nested = isinstance(value, list | tuple | dict)
        values.append(json.dumps(value, default=plain) if is_nested else value)
    return values


def indices_of(values: Iterable[Hashable]) -> dict[Hashable, list[int]]:
    """Return the indices at which each value occurs."""
    places: dict[Hashable, list[int]] = {}
    for place, value in enumerate(values):
        places.setdefault(value, []).append(place)
    return places


def merge_spellings(values: Iterable[T], what: str) -> list[T]:
    """Unify texts that differ only in case, spacing or a final full stop, with a warning.

    Each takes the commonest spelling. `what` names the values in the warning.
    """
    listed = list(values)
    spellings: dict[str, str] = {}
    merged: dict[Any, Any] = {}
    for text, _ in Counter(value for value in listed if isinstance(value, str)).most_common():
        key = " ".join(unicodedata.normalize("NFKC", text).casefold().split()).removesuffix(".")
        if (usual := spellings.setdefault(key, text)) != text:
            merged[text] = usual
    for text, usual in list(merged.items())[:1]:
        warn(f"{what} has both {usual!r} and {text!r}, which are taken as one.")
    return [merged.get(value, value) if isinstance(value, str) else value for value in listed]


def to_json(item: Any, *, with_controls: bool = False) -> str:
    """Return an item as JSON, leaving out a pair's control variants unless `with_controls`."""

    def fields(one: Any) -> dict[str, Any]:
        named = dict(one._asdict() if isinstance(one, tuple) else vars(one))  # type: ignore[attr-defined]
        if (controls := named.pop("controls", None)) and with_controls:
            named["controls"] = {name: fields(control) for name, control in controls.items()}
        return named

    return json.dumps(fields(item), default=plain)


def plain(value: Any) -> Any:
    """Convert a mapping, or a NumPy or torch value, for the `default` argument of `json.dumps`."""
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")
