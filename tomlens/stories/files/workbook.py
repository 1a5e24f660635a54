"""Excel workbooks, whose cells are taken as they are shown."""

import io
import re
import warnings
import zipfile
from collections.abc import Sequence
from datetime import date, time, timedelta
from pathlib import Path
from typing import Any

from tomlens.errors import TomlensError, warn
from tomlens.stories.files.content import check_size
from tomlens.stories.files.grids import HEAD, choose_header, is_filled, name_rows
from tomlens.stories.files.rows import Altered, Lacking, Row

MOST_CELLS = 20_000_000
# Excel's own.
MOST_CHARACTERS = 32_767


def read_workbook(
    path: Path, lacking: Lacking, header: Sequence[str] | None, sheet: str | None
) -> list[Row]:
    sheets = {found.title: found for found in _open(path).worksheets}
    if sheet is not None and sheet not in sheets:
        listed = ", ".join(map(repr, sheets))
        raise TomlensError(f"{str(path)!r} has no sheet {sheet!r}. Its sheets are: {listed}.")
    tables, errors = {}, []
    for title in sheets if sheet is None else [sheet]:
        where = repr(str(path)) + (f", sheet {title!r}" if len(sheets) > 1 else "")
        grid = _grid(sheets[title], where)
        try:
            start = choose_header([header] if header else grid[:HEAD], lacking, where)
        except TomlensError as error:
            errors.append((not grid, error))
            continue
        body = [(f"row {number}", cells) for number, cells in enumerate(grid, start=1)]
        tables[title] = (header, body, where) if header else (grid[start], body[start + 1 :], where)
    if not tables:
        raise min(errors, key=lambda found: found[0])[1]
    filled = [title for title, (_, body, _) in tables.items() if body] or list(tables)[:1]
    if len(filled) > 1:
        listed = ", ".join(map(repr, filled))
        raise TomlensError(f"{str(path)!r} has such tables on {listed}. Choose one with sheet=.")
    rows = name_rows(*tables[filled[0]])
    if any(found.hidden for found in sheets[filled[0]].row_dimensions.values()):
        warn(f"{str(path)!r} has hidden or filtered rows. They are read too: delete any to omit.")
    return rows


def _open(path: Path) -> Any:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            check_size(sum(member.file_size for member in archive.infolist()), path)
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of styles and validation that it would not save
            return openpyxl.load_workbook(file, data_only=True)
    except TomlensError:
        raise
    except Exception as error:  # a damaged archive can fail in any of the parsers behind it
        raise TomlensError(
            f"{str(path)!r} is damaged, or is not an xlsx workbook ({error}). Save it again as "
            "xlsx or CSV."
        ) from None


def _grid(sheet: Any, where: str) -> list[list[Any]]:
    # iter_rows would make a cell for every place up to a stray format in the last row.
    cells = {place: _shown(c) for place, c in sheet._cells.items() if is_filled(c.value)}
    height, width = (max((place[axis] for place in cells), default=0) for axis in (0, 1))
    if height * width > MOST_CELLS:
        raise TomlensError(
            f"{where} reaches to row {height} and column {width}, over the limit of "
            f"{MOST_CELLS:,} cells. Delete what lies outside the table."
        )
    grid: list[list[Any]] = [[""] * width for _ in range(height)]
    for (row, column), value in cells.items():
        grid[row - 1][column - 1] = value
    # A cell merged downwards, such as a scenario's name, holds for each of its rows.
    for merged in sheet.merged_cells.ranges:
        if corner := cells.get((merged.min_row, merged.min_col)):
            for below in grid[merged.min_row : merged.max_row]:
                below[merged.min_col - 1] = corner
    return grid


def _shown(cell: Any) -> str | Altered:
    from openpyxl.utils.escape import unescape

    value, pattern = cell.value, cell.number_format
    if cell.data_type == "e":
        return Altered(value, f"it holds the error {value}")
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, date | time | timedelta):
        text = str(value).removesuffix(" 00:00:00")
        return Altered(text, f"it is the date or time {text}")
    if digits := re.fullmatch(r"0+(?:\.(0+))?", pattern):
        return f"{value:0{len(pattern)}.{len(digits[1] or '')}f}"
    text = f"{value:.15g}"
    is_plain = pattern in ("General", "@")
    return text if is_plain else Altered(text, f"it is the number {text}, shown as {pattern!r}")


def write_workbook(rows: Sequence[Sequence[str]]) -> bytes:
    """Every cell is typed as text, so that none runs as a formula or turns into a date."""
    import openpyxl

    book = openpyxl.Workbook()
    sheet = book.worksheets[0]
    for row, texts in enumerate(rows, start=1):
        for column, text in enumerate(texts, start=1):
            # The format's own escape, for characters that XML cannot hold.
            text = re.sub(r"[\0-\x08\x0b-\x1f]|_(?=x\w{4}_)", lambda c: f"_x{ord(c[0]):04X}_", text)
            if len(text) > MOST_CHARACTERS:
                raise TomlensError(
                    f"Item {row - 2}, column {rows[0][column - 1]!r}: {len(text):,} characters do "
                    "not fit in a cell of a workbook. Write .csv or .jsonl."
                )
            cell = sheet.cell(row, column, text or None)
            cell.data_type, cell.number_format = "s", "@"
    content = io.BytesIO()
    book.save(content)
    return content.getvalue()
