from dataclasses import replace

import pandas as pd
import pytest

import tomlens
from tests import tiny
from tests.cli.test_belief_commands import figures
from tests.cli.test_cli import run
from tests.samples import bigtom_row, write_bigtom
from tomlens.cli.stimuli import Stimuli, read_test_sets
from tomlens.stories.question import find_twins


@pytest.fixture(scope="module")
def file(planted, tmp_path_factory):
    """A workbook that says nothing of where its stories came from."""
    pairs = [replace(p, controls=None, meta={"lab": p.meta["order"]}) for p in planted.pairs(16)]
    return tomlens.write_pairs(pairs, tmp_path_factory.mktemp("own") / "my stories.xlsx")


@pytest.fixture
def command(monkeypatch, tmp_path):
    return lambda name, *options: run(
        monkeypatch, "--model", "planted", "--out", tmp_path, "--overwrite", *options, command=name
    )


def test_a_file_works_in_every_command(planted, file, command, tmp_path):
    def saved(name):
        return tomlens.load_result(tmp_path / f"{name}.tomlens")

    assert command("evaluate", "--stories", file, "--by", "Lab", "--robustness") == 0
    assert (saved("evaluation").accuracy["both"].value, figures(tmp_path)) == (1, 3)
    assert set(pd.read_csv(tmp_path / "by_1.csv")["Lab"]) == {"plain", "swapped"}
    assert command("patch", "--stories", file, "--n", 6) == 0
    assert (sorted(saved("heads").top(3)), len(saved("heads").pairs)) == (planted.heads, 6)
    assert command("probe", "--stories", file) == 0
    assert saved("probes").target == "correct"
    assert (
        command(
            "steer",
            "--stories",
            file,
            "--k",
            1,
            "--alpha",
            1,
            "--also",
            "unexpected_contents",
            "--also-n",
            2,
        )
        == 0
    )
    assert len(saved("study").tests["unexpected_contents"].questions) == 4
    assert command("lookbacks", "--stories", file, "--n", 4) == 0
    assert saved("last").iia.values[[0, -1]].tolist() == [0, 1]


def test_each_kind_of_file_is_told_by_its_columns(planted, command, tmp_path):
    pairs = planted.pairs(12)
    asked = tomlens.write_questions(tomlens.stories.questions(pairs), tmp_path / "q.csv")
    stated = tomlens.write_statements(tomlens.stories.statements(pairs), tmp_path / "s.jsonl")
    assert command("evaluate", "--stories", asked, "--method", "generation") == 0
    assert tomlens.load_result(tmp_path / "evaluation.tomlens").rates["both"].value == 1
    assert command("patch", "--stories", asked, "--n", 2) == 0
    assert command("probe", "--stories", stated, "--target", "oracle") == 0
    assert "only probe takes" in command("patch", "--stories", stated)
    (tmp_path / "p.csv").write_text("one,two,answer,foil\nAnna sees the,Ben sees the,box,bag")
    assert "no column 'clean' or 'corrupt'" in command("evaluate", "--stories", tmp_path / "p.csv")
    columns = ["--column", "clean=One", "--column", "corrupt=two"]
    assert command("evaluate", "--stories", tmp_path / "p.csv", *columns) == 0


def test_models_compare_in_one_table(command, tmp_path):
    other = tiny.save_model("llama", tmp_path / "model", 400)
    assert command("evaluate", "--model", other, "--n", 2, "--method", "text") == 0
    table = pd.read_csv(tmp_path / "evaluation.csv").query("rate == 'accuracy'")
    assert (table["model"].tolist(), figures(tmp_path)) == (["planted", str(other)], 1)
    assert command("evaluate", "--test", "hints", "--n", 2, "--reasoning", 2) == 0
    assert tomlens.load_result(tmp_path / "hints.tomlens").reasoning is not None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--test", "dreams"], "Unknown test"),
        (["--by", "colour"], "no key 'colour'"),
        (["--reasoning", 5], "belongs to --test"),
        (["--sheet", "a"], "belong to a file"),
        (["--model", "./no/such/model"], "Unknown model"),
    ],
)
def test_bad_input(command, tmp_path, options, message):
    assert message in command("evaluate", *options)
    assert not list(tmp_path.iterdir())


def test_two_test_sets_of_one_name_are_both_kept(planted, tmp_path):
    paths = [
        str(tomlens.write_pairs(planted.pairs(n), tmp_path / str(n) / "a.csv")) for n in (1, 2)
    ]
    assert list(map(len, read_test_sets(paths, 9, 0, twins=False).values())) == [1, 2]


def test_a_sheet_of_lettered_questions_by_item_and_condition():
    rows = [(1, "TrueBelief", "Al sees it.", "B"), (1, "FalseBelief", "Al naps.", "A")]
    table = pd.DataFrame(rows, columns=["Item", "Condition", "Story", "Answer"])
    table = table.assign(question="Where?", option_a="box", option_b="bag")
    assert find_twins(tomlens.read_questions(table)) == [(0, 1)]
    with pytest.raises(tomlens.TomlensError, match="read_questions"):
        tomlens.read_pairs(table)
    assert tomlens.read_pairs(table.assign(Answer=["bag", "box"]))[0].answer == "box"


def test_the_seed_draws_the_scenarios_of_bigtom_from_each_of_its_splits(tmp_path):
    data = write_bigtom(tmp_path / "bigtom.csv", map(bigtom_row, range(40)))

    def drawn(seed):
        sets = Stimuli("bigtom", data, n=6, seed=seed).probing_sets()
        assert sets.choose_target("condition", "oracle") == "condition"
        return {statement.meta["row"] for statement in sets.main.statements}

    rows = drawn(0)
    splits = ["test" if row < 20 else "fit" if row % 5 else "select" for row in rows]
    assert sorted(splits) == ["fit", "fit", "select", "test", "test", "test"]
    assert rows == drawn(0) != drawn(1)
