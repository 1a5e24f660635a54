"""Matching the columns of a table to the fields of an item, by name or by the user's mapping.

An item is what a reader makes of the rows: a pair of prompts, a statement or a question. A *field*
is a value that the reader needs, such as "answer". A *layout* is the set of fields in one
arrangement of a table. Columns that match no field go into the item's `meta`.

Pairs have two layouts. `BY_PAIR` has a row for each pair. `BY_CONDITION` has a row for each prompt:
its field "condition" says which side of the pair the row is, and its field "item" which pair.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from tomlens.errors import TomlensError, check_choice
from tomlens.stories.files.rows import EXACT
from tomlens.stories.items import column_name
from tomlens.stories.pair import PAIR_TEXTS

# The user's `columns=`: for a field, the name of its column, several names, or None for no column.
Columns = Mapping[str, str | Sequence[str] | None]
# For each field, such as "text" or "answer", the columns that hold it.
Found = dict[str, list[str]]
SIDES = ("clean", "corrupt")
# A column of this name holds the right option's text, and never its letter or number.
ANSWER_TEXT = "answer_text"
# Other column names that are accepted for a field, likeliest first.
_SYNONYMS = {
    "text": ("statement", "story", "passage", "prompt", "stimulus", "sentence"),
    "story": ("context", "passage", "text"),
    "options": ("choices",),
    "answer": (ANSWER_TEXT,),
    "item": ("item_id", "group", "scenario"),
}
_MAY_BE_LISTS = ("item", "options", "labels", "text", "story", "spans")
_UNITS = ("item", "scenario", "story", "passage", "vignette", "pair")
_ID_SUFFIXES = ("id", "no", "no.", "nr", "nr.", "num", "number", "#")
# Where there is no column "group", a column with one of these names gives each row's scenario.
GROUP_NAMES = (
    *("group_id", "scenario", "item", "itemid"),
    *(f"{unit}_{suffix}" for unit in _UNITS for suffix in _ID_SUFFIXES),
)
# A column of sentences under such a name is likely to be a part of the prompt.
STORY_NAME = re.compile(
    r"(?!.*(answer|explanation|question|source|note|comment))"
    r".*(story|scenario|vignette|narrative|context|passage|stimul|continu|sentences|^text).*"
)


class Layout(NamedTuple):
    """The fields that one arrangement of a table needs, and those that it may also have."""

    needed: tuple[str, ...]
    optional: tuple[str, ...]

    @property
    def fields(self) -> tuple[str, ...]:
        return self.needed + self.optional


BY_PAIR = Layout(PAIR_TEXTS, ("group", "spans", "same_answer", "controls"))
BY_CONDITION = Layout(
    ("text", "answer", "condition", "item"), ("question", "foil", "group", "spans")
)
STATEMENTS = Layout(("text",), ("labels", "group", "split", "spans"))
QUESTIONS = Layout(("answer",), ("question", "story", "options", "foil", "group", "stem"))
# The names of the columns that hold a statement's labels, and of those that hold one option each.
LABEL = re.compile(r"label(_.+)?|oracle|protagonist|joint")
OPTION = re.compile(r"(?:option|choice)_?([a-z]|\d\d?)|([a-h])")
# The name of a column that holds the words of a span.
SPAN_NAME = re.compile(r"span_.+|.+_span")
# In place of a role, this stands for a column that holds whole lists of messages.
MESSAGES = "messages"
# The fields of a table that has a row for each turn.
_BY_TURN = ("role", "content", "conversation")
_TURN = re.compile(r"(\d{0,3})(system|user|assistant)(\d{0,3})")
_BESIDE_ROLE = re.compile(r"_|prompt|message|turn|text|reply|response")


class TurnName(NamedTuple):
    """What a column's name, such as "clean_user_2", says of a turn. `side` may be ""."""

    side: str
    role: str
    number: int

    @property
    def rank(self) -> tuple[int, int]:
        """The turn's place in its conversation, for sorting."""
        if self.role == MESSAGES or (self.role, self.number) == ("system", 1):
            return -1, int(self.role == MESSAGES)
        return self.number, ("system", "user", "assistant").index(self.role)


def split_side(name: str) -> tuple[str, str]:
    """Return the side of a pair that a column's name mentions, or "", and the rest of the name."""
    words = name.split("_")
    side = next((word for word in words if word in SIDES), "")
    return side, "_".join(word for word in words if word != side)


