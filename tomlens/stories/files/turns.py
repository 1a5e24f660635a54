"""Loading rows whose prompts may be conversations, in any of the forms that a table has for them.

A conversation may be a list of messages in one cell, a column for each turn (`system`, `user`,
`assistant`, `user_2`), or a row for each turn (`role` and `content`). `load_prompts` turns each
form into one `Turns` cell in the prompt's usual column, so that the readers need not tell them
apart. A table that has such a column already is read by it, unless the user maps a turn.
"""

import ast
from collections.abc import Collection, Mapping, Sequence
from itertools import pairwise
from typing import Any

from tomlens.errors import TomlensError, naming
from tomlens.stories.conversation import ROLES, check_prompt
from tomlens.stories.files.grids import choose_header
from tomlens.stories.files.layouts import MESSAGES, SIDES, Fields, parse_turn
from tomlens.stories.files.marks import read_joined
from tomlens.stories.files.prose import is_prose
from tomlens.stories.files.rows import (
    MESSAGE_LIST,
    NONE_MARK,
    FindMissing,
    Row,
    Turn,
    Turns,
    columns_of,
)
from tomlens.stories.files.sources import ReadOptions, load_rows
from tomlens.stories.items import column_name

_ID_COLUMNS = ("conversation", "conversation_id", "conv_id", "dialogue_id")
# For the name of each turn, such as "clean_user_2", the columns that hold its words.
TurnColumns = dict[str, list[str]]


def load_prompts(
    source: Any, fields: Fields, find_missing: FindMissing, options: ReadOptions
) -> list[Row]:
    """Return the rows of any source, as `load_rows` does, with each conversation in one cell."""

    def find_missing_with_turns(names: Collection[str]) -> list[str]:
        mapped = [name for given in fields.turns.values() for name in given if name not in names]
        if _has_row_per_turn(names, fields):
            names = [*names, MESSAGES]
        return mapped + find_missing([*names, *_find_turns(names, fields)])

    rows = load_rows(source, find_missing_with_turns, options)
    if _has_row_per_turn(columns_of(rows), fields):
        rows = _fold_rows(rows, fields)
    names = columns_of(rows)
    held = [name for field in fields.prompts for name in fields.find(field, names)]
    held += [name for given in fields.turns.values() for name in given]
    lists = [name for name in names if (turn := parse_turn(name)) and turn.role == MESSAGES]
    # In a table that has its prompts already, such a column is meta, whatever it holds.
    wanted = _columns_in(_find_turns(names, fields))
    for column in dict.fromkeys(held + [name for name in lists if name in wanted]):
        for row in rows:
            if messages := read_messages(row, column):
                row.cells[column] = messages
    # A column such as "conversation" may only number the rows, and "user" may only name a person.
    ids = [name for name in lists if not any(isinstance(r.cells.get(name), Turns) for r in rows)]
    prompts = _find_turns([name for name in names if name not in ids], fields)
    columns = _columns_in(prompts)
    is_needed = len(columns) > 1 and find_missing(names)
    if is_needed or any(is_prose(rows, name) for name in columns) or any(fields.turns.values()):
        _gather_columns(rows, prompts, fields)
    choose_header([columns_of(rows)], find_missing, rows[0].source)
    return rows


def read_messages(row: Row, column: str) -> Turns | None:
    """Return a cell's list of messages, which may be JSON text, or None if it holds none."""
    value = row.cells.get(column)
    if isinstance(value, str) and MESSAGE_LIST.match(value) and row.has_json_lists:
        try:
            value = row.nested(column, list)
        except TomlensError as error:
            try:  # pandas writes a list into a CSV file as Python and not as JSON
                value = ast.literal_eval(value.strip())
            except (ValueError, TypeError, SyntaxError, MemoryError, RecursionError):
                raise TomlensError(f"{error} If it is plain text, give exact=True.") from None
    if not isinstance(value, list | tuple) or not any(isinstance(m, Mapping) for m in value):
        return None
    # Parquet gives every message the keys of all others, with None for their values.
    messages = [
        {column_name(str(k)): v for k, v in m.items() if v is not None}
        if isinstance(m, Mapping)
        else m
        for m in value
    ]
    for message in messages:
        if isinstance(message, dict) and isinstance(message.get("role"), str):
            message["role"] = column_name(message["role"])
    place = f"{row.place}, column {column!r}"
    with naming(place):
        check_prompt("the conversation", messages)
    return Turns([Turn(one, f"{place}, message {n}") for n, one in enumerate(messages)])


