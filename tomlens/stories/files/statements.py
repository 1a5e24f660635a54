"""`read_statements`: a text and its labels in each row."""

import re
from collections.abc import Collection, Sequence
from typing import Any, Unpack
from unicodedata import normalize

from tomlens.stories.files.groups import read_groups
from tomlens.stories.files.layouts import LABEL, STATEMENTS, Columns, Fields
from tomlens.stories.files.marks import read_prompt, warn_of_words_after_blanks
from tomlens.stories.files.prose import check_all_read, check_one_text
from tomlens.stories.files.rows import EXACT, Row, checked
from tomlens.stories.files.sources import Reading, columns_of, load_rows
from tomlens.stories.items import merge_spellings
from tomlens.stories.statement import Label, Statement, check_statement

_MISSING = re.compile(r"#?n[/.]?a\.?|#[a-z/0]+[!?]|nan|null|missing|[-–—?.]+", re.IGNORECASE)


def read_statements(
    source: Any, columns: Columns | None = None, **options: Unpack[Reading]
) -> list[Statement]:
    """Statements to probe: `text`, labels, and perhaps `group` and `split`. See `read_pairs`.

    The labels are the columns `label`, `oracle`, `protagonist`, `joint` and `label_<name>`, or
    those of `columns={"labels": [...]}`. With `columns={"text": ["story", "claim"]}`, several
    columns make up the text.
    """
    fields = Fields([STATEMENTS], columns)

    def label_columns(names: Collection[str]) -> list[str]:
        usual = [name for name in names if LABEL.fullmatch(name)]
        return fields.find("labels", names) or usual

    def lacking(names: Collection[str]) -> list[str]:
        return fields.lacking(names) + ["label"] * (not label_columns(names))

    rows = load_rows(source, lacking, options)
    names = columns_of(rows)
    found, labelled = fields.resolve(names)[1], label_columns(names)
    check_one_text(rows, fields, "text")
    used = {*(name for of_field in found.values() for name in of_field), *labelled, EXACT}
    check_all_read(rows, fields, "text", found["text"], used)
    if labelled == ["labels"]:
        labels = [row.nested("labels", dict) for row in rows]
    else:
        by_name = {name.removeprefix("label_"): _labels(rows, name) for name in labelled}
        labels = [
            dict(zip(by_name, row, strict=True)) for row in zip(*by_name.values(), strict=True)
        ]

    statements, split = [], next(iter(found["split"]), None)
    for row, of_row, group in zip(rows, labels, read_groups(rows, fields, used), strict=True):
        marked = read_prompt(row, *found["text"], has_spans=False)
        meta = row.meta(used) | ({"after_blank": marked.rest} if marked.rest else {})
        made = Statement(
            marked.text, of_row, group, meta=meta or None, split=row.text(split).lower() or None
        )
        statements.append(checked(made, check_statement, row.place))
    warn_of_words_after_blanks(statements)
    return statements


def _labels(rows: Sequence[Row], column: str) -> list[Label]:
    """A column's classes: all numbers or all words, with none that stands for a missing value."""
    texts = [row.text(column, needed=True) for row in rows]
    labels = list(map(_label, texts))
    numbers = {label for label in labels if isinstance(label, int)}
    labels = [
        int(t) if t.isdecimal() and int(t) in numbers else x
        for t, x in zip(texts, labels, strict=True)
    ]
    is_yes_or_no = {text.lower() for text in texts} == {"yes", "no", "none"}
    is_number = [isinstance(label, int) for label in labels]
    are_numbers = 2 * sum(is_number) >= len(rows)
    others = "numbers" if are_numbers else "words"
    for row, text, one in zip(rows, texts, is_number, strict=True):
        # A code such as 007 is at home among both.
        if (
            (one != are_numbers and not text.isdigit())
            or _MISSING.fullmatch(text)
            or (is_yes_or_no and text.lower() == "none")
        ):
            raise row.fault(
                column,
                f"{text!r} would be a class of its own among labels that are {others}. Give the "
                "row a label like the others, or remove it.",
            )
    return merge_spellings(labels, f"The column {column!r}")


def _label(text: str) -> Label:
    if text.lower() in ("true", "false"):
        return int(text.lower() == "true")
    whole = re.fullmatch(
        r"(0|-?[1-9][0-9]{0,17})(?:[.,]0{1,2})?(?:E\+00)?", normalize("NFKC", text)
    )
    return int(whole[1]) if whole else text
