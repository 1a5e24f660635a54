"""Every use of another library's private names, each wrapped in a small function.

A library may drop such a name in any release. Each has a test in tests/test_private_names.py that
fails when it goes. Libraries are imported inside the functions, so any layer can import this one.
"""

from typing import IO, Any


def openpyxl_sheet_parser(source: IO[bytes], shared_strings: list[str], workbook: Any) -> Any:
    """Return openpyxl's streaming parser for the XML of one sheet of `workbook`.

    Its cells hold the stored values of formulas, and have an extra key, "is_formula". The public
    readers give either the formula or its value, and the streaming one omits merged ranges.
    """
    from openpyxl.worksheet._reader import FORMULA_TAG, WorkSheetParser

    class Parser(WorkSheetParser):
        def parse_cell(self, element: Any) -> dict[str, Any]:
            is_formula = element.find(FORMULA_TAG) is not None
            return super().parse_cell(element) | {"is_formula": is_formula}

    return Parser(
        source,
        shared_strings,
        data_only=True,
        epoch=workbook.epoch,
        date_formats=workbook._date_formats,
        timedelta_formats=workbook._timedelta_formats,
    )


def openpyxl_number_formats(workbook: Any) -> list[str]:
    """Return the number format, such as "0.00", of each cell style of `workbook`, by style id."""
    from openpyxl.styles.numbers import BUILTIN_FORMATS, BUILTIN_FORMATS_MAX_SIZE

    custom = dict(enumerate(workbook._number_formats, BUILTIN_FORMATS_MAX_SIZE))
    formats = BUILTIN_FORMATS | custom
    return [formats.get(style.numFmtId, "General") for style in workbook._cell_styles]