def _find_turns(names: Collection[str], fields: Fields) -> dict[str, TurnColumns]:
    """Return the columns of the turns of each prompt, such as "clean", that is made of some."""
    mapped = {name: given for name, given in fields.turns.items() if parse_turn(name)}
    if MESSAGES in names:  # then this field says which conversation each row's turn was in
        mapped.pop("conversation", None)
    replaced, taken = set(map(parse_turn, mapped)), {n for given in mapped.values() for n in given}
    free = [name for name in fields.unmapped(names) if name not in taken]
    turns = {name: [name] for name in free if (turn := parse_turn(name)) and turn not in replaced}
    turns |= {name: given for name, given in mapped.items() if given}
    parsed = {name: turn for name in turns if (turn := parse_turn(name))}
    is_asked = any(turn.role in ("user", MESSAGES) for turn in parsed.values())
    has_sides = all(fields.find(side, names) for side in SIDES)
    is_sided = has_sides or any(turn.side for turn in parsed.values())
    prompts = SIDES if is_sided and SIDES[0] in fields.prompts else fields.prompts[:1]
    if not any(fields.turns.values()) and (
        not is_asked or any(fields.is_mapped(p) or fields.find(p, names) for p in prompts)
    ):
        return {}
    found = {}
    for prompt in prompts:
        found[prompt] = {n: turns[n] for n, turn in parsed.items() if turn.side in ("", prompt)}
        if not is_asked and (text := fields.find(prompt, names)):
            found[prompt]["user"] = text
    return {prompt: of_prompt for prompt, of_prompt in found.items() if of_prompt}


def _columns_in(prompts: dict[str, TurnColumns]) -> set[str]:
    return {name for turns in prompts.values() for given in turns.values() for name in given}


def _gather_columns(rows: list[Row], prompts: dict[str, TurnColumns], fields: Fields) -> None:
    """Replace the columns of each prompt's turns by one cell, under the prompt's own name."""
    columns = _columns_in(prompts)
    for prompt, turns in prompts.items():
        if fields.is_mapped(prompt) or prompt in set(columns_of(rows)) - columns:
            raise TomlensError(
                f"Both {prompt!r} and the columns {sorted(columns)} would be the prompt. Map each "
                "column to a turn, as in columns={'user': 'story'}, or rename the one that is none."
            )
        order = _order_turns(turns, is_mapped=bool(fields.turns))
        prompts[prompt] = {
            n: turns[n] for n in order if any(read_joined(r, turns[n]) for r in rows)
        }
    for row in rows:
        gathered = {prompt: _read_turns(row, turns) for prompt, turns in prompts.items()}
        row.cells = {name: cell for name, cell in row.cells.items() if name not in columns}
        row.cells |= gathered


def _order_turns(turns: TurnColumns, is_mapped: bool) -> list[str]:
    """Return the turns' names by their numbers. Raise if the table has them in another order."""
    ranks = {name: turn.rank for name in turns if (turn := parse_turn(name))}
    ordered = sorted(ranks, key=ranks.__getitem__)
    spoken = [name for name in ranks if ranks[name][0] > 0]
    is_in_order = is_mapped or spoken == [name for name in ordered if name in spoken]
    if not is_in_order or len(set(ranks.values())) < len(ranks):
        raise TomlensError(
            f"The order of the turns {list(turns)} is unclear. Put their columns in the order in "
            "which they are spoken, and number them, as in user_1, assistant_1, user_2. Within "
            "one number, the user speaks first."
        )
    return ordered


