import csv
import hashlib
import io
import re
from collections import Counter, defaultdict

import pytest

from tests.samples import bigtom_row, write_bigtom
from tomlens import TomlensError, read_benchmark
from tomlens.stories.pair import check_pairs, span_ranges
from tomlens.stories.statement import label_of


def digest(content):
    return hashlib.sha256(content.encode() if isinstance(content, str) else content).hexdigest()


@pytest.fixture
def small(tmp_path):
    return write_bigtom(tmp_path / "bigtom.csv", [bigtom_row(n) for n in range(3)])


def as_reference_files(bigtom):
    files = defaultdict(io.StringIO)
    for q in bigtom:
        task, condition, shown = (q.meta[key] for key in ("task", "condition", "belief_shown"))
        name = f"{int(shown or task == 'percept_to_belief')}_{task}_{condition}"
        (wrong,) = set(q.options) - {q.answer}
        csv.writer(files[name], delimiter=";").writerow([q.story, q.question, q.answer, wrong])
    return {name: files[name].getvalue() for name in sorted(files)}


def test_the_conditions_are_the_references_files_but_for_one_key(bigtom_csv):
    theirs, ours = (
        as_reference_files(read_benchmark("bigtom", bigtom_csv, compat=c)) for c in (True, False)
    )
    joined = "".join(theirs.values()).encode()
    assert (len(theirs), len(joined)) == (25, 2_893_317)
    assert digest(joined) == "085e0d15e53d096b2bde5cc9785e27640d98fdd35f0286101a6680bc5b5fbe66"
    assert digest(ours["0_forward_belief_true_belief"]).startswith("220c1be62f33")
    assert digest(ours["0_forward_belief_false_belief"]).startswith("c4ceadb26e6e")
    assert [name for name in ours if ours[name] != theirs[name]] == [
        "1_percept_to_belief_true_belief"
    ]


@pytest.mark.parametrize(
    ("task", "hashes"),
    [
        ("forward_belief", ("a67e6ec556d2b4a9", "54bd9d7341484bbc")),
        ("forward_action", ("be9c7d07dfdb0abe", "abd7d8463f376604")),
        ("backward_belief", ("953dd1e869f637cb", "9898c75cc6b0cdd9")),
    ],
)
def test_the_probe_prompts(bigtom_csv, task, hashes):
    for compat, expected in enumerate(hashes):
        statements = read_benchmark("bigtom", bigtom_csv, compat=bool(compat)).statements(task)
        assert digest("\n".join(s.text for s in statements)).startswith(expected)
        assert [label_of(s, "joint") for s in statements] == [3, 0, 1, 2] * 200


def test_not_gives_the_forward_conditions_away(bigtom_csv):
    bigtom = read_benchmark("bigtom", bigtom_csv)

    def negated(task, condition):
        stories = [question.story for question in bigtom.questions(task, condition)]
        endings = [re.split(r"(?<=\.) ", story.strip(), maxsplit=4)[-1] for story in stories]
        return sum(bool(re.search(r"\bnot\b", ending)) for ending in endings)

    beliefs, controls = ("true_belief", "false_belief"), ("true_control", "false_control")
    asked = [
        ("forward_belief", beliefs),
        ("backward_belief", beliefs),
        ("forward_belief", controls),
    ]
    assert [negated(task, c) for task, conditions in asked for c in conditions] == [
        0,
        200,
        0,
        1,
        0,
        189,
    ]


def test_every_published_pair_is_usable(bigtom_csv):
    bigtom = read_benchmark("bigtom", bigtom_csv.parent)
    for task in ("forward_belief", "forward_action", "backward_belief"):
        assert len(check_pairs(bigtom.pairs(task, belief_shown=True))) == 200


