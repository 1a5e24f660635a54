"""Conversations in files: each form that a table has for them gives the same items."""

import csv
import json
from dataclasses import replace

import pandas as pd
import pytest

import tomlens
from tomlens import (
    Pair,
    Question,
    Statement,
    TomlensError,
    TomlensWarning,
    read_pairs,
    read_questions,
    read_statements,
)
from tomlens.stories.files.any_items import read_items
from tomlens.stories.pair import span_ranges
from tomlens.stories.statement import statement_ranges

pytestmark = pytest.mark.filterwarnings("error::tomlens.errors.TomlensWarning")
NAMES = ["system", "user", "assistant", "user_2", "assistant_2"]
ANSWERS = {"naps": "box", "looks": "bag"}


def turns(cue, marked=True):
    """The cue's word is also in the first turn, so only a range can say which one is the span."""
    told, end = (f"[[cue: {cue}]]", " ___.") if marked else (cue, "")
    texts = ["Be brief.", f"Bo {cue}.\nHi.", "Go on.", f"Al {told}. Where?", f"In the{end}"]
    return dict(zip(NAMES, texts, strict=True))


def messages(cue, marked=True):
    return [{"role": n.split("_")[0], "content": t} for n, t in turns(cue, marked).items()]


def about(cue):
    return {"item": "1", "condition": cue, "answer": ANSWERS[cue]}


def by_turn(cue):
    """The item is named only in the first row of a conversation, and the answer in the last."""
    rows = [{"item": "", "condition": "", "answer": ""} | m for m in messages(cue)]
    rows[0] |= {"item": "1", "condition": cue}
    rows[-1]["answer"] = ANSWERS[cue]
    return rows


WIDE = {"answer": "box", "foil": "bag"}
FORMS = {
    "lists": [WIDE | {"clean": messages("naps"), "corrupt": messages("looks")}],
    "JSON text": [about(cue) | {"prompt": json.dumps(messages(cue))} for cue in ANSWERS],
    "as pandas writes lists": [about(cue) | {"messages": str(messages(cue))} for cue in ANSWERS],
    "system beside messages": [
        about(cue) | {"chat": messages(cue)[1:], "System prompt": "Be brief."} for cue in ANSWERS
    ],
    "a column a turn": [about(cue) | turns(cue) for cue in ANSWERS],
    "a column a turn and side": [
        WIDE
        | {
            column: turns(cue)[name]
            for name in NAMES
            for side, cue in zip(("clean", "corrupt"), ANSWERS, strict=True)
            for column in [f"{side} {name}" if "user" in name else name]
        }
    ],
    "a row a turn": [*by_turn("naps"), *by_turn("looks")],
}


def save(rows, path):
    if path.suffix == ".parquet":
        pd.DataFrame(rows).to_parquet(path)
    elif path.suffix == ".jsonl":
        path.write_text("\n".join(map(json.dumps, rows)))
    else:
        cells = [[json.dumps(v) if isinstance(v, list) else v for v in r.values()] for r in rows]
        with path.open("w", newline="") as file:
            csv.writer(file).writerows([list(rows[0]), *cells])
    return path


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_same_pair(tmp_path, form, suffix):
    (pair,) = read_items(save(FORMS[form], tmp_path / f"a.{suffix}"), {}, None)
    assert (pair.clean, pair.corrupt) == (messages("naps", False), messages("looks", False))
    assert (pair.answer, pair.foil) == ("box", "bag")
    sides = zip((pair.clean, pair.corrupt), span_ranges(pair)["cue"], ANSWERS, strict=True)
    for prompt, (start, end), cue in sides:
        assert str(prompt)[start - 3 : end + 1] == f"Al {cue}."


def test_statements_and_questions_take_each_form():
    offered = {"a": "box", "b": "bag", "answer": "a"}
    for rows in (
        [turns("naps")],
        [{"messages": messages("naps")}],
        [{"conversation": 7, "turn": n} | m for n, m in enumerate(messages("naps"))][::-1],
    ):
        (statement,) = read_statements([row | {"label": 1} for row in rows])
        assert statement.text == messages("naps", False)
        assert str(statement.text)[slice(*statement_ranges(statement)["cue"])] == "naps"
        (question,) = read_items([row | offered for row in rows], {}, None)
        assert (question.story, question.question) == (messages("naps", False)[:-1], "")
        assert (question.stem, question.answer) == ("In the", "box")
    chat = messages("naps", False)[:3]
    (asked,) = read_questions([offered | {"story": chat, "question": "Where?"}])
    assert (asked.story, asked.question) == (chat, "Where?")
    assert read_questions([offered | {"question": chat}])[0].story == chat
    with pytest.raises(TomlensError, match="no column 'question'"):
        read_questions([offered | {"story": "Al naps."}])


def test_columns_of_other_names_are_mapped_to_turns():
    row = {"Story": "Al naps.", "Query": "Where?", "Start": "In the ___", "label": 1}
    columns = {"assistant": "Start", "user": ["Story", "Query"]}
    assert (
        str(read_statements([row], columns)[0].text) == "user: Al naps. Where?\nassistant: In the"
    )
    rows = [
        {"conversation": 1, "label": 1, "role": r, "text": "Hi."} for r in ("User", "Assistant")
    ]
    with pytest.warns(TomlensWarning, match="prompt of its own.*'content'"):
        assert len(read_statements(rows)) == 2
    (folded,) = read_statements(rows, {"content": "text"})
    assert str(folded.text) == "user: Hi.\nassistant: Hi."


