"""Reading multiple-choice questions from a table that has a row for each.

Beside the question and its options, a row may have a story, a `group` that names its scenario, and
a *blank* (`___` or `[MASK]`) where the answer goes. The words before the blank are the *stem*, the
unfinished sentence that the options complete. Unused columns go into the question's `meta`.
"""

import re
from collections.abc import Collection, Mapping, Sequence
from string import ascii_lowercase
from typing import Any, Unpack

from tomlens.errors import check_choice, counted, warn
from tomlens.stories.files.groups import NONE_MARK, read_groups
from tomlens.stories.files.layouts import ANSWER_TEXT, OPTION, QUESTIONS, Columns, Fields
from tomlens.stories.files.marks import BLANK, read_joined
from tomlens.stories.files.prose import find_story
from tomlens.stories.files.rows import EXACT, Row, checked, columns_of
from tomlens.stories.files.sources import ReadOptions, load_rows
from tomlens.stories.items import column_name
from tomlens.stories.question import Question, check_question, condition_name

_SLOT = re.compile(r"\{([^{}]+)\}")
_FINAL_BLANK = re.compile(rf" *(?:{BLANK.pattern})\W*$", re.IGNORECASE)
# How an answer's cell may name an option other than by its text.
_KEYS: dict[str, Sequence[str]] = {
    "letter": ascii_lowercase,
    "from_1": [str(number) for number in range(1, 27)],
    "from_0": [str(number) for number in range(26)],
}
# How an error message describes each value of `key`.
_WAYS = {
    "text": "as text",
    "letter": "as a letter",
    "from_1": "counting from 1",
    "from_0": "counting from 0",
}


def read_questions(
    source: Any,
    columns: Columns | None = None,
    *,
    question: str | None = None,
    choices: Mapping[str, str | None] | None = None,
    key: str | None = None,
    **options: Unpack[ReadOptions],
) -> list[Question]:
    """Read multiple-choice questions from a file, a pandas frame or a data set.

    A row has `question`, `answer`, options, and perhaps `story` and `group`. The options are a list
    in `options`; the columns `option_a`, `option_b`..., `option_1`... or `a`, `b`...; or the
    `answer` and a `foil`. The words before a blank become the `stem`.

    Args:
        source: A path, frame, data set or list of dicts, as for `read_pairs`.
        columns: Your column for a field, as in `{"story": "passage"}`, or None if it has none.
        question: A template with `{column}` slots, in place of a column.
        choices: The same options for every row, by the value that the answer's cell has for each.
            Rows whose value stands for None are left out, with a warning.
        key: How that cell names an option: "text", "letter", "from_0" or "from_1". Needed only
            where the file leaves it open.
        **options: How to read the file, as for `read_pairs`.

    Returns:
        The questions, in the order of the rows.

    Examples:
        >>> row = {"question": "Where will Anna look?", "a": "box", "b": "bag", "answer": "A"}
        >>> tomlens.read_questions([row])[0].answer
        'box'
    """
    check_choice("key", key, ("text", *_KEYS, None))
    slots = [column_name(slot) for slot in _SLOT.findall(question or "")]
    layout = QUESTIONS if question is None else QUESTIONS._replace(needed=("answer",))
    fields = Fields([layout], columns)

    def option_columns(names: Collection[str]) -> list[str]:
        found = {name: m[1] or m[2] for name in names if (m := OPTION.fullmatch(name))}
        usual = sorted(found, key=lambda name: found[name].zfill(2)) if len(found) > 1 else []
        return fields.find("options", names) or usual

    def find_missing(names: Collection[str]) -> list[str]:
        has_options = choices or option_columns(names) or fields.find("foil", names)
        missing = [slot for slot in slots if slot not in names]
        return fields.find_missing(names) + missing + ([] if has_options else ["options"])

    rows = load_rows(source, find_missing, options)
    names = columns_of(rows)
    # `at` gives the column of each field, and `listed` the columns of the options.
    at = {field: found[0] for field, found in fields.resolve(names)[1].items() if found}
    at = {field: name for field, name in at.items() if name not in slots}
    listed = [] if choices else option_columns(names)
    if choices:
        rows, answers = _map_labels(rows, at["answer"], choices)
        offered = [[text for text in dict.fromkeys(choices.values()) if text]] * len(rows)
    else:
        offered = [_options(row, listed, at) for row in rows]
        is_text = at["answer"] == ANSWER_TEXT or not listed
        answers = _answers(rows, offered, at["answer"], key or ("text" if is_text else None))

    used, questions = {*at.values(), *listed, *slots, EXACT}, []
    story = find_story(rows, fields, used, slots if question else [at["question"]], bool(question))
    groups = read_groups(rows, fields, used := used | set(story))
    _check_every_story(rows, story, groups)
    for row, texts, answer, group in zip(rows, offered, answers, groups, strict=True):
        meta = row.meta(used)
        if isinstance(meta.get("condition"), str):
            meta["condition"] = condition_name(meta["condition"], keep_others=True)
        told, written = read_joined(row, story), row.text(at.get("stem"))
        told = "" if told == NONE_MARK else told
        stem = _FINAL_BLANK.sub("", written) if written else None
        if question is None:
            row.text(at["question"], needed=True)
            asked = read_joined(row, [at["question"]])
        else:
            asked = _fill_template(question, row)
        if not (row.is_exact or choices):
            told, asked, stem = _without_blanks(told, asked, stem)
        made = Question(told, asked, texts, answer, group, meta or None, stem=stem)
        questions.append(checked(made, check_question, row.place))
    return questions


