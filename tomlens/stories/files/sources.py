"""Loading the rows of a file, a pandas frame, a Hugging Face data set or a list of dicts.

The readers of pairs, statements, questions and dialogues all start with `load_rows`, and so need
not know the format. Each passes `find_missing`, a function that takes column names and returns the
needed ones that are absent. It serves to find the header, and to report what a table lacks.
Throughout, `where` is the source's name in error messages.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any, TypedDict

from tomlens.errors import TomlensError, naming
from tomlens.stories.files.content import MAX_DEPTH, check_depth, json_values, read_text
from tomlens.stories.files.delimited import Dialect, read_delimited
from tomlens.stories.files.grids import choose_header, is_filled
from tomlens.stories.files.parquet import read_parquet
from tomlens.stories.files.rows import EXACT, FindMissing, Row, columns_of
from tomlens.stories.files.workbook import read_workbook
from tomlens.stories.items import check_unicode, column_name

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_UNREADABLE = {b"\xd0\xcf\x11\xe0": "an old Excel file, or has a password", b"%PDF": "a PDF"}
# Each record, normally a dict of cells, after its position for error messages ("record 3").
Records = Iterable[tuple[str, Any]]


class ReadOptions(TypedDict, total=False):
    """The options that all readers take, for what a file does not show. See `read_pairs`."""

    encoding: str | None
    sheet: str | None
    header: Sequence[str] | None
    quoted: bool
    exact: bool
    slots: bool | None


def load_rows(source: Any, find_missing: FindMissing, options: ReadOptions) -> list[Row]:
    """Return the non-empty rows of any source, and raise if it lacks a needed column."""
    if unknown := sorted(set(options) - set(ReadOptions.__annotations__)):
        raise TomlensError(f"Unknown option {unknown[0]!r}. To map a column, use columns=.")
    header = options.get("header")
    if header is not None and (isinstance(header, str) or not isinstance(header, Sequence)):
        raise TomlensError("header must list the names of the columns of a file that has none.")
    if isinstance(source, str | PathLike):
        where = repr(str(source))
        rows = _read_file(Path(source).expanduser(), find_missing, where, options)
    else:
        where = f"The {type(source).__name__}"
        rows = _as_rows(_object_records(source), find_missing, where)
    if not rows:
        raise TomlensError(f"{where} has a header and no rows. Add at least one.")
    for row in rows:
        with naming(row.place):
            check_unicode(row.cells)
        if options.get("exact") and not row.is_exact:
            row.cells[EXACT] = True
    return rows


def _read_file(
    path: Path, find_missing: FindMissing, where: str, options: ReadOptions
) -> list[Row]:
    """Return the rows of a file. Its first bytes, and then its suffix, tell its format."""
    start = b""
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(4)
    # An xlsx file is a zip archive, and these bytes begin one.
    if start == b"PK\x03\x04" or (start and path.suffix.lower() == ".xlsx"):
        return read_workbook(path, find_missing, options.get("header"), options.get("sheet"))
    if start == b"PAR1":
        return _as_rows(_with_class_names(*read_parquet(path)), find_missing, where)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if start[:2] == b"\x1f\x8b" and path.suffix.lower() != ".gz":
        raise TomlensError(f"{where} is compressed. End its name in .gz, as in .jsonl.gz.")
    if kind := _UNREADABLE.get(start):
        raise TomlensError(f"{where} is {kind}. Give CSV, TSV, JSON, JSON Lines, Parquet or xlsx.")
    text = read_text(path, options.get("encoding"))
    if suffix not in JSON_SUFFIXES:
        dialect = Dialect(options.get("quoted", True), options.get("exact", False))
        return read_delimited(text, find_missing, where, options.get("header"), dialect)
    values = list(json_values(text, where))
    if len(values) == 1:
        return _as_rows(_json_records(values[0][1], find_missing), find_missing, where)
    return _as_rows(((f"line {line}", value) for line, value in values), find_missing, where)


def _json_records(value: Any, find_missing: FindMissing) -> Records:
    """Return the records of a JSON value, each with its position.

    The value may be a list of objects, an object with such a list under one key, an object of
    records by id, an object of columns, or a single record.
    """
    if isinstance(value, dict) and value:
        members = list(value.values())
        lists = [m for m in members if isinstance(m, list) and m and isinstance(m[0], dict)]
        # A list of bare messages is a prompt, and not a column or a list of records.
        if any(set(one[0]) == {"role", "content"} for one in lists):
            return _numbered([value])
        if not find_missing(list(map(column_name, value))):
            is_columns = any(all(isinstance(m, t) for m in members) for t in (list, dict))
            return _by_column(value) if is_columns else _numbered([value])
        if len(lists) > 1:
            keys = ", ".join(repr(key) for key, member in value.items() if member in lists)
            raise TomlensError(f"The file has lists under {keys}. Load it, and give one of them.")
        if not lists and all(isinstance(member, dict) for member in members):
            return [(f"record {key!r}", {"id": key} | member) for key, member in value.items()]
        value = lists[0] if lists else value
    return _numbered(value if isinstance(value, list) else [value])


def _numbered(records: Iterable[Any]) -> Records:
    return ((f"record {number}", record) for number, record in enumerate(records, start=1))


def _by_column(columns: Mapping[str, Any]) -> Records:
    """Return the records of an object that holds a list, or a dict by row, for each column."""
    keyed = {n: c if isinstance(c, dict) else dict(enumerate(c)) for n, c in columns.items()}
    keys = dict.fromkeys(key for column in keyed.values() for key in column)
    return _numbered({name: column.get(key) for name, column in keyed.items()} for key in keys)


def _object_records(source: Any) -> Records:
    """Return the records of a frame, a data set, a dict or a list, each with its position."""
    if hasattr(source, "itertuples"):
        if twice := source.columns[source.columns.duplicated()].tolist():
            raise TomlensError(f"The frame has two columns named {twice[0]!r}. Rename one.")
        new = [name for name in source.index.names if name and name not in source.columns]
        frame = source.reset_index(new) if new else source
        frame = frame.astype(object).where(frame.notna(), float("nan"))
        return zip((f"index {i!r}" for i in source.index), frame.to_dict("records"), strict=True)
    if isinstance(source, Mapping):
        if not any(hasattr(split, "features") for split in source.values()):
            return _json_records(dict(source), lambda _: [])
        if len(source) > 1:
            splits = ", ".join(map(repr, source))
            raise TomlensError(f"The data set has the splits {splits}. Give one, as data[split].")
        (source,) = source.values()
    if isinstance(source, bytes) or hasattr(source, "read") or not isinstance(source, Iterable):
        raise TomlensError(
            f"Cannot read a {type(source).__name__}. Give a path, a pandas frame, a Hugging Face "
            "data set or a list of dicts."
        )
    features = getattr(source, "features", None) or {}
    classes = {name: f.names for name, f in features.items() if hasattr(f, "int2str")}
    return _with_class_names(source, classes)


def _with_class_names(rows: Iterable[Any], classes: Mapping[str, Sequence[str]]) -> Records:
    """Replace the numbers of Hugging Face `ClassLabel` columns by names, and -1 by None."""

    def name(column: str, number: int | None) -> str | None:
        return None if number is None or number < 0 else classes[column][number]

    if classes:
        rows = (row | {column: name(column, row[column]) for column in classes} for row in rows)
    return _numbered(rows)


def _as_rows(records: Records, find_missing: FindMissing, where: str) -> list[Row]:
    """Make a `Row` of each record that is not empty, and check that the columns suffice."""
    rows, name = [], cache(lambda key: column_name(str(key)))
    for place, record in records:
        if not isinstance(record, Mapping):
            raise TomlensError(
                f"{where}, {place}: it is a {type(record).__name__}. Give each item as an object "
                "with named fields."
            )
        cells = {name(k): v.tolist() if hasattr(v, "tolist") else v for k, v in record.items()}
        if len(cells) < len(record):
            raise TomlensError(f"{where}, {place}: two keys differ only in case. Rename one.")
        try:
            check_depth(cells)
        except RecursionError:
            raise TomlensError(f"{where}, {place}: it is nested over {MAX_DEPTH} deep.") from None
        row = Row(where, place, cells)
        if any(is_filled(row.value(column)) for column in cells):
            rows.append(row)
    choose_header([columns_of(rows)], find_missing, where)
    return rows
