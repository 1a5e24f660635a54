"""Writing pairs, statements and questions to files from which the readers give them back.

The readers (`read_pairs` and its neighbours) interpret what they find: they trim cells, take
`[[name: words]]` as the mark of a span, `[name]` as a slot and `___` as the blank for the answer,
and guess the role of a column from its name. Most of the code here makes sure that none of this
changes an item.
"""

import csv
import io
import json
from collections.abc import Iterable, Sequence
from itertools import zip_longest
from pathlib import Path
from string import ascii_lowercase
from typing import Any

from tomlens import disk
from tomlens.disk import FilePath
from tomlens.errors import TomlensError
from tomlens.stories.answers import answer_strings
from tomlens.stories.files.answers import is_plain_answer
from tomlens.stories.files.delimited import guard
from tomlens.stories.files.layouts import ANSWER_TEXT, GROUP_NAMES, is_field
from tomlens.stories.files.marks import SLOT, is_plain
from tomlens.stories.files.rows import (
    EXACT,
    EXACT_BUT_LISTS,
    MESSAGE_LIST,
    NONE_MARK,
    TEXT_LIST,
    tidy,
)
from tomlens.stories.files.workbook import write_workbook
from tomlens.stories.items import column_name, plain
from tomlens.stories.pair import PAIR_TEXTS, Pair, check_pairs
from tomlens.stories.question import Question, check_questions
from tomlens.stories.statement import Statement, check_statements

SUFFIXES = (".csv", ".tsv", ".json", ".jsonl", ".xlsx")
_Columns = dict[str, Any]


def write_pairs(pairs: Iterable[Pair], path: FilePath, *, overwrite: bool = False) -> Path:
    """Write pairs to a file that `read_pairs` can read.

    Args:
        pairs: The pairs, which are written with their spans, meta and controls. In a table, a
            conversation or a list of answers is JSON in one cell.
        path: The file. Its suffix sets the format: .csv, .tsv, .json, .jsonl or .xlsx.
        overwrite: Replace any file. By default only an unchanged one that tomlens wrote is.

    Returns:
        The path of the file.

    Examples:
        >>> path = tomlens.write_pairs(pairs, "pairs.csv")
        >>> tomlens.read_pairs(path) == pairs
        True
    """
    records = []
    for pair in (listed := check_pairs(pairs)):
        # With spans given, even as {}, the reader looks for no span marks or blanks in the text.
        answers = [*answer_strings(pair.answer), *answer_strings(pair.foil)]
        is_read_back = is_plain(pair.clean) and is_plain(pair.corrupt) and _are_plain(answers, pair)
        spans = pair.spans or (None if is_read_back else {})
        record = _fields(pair) | {"spans": spans, "same_answer": pair.same_answer or None}
        record[EXACT] = _looks_listed(*(record[name] for name in PAIR_TEXTS)) or None
        records.append({name: record.pop(name) for name in (*PAIR_TEXTS, "group")} | record)
    return _write(records, listed, path, overwrite)


def write_statements(
    statements: Iterable[Statement], path: FilePath, *, overwrite: bool = False
) -> Path:
    """Write statements to a file that `read_statements` can read.

    Args:
        statements: The statements, which are written with their spans and meta.
        path: The file. Its suffix sets the format: .csv, .tsv, .json, .jsonl or .xlsx.
        overwrite: Replace any file. By default only an unchanged one that tomlens wrote is.

    Returns:
        The path of the file.

    Examples:
        >>> tomlens.write_statements(tomlens.stories.statements(pairs), "statements.jsonl").name
        'statements.jsonl'
    """
    listed = check_statements(statements)
    names = list(listed[0].labels)
    # Labels get a column each only if they would be read back unchanged. Else they go in as JSON.
    as_columns = all(name == column_name(name) for name in names) and all(
        list(s.labels) == names and all(type(label) is int for label in s.labels.values())
        for s in listed
    )
    records = []
    for one in listed:
        columns = {f"label_{name}": label for name, label in one.labels.items()}
        labels = columns if as_columns and names else {"labels": one.labels}
        rest: _Columns = {"group": one.group, "split": one.split, "spans": one.spans or None}
        rest[EXACT] = None if is_plain(one.text) else _exact_value(one.text)
        records.append({"text": one.text, **labels, **rest})
    return _write(records, listed, path, overwrite)


