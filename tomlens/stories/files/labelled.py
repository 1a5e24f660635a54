"""`read_statements` and `read_questions`."""

import re
from collections.abc import Collection, Mapping, Sequence
from string import ascii_lowercase
from typing import Any, Unpack

from tomlens.errors import check_choice, counted, warn
from tomlens.stories.files.layouts import (
    LABEL,
    OPTION,
    QUESTIONS,
    STATEMENTS,
    Columns,
    Fields,
    Layout,
)
from tomlens.stories.files.rows import Row, checked
from tomlens.stories.files.sources import Reading, columns_of, load_rows
from tomlens.stories.items import column_name
from tomlens.stories.question import Question, check_question, condition_name
from tomlens.stories.statement import Label, Statement, check_statement

_SLOT = re.compile(r"\{([^{}]+)\}")
# How an answer's cell may name an option other than by its text.
_KEYS: dict[str, Sequence[str]] = {
    "letter": ascii_lowercase,
    "from_1": [str(number) for number in range(1, 27)],
    "from_0": [str(number) for number in range(26)],
}


def read_statements(
    source: Any, columns: Columns | None = None, **options: Unpack[Reading]
) -> list[Statement]:
    """Statements to probe: `text`, labels, and perhaps `group` and `split`. See `read_pairs`.

    The labels are the columns `label`, `oracle`, `protagonist`, `joint` and `label_<name>`, or
    those of `columns={"labels": [...]}`.
    """
    fields = Fields([STATEMENTS], columns)

    def label_columns(names: Collection[str]) -> list[str]:
        usual = [name for name in names if LABEL.fullmatch(name)]
        return fields.find("labels", names) or usual

    def lacking(names: Collection[str]) -> list[str]:
        return fields.lacking(names) + ["label"] * (not label_columns(names))

    rows = load_rows(source, lacking, options)
    names = columns_of(rows)
    at = {field: found[0] for field, found in fields.resolve(names)[1].items() if found}
    labelled = label_columns(names)
    used, statements = {*at.values(), *labelled}, []
    for row in rows:
        if labelled == ["labels"]:
            labels = row.nested("labels", dict)
        else:
            labels = {name.removeprefix("label_"): _label(row, name) for name in labelled}
        statement = Statement(
            row.text(at["text"], needed=True),
            labels,
            row.text(at.get("group")) or None,
            meta=row.meta(used) or None,
            split=row.text(at.get("split")).lower() or None,
        )
        statements.append(checked(statement, check_statement, row.place))
    return statements


def _label(row: Row, column: str) -> Label:
    text = row.text(column, needed=True)
    if text.lower() in ("true", "false"):
        return int(text.lower() == "true")
    whole = re.fullmatch(r"(0|-?[1-9][0-9]{0,17})(?:\.0)?", text)
    return int(whole[1]) if whole else text