def test_a_table_that_has_a_prompt_is_read_by_it_unless_a_turn_is_mapped():
    row = WIDE | {"clean": "Al naps.", "corrupt": "Al looks.", "system": "Answer in one word."}
    with pytest.warns(TomlensWarning, match="does not read the column 'system'"):
        assert read_pairs([row])[0].clean == "Al naps."
    (pair,) = read_pairs([row], {"system": "system"})
    assert str(pair.corrupt) == "system: Answer in one word.\nuser: Al looks."
    asked = {"question": "Where?", "a": "box", "b": "bag", "answer": "a", "user": "p17"}
    assert read_questions([asked | {"system": "B"}])[0].meta == {"user": "p17", "system": "B"}
    templated = read_questions([asked | {"user": "Al naps."}], question="{user} Where?")
    assert (templated[0].story, templated[0].question) == ("", "Al naps. Where?")
    with pytest.warns(TomlensWarning, match="does not read the column 'asistant'"):
        read_statements([{"user": "Al naps.", "asistant": "He is in the", "label": 1}])


@pytest.mark.parametrize("chat", [messages("naps"), [{"from": "human", "value": "Hi."}]])
def test_messages_beside_the_prompts_stay_in_meta(chat):
    row = WIDE | {"clean": "Al naps.", "corrupt": "Al looks.", "messages": chat}
    assert read_pairs([row])[0].meta == {"messages": chat}
    assert read_statements([{"text": "Hi.", "label": 1, "chat": chat}])[0].meta == {"chat": chat}


@pytest.mark.parametrize("column", ["user_response", "system_reply"])
@pytest.mark.filterwarnings("ignore:The model does not read")
def test_what_someone_answered_does_not_become_the_story(column):
    row = {"question": "Where?", "a": "box", "b": "bag", "answer": "a", column: "In the box."}
    with pytest.raises(TomlensError, match="No one column is clearly the story"):
        read_questions([row])


def test_conversations_may_differ_in_their_turns():
    rows = [turns("naps", False) | {"label": 1} for _ in range(3)]
    rows[1] |= {"user_2": "", "assistant_2": ""}
    rows[2]["system"] = "(none)"
    assert [len(statement.text) for statement in read_statements(rows)] == [5, 3, 4]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"text": [{"content": "Hi."}]}], "record 1, column 'text'.*no role in message 0"),
        ([{"text": '[{"role": "user", "content": "Hi."}'}], "not JSON.*exact=True"),
        ([{"user": "A.", "user_2": "B.", "assistant": "C."}], "order of the turns"),
        ([{"user": "A.", "user 1": "B."}], "order of the turns"),
        ([turns("a"), turns("b") | {"system": ""}], r"record 2, column 'system'.*\(none\)"),
        ([turns("a") | {"user": "In the ___"}], "column 'user'.*not the last turn"),
        ([turns("a") | {"user": "[[cue: b]]"}], "column 'user_2'.*marked twice"),
        ([turns("a") | {"user": "[[b: c"}], "column 'user'.*not closed"),
        (messages("a"), "which conversation"),
        ([{"conversation": 1, "turn": "1.0"} | messages("a")[1]] * 2, "record 1 is the same turn"),
        ([{"conversation": 1, "role": "Al", "content": "Hi."}], "column 'role': 'al' is no role"),
        (
            [m | {"conversation": 1, "cue": n} for n, m in enumerate(messages("a"))],
            r"record 2, column 'cue'.*\['conversation', 'cue'\]",
        ),
    ],
)
def test_a_fault_in_a_conversation_is_named_with_its_place(rows, message):
    with pytest.raises(TomlensError, match=message):
        read_statements([row | {"label": 1} for row in rows])


@pytest.mark.parametrize("suffix", ["csv", "tsv", "json", "jsonl", "xlsx"])
def test_what_is_written_is_read_back(tmp_path, suffix):
    chat, odd = messages("naps", False), messages(" [room] ")
    odd[0] |= {"content": "", "name": "Cy"}
    meta = {"room": "den", "user": "Al Bo Cy", "span_cue": "naps", "role": "user"}
    pair = Pair(chat, messages("looks", False), ["box", "crate"], "bag", meta=meta)
    plain = Pair("Al naps in the den.", "Al looks.", "box", "bag", meta=meta)
    texts = ["room", "[room]", "a | b", "a/b", '["a", "b"]', "['a']"]
    sets = {
        "pairs": [
            pair,
            replace(pair, clean=odd, controls={"other": pair}),
            replace(pair, spans=read_pairs(FORMS["lists"])[0].spans),
            replace(plain, clean=json.dumps(chat)),
            replace(plain, clean="In the [room]."),
            *(replace(plain, answer=text) for text in texts),
        ],
        "statements": [
            Statement(text, {"a": 1}, meta=meta, spans=spans)
            for text in (chat, odd, json.dumps(chat), "Al. Where? [room]")
            for spans in (None, {"cue": (9, 12), "end": "Where?"})
        ],
        "questions": [
            Question(story, asked, ["box", foil], "box", meta=meta, stem=stem)
            for story, asked in [(chat, ""), (odd, "Where?"), (json.dumps(chat), "Where?")]
            for foil, stem in [("bag", None), ("[room]", "In the")]
        ],
    }
    for kind, items in sets.items():
        path = getattr(tomlens, f"write_{kind}")(items, tmp_path / f"{kind}.{suffix}")
        assert read_items(path, {}, None) == items


def test_a_list_beside_a_text_that_looks_like_one_needs_json(tmp_path):
    pairs = [Pair("a", "b", ["box", "crate"], '["bag"]')]
    with pytest.raises(TomlensError, match=r"Item 0 has both a list.*\.jsonl"):
        tomlens.write_pairs(pairs, tmp_path / "a.csv")
    assert read_pairs(tomlens.write_pairs(pairs, tmp_path / "a.jsonl")) == pairs
