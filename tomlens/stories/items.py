"""What pairs, statements and questions share: a group, `meta`, checks, and a form for saving."""

import json
import re
import unicodedata
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any, TypeVar

from tomlens.errors import TomlensError, is_whole_number, warn

T = TypeVar("T")


def name_item(index: int, item: Any) -> str:
    """How an error refers to an item."""
    text = str(item.clean if hasattr(item, "clean") else item.text)
    noun = type(item).__name__.lower()
    return f"{noun} {index} ({text if len(text) <= 40 else text[:37] + '...'!r})"


def check_items(
    items: T | Iterable[T], kind: type[T], fields: str, check: Callable[[T], None]
) -> list[T]:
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
        try:  # not `naming`, which would build the text of every sound item
            check(item)
        except TomlensError as error:
            raise TomlensError(f"In {name_item(index, item)}: {error}") from None
    return listed


def check_common(item: Any, mappings: Iterable[str]) -> None:
    if not (item.group is None or isinstance(item.group, str) or is_whole_number(item.group)):
        raise TomlensError(f"the group is {item.group!r}. Use a string or a whole number.")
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


def column_name(text: str) -> str:
    """The one spelling of a column's name, whatever its case and spacing."""
    return (
        re.sub(r"[\s\-\ufeff\u200b]+", " ", unicodedata.normalize("NFKC", text))
        .strip()
        .casefold()
        .replace(" ", "_")
    )


def group_labels(items: Iterable[Any]) -> list[str]:
    """An item with no group is a group of its own, named for its place in the list."""
    return [f"#{i}" if item.group is None else str(item.group) for i, item in enumerate(items)]


def has_key(item: Any, key: str) -> bool:
    return not {key, column_name(str(key))}.isdisjoint(item.meta or {})


def meta_values(items: Iterable[Any], key: str) -> list[Hashable]:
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


def warn_of_lookalikes(values: Iterable[Any], what: str) -> None:
    spellings: dict[str, str] = {}
    for value in dict.fromkeys(value for value in values if isinstance(value, str)):
        if (first := spellings.setdefault(column_name(value).rstrip("."), value)) != value:
            warn(f"{what} has both {first!r} and {value!r}, which count as two.")
            return


def to_json(item: Any) -> str:
    """All that a result keeps of an item: a pair's controls belong to results of their own."""
    named = item._asdict() if isinstance(item, tuple) else vars(item)  # type: ignore[attr-defined]
    fields = {name: value for name, value in named.items() if name != "controls"}
    return json.dumps(fields, default=plain)


def plain(value: Any) -> Any:
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")
