"""Excel workbooks: finding the table among their sheets, and writing one."""

import io
import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tomlens.errors import TomlensError, warn
from tomlens.stories.files.grids import HEAD, choose_header, name_rows
from tomlens.stories.files.rows import Lacking, Row

if TYPE_CHECKING:
    from tomlens.stories.files.sheets import Sheet

# Excel's own.
MOST_CHARACTERS = 32_767


def read_workbook(
    path: Path, lacking: Lacking, header: Sequence[str] | None, sheet: str | None
) -> list[Row]:
    sheets = _open(path, sheet)
    tables, errors = {}, []
    for title, (where, found) in sheets.items():
        grid = found.grid
        try:
            start = choose_header([header] if header else grid[:HEAD], lacking, where)
        except TomlensError as error:
            errors.append((not (grid or found.uncomputed), error, title))
            continue
        body = [(f"row {number}", cells) for number, cells in enumerate(grid, start=1)]
        tables[title] = (header, body, where) if header else (grid[start], body[start + 1 :], where)
    if not tables:
        _, nearest, title = min(errors, key=lambda error: error[0])
        _check_computed(*sheets[title])
        raise nearest
    filled = [t for t, (_, body, _) in tables.items() if body or sheets[t][1].uncomputed]
    title, *others = filled or list(tables)[:1]
    if others:
        listed = ", ".join(map(repr, filled))
        raise TomlensError(f"{str(path)!r} has such tables on {listed}. Choose one with sheet=.")
    _check_computed(*sheets[title])
    rows = name_rows(*tables[title])
    if sheets[title][1].has_hidden_rows:
        warn(f"{str(path)!r} has hidden or filtered rows. They are read too: delete any to omit.")
    return rows


def _check_computed(where: str, sheet: "Sheet") -> None:
    if sheet.uncomputed:
        raise TomlensError(
            f"{where}, cell {sheet.uncomputed[0]}: its formula has no stored value. Open the "
            "workbook in Excel or LibreOffice and save it, or write values in place of formulas."
        )


def _open(path: Path, wanted: str | None) -> dict[str, tuple[str, "Sheet"]]:
    """The wanted sheet or all of them, by title, each with its name in an error."""
    from tomlens.stories.files.sheets import Workbook

    try:
        with path.open("rb") as file, warnings.catch_warnings():
            warnings.simplefilter("ignore")  # of styles and validation that it would not save
            book = Workbook(file, path)
            if wanted not in (*book.titles, None):
                listed = ", ".join(map(repr, book.titles))
                raise TomlensError(
                    f"{str(path)!r} has no sheet {wanted!r}. Its sheets are: {listed}."
                )
            places = {
                title: repr(str(path)) + f", sheet {title!r}" * (len(book.titles) > 1)
                for title in (book.titles if wanted is None else [wanted])
            }
            for title, where in places.items():
                book.check_size(title, where)
            return {title: (where, book.sheet(title, where)) for title, where in places.items()}
    except TomlensError:
        raise
    except Exception as error:  # a damaged archive can fail in any of the parsers behind it
        raise TomlensError(
            f"{str(path)!r} is damaged, or is not an xlsx workbook ({error}). Save it again as "
            "xlsx or CSV."
        ) from None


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
