"""`Row`, one record of any source, and how its cells are read as text, flags, lists and meta.

`sources.py` turns every file, frame or data set into rows. The readers then make items of them,
such as pairs of prompts or questions. An item's `meta` is a dict of the cells that its reader had
no other use for. Each row knows where it came from, so that an error can name the cell.
"""

import math
import re
import unicodedata
from collections.abc import Callable, Collection, Iterable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from tomlens.errors import TomlensError, naming
from tomlens.stories.files.content import json_values

T = TypeVar("T")
# A function from the column names of a table to those that a reader needs and does not find.
FindMissing = Callable[[Collection[str]], list[str]]
# What is stripped from the ends of a cell. Line breaks are kept, since a prompt may end in one.
_PADDING = " \t\0\xa0\u200b\u202f\u3000\ufeff"
_TRUTH = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False, "": False}
# The name of a column that is true where a row's texts are to be taken exactly as they stand: not
# trimmed, and not searched for the marks and blanks of `marks.py`.
EXACT = "exact"
# This value in that column does the same, but a cell that holds a JSON list is still read as one.
EXACT_BUT_LISTS = "except lists"
# This marks a cell that is meant to be empty, where an empty one could be an oversight.
NONE_MARK = "(none)"
# The beginning of a cell that holds a list of messages, and of one that holds a list of texts.
MESSAGE_LIST = re.compile(
    r"""\s*\[\s*\{.*?["'“‘](role|content)["'”’]\s*:""", re.DOTALL | re.IGNORECASE
)
TEXT_LIST = re.compile(r"""\s*\[\s*["'“‘„].*\]\s*\Z""", re.DOTALL)


class AlteredCell(NamedTuple):
    """A cell that a spreadsheet has turned into a date, an error or a formatted number.

    It may not be what was typed, so it is refused as text, with `cause` as the reason.
    """

    text: str
    cause: str


class Turn(NamedTuple):
    """One message of a conversation, and the place that an error about it names."""

    message: dict[str, Any]
    place: str


@dataclass(frozen=True)
class Turns:
    """A cell that holds a conversation. As text, it is the words of all its turns."""

    turns: list[Turn]

    def __str__(self) -> str:
        return "\n".join(turn.message["content"] for turn in self.turns)

    def changed(self, change: Callable[[str], str]) -> "Turns":
        """Return a copy in which `change` is applied to the words of each turn."""
        return Turns([Turn(m | {"content": change(m["content"])}, at) for m, at in self.turns])


def tidy(text: str) -> str:
    """Strip and normalise a text, so that texts that look the same get the same tokens."""
    return unicodedata.normalize("NFC", text.strip(_PADDING).replace("\xa0", " "))


@dataclass(slots=True)
class Row:
    """One row of a table, or one record of JSON.

    Attributes:
        source: The file or object that it comes from, as an error names it.
        position: Where it is in the source, such as "row 3".
        cells: Its values, by normalised column name.
    """

    source: str
    position: str
    cells: dict[str, Any]

    @property
    def place(self) -> str:
        """The source and the position, with which an error begins."""
        return f"{self.source}, {self.position}"

    def error(self, column: str, cause: str) -> TomlensError:
        """Return an error about one cell of this row."""
        return TomlensError(f"{self.place}, column {column!r}: {cause}")

    def value(self, column: str | None) -> Any:
        """Return a cell's value, or None if the cell is empty or there is no such column."""
        value = self.cells.get(column or "")
        if isinstance(value, str):
            return tidy(value) if value.strip() else None
        return None if isinstance(value, float) and math.isnan(value) else value

    def text(self, column: str | None, *, needed: bool = False) -> str:
        """Return a cell as tidied text. An empty one gives "", or an error if it is `needed`."""
        value = self.value(column)
        if value is None and needed:
            hint = ""
            if isinstance(self.cells.get(column or ""), float):
                hint = " pandas reads None and NA as missing: give it keep_default_na=False."
            raise self.error(str(column), f"it is empty. Fill it in, or remove the row.{hint}")
        return self.as_text(str(column), value)

    @property
    def is_exact(self) -> bool:
        """Whether this row's prompts are to be taken exactly as they stand."""
        if self.cells.get(EXACT) is None:
            return False
        return self.value(EXACT) == EXACT_BUT_LISTS or not self.has_json_lists

    @property
    def has_json_lists(self) -> bool:
        """Whether a text that is a JSON list is read as the list, and not as it stands."""
        return not _TRUTH.get(str(self.value(EXACT)).lower(), False)

    def exact(self, column: str) -> str:
        """Return a cell's text as it stands, and raise if it is empty."""
        text, cell = self.text(column, needed=True), self.cells[column]
        return cell if isinstance(cell, str) else text

    def as_text(self, column: str, value: Any) -> str:
        """Return a value of this column as tidied text, and raise if it cannot be one text."""
        if isinstance(value, AlteredCell):
            remedy = "Format the column as text, and type it again."
            raise self.error(column, f"{value.cause}. {remedy}")
        if isinstance(value, dict | list):
            raise self.error(column, f"it holds a {type(value).__name__}. Give it one text.")
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        return "" if value is None else tidy(str(value))

    def flag(self, column: str | None) -> bool:
        """Return a cell as a bool. An empty one is false."""
        text = self.text(column).lower()
        if text not in _TRUTH:
            raise self.error(str(column), f"{text!r} is not true or false. Write one of those.")
        return _TRUTH[text]

    def nested(self, column: str | None, kind: type) -> Any:
        """Return a cell as a list or a dict, parsed from JSON if it is text, or None if empty."""
        value = self.value(column)
        if isinstance(value, str):
            found = [v for _, v in json_values(value, f"{self.place}, column {column!r},")]
            value = found[0] if len(found) == 1 else found
        if value is not None and not isinstance(value, kind):
            example = '["box", "bag"]' if kind is list else '{"name": "value"}'
            raise self.error(str(column), f"it must be a JSON {kind.__name__}, as in {example}.")
        return value

    def meta(self, used: Collection[str | None]) -> dict[str, Any]:
        """Return the item's meta: every column not `used`, and what the column "meta" holds."""
        meta = {name: _plain(value) for name, value in self.cells.items() if name not in used}
        value = meta.get("meta")
        if isinstance(value, Mapping) or (isinstance(value, str) and value[:1] in ("", "{")):
            del meta["meta"]
            meta |= self.nested("meta", dict) or {}
        return meta


def columns_of(rows: Iterable[Row]) -> list[str]:
    """Return the name of every column that any row has, in order."""
    return list(dict.fromkeys(name for row in rows for name in row.cells))


def checked(item: T, check: Callable[[T], None], place: str) -> T:
    """Return the item once it has passed `check`. An error begins with `place`."""
    with naming(place):
        check(item)
    return item


def _plain(value: Any) -> Any:
    """Return a cell as a value that JSON can hold."""
    if isinstance(value, str):
        return tidy(value)
    if isinstance(value, float) and math.isnan(value):
        return None
    if isinstance(value, AlteredCell):
        return value.text
    if isinstance(value, Turns):
        return [turn.message for turn in value.turns]
    return value if isinstance(value, int | float | list | dict | None) else str(value)
