"""Finding the column that names each row's group, for the readers of users' tables.

A group is a scenario: the rows that are versions of one story. Splits keep a group on one side. A
wrong guess would let one story into both training and test, so any doubt raises an error.
"""

import re
from collections.abc import Collection, Sequence

from tomlens.errors import TomlensError
from tomlens.stories.files.layouts import GROUP_NAMES, Fields
from tomlens.stories.files.rows import NONE_MARK, Row, columns_of
from tomlens.stories.items import indices_of, merge_spellings

# Placeholders for a missing value. Read as a name, one would put unrelated rows into one group.
NO_VALUE = re.compile(r"#?[Nn]/[Aa]|NaN|#[A-Z/0]+[!?]")


def read_groups(rows: Sequence[Row], fields: Fields, used: Collection[str]) -> list[str | None]:
    """Return each row's group, from the column `group` or else an unused one such as `item`.

    `fields` knows the user's own names for columns. `used` are the columns that already hold
    something else.
    """
    names = columns_of(rows)
    columns = fields.find("group", names)
    if not columns and not fields.is_mapped("group"):
        columns = [name for name in GROUP_NAMES if name in names and name not in used]
    read = {column: _groups_in(rows, column) for column in columns}
    # Prefer a column in which values repeat to one that merely numbers the rows.
    grouping = {c: groups for c, groups in read.items() if len(set(groups)) < len(rows)} or read
    grouping = {c: groups for c, groups in grouping.items() if any(groups)}
    if len({tuple(map(tuple, indices_of(groups).values())) for groups in grouping.values()}) > 1:
        raise TomlensError(
            f"The columns {list(grouping)} group the rows in different ways. Name the one that "
            f"holds the scenario, as in columns={{'group': {next(iter(grouping))!r}}}."
        )
    return next(iter(grouping.values()), [None] * len(rows))


def _groups_in(rows: Sequence[Row], column: str) -> list[str | None]:
    """Return the groups that one column names, and raise if only some of its cells are filled."""
    texts = [row.text(column) for row in rows]
    for row, text in zip(rows, texts if any(texts) else (), strict=False):
        if not text or NO_VALUE.fullmatch(text):
            raise row.error(
                column,
                f"it is {text or 'empty'}, though other rows name their scenario there. Fill it in "
                f"for every row, with {NONE_MARK} where a row has none; or give "
                "columns={'group': None}.",
            )
    merged = merge_spellings(texts, f"The column {column!r}")
    return [None if text in ("", NONE_MARK) else text for text in merged]
