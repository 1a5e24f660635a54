"""Reading CSV and TSV. The separator is whichever one gives a header with the needed columns.

`sources.py` calls `read_delimited` for any text file that is not JSON. The needed columns depend on
what is being read, so the caller passes `find_missing`, which takes a header's names and returns
the needed ones that it lacks.
"""

import csv
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import product
from typing import Any, NamedTuple

from tomlens.errors import TomlensError
from tomlens.stories.files.grids import HEADER_ROWS, choose_header, name_rows
from tomlens.stories.files.rows import FindMissing, Row

SEPARATORS = ",;\t|"
# Text that a spreadsheet would run as a formula, after any apostrophes that protect it.
_FORMULA = re.compile(r"'*\s*[=+\-@]")
# The rows of a file, each as its position for error messages ("row 3") and its cells.
Body = list[tuple[str, list[str]]]


class Dialect(NamedTuple):
    """How the cells of a delimited file are written.

    Attributes:
        quoted: Whether quotation marks may enclose a cell. If not, they are always text.
        keeps_spaces: Whether spaces after a separator belong to the cell, or are only for neatness.
        separator: The character between cells.
    """

    quoted: bool
    keeps_spaces: bool
    separator: str = ","

    def reader(self, lines: Sequence[str], strict: bool = False) -> Any:
        """Return a `csv.reader` of these lines."""
        skips = not self.keeps_spaces
        return csv.reader(lines, delimiter=self.separator, skipinitialspace=skips, strict=strict)


def guard(text: str) -> str:
    """Put an apostrophe before text that a spreadsheet would otherwise run as a formula."""
    return f"'{text}" if _FORMULA.match(text) else text


def _unguard(text: str) -> str:
    """Remove the apostrophe that `guard` added."""
    return text[1:] if text[:1] == "'" and _FORMULA.match(text) else text


def read_delimited(
    text: str, find_missing: FindMissing, where: str, header: Sequence[str] | None, dialect: Dialect
) -> list[Row]:
    """Find the header and the separator of a delimited text, and return the rows below it.

    `header` gives the names of the columns if the text has none. `where` names the file in errors.
    """
    lines = [f"{line}\n" for line in text.removesuffix("\n").split("\n")]

    def cells(start: int, separator: str) -> list[str]:
        if not dialect.quoted:
            return lines[start][:-1].split(separator)
        return next(dialect._replace(separator=separator).reader(lines[start : start + 20]), [])

    with _allow_long_cells():
        places = list(product(range(min(HEADER_ROWS, len(lines))), SEPARATORS))
        if header is None:
            start, separator = places[
                choose_header([cells(*p) for p in places], find_missing, where)
            ]
        else:
            choose_header([header], find_missing, where)
            fitting = (s for n, s in places if len(cells(n, s)) == len(header))
            start, separator = 0, next(fitting, SEPARATORS[0])
        body = _parse_body(lines[start:], start, dialect._replace(separator=separator), where)
    names = header or [_unguard(name) for name in body.pop(0)[1]]
    return name_rows(names, body, where)


def _parse_body(lines: list[str], above: int, dialect: Dialect, where: str) -> Body:
    """Split lines into cells, with each row's position. `above` lines precede these in the file."""
    separator = dialect.separator

    def plain() -> Body:
        return [(f"row {above + n}", t[:-1].split(separator)) for n, t in enumerate(lines, 1)]

    def shape(body: Body) -> list[int]:
        return [len(cells) for _, cells in body if len(cells) > 1]

    if not dialect.quoted:
        return plain()
    # Tab-separated text often has no quoting, so that a cell may begin with a quotation mark.
    unquoted = plain() if separator == "\t" else []
    is_table = len({len(cells) for _, cells in unquoted if "".join(cells).strip()}) == 1
    try:
        body = _parse_quoted(lines, above, dialect, where)
    except TomlensError as error:
        try:
            # Try again without any spaces between a closing quote and the separator.
            padded = re.compile(rf'(?<=") +(?={re.escape(separator)}|$)')
            body = _parse_quoted([padded.sub("", line) for line in lines], above, dialect, where)
        except TomlensError:
            if not is_table:
                raise error from None
            return unquoted
    return unquoted if is_table and shape(body) != shape(unquoted) else body


def _parse_quoted(lines: list[str], above: int, dialect: Dialect, where: str) -> Body:
    """Split lines into cells by CSV's rules of quoting, and raise at a quote that never closes."""
    reader = dialect.reader(lines, strict=True)
    body: Body = []
    line = above + 1
    try:
        for row, cells in enumerate(reader, start=above + 1):
            place = f"row {row}" if row == line else f"row {row} (line {line})"
            body.append((place, list(map(_unguard, cells))))
            line = above + reader.line_num + 1
    except csv.Error:
        column = _unclosed_column(lines[line - above - 1], dialect.separator)
        raise TomlensError(
            f"{where}, row {above + len(body) + 1} (line {line}), column {column}: a quotation "
            "mark opens a cell and does not close it. Put the whole cell in quotes and double "
            "those inside it, or give quoted=False."
        ) from None
    return body


def _unclosed_column(line: str, separator: str) -> int:
    """Return the number of the column in which a line opens a quote and does not close it."""
    cell = re.compile(rf' *(?:"(?:[^"]|"")*+" *|(?![" ])[^{separator}]*+)[{separator}]')
    column, start = 1, 0
    while found := cell.match(line, start):
        column, start = column + 1, found.end()
    return column


@contextmanager
def _allow_long_cells() -> Iterator[None]:
    """Lift the csv module's limit on a cell's length, and restore it, since it is global."""
    before = csv.field_size_limit(2**31 - 1)
    try:
        yield
    finally:
        csv.field_size_limit(before)
