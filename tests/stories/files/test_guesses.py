"""Where a reader's guess could change a result, it is an error that names the cause."""

import gzip
import json
import zipfile

import datasets
import openpyxl
import pandas as pd
import pytest

from tomlens import (
    TomlensError,
    TomlensWarning,
    read_dialogues,
    read_pairs,
    read_questions,
    read_statements,
)
from tomlens.stories.files import sheets
from tomlens.stories.files.any_items import read_items

STORY = "Anna puts the key in the box and leaves."
ASKED = {"question": "Where will she look?", "a": "box", "b": "bag", "answer": "box"}
PAIR = {"clean": "Anna looks in the", "corrupt": "Ben looks in the", "answer": "box", "foil": "bag"}


def labelled(*labels, **columns):
    frame = pd.DataFrame({"text": [f"Text {n}." for n in range(len(labels))], "label": labels})
    return frame.assign(**columns)


@pytest.mark.parametrize("name", ["scenario", "Story text", "vignette"])
def test_a_story_is_found_under_other_names(name):
    assert read_questions([ASKED | {name: STORY}])[0].story == STORY


def test_text_that_would_go_unread_is_listed():
    rows = [ASKED | {"part one": STORY, "part two": "Ben moves it to the bag."}]
    with pytest.raises(TomlensError, match=r"unread: \['part_one', 'part_two'\]"):
        read_questions(rows)
    assert read_questions(rows, {"story": ["part one", "part two"]})[0].story.endswith("bag.")
    assert read_questions(rows, {"story": None})[0].story == ""


@pytest.mark.parametrize(
    ("read", "row", "mapped"),
    [
        (read_questions, ASKED | {"story": "It rains.", "continuation": STORY}, {"story": "story"}),
        (
            read_statements,
            {"statement": "It is so.", "label": 1, "context": STORY},
            {"text": "statement"},
        ),
        (read_pairs, PAIR | {"context": STORY}, {"clean": "clean"}),
    ],
)
def test_a_part_of_the_prompt_is_not_left_unread(read, row, mapped):
    with pytest.raises(TomlensError, match="would go unread"):
        read([row])
    assert STORY in read([row], mapped)[0].meta.values()


def test_an_explanation_is_no_story():
    assert read_questions([ASKED | {"explanation_text": STORY}])[0].story == ""


def test_a_story_only_in_its_first_row_is_refused():
    with pytest.raises(TomlensError, match="record 2, column 'story': it is empty"):
        read_questions([ASKED | {"story": story} for story in (STORY, "")])
    assert read_questions([ASKED | {"story": story} for story in (STORY, "(none)")])[1].story == ""


def test_options_that_are_letters_are_ambiguous():
    rows = [{"question": "Which?", "a": "B", "b": "A", "answer": "a"}]
    with pytest.raises(TomlensError, match=r"ambiguous: as text.*'A'.*as a letter 'B'.*key="):
        read_questions(rows)
    assert read_questions(rows, key="letter")[0].answer == "B"


def test_spellings_of_a_label_are_one_class():
    with pytest.warns(TomlensWarning, match="taken as one"):
        read = read_statements(labelled("Yes", "yes", "No", "Yes", "no "))
    assert [s.labels["label"] for s in read] == ["Yes", "Yes", "No", "Yes", "No"]


@pytest.mark.parametrize(
    "labels",
    [
        ("0", "1", "n/a"),
        ("0", "1", "maybe"),
        ("yes", "no", "N/A"),
        ("yes", "no", "#REF!"),
        ("yes", "no", "None"),
    ],
)
def test_a_stray_label_is_named_with_its_row(tmp_path, labels):
    labelled(*labels).to_csv(tmp_path / "s.csv", index=False)
    with pytest.raises(TomlensError, match=f"row 4, column 'label': '{labels[2]}'"):
        read_statements(tmp_path / "s.csv")


