"""Turning a grid of cells into rows: finding the header, even under a title, and naming cells.

A grid is the raw cells of a CSV file or of a workbook's sheet. The header is the first row that has
the columns which the caller needs: `find_missing` takes a row's names, and returns the needed ones
that it lacks. `where` is the file's name in error messages.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from tomlens.errors import TomlensError, counted, warn
from tomlens.stories.files.rows import FindMissing, Row
from tomlens.stories.items import column_name

# How many rows, from the top, are searched for the header.
HEADER_ROWS = 50
# The most column names that an error message lists.
_MAX_LISTED = 500


class MissingColumnsError(TomlensError):
    """The error for a table that lacks columns which a reader needs.

    Attributes:
        missing: The names of the columns that it lacks.
        n_found: How many of the needed columns it has.
    """

    def __init__(self, message: str, missing: list[str], n_found: int) -> None:
        super().__init__(message)
        self.missing, self.n_found = missing, n_found


def names_of(cells: Iterable[Any]) -> list[str]:
    """Return cells as normalised column names. A cell that is not text gives ""."""
    return [column_name(cell) if isinstance(cell, str) else "" for cell in cells]


def choose_header(
    candidates: Sequence[Sequence[Any]], find_missing: FindMissing, where: str
) -> int:
    """Return the index of the first candidate row that has all the needed columns.

    If none has, raise an error about the one that comes closest.
    """
    named = [[name for name in names_of(cells) if name] for cells in candidates]
    if not any(named):
        raise TomlensError(f"{where} is empty. Give it a header and at least one row.")
    best = min(range(len(named)), key=lambda n: len(find_missing(named[n])))
    if missing := find_missing(named[best]):
        # If no row has any needed column, show the fullest of the first rows.
        if not (n_found := len(find_missing([])) - len(missing)):
            best = max(range(min(len(named), 8)), key=lambda n: len(named[n]))
        found = ", ".join(repr(name[:80]) for name in named[best][:_MAX_LISTED])
        found += ", and more" if len(named[best]) > _MAX_LISTED else ""
        message = (
            f"{where} has no column {' or '.join(map(repr, missing))}. The nearest to a header is: "
            f"{found}. Rename the columns, map them with columns=, or give header= if it has none."
        )
        raise MissingColumnsError(message, missing, n_found)
    return best


def name_rows(
    header: Sequence[Any], body: Sequence[tuple[str, Sequence[Any]]], where: str
) -> list[Row]:
    """Make a `Row` of each (position, cells) of `body`, except empty rows and repeated headers."""
    names = names_of(header)
    if twice := [name for name, count in Counter(names).items() if name and count > 1]:
        raise TomlensError(f"{where} has two columns named {twice[0]!r}. Rename one.")
    first = next(index for index, name in enumerate(names) if name)
    body = [
        (place, cells)
        for place, cells in body
        if any(map(is_filled, cells))
        and not (names_of(cells[first : first + 1]) == [names[first]] and names_of(cells) == names)
    ]
    usual = max([len(names), *(n for n, _ in Counter(len(c) for _, c in body).most_common(1))])
    for place, cells in body:
        if len(cells) > usual or any(map(is_filled, cells[len(names) :])):
            raise TomlensError(
                f"{where}, {place}: it has {len(cells)} cells, and the header {len(names)}, so "
                f"column {len(names) + 1} has no name. Put quotes around text that holds the "
                "separator."
            )
    for index, name in enumerate(names):
        if not name and any(is_filled(cells[index]) for _, cells in body if index < len(cells)):
            names[index] = f"column_{index + 1}"
    needed = max(index for index, name in enumerate(names) if name) + 1
    if short := [place for place, cells in body if len(cells) < needed]:
        warn(
            f"{where}: {counted(len(short), 'row')}, from {short[0]}, end before the column "
            f"{names[needed - 1]!r}. The missing cells count as empty; check that none is cut off."
        )
    kept = [(index, name) for index, name in enumerate(names) if name]
    return [
        Row(where, place, {name: cells[n] if n < len(cells) else "" for n, name in kept})
        for place, cells in body
    ]


def is_filled(cell: Any) -> bool:
    """Whether a cell holds anything but white space."""
    return bool(cell.strip()) if isinstance(cell, str) else cell is not None
