"""The rows of a file, a pandas frame, a Hugging Face data set or a list of dicts."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cache
from os import PathLike
from pathlib import Path
from typing import Any, TypedDict

from tomlens.errors import TomlensError, naming
from tomlens.stories.files.content import MOST_DEPTH, check_depth, json_values, read_text
from tomlens.stories.files.delimited import Dialect, read_delimited
from tomlens.stories.files.grids import choose_header, is_filled
from tomlens.stories.files.parquet import read_parquet
from tomlens.stories.files.rows import EXACT, Lacking, Row
from tomlens.stories.files.workbook import read_workbook
from tomlens.stories.items import check_unicode, column_name

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
_OTHER_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an old Excel file, or has a password",
    b"%PDF": "a PDF",
}
Records = Iterable[tuple[str, Any]]


class Reading(TypedDict, total=False):
    """How to read a file, where that cannot be told from it."""

    encoding: str | None
    sheet: str | None
    header: Sequence[str] | None
    quoted: bool
    exact: bool


def load_rows(source: Any, lacking: Lacking, options: Reading) -> list[Row]:
    if unknown := sorted(set(options) - set(Reading.__annotations__)):
        raise TomlensError(f"Unknown option {unknown[0]!r}. To map a column, use columns=.")
    header = options.get("header")
    if header is not None and (isinstance(header, str) or not isinstance(header, Sequence)):
        raise TomlensError("header must list the names of the columns of a file that has none.")
    if isinstance(source, str | PathLike):
        where = repr(str(source))
        rows = _from_file(Path(source).expanduser(), lacking, where, options)
    else:
        where = f"The {type(source).__name__}"
        rows = _named(_in_memory(source), lacking, where)
    if not rows:
        raise TomlensError(f"{where} has a header and no rows. Add at least one.")
    for row in rows:
        with naming(row.place):
            check_unicode(row.cells)
        if options.get("exact"):
            row.cells[EXACT] = True
    return rows


def _from_file(path: Path, lacking: Lacking, where: str, options: Reading) -> list[Row]:
    start = b""
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(4)
    if start == b"PK\x03\x04" or (start and path.suffix.lower() == ".xlsx"):
        return read_workbook(path, lacking, options.get("header"), options.get("sheet"))
    if start == b"PAR1":
        return _named(_with_class_names(*read_parquet(path)), lacking, where)
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if start[:2] == b"\x1f\x8b" and path.suffix.lower() != ".gz":
        raise TomlensError(f"{where} is compressed. End its name in .gz, as in .jsonl.gz.")
    for mark, kind in _OTHER_FORMATS.items():
        if start.startswith(mark):
            raise TomlensError(
                f"{where} is {kind}. Give CSV, TSV, JSON, JSON Lines, Parquet or xlsx."
            )
    text = read_text(path, options.get("encoding"))
    if suffix not in JSON_SUFFIXES:
        dialect = Dialect(options.get("quoted", True), options.get("exact", False))
        return read_delimited(text, lacking, where, options.get("header"), dialect)
    values = list(json_values(text, where))
    if len(values) == 1:
        return _named(_unwrapped(values[0][1], lacking), lacking, where)
    return _named(((f"line {line}", value) for line, value in values), lacking, where)


def _unwrapped(value: Any, lacking: Lacking) -> Records:
    """A list of objects, alone or in one key; objects by id; or an object of columns."""
    if isinstance(value, dict) and value:
        members = list(value.values())
        if not lacking(list(map(column_name, value))):
            is_columns = any(all(isinstance(m, t) for m in members) for t in (list, dict))
            return _by_column(value) if is_columns else _numbered([value])
        lists = [m for m in members if isinstance(m, list) and m and isinstance(m[0], dict)]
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
    keyed = {n: c if isinstance(c, dict) else dict(enumerate(c)) for n, c in columns.items()}
    keys = dict.fromkeys(key for column in keyed.values() for key in column)
    return _numbered({name: column.get(key) for name, column in keyed.items()} for key in keys)


def _in_memory(source: Any) -> Records:
    if hasattr(source, "itertuples"):
        if twice := source.columns[source.columns.duplicated()].tolist():
            raise TomlensError(f"The frame has two columns named {twice[0]!r}. Rename one.")
        new = [name for name in source.index.names if name and name not in source.columns]
        frame = source.reset_index(new) if new else source
        frame = frame.astype(object).where(frame.notna(), float("nan"))
        return zip((f"index {i!r}" for i in source.index), frame.to_dict("records"), strict=True)
    if isinstance(source, Mapping):
        if not any(hasattr(split, "features") for split in source.values()):
            return _unwrapped(dict(source), lambda _: [])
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
    """Hugging Face stores a `ClassLabel` as its number, and an unlabelled row's as -1."""

    def name(column: str, number: int | None) -> str | None:
        return None if number is None or number < 0 else classes[column][number]

    if classes:
        rows = (row | {column: name(column, row[column]) for column in classes} for row in rows)
    return _numbered(rows)


def _named(records: Records, lacking: Lacking, where: str) -> list[Row]:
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
            raise TomlensError(f"{where}, {place}: it is nested over {MOST_DEPTH} deep.") from None
        row = Row(f"{where}, {place}", cells)
        if any(is_filled(row.value(column)) for column in cells):
            rows.append(row)
    choose_header([columns_of(rows)], lacking, where)
    return rows


def columns_of(rows: Iterable[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in rows for name in row.cells))