def test_an_item_column_groups_in_every_reader():
    items = ["1", "1", "2"]
    for read, row in (
        (read_pairs, PAIR),
        (read_questions, ASKED),
        (read_statements, {"text": "A.", "label": 1}),
    ):
        assert [one.group for one in read([row | {"Item": item} for item in items])] == items


@pytest.mark.parametrize("cell", ["", "#N/A"])
def test_a_group_filled_only_in_its_first_row_is_refused(cell):
    with pytest.raises(TomlensError, match=r"index 1, column 'group': it is .*every row"):
        read_statements(labelled(0, 1, 0, 1, group=["a", cell, "b", cell]))


def test_a_number_is_one_label_however_it_is_typed():
    read = read_statements(labelled("1", "1.0", "１", "1E+00", "TRUE"))
    assert {s.labels["label"] for s in read} == {1}


def test_turns_whose_conversation_is_unclear_are_refused():
    turns = pd.DataFrame({"speaker": ["Al", "Bo"] * 2, "text": ["Hello."] * 4})
    with pytest.raises(TomlensError, match="'session' may say which conversation"):
        read_dialogues(turns.assign(session=[1, 1, 2, 2]))
    with pytest.raises(TomlensError, match="'n/a' names no conversation"):
        read_dialogues(turns.assign(conversation=[1, 1, 2, "n/a"]))


def test_a_mapped_prompt_is_taken_as_it_is():
    def row(condition, story, answer):
        whole = f"{story} Where is it? It is in the"
        return {
            "item": 1,
            "condition": condition,
            "full": whole,
            "text": story,
            "question": "Where is it?",
            "answer": answer,
        }

    rows = [row("false_belief", "Anna leaves.", "box"), row("true_belief", "Anna stays.", "bag")]
    assert read_pairs(rows, {"text": "full"})[0].clean == rows[0]["full"]
    assert read_pairs(rows)[0].clean == "Anna leaves. Where is it?"
    assert read_pairs(rows, {"question": None})[0].clean == "Anna leaves."


def test_exact_text_can_be_had(tmp_path):
    (path := tmp_path / "s.csv").write_text('text,label\n"It is in the ",1\nA ___ b ,0\n')
    assert [s.text for s in read_statements(path, exact=True)] == ["It is in the ", "A ___ b "]


@pytest.mark.parametrize("blank", ["[MASK]", "___", "＿＿＿"])
def test_blanks_work_in_every_reader(blank):
    text = f"It is in the {blank}."
    assert read_pairs([PAIR | {"clean": text}])[0].clean == "It is in the"
    assert read_statements([{"text": text, "label": 1}])[0].text == "It is in the"
    assert read_questions([ASKED | {"question": text}])[0].stem == "It is in the"


def saved_book(path, change):
    book = openpyxl.Workbook()
    for row in (PAIR, PAIR.values(), PAIR.values()):
        book.active.append(list(row))
    change(book.active)
    book.save(path)
    return path


def test_a_formula_with_no_stored_value_is_named(tmp_path):
    path = saved_book(tmp_path / "s.xlsx", lambda sheet: sheet.append(["=A2", "=B2", "=C2", "=D2"]))
    with pytest.raises(TomlensError, match="cell A4: its formula has no stored value"):
        read_pairs(path)


def test_whole_columns_merged_cost_nothing(tmp_path):
    plain, merged = saved_book(tmp_path / "plain.xlsx", lambda _: None), tmp_path / "merged.xlsx"
    ranges = b'</sheetData><mergeCells><mergeCell ref="F1:XFD1048576"/></mergeCells>'
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(merged, "w") as target:
        for name in source.namelist():
            target.writestr(name, source.read(name).replace(b"</sheetData>", ranges))
    assert read_pairs(merged) == read_pairs(plain)