def read_questions(
    source: Any,
    columns: Columns | None = None,
    *,
    question: str | None = None,
    choices: Mapping[str, str | None] | None = None,
    key: str | None = None,
    **options: Unpack[Reading],
) -> list[Question]:
    """Questions: `question`, `answer`, options, and perhaps `story` and `group`. See `read_pairs`.

    The options are a list in `options`; the columns `option_a`, `option_b`..., `option_1`... or
    `a`, `b`...; or the `answer` and a `foil`.

    Args:
        question: A template with `{column}` slots, in place of a column.
        choices: The same options for every row, by the value that the answer's cell has for each.
            Rows whose value stands for None are left out, with a warning.
        key: How that cell names an option: "text", "letter", "from_0" or "from_1". Needed only
            where the file leaves it open.
    """
    check_choice("key", key, ("text", *_KEYS, None))
    slots = [column_name(slot) for slot in _SLOT.findall(question or "")]
    fields = Fields(
        [QUESTIONS if question is None else Layout(("answer",), QUESTIONS.optional)], columns
    )

    def option_columns(names: Collection[str]) -> list[str]:
        found = {name: m[1] or m[2] for name in names if (m := OPTION.fullmatch(name))}
        usual = sorted(found, key=lambda name: found[name].zfill(2)) if len(found) > 1 else []
        return fields.find("options", names) or usual

    def lacking(names: Collection[str]) -> list[str]:
        has_options = choices or option_columns(names) or fields.find("foil", names)
        missing = [slot for slot in slots if slot not in names]
        return fields.lacking(names) + missing + ["options"] * (not has_options)

    rows = load_rows(source, lacking, options)
    names = columns_of(rows)
    at = {field: found[0] for field, found in fields.resolve(names)[1].items() if found}
    at = {field: name for field, name in at.items() if name not in slots}
    listed = [] if choices else option_columns(names)
    if choices:
        rows, answers = _chosen(rows, at["answer"], choices)
        offered = [[text for text in dict.fromkeys(choices.values()) if text]] * len(rows)
    else:
        offered = [_options(row, listed, at) for row in rows]
        answers = _answers(rows, offered, at["answer"], key)

    used, questions = {*at.values(), *listed, *slots}, []
    for row, texts, answer in zip(rows, offered, answers, strict=True):
        meta = row.meta(used)
        if isinstance(meta.get("condition"), str):
            meta["condition"] = condition_name(meta["condition"], keep_others=True)
        asked = row.text(at["question"], needed=True) if question is None else _fill(question, row)
        stem = row.text(at.get("stem")) or None
        made = Question(
            row.text(at.get("story")),
            asked,
            texts,
            answer,
            row.text(at.get("group", "item" if "item" in names else None)) or None,
            meta or None,
            stem=stem and re.sub(r" *(_{3,}|\[MASK\])\W*$", "", stem),
        )
        questions.append(checked(made, check_question, row.place))
    return questions


def _fill(template: str, row: Row) -> str:
    return _SLOT.sub(lambda slot: row.text(column_name(slot[1]), needed=True), template)


def _options(row: Row, listed: Sequence[str], at: Mapping[str, str]) -> list[str]:
    if not listed:
        return [row.text(at[field], needed=True) for field in ("answer", "foil")]
    if len(listed) > 1:
        last = max((n for n, name in enumerate(listed) if row.value(name) is not None), default=1)
        # A gap would shift the letters of the options after it.
        return [row.text(name, needed=True) for name in listed[: last + 1]]
    value = row.value(listed[0])
    texts = value.get("text") if isinstance(value, dict) else row.nested(listed[0], list)
    return [row.as_text(listed[0], text) for text in texts or ()]


def _chosen(
    rows: list[Row], column: str, choices: Mapping[str, str | None]
) -> tuple[list[Row], list[str]]:
    texts = {str(value).casefold(): text for value, text in choices.items()}
    kept, answers = [], []
    for row in rows:
        if (label := row.text(column).casefold()) not in texts:
            raise row.fault(column, f"{label!r} is not one of {list(choices)}. Use labelled rows.")
        if text := texts[label]:
            kept.append(row)
            answers.append(text)
    if len(kept) < len(rows):
        warn(f"{counted(len(rows) - len(kept), 'row')} with no label in {column!r} left out.")
    return kept, answers


def _answers(rows: list[Row], offered: list[list[str]], column: str, key: str | None) -> list[str]:
    """One way of naming options holds for the whole file."""
    cells = [row.text(column, needed=True) for row in rows]

    def named(way: str, cell: str, texts: list[str]) -> str | None:
        if way != "text":
            return dict(zip(_KEYS[way], texts, strict=False)).get(cell.lower().strip("()."))
        alike = [text for text in texts if text.casefold() == cell.casefold()]
        return cell if cell in texts else alike[0] if len(alike) == 1 else None

    readings = {
        way: [named(way, cell, texts) for cell, texts in zip(cells, offered, strict=True)]
        for way in ([key] if key else ["text", *_KEYS])
    }
    whole = {way: list(filter(None, found)) for way, found in readings.items() if all(found)}
    if not whole:
        index = min(readings.values(), key=lambda found: found.count(None)).index(None)
        raise rows[index].fault(
            column,
            f"{cells[index]!r} names none of the options {offered[index]}. Give the right option's "
            "text, letter or number, in the same way in every row.",
        )
    first, *others = whole.values()
    if "text" not in whole and any(found != first for found in others):
        raise rows[0].fault(
            column, "the numbers could count from 0 or from 1. Give key='from_0' or 'from_1'."
        )
    return first
