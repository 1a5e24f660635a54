import datetime
import json
import random
import zipfile
from dataclasses import replace

import datasets
import openpyxl
import pandas as pd
import pytest

import tomlens
from tests.samples import made_up_sweep
from tomlens import Pair, TomlensError, TomlensWarning, read_pairs, stories
from tomlens.stories.files import content
from tomlens.stories.pair import span_ranges

FORMATS = ["csv", "tsv", "json", "jsonl", "xlsx"]
HEADER = ["clean", "corrupt", "answer", "foil", "group", "room"]
ROWS = [
    [
        "Zoë leaves, then looks in the",
        'Zoë says "hi"; she looks in the',
        "None",
        "NA",
        "g1",
        "café",
    ],
    ["The code was", "The code is", "007", "no", "g2", "hall"],
]
PAIRS = [Pair(*row[:4], group=row[4], meta={"room": row[5]}) for row in ROWS]


def table(separator=",", rows=(HEADER, *ROWS), end="\n"):
    quoted = (
        [f'"{c.replace(chr(34), chr(34) * 2)}"' if " " in c else c for c in row] for row in rows
    )
    return "".join(separator.join(row) + end for row in quoted)


@pytest.fixture
def saved(tmp_path):
    def save(text, name="stories.csv"):
        (path := tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        return path

    return save


def workbook(path, sheets, change=lambda sheet: None):
    book = openpyxl.Workbook()
    for name, rows in sheets.items():
        sheet = book.create_sheet(name)
        for row in rows:
            sheet.append(row)
    change(sheet)
    book.save(path)
    return path


AS_SAVED = {
    "plain": table(),
    **{f"separator {s!r}": table(s) for s in (";", "\t", "|", ", ", " , ")},
    **{f"line end {end!r}": table(end=end) for end in ("\r\n", "\r", ",\n", "\n\n", "\n,,,,,\n")},
    **{
        name: table().encode(name)
        for name in ("utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252")
    },
    "title": 'Study 2, "final; v3\n\nsep=,\n' + table(),
    "letter case": table(rows=[[f" {name.upper()} " for name in HEADER], *ROWS]),
    "decomposed accents": table().replace("ë", "e\u0308"),
    "no-break spaces": table().replace("The code", "The\xa0code"),
    "two files joined": table(rows=[HEADER, ROWS[0], HEADER, ROWS[1]]),
    "empty first column": table(rows=[["", *row] for row in (HEADER, *ROWS)]),
    "tabs, no quoting": "".join("\t".join(row) + "\n" for row in (HEADER, *ROWS)),
}


@pytest.mark.parametrize("way", AS_SAVED)
def test_a_table_as_people_save_it(saved, way):
    assert read_pairs(saved(AS_SAVED[way])) == PAIRS


def test_other_sources(saved, tmp_path):
    frame = pd.DataFrame(ROWS, columns=[name.title() for name in HEADER])
    records, hub = frame.to_dict("records"), datasets.Dataset.from_pandas(frame)
    texts = [json.dumps({"data": records}), frame.to_json(), json.dumps(frame.to_dict("list"))]
    texts.append(frame.to_json(orient="records", lines=True))
    sources = [frame, frame.set_index("Group"), records, hub, datasets.DatasetDict(test=hub)]
    sources += [saved(text, f"{n}.JSON") for n, text in enumerate(texts)]
    sheets = {"notes": [["About"]], "items": [["Study 2"], [], HEADER, ROWS[0], [], ROWS[1]]}
    for source in [*sources, workbook(tmp_path / "a.xlsx", sheets)]:
        assert read_pairs(source) == PAIRS
    with pytest.raises(TomlensError, match="splits 'train', 'test'"):
        read_pairs(datasets.DatasetDict(train=hub, test=hub))
    with pytest.raises(TomlensError, match=r"index 0, column 'answer'.*keep_default_na"):
        read_pairs(pd.read_csv(saved(table())))


def test_an_encoding_is_never_guessed_in_silence(saved):
    with pytest.warns(TomlensWarning, match=r"1252.*Zoë"):
        read_pairs(saved(table().encode("cp1252")))
    path = saved(table(rows=[HEADER[:4], ["小明去了", "小红去了", "公园", "学校"]]).encode("gbk"))
    with pytest.raises(TomlensError, match=r"Line 2.*not utf-8.*encoding="):
        read_pairs(path, encoding="utf-8")
    assert read_pairs(path, encoding="gbk")[0].answer == "公园"


def test_groups_that_look_alike_are_pointed_out(saved):
    with pytest.warns(TomlensWarning, match="both 'g1' and 'G1'"):
        read_pairs(saved(table().replace("g2", "G1")))


def test_quotation_marks_in_unquoted_tabs_stay_text(saved):
    rows = [HEADER[:4], ['"Go, said Al', "b", "x", "y"], ["c", 'Al said so"', "x", "y"]]
    pairs = read_pairs(saved("".join("\t".join(row) + "\n" for row in rows)))
    assert [[pair.clean, pair.corrupt] for pair in pairs] == [row[:2] for row in rows[1:]]


def test_cells_of_a_workbook_are_what_is_shown(tmp_path):
    def change(sheet):
        sheet["C2"].number_format = "000"
        sheet.merge_cells("E2:E3")
        sheet["XFD1048576"].number_format = "@"

    rows = [HEADER[:5], ["a", "b", 7, 1.5, 12], ["c", "d", True, "no"]]
    pairs = read_pairs(workbook(tmp_path / "a.xlsx", {"s": rows}, change))
    assert [(p.answer, p.foil, p.group) for p in pairs] == [
        ("007", "1.5", "12"),
        ("TRUE", "no", "12"),
    ]
    for cell, cause in {
        datetime.date(2020, 3, 1): "date or time 2020-03-01",
        "#N/A": "error",
    }.items():
        with pytest.raises(TomlensError, match=f"row 2, column 'foil'.*{cause}"):
            read_pairs(workbook(tmp_path / "b.xlsx", {"s": [HEADER[:4], ["a", "b", "x", cell]]}))
    two = workbook(tmp_path / "c.xlsx", {"one": [HEADER, ROWS[0]], "two": [HEADER, ROWS[1]]})
    with pytest.raises(TomlensError, match=r"'one', 'two'. Choose one with sheet="):
        read_pairs(two)
    assert read_pairs(two, sheet="two") == PAIRS[1:]


def test_mapped_columns_marks_and_blanks(saved):
    rows = [["FB story", "TB story", "answer", "foil", "Cue Type"]]
    rows.append(
        [
            "[[who: Al]] [[cue: misses it]]. In the [MASK].",
            "Al [[cue: sees it]]. In the ___",
            "x",
            "y",
            "a",
        ]
    )
    (pair,) = read_pairs(saved(table(rows=rows)), {"clean": "fb story", "corrupt": "TB Story"})
    assert (pair.clean, pair.corrupt) == ("Al misses it. In the", "Al sees it. In the")
    assert span_ranges(pair) == {"who": ((0, 2), (0, 2)), "cue": ((3, 12), (3, 10))}
    assert list(
        made_up_sweep(pd.DataFrame([[1.0]]).to_numpy()[None], [1.0], [pair]).by("Cue Type")
    ) == ["a"]


LONG = [
    ["item", "Condition", "cue", "passage", "answer"],
    *(
        ["1", c, cue, f"Al {v} it, {cue}. In the ___ again.", a]
        for cue in ("said", "shown")
        for c, v, a in [("True Belief", "sees", "bag"), ("false belief", "misses", "box")]
    ),
]


def test_one_row_per_condition(saved):
    path, columns = saved(table(rows=LONG)), {"item": ["item", "cue"]}
    with pytest.raises(TomlensError, match=r"row 4.*row 2 has the same.*\['item', 'cue'\]"):
        read_pairs(path)
    with pytest.warns(TomlensWarning, match="words follow the blank, as in 'again.'"):
        first, second = read_pairs(path, columns)
    assert first == Pair(
        "Al misses it, said. In the",
        "Al sees it, said. In the",
        "box",
        "bag",
        None,
        "1",
        first.meta,
    )
    assert (second.group, second.meta["cue"], second.meta["after_blank"]) == (
        "1",
        "shown",
        "again.",
    )
    assert read_pairs(path, columns, conditions=["TB", "FB"])[0].answer == "bag"

    path = saved(table(rows=[*LONG, ["1", "photo", "said", "A photo", "box"]]))
    with pytest.raises(TomlensError, match=r"'photo'. A pair needs two"):
        read_pairs(path, columns)
    with pytest.warns(TomlensWarning, match="1 row in conditions other"):
        assert len(read_pairs(path, columns, conditions=["FB", "TB"])) == 2
    with pytest.raises(
        TomlensError, match=r"row 4.*1, shown has no row in the condition 'false_belief'"
    ):
        read_pairs(saved(table(rows=LONG[:-1])), columns)


@pytest.mark.parametrize(
    ("text", "name", "message"),
    [
        ("", "a.csv", "is empty"),
        (table(rows=[HEADER]), "a.csv", "no rows"),
        ("clean,corupt,answer,foil\na,b,c,d", "a.csv", "no column 'corrupt'.*'corupt'"),
        ("clean,corrupt,answer,foil,Foil\na,b,c,d,e", "a.csv", "two columns named 'foil'"),
        (table() + "a, then b,c,x,y,g,r\n", "a.csv", "row 4: it has 7 cells.*column 7"),
        (table() + "a, then b,c,x,y,g,\n", "a.csv", "row 4: it has 7 cells"),
        (table() + 'a,"b,x,y,g,r\n', "a.csv", "row 4 .*column 2: a quotation mark"),
        (table() + '"a\nb",c,x,y,g,r\nd,e,,y,g,r', "a.csv", r"row 5 \(line 6\), column 'answer'"),
        (table() + "a,a,x,y,g,r", "a.csv", "row 4: the clean and corrupt prompts are identical"),
        (table() + "a ___ b ___,c,x,y,g,r", "a.csv", "row 4, column 'clean': it has 2 blanks"),
        (table() + "a,[[cue: c,x,y,g,r", "a.csv", "column 'corrupt'.*'cue' is not closed"),
        ('[{"clean": 1,}]', "a.json", "not JSON at line 1, column"),
        ('{"a": 1}\n{"a": 1, "a": 2}', "a.jsonl", "line 2.*'a' twice"),
        ("[[1]]", "a.json", "record 1: it is a list"),
        ("[" * 33 + "]" * 33, "a.json", "nested more than 32"),
        ("[" * 200_000, "a.json", "nested more than 32"),
        ("clean", "a.xlsx", "damaged"),
        (b"\xd0\xcf\x11\xe0", "a.xls", "old Excel"),
    ],
    ids=lambda value: str(value)[-20:],
)
def test_a_fault_is_named_with_its_place(saved, text, name, message):
    with pytest.raises(TomlensError, match=message):
        read_pairs(saved(text, name))


def test_sizes_past_the_limit_are_refused_unread(saved, tmp_path, monkeypatch):
    assert len(read_pairs(saved(table() + f"{'a' * 200_000},b,x,y,g,r"))[2].clean) == 200_000
    monkeypatch.setattr(content, "MAX_BYTES", 100_000)
    with zipfile.ZipFile(tmp_path / "bomb.xlsx", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/sheet.xml", "0" * 200_000)
    for name in ("stories.csv", "bomb.xlsx"):
        with pytest.raises(TomlensError, match="over the limit"):
            read_pairs(tmp_path / name)


def test_statements(saved):
    path = saved("Text;Oracle;label_mood;Group;Split\nA;TRUE;007;1;Fit\nB;0;None;2;test")
    found = [(s.text, s.labels, s.group, s.split) for s in tomlens.read_statements(path)]
    assert found == [
        ("A", {"oracle": 1, "mood": "007"}, "1", "fit"),
        ("B", {"oracle": 0, "mood": "None"}, "2", "test"),
    ]
    assert tomlens.read_statements(path, {"labels": ["group"]})[0].labels == {"group": 1}


@pytest.mark.parametrize("answers", [("bag", "BOX"), ("B", "a)"), ("2", "1"), ("1", "0")])
def test_an_answer_by_text_letter_or_number(saved, answers):
    path = saved("question,A,B,C,answer\nq,box,bag,,{}\nr,box,bag,jar,{}".format(*answers))
    found = [(q.options, q.answer) for q in tomlens.read_questions(path)]
    assert found == [(("box", "bag"), "bag"), (("box", "bag", "jar"), "box")]


def test_numbers_that_could_count_either_way_are_refused(saved):
    path = saved('question,options,answer\nq,"[""box"", ""bag""]",1')
    with pytest.raises(TomlensError, match=r"row 2, column 'answer'.*from_1.*from_0"):
        tomlens.read_questions(path)
    assert tomlens.read_questions(path, key="from_0")[0].answer == "bag"


@pytest.mark.parametrize("suffix", FORMATS)
def test_what_is_written_is_read_back(tmp_path, suffix):
    rng = random.Random(0)
    pieces = [
        "=1+1",
        "'",
        '"',
        ",",
        ";",
        "\t",
        "\n",
        " ",
        "-x",
        "@",
        "é",
        "___",
        "[[a: b]]",
        "_x0041_",
        "\x07",
    ]

    def text():
        return "".join(rng.choices(pieces, k=3)) + rng.choice("ab") + rng.choice(pieces)

    odd = [
        Pair(f"{text()}1", text(), "=A1", "007", meta={"Note": text(), "answer": n, "tag": "-1"})
        for n in range(40)
    ]
    pairs = stories.belief_vs_reality(4)
    control = replace(stories.control(pairs, "reality")[0], meta=None, group=None)
    questions = [*stories.questions(pairs), *stories.questions(PAIRS)]
    labelled = [tomlens.Statement("a", {"Mood": "1", "b": True}, split="fit")]
    path = tmp_path / f"out.{suffix}"
    for kind, sets in {
        "pairs": [PAIRS, odd, [*pairs, control]],
        "questions": [questions],
        "statements": [stories.statements(pairs), labelled],
    }.items():
        for items in sets:
            getattr(tomlens, f"write_{kind}")(items, path)
            assert getattr(tomlens, f"read_{kind}")(path) == items


def test_written_text_is_never_a_formula(tmp_path):
    pairs = [Pair("=1+1", " @x", "-1", "+y", group="=g", meta={"=key": "=v"})]
    written = pd.read_csv(tomlens.write_pairs(pairs, tmp_path / "a.csv"), dtype=str)
    assert not any(cell.lstrip()[0] in "=+-@" for cell in [*written, *written.iloc[0]])
    sheet = openpyxl.load_workbook(tomlens.write_pairs(pairs, tmp_path / "a.xlsx")).active
    assert {cell.data_type for row in sheet for cell in row} == {"s"}
    assert sheet["A2"].value == "=1+1"