def test_a_sheet_past_the_limit_is_refused_before_it_is_parsed(tmp_path, monkeypatch):
    path = saved_book(tmp_path / "s.xlsx", lambda sheet: sheet.cell(1_000_000, 21, "x"))
    monkeypatch.setattr(sheets, "openpyxl_sheet_parser", None)
    with pytest.raises(TomlensError, match="row 1000000 and column 21, over the limit"):
        read_pairs(path)


@pytest.mark.parametrize(
    ("encoding", "story"),
    [
        (
            "cp1250",
            "Małgosia wkłada klucz do pudełka i wychodzi z pokoju. Później szuka go w środku",
        ),
        ("cp1254", "Ayşe anahtarı kutuya koyar ve odadan çıkar. Döndüğünde anahtarı aradığı yer"),
        ("cp1251", "Маша кладёт ключ в коробку и выходит из комнаты. Потом она ищет ключ в"),
        ("gbk", "小明把钥匙放进盒子里然后离开了房间。他回来以后会去找钥匙的地方是"),
        (
            "cp1252",
            "Zoë legt den Schlüssel in die Büchse und verlässt die Küche. Später sucht sie in der",
        ),
    ],
)
def test_a_code_page_is_read_and_named(tmp_path, encoding, story):
    (path := tmp_path / "s.csv").write_bytes(
        f"clean,corrupt,answer,foil\n{story},x {story},a,b\n".encode(encoding)
    )
    with pytest.warns(TomlensWarning, match="is not Unicode, and was read as"):
        assert read_pairs(path)[0].clean == story


def test_files_as_hugging_face_publishes_them(tmp_path):
    label = datasets.ClassLabel(names=["false", "true"])
    data = datasets.Dataset.from_dict({"text": ["A.", "B."], "label": [1, 0]}).cast_column(
        "label", label
    )
    data.to_parquet(tmp_path / "s.parquet")
    lines = "\n".join(map(json.dumps, data.to_list()))
    (tmp_path / "s.jsonl.gz").write_bytes(gzip.compress(lines.encode()))
    for name in ("s.parquet", "s.jsonl.gz"):
        assert read_statements(tmp_path / name) == read_statements(data)
    assert [s.labels["label"] for s in read_statements(data)] == [1, 0]


def test_a_small_archive_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr("tomlens.stories.files.content.MAX_BYTES", 10_000)
    (path := tmp_path / "s.csv.gz").write_bytes(gzip.compress(b"a" * 20_000))
    with pytest.raises(TomlensError, match="over the limit"):
        read_pairs(path)


def test_half_an_emoji_is_named_with_its_row(tmp_path):
    rows = [PAIR, PAIR | {"clean": "Anna smiles \ud83d"}]
    (path := tmp_path / "s.jsonl").write_text("\n".join(map(json.dumps, rows)))
    with pytest.raises(TomlensError, match=r"line 2.*half of a character"):
        read_pairs(path)


def test_an_error_about_columns_lists_them_all():
    with pytest.raises(TomlensError, match=r"'column_0'.*'column_22'"):
        read_pairs([{f"column_{n}": "x" for n in range(23)}])


@pytest.mark.parametrize(
    ("row", "missing"),
    [
        ({"note": "x"}, ["clean", "corrupt", "answer", "foil"]),
        ({"question": "Where?", "a": "box", "b": "bag"}, ["answer"]),
    ],
)
def test_a_table_of_no_kind_gets_the_error_of_the_nearest_kind_or_else_of_pairs(row, missing):
    with pytest.raises(TomlensError) as raised:
        read_items([row], {}, None)
    assert raised.value.missing == missing


def test_an_error_names_the_whole_position_of_a_row_even_with_a_comma_in_it():
    row = {"text": "It is in the", "answer": "box", "item": "1"}
    conditions = {"Anna, 1": "away", "Anna, 2": "away", "Anna, 3": "near"}
    with pytest.raises(TomlensError, match="index 'Anna, 1' has the same item and condition"):
        read_pairs(pd.DataFrame(row | {"condition": conditions}, index=list(conditions)))
