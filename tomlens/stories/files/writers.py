"""Pairs, statements and questions as files that the readers give back."""

import csv
import io
import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from string import ascii_lowercase
from typing import Any

from tomlens import disk
from tomlens.disk import FilePath
from tomlens.errors import TomlensError
from tomlens.stories.files.delimited import guard
from tomlens.stories.files.groups import NO_GROUP
from tomlens.stories.files.layouts import ANSWER_TEXT, GROUP_NAMES, is_field
from tomlens.stories.files.marks import is_plain
from tomlens.stories.files.rows import EXACT, tidy
from tomlens.stories.files.workbook import write_workbook
from tomlens.stories.items import column_name, plain
from tomlens.stories.pair import Pair, check_pairs
from tomlens.stories.question import Question, check_questions
from tomlens.stories.statement import Statement, check_statements

SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".xlsx")
_FIRST = ("clean", "corrupt", "answer", "foil", "group")
Record = dict[str, Any]


def write_pairs(pairs: Iterable[Pair], path: FilePath, *, overwrite: bool = False) -> Path:
    """Write what `read_pairs` reads, in the format that the path's suffix names.

    It replaces a file that tomlens wrote and that is unchanged. Any other needs `overwrite=True`.
    """
    records = []
    for pair in (listed := check_pairs(pairs)):
        # An empty dict keeps the reader from taking anything in the text for a mark or a blank.
        spans = pair.spans or (None if is_plain(pair.clean) and is_plain(pair.corrupt) else {})
        record = _fields(pair) | {"spans": spans, "same_answer": pair.same_answer or None}
        records.append({name: record.pop(name) for name in _FIRST} | record)
    return _write(records, listed, path, overwrite)


def write_statements(
    statements: Iterable[Statement], path: FilePath, *, overwrite: bool = False
) -> Path:
    """Write what `read_statements` reads, in the format that the path's suffix names."""
    listed = check_statements(statements)
    names = list(listed[0].labels)
    # Only whole numbers under plain names are sure to come back from columns as they are.
    as_columns = all(name == column_name(name) for name in names) and all(
        list(s.labels) == names and all(type(label) is int for label in s.labels.values())
        for s in listed
    )
    records = [
        {"text": s.text}
        | (
            {f"label_{n}": s.labels[n] for n in names}
            if as_columns and names
            else {"labels": s.labels}
        )
        | {"group": s.group, "split": s.split, EXACT: not is_plain(s.text) or None}
        for s in listed
    ]
    return _write(records, listed, path, overwrite)


def write_questions(
    questions: Iterable[Question], path: FilePath, *, overwrite: bool = False
) -> Path:
    """Write what `read_questions` reads, in the format that the path's suffix names."""
    listed = check_questions(questions)
    most = ascii_lowercase[: max(len(question.options) for question in listed)]
    # An answer such as "B" or "2" could be read as the letter or the number of another option.
    answer = ANSWER_TEXT if all(len(q.answer.strip("(). ")) <= 2 for q in listed) else "answer"
    has_stories = any(question.story for question in listed)
    records = [
        {
            "story": q.story or NO_GROUP * has_stories,
            "question": q.question,
            "stem": None if q.stem is None else f"{q.stem} ___",
        }
        | {f"option_{letter}": (*q.options, *[None] * 26)[n] for n, letter in enumerate(most)}
        | {answer: q.answer, "group": q.group}
        | {EXACT: not (is_plain(q.story) and is_plain(q.question)) or None}
        for q in listed
    ]
    return _write(records, listed, path, overwrite)


def _fields(pair: Pair) -> Record:
    controls = {name: _fields(c) | {"meta": c.meta} for name, c in (pair.controls or {}).items()}
    return {name: v for name, v in vars(pair).items() if name != "meta"} | {
        "controls": controls or None
    }


def _write(records: list[Record], items: Sequence[Any], path: FilePath, overwrite: bool) -> Path:
    suffix = Path(path).suffix.lower()
    if suffix not in SUFFIXES:
        raise TomlensError(f"Cannot write {str(path)!r}. End its name in {', '.join(SUFFIXES)}.")
    metas = [dict(item.meta or {}) for item in items]
    is_grouped = any(item.group is not None for item in items)
    for record in records:
        record["group"] = NO_GROUP if is_grouped and record["group"] is None else record["group"]
    # A key gets a column where it would come back unchanged. The rest of meta goes in as JSON.
    own = [
        key
        for key in metas[0]
        if key == column_name(key) != ""
        and not is_field(key)
        and (is_grouped or key not in GROUP_NAMES)
        and all(isinstance(meta.get(key), str) and meta[key] == tidy(meta[key]) for meta in metas)
    ]
    for record, meta in zip(records, metas, strict=True):
        record |= {key: meta.pop(key) for key in own} | {"meta": meta or None}
    names = [name for name in records[0] if any(record[name] is not None for record in records)]
    return disk.write(path, _encode(records, names, suffix), "stimuli", overwrite=overwrite)


def _encode(records: list[Record], names: list[str], suffix: str) -> bytes:
    if suffix in (".json", ".jsonl"):
        lines = [_json({n: r[n] for n in names if r[n] is not None}) for r in records]
        text = "\n".join(lines) if suffix == ".jsonl" else "[\n" + ",\n".join(lines) + "\n]"
        return f"{text}\n".encode()
    rows = [names, *([_cell(record[name]) for name in names] for record in records)]
    if suffix == ".xlsx":
        return write_workbook(rows)
    table = io.StringIO()
    writer = csv.writer(table, delimiter="," if suffix == ".csv" else "\t", quoting=csv.QUOTE_ALL)
    writer.writerows(map(guard, row) for row in rows)
    # Without the mark, Excel reads UTF-8 as the local code page.
    return table.getvalue().encode("utf-8-sig")


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=plain)


def _cell(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else _json(value)
