"""Reading dialogues from a user's copy of NegotiationToM or PersuasiveToM, or from transcripts.

Both are published data sets on theory of mind in conversation. NegotiationToM labels how each of
two agents ranks three items, what they believe of the other's ranking, and the intents of the last
two turns. `asking.py` makes questions of those labels. PersuasiveToM has multiple-choice questions
on a persuader and a persuadee. Transcripts have no labels. A dialogue's `group` names its
conversation, since several records may be one conversation cut off at different turns.
"""

import re
from collections import defaultdict
from collections.abc import Collection, Sequence
from itertools import groupby, product
from os import PathLike
from pathlib import Path
from string import ascii_uppercase
from typing import Any

from tomlens.errors import TomlensError, check_choice, naming, warn
from tomlens.stories.dialogues.asking import INTENTS, UNLABELLED, make_asks, who_spoke_first
from tomlens.stories.dialogues.dialogue import NARRATOR, Ask, Dialogue, check_dialogue
from tomlens.stories.dialogues.minds import AGENTS, LEVELS, NOT_GIVEN, label_name
from tomlens.stories.dialogues.settings import NEGOTIATION
from tomlens.stories.files.content import read_text
from tomlens.stories.files.groups import NO_VALUE
from tomlens.stories.files.rows import Row, checked, columns_of
from tomlens.stories.files.sources import load_rows
from tomlens.stories.items import merge_spellings

# NegotiationToM's columns of desires and beliefs, such as "agent1_desire_high".
_RANKINGS = [label_name(*key) for key in product(AGENTS, ("desire", "belief"), LEVELS)]
# The files of PersuasiveToM: what each asks, and about whom.
_PERSUASIVE = {
    f"{stem}_{side}": (state, agent)
    for stem, state in (("desire", "desire"), ("belief", "belief"), ("intent", "intention"))
    for side, agent in (("er", "persuader"), ("ee", "persuadee"))
} | {"behavior_qa": ("strategy", "persuader"), "judge_qa": ("strategy", "persuadee")}
_ID_COLUMNS = ("conversation", "conversation_id", "conv_id", "group", "dialogue_id")
Turns = tuple[tuple[str, str], ...]


def read_dialogues(source: Any, *, encoding: str | None = None) -> list[Dialogue]:
    """Read NegotiationToM, PersuasiveToM or plain transcripts, telling which by the layout.

    A transcript is a .txt file of `Speaker: words` lines, with an empty line between conversations.
    A table or JSON file has such lines in `dialogue`, or a row for each turn, with `conversation`,
    `speaker` and `text`.

    Args:
        source: A file, PersuasiveToM's folder, a pandas frame, a data set or a list of dicts.
        encoding: The encoding of a text file. By default it is detected.

    Returns:
        The dialogues. Those of the published sets come with their questions.

    Examples:
        >>> tomlens.read_dialogues([{"dialogue": ["Ann: I need water.", "Bo: Take it."]}])[0].turns
        (('Ann', 'I need water.'), ('Bo', 'Take it.'))
    """
    path = Path(source).expanduser() if isinstance(source, str | PathLike) else None
    if path and path.is_dir():
        files = sorted(file for file in path.rglob("*.json") if file.stem in _PERSUASIVE)
        if not files:
            raise TomlensError(
                f"{str(source)!r} has no file of PersuasiveToM, such as desire_ee.json. For "
                "anything else, give the file itself."
            )
        return _persuasive([(file.stem, _rows(file, encoding)) for file in files])
    if path and path.name.lower().endswith((".txt", ".txt.gz")):
        return _transcripts(read_text(path, encoding), repr(str(source)))
    rows = _rows(source, encoding)
    columns = set(columns_of(rows))
    if columns & {"answerkey", "choices"}:
        return _persuasive([(path.stem if path else "", rows)])
    if columns & set(_RANKINGS):
        return [_negotiation(row) for row in rows]
    return _by_dialogue(rows) if "dialogue" in columns else _by_turn(rows)


def _rows(source: Any, encoding: str | None) -> list[Row]:
    def find_missing(columns: Collection[str]) -> list[str]:
        return [] if "dialogue" in columns or {"speaker", "text"} <= set(columns) else ["dialogue"]

    return load_rows(source, find_missing, {"encoding": encoding})


