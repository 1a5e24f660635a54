"""The cells of an xlsx file's sheets, at a cost that follows what they hold.

openpyxl's `load_workbook` makes an object for every cell of a merged range, and cannot give both a
formula and its value. So this module drives its readers one by one, and alone knows their names.
"""

import re
from dataclasses import dataclass, field
from datetime import date, time, timedelta
from pathlib import Path
from typing import Any

from openpyxl.reader.excel import ExcelReader
from openpyxl.styles.numbers import BUILTIN_FORMATS, BUILTIN_FORMATS_MAX_SIZE
from openpyxl.styles.stylesheet import apply_stylesheet
from openpyxl.utils import column_index_from_string, get_column_letter, range_boundaries
from openpyxl.utils.escape import unescape
from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

from tomlens.errors import TomlensError
from tomlens.stories.files.content import MOST_CELLS, check_size
from tomlens.stories.files.grids import is_filled
from tomlens.stories.files.rows import Altered

# The place of a cell that holds something, as opposed to one that only has a format.
_FILLED = re.compile(rb'c r="([A-Z]+)\d+"[^>/]*+><[^/]')
_LAST_FILLED = re.compile(rb'.*c r="[A-Z]+(\d+)"[^>/]*+><[^/]', re.DOTALL)


@dataclass
class Sheet:
    grid: list[list[Any]] = field(default_factory=list)
    has_hidden_rows: bool = False
    # Cells such as "B2" whose formula no spreadsheet program has computed.
    uncomputed: list[str] = field(default_factory=list)


class Workbook:
    def __init__(self, file: Any, path: Path) -> None:
        reader = ExcelReader(file, read_only=True, data_only=True, keep_links=False)
        self._reader: Any = reader
        check_size(sum(member.file_size for member in reader.archive.infolist()), path)
        reader.read_manifest()
        reader.read_workbook()
        apply_stylesheet(reader.archive, reader.wb)
        self._parts = {
            sheet.name: part.target
            for sheet, part in reader.parser.find_sheets()
            if "chartsheet" not in part.Type
        }
        # A program that writes formulas but cannot compute them asks for this, and may store 0.
        settings = reader.archive.read(reader.parser.workbook_part_name)
        self._is_stale = bool(re.search(rb'fullCalcOnLoad="(1|true)"', settings))

    @property
    def titles(self) -> list[str]:
        return list(self._parts)

    def check_size(self, title: str, where: str) -> None:
        """Look through a sheet's bytes for its last row and column, far faster than it parses."""
        height = width = 0
        with self._reader.archive.open(self._parts[title]) as source:
            while piece := source.read(2**20):
                if last := _LAST_FILLED.match(piece):
                    letters = (found.decode() for found in set(_FILLED.findall(piece)))
                    width = max(width, *map(column_index_from_string, letters))
                    _check_extent(height := max(height, int(last[1])), width, where)

    def sheet(self, title: str, where: str) -> Sheet:
        reader, book, sheet = self._reader, self._reader.wb, Sheet()
        if not reader.shared_strings:
            reader.read_strings()
        cells, height, width = {}, 0, 0
        with reader.archive.open(self._parts[title]) as source:
            formats = {
                "date_formats": book._date_formats,
                "timedelta_formats": book._timedelta_formats,
            }
            parser = _Parser(source, reader.shared_strings, True, book.epoch, **formats)
            for cell in (cell for _, of_row in parser.parse() for cell in of_row):
                row, column, value = cell["row"], cell["column"], cell["value"]
                has_none = value is None and cell["data_type"] != "str"
                if cell["is_formula"] and (has_none or (self._is_stale and value == 0)):
                    sheet.uncomputed.append(f"{get_column_letter(column)}{row}")
                elif is_filled(value):
                    cells[row, column] = _shown(value, cell["data_type"], self._pattern(cell))
                    height, width = max(height, row), max(width, column)
                    _check_extent(height, width, where)
        sheet.grid = [[""] * width for _ in range(height)]
        for (row, column), value in cells.items():
            sheet.grid[row - 1][column - 1] = value
        # A cell merged downwards, such as a scenario's name, holds for each of its rows.
        for merged in parser.merged_cells.mergeCell if parser.merged_cells else ():
            left, top, _, bottom = range_boundaries(merged.ref)
            if left and (corner := cells.get((top or 1, left))):
                for below in sheet.grid[top or 1 : bottom]:
                    below[left - 1] = corner
        hidden = (row.get("hidden") in ("1", "true") for row in parser.row_dimensions.values())
        sheet.has_hidden_rows = any(hidden)
        return sheet

    def _pattern(self, cell: dict[str, Any]) -> str:
        """A cell's number format, such as "0.00"."""
        book = self._reader.wb
        number = book._cell_styles[cell["style_id"]].numFmtId
        if number < BUILTIN_FORMATS_MAX_SIZE:
            return BUILTIN_FORMATS.get(number, "General")
        return book._number_formats[number - BUILTIN_FORMATS_MAX_SIZE]


class _Parser(WorkSheetParser):
    def parse_cell(self, element: Any) -> dict[str, Any]:
        return super().parse_cell(element) | {"is_formula": element.find(FORMULA_TAG) is not None}


def _check_extent(height: int, width: int, where: str) -> None:
    if height * width > MOST_CELLS:
        raise TomlensError(
            f"{where} reaches to row {height} and column {width}, over the limit of "
            f"{MOST_CELLS:,} cells. Delete what lies outside the table."
        )


def _shown(value: Any, data_type: str, pattern: str) -> str | Altered:
    """A cell as the spreadsheet shows it."""
    if data_type == "e":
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
