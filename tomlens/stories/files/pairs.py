"""Reading pairs from a table that has a row for each pair, or a row for each condition.

A `Pair` is a clean and a corrupt prompt, with the `answer` to the first and the `foil` that it is
compared with. In the second layout each row has one prompt. Its *condition*, such as "false
belief", says which side of the pair it is, and its *item* says which pair. A `group` names the
scenario that related pairs share. `marks.py` reads the spans and the blank in a prompt.
"""

import re
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, Unpack
from unicodedata import normalize

from tomlens.errors import TomlensError, counted, warn
from tomlens.stories.files import layouts
from tomlens.stories.files.groups import read_groups
from tomlens.stories.files.layouts import BY_CONDITION, BY_PAIR, Columns, Fields
from tomlens.stories.files.marks import after_blank, join_spans, read_prompt, warn_after_blank
from tomlens.stories.files.prose import check_all_read, check_one_text, is_prose, is_repeated
from tomlens.stories.files.rows import EXACT, Row, checked, columns_of
from tomlens.stories.files.sources import ReadOptions, load_rows
from tomlens.stories.items import column_name
from tomlens.stories.pair import Pair, check_pair, from_fields
from tomlens.stories.question import FALSE_BELIEF, condition_name

# For each field, such as "text" or "answer", the columns that hold it.
Found = dict[str, list[str]]


def read_pairs(
    source: Any,
    columns: Columns | None = None,
    *,
    conditions: Sequence[str] | None = None,
    **options: Unpack[ReadOptions],
) -> list[Pair]:
    """Read pairs from a file, a pandas frame or a data set.

    A row has `clean`, `corrupt`, `answer`, `foil` and perhaps `group`; or it is one condition of an
    item, with `text`, `answer`, `condition`, `item` and perhaps `question`. Other columns become
    `meta`. A prompt ends at a blank (`[MASK]` or `___`), and marks spans as `[[name: words]]`.

    Args:
        source: The path of a CSV, TSV, JSON, JSON Lines, Parquet or xlsx file, a pandas frame, a
            Hugging Face data set, or a list of dicts.
        columns: Your column for a field, as in `{"clean": "story A"}`, or None for a field that no
            column holds. "item" and "text" may be lists. A mapped "text" is the whole prompt,
            unless "question" is mapped too.
        conditions: The clean condition, then the corrupt one. Needed where there are over two.
        **options: `encoding`; a workbook's `sheet`; `header`, the names of columns that have none;
            `quoted=False`, where quotation marks are always text; `exact=True`, to take prompts as
            they stand, with their outer spaces, blanks and marks.

    Returns:
        The pairs, in the order of the rows.

    Examples:
        >>> pairs = tomlens.read_pairs("stimuli.csv", columns={"item": ["item", "cue"]})
        >>> pairs[0].clean, pairs[0].answer
        ('Anna naps outside. It is in the', 'box')
    """
    fields = Fields([BY_PAIR, BY_CONDITION] if conditions is None else [BY_CONDITION], columns)
    rows = load_rows(source, fields.find_missing, options)
    layout, found = fields.resolve(columns_of(rows))
    if layout is BY_PAIR:
        at = {field: names[0] for field, names in found.items() if names}
        check_all_read(rows, fields, "clean", [at["clean"], at["corrupt"]], at.values())
        grouped = zip(rows, read_groups(rows, fields, at.values()), strict=True)
        pairs = [
            checked(_pair_from_row(row, at, group), check_pair, row.place) for row, group in grouped
        ]
    else:
        check_one_text(rows, fields, "text")
        found["question"] = _question_column(rows, fields, found)
        used = [*(name for names in found.values() for name in names), "question"]
        check_all_read(rows, fields, "text", [*found["text"], *found["question"]], used)
        for row, group in zip(rows, read_groups(rows, fields, layouts.GROUP_NAMES), strict=True):
            row.cells |= dict.fromkeys(found["group"], group)
        pairs = _pair_up(rows, found, conditions)
    warn_after_blank(pairs)
    return pairs


def _question_column(rows: list[Row], fields: Fields, found: Found) -> list[str]:
    """Return the column that follows the text in the prompt, or [] if the text is all of it."""
    usual, texts = found["question"], found["text"]
    if fields.is_mapped("question"):
        return usual
    named = usual or [c for c in columns_of(rows) if "question" in c and is_prose(rows, c)]
    if not named or is_repeated(rows, named[0], texts):
        return []
    if usual and not fields.is_mapped("text"):
        return usual
    # A text that ends in a full stop and has no blank leaves the model nothing to answer.
    ends = (read_prompt(row, *texts).text for row in rows)
    if all(re.search("[.!。！][\"'”’]?$", text) for text in ends):
        raise TomlensError(
            f"The column {texts[-1]!r} asks nothing, and {named[0]!r} would go unread. To have it "
            f"follow the text, give columns={{'question': {named[0]!r}}}; if the text is the "
            "whole prompt, give columns={'question': None}."
        )
    return []