def write_questions(
    questions: Iterable[Question], path: FilePath, *, overwrite: bool = False
) -> Path:
    """Write questions to a file that `read_questions` can read.

    Args:
        questions: The questions.
        path: The file. Its suffix sets the format: .csv, .tsv, .json, .jsonl or .xlsx.
        overwrite: Replace any file. By default only an unchanged one that tomlens wrote is.

    Returns:
        The path of the file.

    Examples:
        >>> tomlens.write_questions(tomlens.stories.questions(pairs), "questions.csv").name
        'questions.csv'
    """
    listed = check_questions(questions)
    letters = ascii_lowercase[: max(len(question.options) for question in listed)]
    # An answer such as "B" or "2" could be read as the letter or the number of another option.
    answer = ANSWER_TEXT if all(len(q.answer.strip("(). ")) <= 2 for q in listed) else "answer"
    no_story = NONE_MARK if any(question.story for question in listed) else ""
    records = []
    for q in listed:
        stem = None if q.stem is None else f"{q.stem} ___"
        record: _Columns = {"story": q.story or no_story, "question": q.question, "stem": stem}
        record |= {f"option_{letter}": text for letter, text in zip_longest(letters, q.options)}
        has_slots = any(SLOT.search(text) for text in (*q.options, q.stem or ""))
        is_exact = has_slots or not (is_plain(q.story) and is_plain(q.question))
        exact = _exact_value(q.story, q.question) if is_exact else None
        records.append(record | {answer: q.answer, "group": q.group, EXACT: exact})
    return _write(records, listed, path, overwrite)


def _are_plain(answers: Iterable[str], pair: Pair) -> bool:
    """Whether none of these answers could be read as a slot, as several, or as a column's name."""
    return all(is_plain_answer(a) and column_name(a) not in (pair.meta or {}) for a in answers)


def _looks_listed(*cells: Any) -> bool:
    """Whether any of these cells is a text that would be read as a JSON list."""
    return any(isinstance(c, str) and (MESSAGE_LIST.match(c) or TEXT_LIST.match(c)) for c in cells)


def _exact_value(*prompts: Any) -> bool | str:
    """Return what the column `EXACT` must hold for these prompts to be taken as they stand."""
    has_list = any(isinstance(prompt, list) for prompt in prompts)
    return EXACT_BUT_LISTS if has_list and not _looks_listed(*prompts) else True


def _fields(pair: Pair) -> _Columns:
    """Return a pair's fields except its own meta, with its controls as nested dicts."""
    controls = {name: _fields(c) | {"meta": c.meta} for name, c in (pair.controls or {}).items()}
    fields = {name: value for name, value in vars(pair).items() if name != "meta"}
    return fields | {"controls": controls or None}


def _write(records: list[_Columns], items: Sequence[Any], path: FilePath, overwrite: bool) -> Path:
    """Add each item's meta to its record, drop the empty columns, and write the file."""
    suffix = Path(path).suffix.lower()
    if suffix not in SUFFIXES:
        raise TomlensError(f"Cannot write {str(path)!r}. End its name in {', '.join(SUFFIXES)}.")
    metas = [dict(item.meta or {}) for item in items]
    is_grouped = any(item.group is not None for item in items)
    for record in records:
        record["group"] = NONE_MARK if is_grouped and record["group"] is None else record["group"]
    # A key of meta gets a column if it would be read back unchanged. The rest goes in as JSON.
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


def _encode(records: list[_Columns], names: list[str], suffix: str) -> bytes:
    """Return the columns `names` of the records as a file of the format that `suffix` names."""
    if suffix in (".json", ".jsonl"):
        lines = [_json({n: r[n] for n in names if r[n] is not None}) for r in records]
        text = "\n".join(lines) if suffix == ".jsonl" else "[\n" + ",\n".join(lines) + "\n]"
        return f"{text}\n".encode()
    for number, record in enumerate(records):
        if record[EXACT] is True and any(isinstance(cell, list) for cell in record.values()):
            raise TomlensError(
                f"Item {number} has both a list and a text that looks like one, which a table "
                "cannot tell apart. Write .json or .jsonl."
            )
    rows = [names, *([_cell(record[name]) for name in names] for record in records)]
    if suffix == ".xlsx":
        return write_workbook(rows)
    table = io.StringIO()
    writer = csv.writer(table, delimiter="," if suffix == ".csv" else "\t", quoting=csv.QUOTE_ALL)
    writer.writerows(map(guard, row) for row in rows)
    # Without a byte-order mark, Excel reads UTF-8 as the local code page.
    return table.getvalue().encode("utf-8-sig")


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=plain)


def _cell(value: Any) -> str:
    return "" if value is None else value if isinstance(value, str) else _json(value)