def test_splits_share_no_scenario_unless_compat(tmp_path):
    path = write_bigtom(tmp_path / "b.csv", [bigtom_row(n) for n in range(200)])
    statements = read_benchmark("bigtom", path).statements()
    assert Counter(s.split for s in statements) == {"fit": 320, "select": 80, "test": 400}
    assert len({(s.group, s.split) for s in statements}) == 200

    later = read_benchmark("bigtom", path, compat=True).statements()[400:]
    assert {later[n].split for n in (132, 309, 341, 196, 246)} == {"select"}
    fitted = {s.group for s in later if s.split == "fit"}
    assert Counter(s.group in fitted for s in later if s.split == "select") == {True: 76, False: 4}


def test_pairs_statements_and_questions(small):
    bigtom = read_benchmark("bigtom", small)
    assert len(bigtom) == 25 * 3
    pair = bigtom.pairs()[1]
    assert (pair.answer, pair.foil) == (bigtom_row(1)[11], bigtom_row(1)[8])
    clean, corrupt = span_ranges(pair)["ending"]
    assert (pair.clean[slice(*clean)], pair.corrupt[slice(*corrupt)]) == tuple(
        bigtom_row(1)[2:0:-1]
    )
    assert "believes" not in pair.clean
    assert "believes" in bigtom.pairs(belief_shown=True)[1].clean

    def claims(*arguments, **options):
        found = bigtom.statements(*arguments, **options)
        return [(s.text.split("\n")[1], label_of(s, "joint")) for s in found[: len(found) // 3]]

    salt, rice = "Belief: The jar holds Maldon salt.", "Belief: The jar holds rice."
    assert claims() == [(rice, 3), (salt, 0), (salt, 1), (rice, 2)]
    assert claims(conditions="false_control") == [(salt, 3), (rice, 0)]
    assert claims("forward_action")[:2] == [
        ("Action: Wash the jar.", 3),
        ("Action: Use the jar.", 0),
    ]
    crossed = bigtom.statements(crossed=True)
    assert Counter((" not " in s.text, label_of(s, "joint")) for s in crossed) == {
        (negated, joint): 3 for negated in (False, True) for joint in range(4)
    }
    assert bigtom.questions("percept_to_belief")[0].answer == bigtom_row(0)[11]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_again_reads_the_same(small, tmp_path, encoding):
    other = tmp_path / "other.csv"
    other.write_bytes((small.read_text() + "\n;;\n").encode(encoding))
    assert list(read_benchmark("bigtom", other)) == list(read_benchmark("bigtom", small))


@pytest.mark.parametrize("written", ['"Oh," she says.', '"""Oh,"" she says."'])
def test_quotation_marks_are_kept(tmp_path, written):
    row = bigtom_row(0)
    path = write_bigtom(tmp_path / "b.csv", [[row[0], written, *row[2:]]])
    assert read_benchmark("bigtom", path)[0].story.endswith(' "Oh," she says.')


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda row: row[:-1], "18 fields, not 19"),
        (lambda row: [row[0].replace("Ada wants tea. ", ""), *row[1:]], "4 sentences"),
        (lambda row: [row[0] + " And more", *row[1:]], "6 sentences and 5 full stops"),
        (lambda row: [*row[:2], "", *row[3:]], "field 2 is empty"),
        (lambda row: [*row[:8], "Rice.", *row[9:]], "field 8 must be"),
    ],
)
def test_a_malformed_row_is_named(tmp_path, damage, message):
    path = write_bigtom(tmp_path / "b.csv", [bigtom_row(0), bigtom_row(1), damage(bigtom_row(2))])
    with pytest.raises(TomlensError, match=f"row 2 .*line 3.*{message}"):
        read_benchmark("bigtom", path)


def test_other_bad_input(small, tmp_path):
    (tmp_path / "latin.csv").write_bytes("\n咖啡馆".encode("gbk"))
    (tmp_path / "empty.csv").touch()
    for name, message in {
        "none": "no file",
        "latin": "line 2.*1 fields",
        "empty": "no rows",
    }.items():
        with pytest.raises(TomlensError, match=message):
            read_benchmark("bigtom", tmp_path / f"{name}.csv")
    with pytest.raises(TomlensError, match="Unknown benchmark"):
        read_benchmark("big", small)
    with pytest.raises(TomlensError, match="Unknown task"):
        read_benchmark("bigtom", small).pairs("forward")
