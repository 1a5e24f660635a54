"""Finding columns of running text, so that no part of a prompt is silently left unread.

The readers of users' tables put any column that they do not use into an item's `meta`, which the
model never sees. If that column held the story, the model would be asked about nothing. So these
checks raise an error unless the user has said, with `columns=`, which columns make up the prompt.
`Fields` holds that mapping from a field, such as "text", to its columns.
"""

import re
from collections.abc import Collection, Sequence
from difflib import get_close_matches
from itertools import islice

from tomlens.errors import TomlensError, warn
from tomlens.stories.files.layouts import STORY_NAME, Fields
from tomlens.stories.files.rows import Row, Turns, columns_of, tidy
from tomlens.stories.sentences import UNSPACED

# How many cells are looked at to judge what a column holds.
_SAMPLE_SIZE = 200


def is_prose(rows: Sequence[Row], column: str) -> bool:
    """Whether most of a column's cells are sentences, as opposed to names, numbers or labels."""

    def is_sentence(text: str) -> bool:
        words = len(re.sub(f"[{UNSPACED}]{{1,2}}", "x ", text).split())
        return words >= (2 if re.search("[.!?。！？][\"'”’]?$", text) else 6)

    filled = (value for row in rows if (value := row.value(column)) is not None)
    firsts = (v[0] if isinstance(v, list) and v else v for v in islice(filled, _SAMPLE_SIZE))
    sample = [isinstance(v, Turns) or (isinstance(v, str) and is_sentence(v)) for v in firsts]
    return 2 * sum(sample) > len(sample)


def is_repeated(rows: Sequence[Row], column: str, inside: Sequence[str]) -> bool:
    """Whether a column only repeats words that these other columns have."""
    return all(
        any(tidy(str(row.value(column) or "")) in row.text(name) for name in inside)
        for row in rows[:_SAMPLE_SIZE]
    )


def _unread_prose(rows: Sequence[Row], columns: Sequence[str], read: Sequence[str]) -> list[str]:
    """Return those of `columns` that hold sentences which the `read` columns do not."""
    return [name for name in columns if is_prose(rows, name) and not is_repeated(rows, name, read)]


def check_one_text(rows: Sequence[Row], fields: Fields, field: str) -> None:
    """Raise if several columns, such as `story` and `statement`, could each hold the field."""
    first, *others = fields.candidates(field, columns_of(rows))
    if rivals := _unread_prose(rows, others, [first]):
        raise TomlensError(
            f"The columns {[first, *rivals]} could each be the {field}. Name one, or several in "
            f"the order in which they are read, as in columns={{{field!r}: {[*rivals, first]}}}."
        )


def check_all_read(
    rows: Sequence[Row], fields: Fields, field: str, read: Sequence[str], used: Collection[str]
) -> None:
    """Raise if an unused column looks like a part of the prompt, unless the user mapped `field`.

    `read` are the columns that make up the prompt, and `used` all that the reader has a use for.
    """
    likely = [name for name in columns_of(rows) if name == "question" or STORY_NAME.fullmatch(name)]
    unread = _unread_prose(rows, [name for name in likely if name not in used], read)
    if unread and not fields.is_mapped(field):
        joined = f"columns={{{field!r}: {[*unread, read[0]]}}}"
        remedy = "put its words into the prompts" if field == "clean" else f"give {joined}"
        raise TomlensError(
            f"The column {unread[0]!r} holds text that would go unread. If the model is to read "
            f"it, {remedy}; if not, give columns={{{field!r}: {read[0]!r}}}."
        )


def warn_unread_turns(rows: Sequence[Row], used: Collection[str]) -> None:
    """Warn if a column that is not `used` seems to hold turns of a conversation, or their roles."""
    roles, sample = ("system", "user", "assistant"), rows[:_SAMPLE_SIZE]
    for name in columns_of(sample):
        cells = [cell for row in sample if isinstance(cell := row.value(name), str)]
        if name in used:
            continue
        if name == "role" and {"user", "assistant"} <= set(map(str.lower, cells)):
            warn(
                "Each row is read as a prompt of its own. If it is a turn of a conversation, name "
                "the column of its words, as in columns={'content': 'text'}."
            )
        elif any(len(cell.split()) > 2 for cell in cells):
            words = re.findall("[a-z]+", name)
            for role in [role for w in words for role in get_close_matches(w, roles, 1, 0.8)][:1]:
                warn(
                    f"The model does not read the column {name!r}. If it is a turn, say which, as "
                    f"in columns={{{role!r}: {name!r}}}."
                )


def find_story(
    rows: list[Row], fields: Fields, used: Collection[str], asked: list[str], is_templated: bool
) -> list[str]:
    """Return the columns of a question's story, or [] if there is none. Raise if it is unclear.

    That is the column with the usual name, or else the only column of prose with a name like it.
    `asked` are the columns of the question itself, `used` all that the reader has a use for, and
    `is_templated` says whether the user gave the question as a template.
    """
    names = columns_of(rows)
    usual = [name for name in fields.find("story", names) if name not in asked]
    if fields.is_mapped("story"):
        return usual
    if usual and is_prose(rows, usual[0]):
        check_one_text(rows, fields, "story")
        check_all_read(rows, fields, "story", [*usual, *asked], [*used, *usual])
        return usual
    unused = _unread_prose(rows, [name for name in names if name not in used], asked)
    likely = [name for name in unused if STORY_NAME.fullmatch(name)]
    is_empty = not any(row.value(name) for name in usual for row in rows)
    if len(likely) == 1 and is_empty:
        return likely
    # With a template, the user has said which columns the prompt is made of.
    is_aside = all(re.search("answer|explanation|rationale|source|note|comment", n) for n in unused)
    if not likely and (usual or is_aside or is_templated):
        return usual
    raise TomlensError(
        f"No one column is clearly the story, and these hold text that would go unread: {unused}. "
        f"Name it, as in columns={{'story': {(likely or unused)[0]!r}}}, or give "
        "columns={'story': None} if the questions have none."
    )