@lru_cache(maxsize=1024)
def parse_turn(name: str) -> TurnName | None:
    """Return the turn that a column of this name holds, or None if it is no name of a turn."""
    side, rest = split_side(name)
    if rest in (MESSAGES, "conversation", "conversations", "chat"):
        return TurnName(side, MESSAGES, 1)
    found = _TURN.fullmatch(_BESIDE_ROLE.sub("", rest))
    if not found:
        return None
    turn = TurnName(side, found[2], int(found[1] or found[3] or 1))
    # `user_response` and `system_response` are more often what a person or a model answered.
    is_first = turn.role != "assistant" and turn.number == 1
    return None if is_first and re.search("reply|response", rest) else turn


def is_turn_field(field: Any) -> bool:
    """Whether a key of the user's `columns=` is about the turns of conversations."""
    return isinstance(field, str) and (field in _BY_TURN or parse_turn(field) is not None)


def is_field(name: str) -> bool:
    """Whether a reader could take a column of this name for something other than meta."""
    fields = {"meta", *BY_PAIR.fields, *STATEMENTS.fields, *QUESTIONS.fields, EXACT}
    fields.update(*(names for field, names in _SYNONYMS.items() if field != "item"))
    is_span = SPAN_NAME.fullmatch(split_side(name)[1]) is not None
    has_rule = any(rule.fullmatch(name) for rule in (LABEL, OPTION, STORY_NAME))
    return name in fields or has_rule or is_span or is_turn_field(name)


class Fields:
    """Finds the columns of a reader's fields. It uses the first layout that the table fits.

    Args:
        layouts: The layouts that the reader accepts.
        columns: The user's mapping from fields to columns, which overrides the usual names.

    Attributes:
        prompts: The fields that may hold a conversation. The first is the one for a single prompt.
        turns: The part of the user's mapping that is about turns, such as "user" or "role".
    """

    def __init__(self, layouts: Sequence[Layout], columns: Columns | None) -> None:
        if not isinstance(columns, Mapping | None):
            raise TomlensError("columns must be a dict from fields to the names of your columns.")
        known = dict.fromkeys(field for layout in layouts for field in layout.fields)
        self._mapped: dict[str, list[str]] = {}
        self.prompts = [field for field in ("text", "story", *SIDES) if field in known]
        self.turns: dict[str, list[str]] = {}
        for field, given in (columns or {}).items():
            if not (is_turn := is_turn_field(field)):
                check_choice("field in columns", field, [*known, "user", "assistant", "system"])
            mapped = self.turns if is_turn else self._mapped
            if given is None and (is_turn or any(field in layout.optional for layout in layouts)):
                mapped[field] = []
                continue
            names = [given] if isinstance(given, str) else given
            is_texts = isinstance(names, Sequence) and all(isinstance(n, str) for n in names)
            may_be_list = field in _MAY_BE_LISTS or (is_turn and field not in ("role", "content"))
            if not is_texts or not names or (len(names) > 1 and not may_be_list):
                raise TomlensError(f"columns[{field!r}] is {given!r}. Give a column's name.")
            mapped[field] = [column_name(name) for name in names]
        self._layouts = [lay for lay in layouts if set(self._mapped) <= set(lay.fields)]
        if not self._layouts:
            raise TomlensError(f"The fields {list(self._mapped)} belong to different layouts.")

    def find_missing(self, names: Collection[str]) -> list[str]:
        """Return the columns that a table with these names lacks, for the layout that fits best."""
        return min((self._missing(layout, names) for layout in self._layouts), key=len)

    def resolve(self, names: Collection[str]) -> tuple[Layout, dict[str, list[str]]]:
        """Return the first layout that fits these names, and the columns of each of its fields."""
        layout = next(lay for lay in self._layouts if not self._missing(lay, names))
        return layout, {field: self.find(field, names) for field in layout.fields}

    def _missing(self, layout: Layout, names: Collection[str]) -> list[str]:
        mapped = [name for given in self._mapped.values() for name in given if name not in names]
        return mapped + [field for field in layout.needed if not self.find(field, names)]

    def is_mapped(self, field: str) -> bool:
        """Whether the user has named this field's column, or said with None that it has none."""
        return field in self._mapped

    def find(self, field: str, names: Collection[str]) -> list[str]:
        """Return the columns that the user mapped to a field, or else the likeliest one, if any."""
        return self._mapped[field] if field in self._mapped else self.candidates(field, names)[:1]

    def candidates(self, field: str, names: Collection[str]) -> list[str]:
        """Return the columns that could hold a field, likeliest first, or just the mapped one."""
        if field in self._mapped:
            return self._mapped[field][:1]
        return self.unmapped([name for name in (field, *_SYNONYMS.get(field, ())) if name in names])

    def unmapped(self, names: Collection[str]) -> list[str]:
        """Return those of these columns that the user has not mapped to any field."""
        taken = {name for given in self._mapped.values() for name in given}
        return [name for name in names if name not in taken]