def _pair_from_row(row: Row, at: dict[str, str], group: str | None) -> Pair:
    """Make a pair from one row. `at` gives the column of each field."""
    answers = [row.text(at[field], needed=True) for field in ("answer", "foil")]
    meta, spans = row.meta({*at.values(), EXACT}), row.nested(at.get("spans"), dict)
    if spans is None:
        clean, corrupt = (read_prompt(row, at[side]) for side in ("clean", "corrupt"))
        texts, spans = [clean.text, corrupt.text], join_spans(clean, corrupt)
        meta |= after_blank(clean, corrupt)
    else:
        # The spans may be ranges of characters, so these prompts are taken exactly as they stand.
        texts = [row.exact(at[side]) for side in ("clean", "corrupt")]
    fields: dict[str, Any] = dict(zip(BY_PAIR.needed, [*texts, *answers], strict=True))
    fields |= {"spans": spans or None, "group": group}
    fields |= {"meta": meta or None, "same_answer": row.flag(at.get("same_answer"))}
    try:
        return from_fields(fields | {"controls": row.nested(at.get("controls"), dict)})
    except (AttributeError, TypeError):
        raise row.error(at["controls"], "it must map names to the fields of a pair.") from None


def _merge_values(clean: Any, corrupt: Any) -> Any:
    """Return one value for two rows' meta: their shared value, or else "clean / corrupt"."""
    is_one = column_name(str(clean)).rstrip(".") == column_name(str(corrupt)).rstrip(".")
    return clean if is_one else f"{clean} / {corrupt}"


def _pair_up(rows: list[Row], found: Found, conditions: Sequence[str] | None) -> list[Pair]:
    """Make a pair from the two rows of each item."""
    (column,) = found["condition"]
    labels = [condition_name(row.text(column, needed=True)) for row in rows]
    sides = _choose_conditions(list(dict.fromkeys(labels)), conditions, column)
    items: dict[tuple[str, ...], dict[str, Row]] = defaultdict(dict)
    for row, label in zip(rows, labels, strict=True):
        if label in sides:
            item = items[tuple(column_name(row.text(c, needed=True)) for c in found["item"])]
            if label in item:
                raise _repeated_row_error(item[label], row, found)
            item[label] = row
    for key, item in items.items():
        if missing := [side for side in sides if side not in item]:
            raise next(iter(item.values())).error(
                found["item"][0],
                f"the item {', '.join(key)} has no row in the condition {missing[0]!r}. Add that "
                "row, or remove this one.",
            )
    if others := sum(label not in sides for label in labels):
        warn(f"{counted(others, 'row')} in conditions other than {' and '.join(sides)} left out.")
    return [_pair_from_rows(item[sides[0]], item[sides[1]], found) for item in items.values()]


def _choose_conditions(
    present: list[str], conditions: Sequence[str] | None, column: str
) -> list[str]:
    """Return the clean condition and the corrupt one.

    By default the clean one is the false belief, or else the one that comes first.
    """
    sides = sorted(present, key=lambda name: name != FALSE_BELIEF)
    if conditions is not None:
        if not isinstance(conditions, list | tuple):
            raise TomlensError(f"conditions is {conditions!r}. Give a tuple: (clean, corrupt).")
        sides = [condition_name(str(name)) for name in conditions]
    if len(set(sides)) != 2 or len(sides) != 2 or not set(sides) <= set(present):
        raise TomlensError(
            f"The column {column!r} has the conditions {', '.join(map(repr, present[:20]))}. A "
            "pair needs two of them: name them, as in conditions=(clean, corrupt)."
        )
    return sides


def _repeated_row_error(first: Row, row: Row, found: Found) -> TomlensError:
    """Return the error for two rows with the same item and condition."""
    used = {name for names in found.values() for name in names}
    differing = [c for c in row.cells if c not in used and row.value(c) != first.value(c)]
    remedy = "Remove one of them"
    if differing:
        remedy = f"They differ in {differing}: list the columns that define an item, as in "
        remedy += f"columns={{'item': {[*found['item'], differing[0]]}}}"
    cause = f"{first.position} has the same item and condition. {remedy}."
    return row.error(found["item"][0], cause)


def _pair_from_rows(first: Row, second: Row, found: Found) -> Pair:
    """Make a pair from the row of its clean condition and the row of its corrupt one."""
    at = {field: names[0] for field, names in found.items() if names}
    parts = [*found["text"], *found["question"]]
    for name in found["question"]:
        for row, other in ((first, second), (second, first)):
            row.text(name, needed=bool(other.text(name)))
    clean, corrupt = (read_prompt(row, *parts) for row in (first, second))
    answer, foil = (row.text(at["answer"], needed=True) for row in (first, second))
    # Refuse a multiple-choice table, whose answer is an option's letter or number and not its text.
    offered = [first.text(name) for name in first.cells if layouts.OPTION.fullmatch(name)]
    is_key = len(offered) > 1 and len(answer) == 1 and answer not in offered
    if is_key and offered[0] not in clean.text:
        cause = f"{answer!r} names an option. Use read_questions, or give its text."
        raise first.error(at["answer"], cause)
    if same_answer := answer == foil:
        if "foil" not in at:
            cause = f"both conditions have the answer {foil!r}. Add a column 'foil'."
            raise second.error(at["answer"], cause)
        foil = first.text(at["foil"], needed=True)
    used = {*parts, at["answer"], at.get("foil"), at.get("group"), EXACT}
    ours, theirs = first.meta(used), second.meta(used)
    meta = {key: _merge_values(ours.get(key), theirs.get(key)) for key in ours | theirs}
    group = first.text(at.get("group")) or normalize("NFKC", first.text(at["item"]))
    texts = clean.text, corrupt.text, answer, foil
    meta |= after_blank(clean, corrupt)
    pair = Pair(*texts, join_spans(clean, corrupt) or None, group, meta, same_answer=same_answer)
    return checked(pair, check_pair, f"{first.place} and {second.position}")