def _check_every_story(rows: list[Row], story: list[str], groups: list[str | None]) -> None:
    """Raise if a story is written only in the first row of its questions."""
    told = set()
    for row, group in zip(rows, groups, strict=True):
        if read_joined(row, story):
            told.add(group)
        elif group in told:
            cause = "it is empty, though an earlier row has a story. Fill it in for every row"
            raise row.error(story[0], f"{cause}, with {NONE_MARK} where a question has none.")


def _without_blanks(story: str, question: str, stem: str | None) -> tuple[str, str, str | None]:
    """Return the story, question and stem, with the words before a blank taken as the stem.

    A text that ends in its blank is cut there, and the options complete it. A blank with words
    after it stays in the question, written as ___.
    """
    before, *after = BLANK.split(question)
    if len(after) == 1 and before.strip():
        stem = before.rstrip(" ") if stem is None else stem
        question = _FINAL_BLANK.sub("", question)
    elif not after and _FINAL_BLANK.search(story):
        story, stem = _FINAL_BLANK.sub("", story), stem or ""
    return BLANK.sub("___", story), BLANK.sub("___", question), stem


def _fill_template(template: str, row: Row) -> str:
    """Fill the `{column}` slots of a question's template from a row."""
    return _SLOT.sub(lambda slot: row.text(column_name(slot[1]), needed=True), template)


def _options(row: Row, listed: Sequence[str], at: Mapping[str, str]) -> list[str]:
    """Return a row's options: from the `listed` columns, or else its answer and its foil."""
    if not listed:
        return [row.text(at[field], needed=True) for field in ("answer", "foil")]
    if len(listed) > 1:
        last = max((n for n, name in enumerate(listed) if row.value(name) is not None), default=1)
        # A gap would shift the letters of the options after it.
        return [row.text(name, needed=True) for name in listed[: last + 1]]
    value = row.value(listed[0])
    texts = value.get("text") if isinstance(value, dict) else row.nested(listed[0], list)
    return [row.as_text(listed[0], text) for text in texts or ()]


def _map_labels(
    rows: list[Row], column: str, choices: Mapping[str, str | None]
) -> tuple[list[Row], list[str]]:
    """Return the rows that have a label, and for each the option that `choices` maps it to."""
    texts = {str(value).casefold(): text for value, text in choices.items()}
    kept, answers = [], []
    for row in rows:
        if (label := row.text(column).casefold()) not in texts:
            raise row.error(column, f"{label!r} is not one of {list(choices)}. Use labelled rows.")
        if text := texts[label]:
            kept.append(row)
            answers.append(text)
    if len(kept) < len(rows):
        warn(f"{counted(len(rows) - len(kept), 'row')} with no label in {column!r} left out.")
    return kept, answers


def _answers(rows: list[Row], offered: list[list[str]], column: str, key: str | None) -> list[str]:
    """Return each row's right option, whether the cells give its text, letter or number.

    One of those ways must fit every row. If two fit and disagree, the user must give `key`.
    """
    cells = [row.text(column, needed=True) for row in rows]

    def named(way: str, cell: str, texts: list[str]) -> str | None:
        if way != "text":
            return dict(zip(_KEYS[way], texts, strict=False)).get(cell.lower().strip("()."))
        alike = [text for text in texts if text.casefold() == cell.casefold()]
        return cell if cell in texts else alike[0] if len(alike) == 1 else None

    readings = {
        way: [named(way, cell, texts) for cell, texts in zip(cells, offered, strict=True)]
        for way in ([key] if key else ["text", *_KEYS])
    }
    whole = {way: list(filter(None, found)) for way, found in readings.items() if all(found)}
    if not whole:
        index = min(readings.values(), key=lambda found: found.count(None)).index(None)
        raise rows[index].error(
            column,
            f"{cells[index]!r} names none of the options {offered[index]}. Give the right option's "
            "text, letter or number, in the same way in every row.",
        )
    (way, first), *others = whole.items()
    for other, found in others:
        if found != first:
            n = next(n for n in range(len(rows)) if found[n] != first[n])
            raise rows[n].error(
                column,
                f"{cells[n]!r} is ambiguous: {_WAYS[way]} it means the option {first[n]!r}, and "
                f"{_WAYS[other]} {found[n]!r}. Give key={way!r} or key={other!r} (--key).",
            )
    return first
