"""Reading statements for probing from a table that has a text and its labels in each row.

The usual labels are `oracle` (whether the text's claim is true), `protagonist` (whether the
character believes it) and `joint` (both in one number). The column `group` names a row's scenario,
and `split` says whether it is for fitting, selecting or testing probes. A text is cut at its blank
(`___` or `[MASK]`) if it has one. Unused columns go into the statement's `meta`.
"""

import re
from collections.abc import Collection, Sequence
from typing import Any, Unpack
from unicodedata import normalize

from tomlens.stories.files.groups import read_groups
from tomlens.stories.files.layouts import LABEL, STATEMENTS, Columns, Fields
from tomlens.stories.files.marks import after_blank, warn_after_blank
from tomlens.stories.files.prose import check_all_read, check_one_text, warn_unread_turns
from tomlens.stories.files.rows import EXACT, Row, checked, columns_of
from tomlens.stories.files.slots import fill_slots
from tomlens.stories.files.sources import ReadOptions
from tomlens.stories.files.spans import json_spans, read_with_spans, take_json_column, word_columns
from tomlens.stories.files.turns import load_prompts
from tomlens.stories.items import merge_spellings
from tomlens.stories.statement import Label, Statement, check_statement

_MISSING = re.compile(r"#?n[/.]?a\.?|#[a-z/0]+[!?]|nan|null|missing|[-–—?.]+", re.IGNORECASE)
_WHOLE_NUMBER = re.compile(r"(0|-?[1-9][0-9]{0,17})(?:[.,]0{1,2})?(?:E\+00)?")


def read_statements(
    source: Any, columns: Columns | None = None, **options: Unpack[ReadOptions]
) -> list[Statement]:
    """Read labelled statements from a file, a pandas frame or a data set.

    A row has `text`, labels, and perhaps `group` and `split`. The labels are the columns `label`,
    `oracle`, `protagonist`, `joint` and `label_<name>`. The text may be a conversation, and have
    slots and spans, as for `read_pairs`.

    Args:
        source: A path, frame, data set or list of dicts, as for `read_pairs`.
        columns: Your column for a field. `{"labels": [...]}` names other columns of labels, and
            `{"text": ["story", "claim"]}` joins several columns into the text.
        **options: How to read the file, as for `read_pairs`.

    Returns:
        The statements, in the order of the rows.

    Examples:
        >>> rows = [{"text": "The key is in the bag.", "oracle": 1, "protagonist": 0}]
        >>> tomlens.read_statements(rows)[0].labels
        {'oracle': 1, 'protagonist': 0}
    """
    fields = Fields([STATEMENTS], columns)

    def label_columns(names: Collection[str]) -> list[str]:
        usual = [name for name in names if LABEL.fullmatch(name)]
        return fields.find("labels", names) or usual

    def find_missing(names: Collection[str]) -> list[str]:
        return fields.find_missing(names) + ([] if label_columns(names) else ["label"])

    rows = load_prompts(source, fields, find_missing, options)
    names = columns_of(rows)
    found, labelled = fields.resolve(names)[1], label_columns(names)
    as_json = take_json_column(rows, fields)
    found["spans"] = [as_json] if as_json else []
    slots = fill_slots(rows, found["text"], labelled, options.get("slots"))
    check_one_text(rows, fields, "text")
    used = {*(name for of_field in found.values() for name in of_field), *labelled, EXACT}
    check_all_read(rows, fields, "text", found["text"], used | slots)
    warn_unread_turns(rows, used | slots)
    words = {} if as_json else word_columns(rows, fields, found["text"])
    if labelled == ["labels"]:
        labels = [row.nested("labels", dict) for row in rows]
    else:
        by_name = {name.removeprefix("label_"): _labels(rows, name) for name in labelled}
        labels = [{name: column[n] for name, column in by_name.items()} for n in range(len(rows))]

    statements, split_column = [], next(iter(found["split"]), None)
    for row, of_row, group in zip(rows, labels, read_groups(rows, fields, used), strict=True):
        marked = read_with_spans(row, found["text"], words)
        meta, split = row.meta(used) | after_blank(marked), row.text(split_column).lower()
        spans = json_spans(row, as_json) or marked.spans or None
        made = Statement(
            marked.text, of_row, group, meta=meta or None, split=split or None, spans=spans
        )
        statements.append(checked(made, check_statement, row.place))
    warn_after_blank(statements)
    return statements


def _labels(rows: Sequence[Row], column: str) -> list[Label]:
    """Return a column's labels. They must be all numbers or all words, with none missing."""
    texts = [row.text(column, needed=True) for row in rows]
    labels = list(map(_label, texts))
    numbers = {label for label in labels if isinstance(label, int)}
    labels = [
        int(t) if t.isdecimal() and int(t) in numbers else x
        for t, x in zip(texts, labels, strict=True)
    ]
    # Beside "yes" and "no" alone, "none" is more likely a missing label than a third class.
    is_yes_or_no = {text.lower() for text in texts} == {"yes", "no", "none"}
    is_number = [isinstance(label, int) for label in labels]
    are_numbers = 2 * sum(is_number) >= len(rows)
    others = "numbers" if are_numbers else "words"
    for row, text, one in zip(rows, texts, is_number, strict=True):
        is_odd = one != are_numbers and not text.isdigit()  # a code such as 007 fits either kind
        if is_odd or _MISSING.fullmatch(text) or (is_yes_or_no and text.lower() == "none"):
            raise row.error(
                column,
                f"{text!r} would be a class of its own among labels that are {others}. Give the "
                "row a label like the others, or remove it.",
            )
    return merge_spellings(labels, f"The column {column!r}")


def _label(text: str) -> Label:
    """Return a cell as a whole number if it is one, or is true or false. Else return its text."""
    if text.lower() in ("true", "false"):
        return int(text.lower() == "true")
    whole = _WHOLE_NUMBER.fullmatch(normalize("NFKC", text))
    return int(whole[1]) if whole else text
