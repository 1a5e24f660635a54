"""Tables of cells: finding the header under any title, and naming the cells of each row."""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

from tomlens.errors import TomlensError, counted, warn
from tomlens.stories.files.rows import Lacking, Row
from tomlens.stories.items import column_name

# A header is looked for in so many rows.
HEAD = 50
_MOST_LISTED = 500


class MissingColumns(TomlensError):
    def __init__(self, found: int, message: str) -> None:
        super().__init__(message)
        self.found = found


def names_of(cells: Iterable[Any]) -> list[str]:
    return [column_name(cell) if isinstance(cell, str) else "" for cell in cells]


def choose_header(candidates: Sequence[Sequence[Any]], lacking: Lacking, where: str) -> int:
    """The first that has all columns; else an error about the one that comes closest."""
    named = [[name for name in names_of(cells) if name] for cells in candidates]
    if not any(named):
        raise TomlensError(f"{where} is empty. Give it a header and at least one row.")
    best = min(range(len(named)), key=lambda n: len(lacking(named[n])))
    if missing := lacking(named[best]):
        if len(missing) == len(lacking([])):
            best = max(range(min(len(named), 8)), key=lambda n: len(named[n]))
        found = ", ".join(repr(name[:80]) for name in named[best][:_MOST_LISTED])
        found += ", and more" * (len(named[best]) > _MOST_LISTED)
        raise MissingColumns(
            len(lacking([])) - len(missing),
            f"{where} has no column {' or '.join(map(repr, missing))}. The nearest to a header is: "
            f"{found}. Rename the columns, map them with columns=, or give header= if it has none.",
        )
    return best


def name_rows(
    header: Sequence[Any], body: Sequence[tuple[str, Sequence[Any]]], where: str
) -> list[Row]:
    """Empty rows, and the header where it comes again, hold no item."""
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
        Row(f"{where}, {place}", {name: cells[n] if n < len(cells) else "" for n, name in kept})
        for place, cells in body
    ]


def is_filled(cell: Any) -> bool:
    return bool(cell.strip()) if isinstance(cell, str) else cell is not None
