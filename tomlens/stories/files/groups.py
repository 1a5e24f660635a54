"""Each row's scenario. A wrong guess here would let one story into both training and test."""

import re
from collections.abc import Collection, Sequence

from tomlens.errors import TomlensError
from tomlens.stories.files.layouts import GROUP_NAMES, Fields
from tomlens.stories.files.rows import Row
from tomlens.stories.files.sources import columns_of
from tomlens.stories.items import merge_spellings, places_of

# In a column of groups, this marks a row that is meant to have none.
NO_GROUP = "(none)"
# What people and spreadsheets put in a cell that has no value. It would make one group of them all.
NO_VALUE = re.compile(r"#?[Nn]/[Aa]|NaN|#[A-Z/0]+[!?]")


def read_groups(rows: Sequence[Row], fields: Fields, used: Collection[str]) -> list[str | None]:
    """From the column `group`, or else from an unused one such as `item` or `scenario`."""
    names = columns_of(rows)
    columns = fields.find("group", names)
    if not columns and not fields.is_mapped("group"):
        columns = [name for name in GROUP_NAMES if name in names and name not in used]
    read = {column: _groups(rows, column) for column in columns}
    # A column that numbers the rows groups nothing, so it gives way to one that does.
    grouping = {c: groups for c, groups in read.items() if len(set(groups)) < len(rows)} or read
    grouping = {c: groups for c, groups in grouping.items() if any(groups)}
    if len({tuple(map(tuple, places_of(groups).values())) for groups in grouping.values()}) > 1:
        raise TomlensError(
            f"The columns {list(grouping)} group the rows in different ways. Name the one that "
            f"holds the scenario, as in columns={{'group': {next(iter(grouping))!r}}}."
        )
    return next(iter(grouping.values()), [None] * len(rows))


def _groups(rows: Sequence[Row], column: str) -> list[str | None]:
    texts = [row.text(column) for row in rows]
    for row, text in zip(rows, texts if any(texts) else (), strict=False):
        if not text or NO_VALUE.fullmatch(text):
            raise row.fault(
                column,
                f"it is {text or 'empty'}, though other rows name their scenario there. Fill it in "
                f"for every row, with {NO_GROUP} where a row has none; or give "
                "columns={'group': None}.",
            )
    merged = merge_spellings(texts, f"The column {column!r}")
    return [None if text in ("", NO_GROUP) else text for text in merged]
