"""Reading the cells of an xlsx file, in time and memory that grow only with its filled cells.

openpyxl's `load_workbook` makes an object for every cell of a merged range, and cannot give both a
formula and its value. So this module calls openpyxl's lower-level readers itself. `workbook.py`
then finds the table among the cells.
"""

import re
from dataclasses import dataclass, field
from datetime import date, time, timedelta
from pathlib import Path
from typing import Any

from openpyxl.reader.excel import ExcelReader
from openpyxl.styles.stylesheet import apply_stylesheet
from openpyxl.utils import column_index_from_string, get_column_letter, range_boundaries
from openpyxl.utils.escape import unescape

from tomlens.errors import TomlensError
from tomlens.private_names import openpyxl_number_formats, openpyxl_sheet_parser
from tomlens.stories.files.content import MAX_CELLS, check_size
from tomlens.stories.files.grids import is_filled
from tomlens.stories.files.rows import AlteredCell

# In a sheet's XML, the address of a cell that has content, and not just a format.
_FILLED = re.compile(rb'c r="([A-Z]+)\d+"[^>/]*+><[^/]')
_LAST_FILLED = re.compile(rb'.*c r="[A-Z]+(\d+)"[^>/]*+><[^/]', re.DOTALL)


@dataclass
class SheetCells:
    """The content of one sheet.

    Attributes:
        where: How an error names the sheet.
        grid: The cells, row by row, as a spreadsheet displays them.
        has_hidden_rows: Whether any row is hidden or filtered out.
        uncomputed: The cells, such as "B2", whose formula no spreadsheet program has computed.
    """

    where: str
    grid: list[list[Any]] = field(default_factory=list)
    has_hidden_rows: bool = False
    uncomputed: list[str] = field(default_factory=list)

    def check_computed(self) -> None:
        """Raise if a formula has no stored value."""
        if self.uncomputed:
            raise TomlensError(
                f"{self.where}, cell {self.uncomputed[0]}: its formula has no stored value. Open "
                "the workbook in Excel or LibreOffice and save it, or write values in place of "
                "formulas."
            )


class Workbook:
    """An open xlsx file, whose sheets are parsed on request."""

    def __init__(self, file: Any, path: Path) -> None:
        reader = ExcelReader(file, read_only=True, data_only=True, keep_links=False)
        self._reader: Any = reader
        check_size(sum(member.file_size for member in reader.archive.infolist()), path)
        reader.read_manifest()
        reader.read_workbook()
        apply_stylesheet(reader.archive, reader.wb)
        self._number_formats = openpyxl_number_formats(reader.wb)
        self._parts = {
            sheet.name: part.target
            for sheet, part in reader.parser.find_sheets()
            if "chartsheet" not in part.Type
        }
        # A program that writes formulas but cannot compute them sets this flag, and may store 0.
        settings = reader.archive.read(reader.parser.workbook_part_name)
        self._is_stale = bool(re.search(rb'fullCalcOnLoad="(1|true)"', settings))

    @property
    def titles(self) -> list[str]:
        """The names of the sheets, without those that only hold a chart."""
        return list(self._parts)

    def check_size(self, title: str, where: str) -> None:
        """Raise if a sheet is too large. It scans the bytes, which is far faster than parsing."""
        height = width = 0
        with self._reader.archive.open(self._parts[title]) as source:
            while piece := source.read(2**20):
                if last := _LAST_FILLED.match(piece):
                    letters = (found.decode() for found in set(_FILLED.findall(piece)))
                    width = max(width, *map(column_index_from_string, letters))
                    _check_extent(height := max(height, int(last[1])), width, where)

    def sheet(self, title: str, where: str) -> SheetCells:
        """Parse one sheet. `where` names it in errors."""
        reader, sheet, formats = self._reader, SheetCells(where), self._number_formats
        if not reader.shared_strings:
            reader.read_strings()
        cells, height, width = {}, 0, 0
        with reader.archive.open(self._parts[title]) as source:
            parser = openpyxl_sheet_parser(source, reader.shared_strings, reader.wb)
            for cell in (cell for _, of_row in parser.parse() for cell in of_row):
                row, column, value = cell["row"], cell["column"], cell["value"]
                has_none = value is None and cell["data_type"] != "str"
                if cell["is_formula"] and (has_none or (self._is_stale and value == 0)):
                    sheet.uncomputed.append(f"{get_column_letter(column)}{row}")
                elif is_filled(value):
                    cells[row, column] = _as_displayed(
                        value, cell["data_type"], formats[cell["style_id"]]
                    )
                    height, width = max(height, row), max(width, column)
                    _check_extent(height, width, where)
        sheet.grid = [[""] * width for _ in range(height)]
        for (row, column), value in cells.items():
            sheet.grid[row - 1][column - 1] = value
        # A cell merged downwards, such as a scenario's name, is copied to each of its rows.
        for merged in parser.merged_cells.mergeCell if parser.merged_cells else ():
            left, top, _, bottom = range_boundaries(merged.ref)
            if left and (corner := cells.get((top or 1, left))):
                for below in sheet.grid[top or 1 : bottom]:
                    below[left - 1] = corner
        hidden = (row.get("hidden") in ("1", "true") for row in parser.row_dimensions.values())
        sheet.has_hidden_rows = any(hidden)
        return sheet


def _check_extent(height: int, width: int, where: str) -> None:
    if height * width > MAX_CELLS:
        raise TomlensError(
            f"{where} reaches to row {height} and column {width}, over the limit of "
            f"{MAX_CELLS:,} cells. Delete what lies outside the table."
        )


def _as_displayed(value: Any, data_type: str, pattern: str) -> str | AlteredCell:
    """Return a cell as a spreadsheet displays it, given its number format `pattern`.

    A date, an error or a specially formatted number may not be what the user typed. It comes back
    as an `AlteredCell`, which raises an error if it is later read as text.
    """
    if data_type == "e":
        return AlteredCell(value, f"it holds the error {value}")
    if isinstance(value, str):
        return unescape(value).replace("\r\n", "\n")
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, date | time | timedelta):
        text = str(value).removesuffix(" 00:00:00")
        return AlteredCell(text, f"it is the date or time {text}")
    if digits := re.fullmatch(r"0+(?:\.(0+))?", pattern):
        return f"{value:0{len(pattern)}.{len(digits[1] or '')}f}"
    text = f"{value:.15g}"
    if not pattern:
        return AlteredCell(text, f"it is the number {text}, in a format that the file lacks")
    is_plain = pattern in ("General", "@")
    return text if is_plain else AlteredCell(text, f"it is the number {text}, shown as {pattern!r}")