def _required(row: Row, column: str) -> str:
    """Return the text of a field that the row must have, though it may be empty."""
    if column not in row.cells:
        raise TomlensError(f"{row.place}: the field {column!r} is missing. Add it.")
    return row.text(column)


def _turn(line: Any, place: str, separator: str = ":") -> tuple[str, str]:
    """Return (speaker, words) from a line of text, a pair, or a dict of `speaker` and `text`."""
    if isinstance(line, dict):
        parts: list[Any] = [line.get("speaker"), line.get("text")]
    elif isinstance(line, str):
        # A colon with no space after it may be part of a time.
        parts = line.split(f"{separator} " if f"{separator} " in line else separator, 1)
    else:
        parts = list(line) if isinstance(line, list | tuple) else []
    if len(parts) != 2 or not all(isinstance(part, str) for part in parts) or not parts[0].strip():
        raise TomlensError(f"{place}: {line!r} has no speaker. Begin it with 'Name{separator} '.")
    speaker, words = (part.strip() for part in parts)
    return NARRATOR if speaker.lower() == NARRATOR else speaker, words


def _turns(row: Row, separator: str = ":") -> Turns:
    """Return the turns in a row's field `dialogue`, which is a list or lines of text."""
    value = row.value("dialogue")
    if isinstance(value, list) or str(value).startswith("["):
        lines = row.nested("dialogue", list)
    else:
        _required(row, "dialogue")
        lines = filter(str.strip, row.text("dialogue", needed=True).splitlines())
    return tuple(_turn(line, row.place, separator) for line in lines)


def _group(row: Row, source: str) -> str:
    """Return the conversation that a row's `dialogue_id` belongs to.

    A bare number gets `source` in front, since both published sets number theirs from 0.
    """
    _required(row, "dialogue_id")
    name = row.text("dialogue_id", needed=True).rsplit("-", 1)[0]
    return f"{source}.{name}" if name.isdigit() else name


def _negotiation(row: Row) -> Dialogue:
    """Make a dialogue from one record of NegotiationToM."""
    turns, group = _turns(row), _group(row, "NegotiationToM")
    labels = {"dialogue_id": row.text("dialogue_id")}

    def read(column: str, allowed: Sequence[str], what: str) -> None:
        parts = [part.strip() for part in (_required(row, column) or UNLABELLED).split(",")]
        for part in parts if what == "intent" else [",".join(parts)]:
            _check(row, what, part, [*allowed, UNLABELLED], f" in {column!r}")
        labels[column] = ",".join(parts)

    for speaker, _ in turns:
        _check(row, "speaker", speaker, [*AGENTS, NARRATOR])
    for column in _RANKINGS:
        read(column, [*map(str.title, NEGOTIATION.items), NOT_GIVEN], "label")
    for number in (1, 2):
        read(f"utterance{number}_agent", AGENTS, "speaker")
        read(f"utterance{number}_intent", list(INTENTS), "intent")
    asks = make_asks(turns, labels, NEGOTIATION, NEGOTIATION.items, one_intent=False)
    meta = {"task": NEGOTIATION.name} | row.meta({"dialogue", *labels})
    return checked(Dialogue(turns, asks, group, meta, labels=labels), check_dialogue, row.place)


def _check(row: Row, what: str, value: str, allowed: Sequence[str], where: str = "") -> None:
    """Raise unless `value` is allowed. The error names the row, and calls the value `what`."""
    with naming(row.place):
        check_choice(f"{what}{where}", value, allowed)


