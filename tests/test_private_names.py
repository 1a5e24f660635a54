"""Each private name of another library that tomlens uses still exists, and does what it did."""

import io
import zipfile
from datetime import datetime, timedelta

import openpyxl

from tomlens import private_names


def test_openpyxl_parses_a_sheet_with_dates_durations_and_formulas():
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.active.append([datetime(2020, 1, 2), timedelta(hours=30), "=1+1"])
    book.save(file)
    with zipfile.ZipFile(file).open("xl/worksheets/sheet1.xml") as source:
        parser = private_names.openpyxl_sheet_parser(source, [], openpyxl.load_workbook(file))
        [(_, cells)] = parser.parse()
    assert [cell["value"] for cell in cells] == [datetime(2020, 1, 2), timedelta(hours=30), None]
    assert [cell["is_formula"] for cell in cells] == [False, False, True]


def test_openpyxl_gives_built_in_and_custom_number_formats():
    book = openpyxl.Workbook()
    cells = [book.active.cell(1, column) for column in (1, 2, 3)]
    cells[1].number_format, cells[2].number_format = "0.00", "000"
    styles = [cell.style_id for cell in cells]
    formats = private_names.openpyxl_number_formats(book)
    assert [formats[style] for style in styles] == ["General", "0.00", "000"]