def _read_turns(row: Row, columns: TurnColumns) -> Turns | None:
    """Return a row's conversation from the columns of its turns. It may end before the last."""
    turns: list[Turn] = []
    empty = None
    for name, given in columns.items():
        if not (words := read_joined(row, given)):
            empty = empty or given[0]
        elif empty:
            cause = "it is empty, though a later turn is not. Fill it in for every row"
            raise row.error(empty, f"{cause}, with {NONE_MARK} where there is no such turn.")
        elif isinstance(words, Turns):
            turns += words.turns
        elif words != NONE_MARK and (turn := parse_turn(name)):
            message = {"role": "user" if turn.role == MESSAGES else turn.role, "content": words}
            turns.append(Turn(message, f"{row.place}, column {given[0]!r}"))
    return Turns(turns) if turns else None


def _has_row_per_turn(names: Collection[str], fields: Fields) -> bool:
    """Whether a table has `role` and `content`, and no other column that is the prompt."""
    if fields.turns.get("role") or fields.turns.get("content"):
        return True
    has_prompt = any(fields.find(prompt, names) for prompt in fields.prompts[:2])
    return {"role", "content"} <= set(names) and not (has_prompt or "role" in fields.turns)


def _fold_rows(rows: list[Row], fields: Fields) -> list[Row]:
    """Return a row for each conversation of a table that has a row for each turn."""
    names = columns_of(rows)
    role, content = ((fields.turns.get(name) or [name])[0] for name in ("role", "content"))
    conditions = fields.find("condition", names)
    keys = fields.turns.get("conversation") or [n for n in _ID_COLUMNS if n in names][:1]
    keys = keys or (fields.find("item", names) if conditions else [])
    if not keys:
        raise TomlensError(
            f"{rows[0].source} has a row for each turn, and no column that says which conversation "
            "it is in. Add a column 'conversation', or name one with columns={'conversation': ...}."
            " If its rows are no turns, give columns={'role': None}."
        )
    keys = list(dict.fromkeys(keys + conditions))
    conversations: dict[tuple[str, ...], list[Row]] = {}
    key = ("",) * len(keys)
    for row in rows:
        # An empty cell continues the one above, since people often name only the first turn.
        cells = (row.text(name, needed=not above) for name, above in zip(keys, key, strict=True))
        key = tuple(cell or above for cell, above in zip(cells, key, strict=True))
        row.cells |= dict(zip(keys, key, strict=True))
        conversations.setdefault(tuple(map(column_name, key)), []).append(row)
    others = [name for name in names if name not in (role, content, "turn")]
    return [_fold(of_one, role, content, others, keys) for of_one in conversations.values()]


def _fold(
    rows: list[Row], role: str, content: str, others: Sequence[str], keys: Sequence[str]
) -> Row:
    """Make one row of a conversation's rows. Each other column may be filled in any of them."""
    folded = Row(rows[0].source, rows[0].position, {})
    for name in others:
        first, *rest = [row for row in rows if row.value(name) is not None] or rows
        for row in rest if name not in keys else ():
            if row.value(name) != first.value(name):
                raise row.error(
                    name,
                    f"it differs from {first.position} of the same conversation. Give it one "
                    "value, or, if these are two conversations, give "
                    f"columns={{'conversation': {[*keys, name]}}}.",
                )
        folded.cells[name] = first.cells.get(name)
    if any(row.text("turn") for row in rows):
        rows = sorted(rows, key=_turn_number)
        for first, row in pairwise(rows):
            if all(first.text(name) == row.text(name) for name in ("turn", role)):
                cause = f"{first.position} is the same turn of the same conversation"
                raise row.error("turn", f"{cause}. Renumber one of them.")
    turns = []
    for row in rows:
        message = {"role": column_name(row.text(role, needed=True)), "content": row.exact(content)}
        if message["role"] not in ROLES:
            raise row.error(
                role, f"{message['role']!r} is no role. Use one of: {', '.join(ROLES)}."
            )
        turns.append(Turn(message, f"{row.place}, column {content!r}"))
    folded.cells[MESSAGES] = Turns(turns)
    return folded


def _turn_number(row: Row) -> int:
    if not (number := row.text("turn", needed=True).removesuffix(".0")).isdecimal():
        raise row.error("turn", f"{number!r} is not a whole number. Number the turns.")
    return int(number)