def _persuasive(files: Sequence[tuple[str, list[Row]]]) -> list[Dialogue]:
    """Make dialogues from the files of PersuasiveToM, each given as its name and its rows.

    Records on the same turns of a conversation become one dialogue, so a model reads it only once.
    """
    asks: dict[tuple[str, Turns], list[Ask]] = defaultdict(list)
    for stem, rows in files:
        if stem not in _PERSUASIVE:
            raise TomlensError(
                "In PersuasiveToM a file's name says what it asks. Give the set's folder, or a "
                f"file named for one of: {', '.join(_PERSUASIVE)}."
            )
        state, agent = _PERSUASIVE[stem]
        for row in rows:
            question, key = _required(row, "question"), _required(row, "answerkey")
            background = _required(row, "background")
            choices = row.nested("choices", list) or _required(row, "choices")
            options = tuple(row.as_text("choices", choice) for choice in choices)
            if not options:
                raise row.error("choices", "it is empty. Give the options.")
            _check(row, "answerKey", key, list(ascii_uppercase[: len(options)]))
            turns = _turns(row, " says:")
            turns = ((NARRATOR, background), *turns) if background else turns
            answer = options[ascii_uppercase.index(key)]
            # A repeated option is offered once. Its copies would tie, which counts as wrong.
            ask = Ask(state, agent, "", question, tuple(dict.fromkeys(options)), answer)
            checked(Dialogue(turns, [ask]), check_dialogue, row.place)
            asks[_group(row, "PersuasiveToM"), turns].append(ask)
    return [
        Dialogue(turns, (*found, *who_spoke_first(turns)), group, {"task": "persuasion"})
        for (group, turns), found in asks.items()
    ]


def _unlabelled(turns: Turns, place: str, group: str = "", meta: Any = None) -> Dialogue:
    """Make a dialogue with no labels, whose only question is who spoke first."""
    dialogue = Dialogue(turns, tuple(who_spoke_first(turns)), group or None, meta or None)
    return checked(dialogue, check_dialogue, place)


def _transcripts(text: str, where: str) -> list[Dialogue]:
    """Make a dialogue of each block of lines in a text."""
    dialogues, first, counted = [], 1, 0
    for block in re.finditer(r"(?:^[^\S\n]*\S.*\n?)+", text, re.MULTILINE):
        first, counted = first + text.count("\n", counted, block.start()), block.start()
        lines = enumerate(block[0].rstrip().split("\n"), start=first)
        turns = tuple(_turn(line, f"{where}, line {number}") for number, line in lines)
        dialogues.append(_unlabelled(turns, f"{where}, the conversation at line {first}"))
    if not dialogues:
        raise TomlensError(f"{where} is empty. Give it lines of 'Speaker: words'.")
    return dialogues


def _id_column(rows: Sequence[Row]) -> str | None:
    """Return the column that says which conversation a row belongs to, if there is one."""
    columns = columns_of(rows)
    return next((column for column in _ID_COLUMNS if column in columns), None)


def _by_dialogue(rows: Sequence[Row]) -> list[Dialogue]:
    """Make dialogues from a table with a row for each dialogue."""
    column, dialogues = _id_column(rows), []
    for row in rows:
        group = _group(row, "transcript") if column == "dialogue_id" else row.text(column)
        dialogues.append(_unlabelled(_turns(row), row.place, group, row.meta({"dialogue", column})))
    return dialogues


def _by_turn(rows: Sequence[Row]) -> list[Dialogue]:
    """Make dialogues from a table with a row for each turn."""
    conversations = defaultdict(list)
    column = _id_column(rows)
    if column is None:
        _check_one_conversation(rows)
        warn(f"There is no column {' or '.join(_ID_COLUMNS)}, so all rows are one conversation.")
    names = [row.text(column, needed=bool(column)) for row in rows]
    for row, name in zip(rows, merge_spellings(names, f"The column {column!r}"), strict=True):
        if NO_VALUE.fullmatch(name):
            raise row.error(str(column), f"{name!r} names no conversation. Fill it in.")
        conversations[name].append(row)
    dialogues, parts = [], ("speaker", "text")
    for name, members in conversations.items():
        turns = tuple(_turn([r.text(c, needed=True) for c in parts], r.place) for r in members)
        place, meta = f"{members[0].place} and those after it", members[0].meta({column, *parts})
        dialogues.append(_unlabelled(turns, place, name, meta))
    return dialogues


def _check_one_conversation(rows: Sequence[Row]) -> None:
    """Raise if some column's values run in blocks, as the names of conversations would."""
    for column in set(columns_of(rows)) - {"speaker", "text"}:
        blocks = [value for value, _ in groupby(str(row.value(column)) for row in rows)]
        filled = [value for value in blocks if value != "None"]
        if 1 < len(set(filled)) == len(filled) <= len(rows) / 2:
            raise TomlensError(
                f"The column {column!r} may say which conversation a turn belongs to. If so, name "
                "it 'conversation'; if not, add a column of that name."
            )
