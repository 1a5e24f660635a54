"""A row of any source, and how its cells become text, lists and meta."""

import math
import unicodedata
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from tomlens.errors import TomlensError, naming
from tomlens.stories.files.content import json_values

T = TypeVar("T")
# From a row of column names, the columns that a reader still lacks.
Lacking = Callable[[Collection[str]], list[str]]
# Line breaks stay, since a prompt may end in one.
_PADDING = " \t\0\xa0\u200b\u202f\u3000\ufeff"
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False, "": False}
# A column that is true where a row's texts are to be taken exactly as they stand.
EXACT = "exact"


class Altered(NamedTuple):
    """A cell that a spreadsheet has made something other than what was typed."""

    text: str
    cause: str


def tidy(text: str) -> str:
    """Text that looks the same gets the same tokens."""
    return unicodedata.normalize("NFC", text.strip(_PADDING).replace("\xa0", " "))


@dataclass(slots=True)
class Row:
    place: str
    cells: dict[str, Any]

    def fault(self, column: str, cause: str) -> TomlensError:
        return TomlensError(f"{self.place}, column {column!r}: {cause}")

    def value(self, column: str | None) -> Any:
        """None for an empty cell, or for no column."""
        value = self.cells.get(column or "")
        if isinstance(value, str):
            return tidy(value) if value.strip() else None
        return None if isinstance(value, float) and math.isnan(value) else value

    def text(self, column: str | None, *, needed: bool = False) -> str:
        value = self.value(column)
        if value is None and needed:
            hint = ""
            if isinstance(self.cells.get(column or ""), float):
                hint = " pandas reads None and NA as missing: give it keep_default_na=False."
            raise self.fault(str(column), f"it is empty. Fill it in, or remove the row.{hint}")
        return self.as_text(str(column), value)

    @property
    def is_exact(self) -> bool:
        return _TRUTH.get(str(self.value(EXACT)).lower(), False)

    def exact(self, column: str) -> str:
        text, cell = self.text(column, needed=True), self.cells[column]
        return cell if isinstance(cell, str) else text

    def as_text(self, column: str, value: Any) -> str:
        if isinstance(value, Altered):
            raise self.fault(
                column, f"{value.cause}. Format the column as text, and type it again."
            )
        if isinstance(value, dict | list):
            raise self.fault(column, f"it holds a {type(value).__name__}. Give it one text.")
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        return "" if value is None else tidy(str(value))

    def flag(self, column: str | None) -> bool:
        text = self.text(column).lower()
        if text not in _TRUTH:
            raise self.fault(str(column), f"{text!r} is not true or false. Write one of those.")
        return _TRUTH[text]

    def nested(self, column: str | None, kind: type) -> Any:
        """A list or a dict, which a table holds as JSON."""
        value = self.value(column)
        if isinstance(value, str):
            found = [v for _, v in json_values(value, f"{self.place}, column {column!r},")]
            value = found[0] if len(found) == 1 else found
        if value is not None and not isinstance(value, kind):
            example = '["box", "bag"]' if kind is list else '{"name": "value"}'
            raise self.fault(str(column), f"it must be a JSON {kind.__name__}, as in {example}.")
        return value

    def meta(self, used: Collection[str | None]) -> dict[str, Any]:
        """Every other column, and what the column "meta" holds."""
        meta = {name: _plain(value) for name, value in self.cells.items() if name not in used}
        value = meta.get("meta")
        if isinstance(value, Mapping) or (isinstance(value, str) and value[:1] in "{"):
            del meta["meta"]
            meta |= self.nested("meta", dict) or {}
        return meta


def checked(item: T, check: Callable[[T], None], place: str) -> T:
    with naming(place):
        check(item)
    return item


def _plain(value: Any) -> Any:
    if isinstance(value, str):
        return tidy(value)
    if isinstance(value, float) and math.isnan(value):
        return None
    if isinstance(value, Altered):
        return value.text
    return value if isinstance(value, int | float | list | dict | None) else str(value)
