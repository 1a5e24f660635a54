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
from tomlens.stories.conversation import Conversation, Text
from tomlens.stories.files.answers import check_no_columns_named, follow_columns
from tomlens.stories.files.grids import choose_header
from tomlens.stories.files.groups import read_groups
from tomlens.stories.files.layouts import (
    ANSWER_TEXT,
    OPTION,
    QUESTIONS,
    Columns,
    Fields,
    parse_turn,
    split_side,
)
from tomlens.stories.files.marks import BLANK, read_conversation, read_joined
from tomlens.stories.files.prose import find_story, warn_unread_turns
from tomlens.stories.files.rows import EXACT, NONE_MARK, Row, Turns, checked, columns_of
from tomlens.stories.files.slots import fill_slots
from tomlens.stories.files.sources import ReadOptions
from tomlens.stories.files.turns import load_prompts, read_messages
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
    `answer` and a `foil`. The words before a blank become the `stem`. The story may be a
    conversation, as for `read_pairs`, and then needs no `question`.

    Args:
        source: A path, frame, data set or list of dicts, as for `read_pairs`.
        columns: Your column for a field, as in `{"story": "passage"}`, or None if it has none.
        question: A template with `{column}` slots, in place of a column.
        choices: The same options for every row, by the value that the answer's cell has for each.
            Rows whose value stands for None are left out, with a warning.
        key: How that cell names an option: "text", "letter", "from_0", "from_1", or "column" for
            the name of a column that holds it. Needed only where the file leaves it open.
        **options: How to read the file, as for `read_pairs`.

    Returns:
        The questions, in the order of the rows.

    Examples:
        >>> row = {"question": "Where will Anna look?", "a": "box", "b": "bag", "answer": "A"}
        >>> tomlens.read_questions([row])[0].answer
        'box'
    """
    check_choice("key", key, ("text", *_KEYS, "column", None))
    slots = [column_name(slot) for slot in _SLOT.findall(question or "")]
    fields = Fields([QUESTIONS], columns)
    # A column that the template reads is no turn, even if it is named "user".
    fields.turns |= {slot: [] for slot in slots if parse_turn(slot)}

    def option_columns(names: Collection[str]) -> list[str]:
        found = {name: m[1] or m[2] for name in names if (m := OPTION.fullmatch(name))}
        usual = sorted(found, key=lambda name: found[name].zfill(2)) if len(found) > 1 else []
        return fields.find("options", names) or usual

    def find_missing(names: Collection[str], may_be_chat: bool = True) -> list[str]:
        is_listed = choices or option_columns(names)
        # A conversation may ask the question itself, unless the table is more likely one of pairs.
        has_sides = "condition" in names or any(split_side(name)[0] for name in names)
        asks = may_be_chat and fields.find("story", names) and (is_listed or not has_sides)
        is_asked = asks or question is not None or fields.find("question", names)
        missing = [] if is_asked else ["question"]
        missing += fields.find_missing(names) + [slot for slot in slots if slot not in names]
        return missing + ([] if is_listed or fields.find("foil", names) else ["options"])

    rows = load_prompts(source, fields, find_missing, options)
    names = columns_of(rows)
    is_chat = any(
        isinstance(r.cells.get(c), Turns) for c in fields.find("story", names) for r in rows
    )
    choose_header([names], lambda found: find_missing(found, is_chat), rows[0].source)
    # `at` gives the column of each field, and `listed` the columns of the options.
    at = {field: found[0] for field, found in fields.resolve(names)[1].items() if found}
    at = {field: name for field, name in at.items() if name not in slots}
    listed = [] if choices else option_columns(names)
    asking = slots if question is not None else [at["question"]] if "question" in at else []
    for row in rows if question is None and asking else ():
        row.cells[asking[0]] = read_messages(row, asking[0]) or row.cells.get(asking[0])
    prompts = [*fields.find("story", names), *(asking if question is None else ())]
    keys = [at[field] for field in ("answer", "foil") if field in at]
    used = {*at.values(), *listed, *slots, EXACT}
    spare = [name for name in names if name not in used or name in listed]
    if key == "column":
        follow_columns(rows, keys, spare)
    texts = [*prompts, *listed, *keys, *fields.find("stem", names)]
    filling = fill_slots(rows, texts, (), options.get("slots"), has_spans=False)
    if choices:
        rows, answers = _map_labels(rows, at["answer"], choices)
        offered = [[text for text in dict.fromkeys(choices.values()) if text]] * len(rows)
    else:
        if key is None and not listed:
            check_no_columns_named(rows, keys, prompts, spare)
        offered = [_options(row, listed, at) for row in rows]
        is_text = at["answer"] == ANSWER_TEXT or not listed
        way = "text" if key == "column" else key or ("text" if is_text else None)
        answers = _answers(rows, offered, at["answer"], way)

    story, questions = find_story(rows, fields, used | filling, asking, bool(question)), []
    groups = read_groups(rows, fields, used := used | set(story))
    warn_unread_turns(rows, used | filling)
    _check_every_story(rows, story, groups)
    for row, shown, answer, group in zip(rows, offered, answers, groups, strict=True):
        meta = row.meta(used)
        if isinstance(meta.get("condition"), str):
            meta["condition"] = condition_name(meta["condition"], keep_others=True)
        told, asked = _story_and_question(row, story, asking, question)
        written = row.text(at.get("stem"))
        stem = _FINAL_BLANK.sub("", written) if written else None
        if not (row.is_exact or choices):
            told, asked, stem = _without_blanks(told, asked, stem)
        made = Question(told, asked, shown, answer, group, meta or None, stem=stem)
        questions.append(checked(made, check_question, row.place))
    return questions


def _story_and_question(
    row: Row, story: list[str], asking: list[str], template: str | None
) -> tuple[Text, str]:
    """Return a row's story, and its question from the columns `asking` or from the template.

    A question has no spans, so the marks in a conversation are only taken out.
    """
    story = [name for name in story if row.text(name) != NONE_MARK]
    told = read_joined(row, story)
    asked = read_joined(row, asking) if template is None else _fill_template(template, row)
    if isinstance(asked, Turns):
        told, asked = read_joined(row, [*story, *asking]), ""
    if isinstance(told, Turns):
        return read_conversation(told, row.is_exact, has_blank=False).text, asked
    if template is None and asking:
        row.text(asking[0], needed=True)
    return told, asked


def _check_every_story(rows: list[Row], story: list[str], groups: list[str | None]) -> None:
    """Raise if a story is written only in the first row of its questions."""
    told = set()
    for row, group in zip(rows, groups, strict=True):
        if read_joined(row, story):
            told.add(group)
        elif group in told:
            cause = "it is empty, though an earlier row has a story. Fill it in for every row"
            raise row.error(story[0], f"{cause}, with {NONE_MARK} where a question has none.")


def _without_blanks(story: Text, question: str, stem: str | None) -> tuple[Text, str, str | None]:
    """Return the story, question and stem, with the words before a blank taken as the stem.

    A text that ends in its blank is cut there, and the options complete it. A blank with words
    after it stays in the question, written as ___. In a conversation, a last turn of the
    assistant that ends in the blank is the stem.
    """
    if isinstance(story, Conversation):
        *earlier, last = [message["content"] for message in story]
        if story.is_open and earlier and stem is None and _FINAL_BLANK.search(last):
            told = Conversation(story[:-1])
            return _without_blanks(told, question, _FINAL_BLANK.sub("", last) or None)
        last, question, stem = _without_blanks(last, question, stem)
        contents = [*(BLANK.sub("___", text) for text in earlier), last]
        return story.with_contents(contents), question, stem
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
            "text, letter or number, in the same way in every row; or key='column' if the cell "
            "names a column.",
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
