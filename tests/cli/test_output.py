"""A command never destroys what it did not make, and can be run twice."""

import sys

import pytest

import tomlens
from tests import tiny
from tests.samples import transfers
from tomlens import TomlensError
from tomlens.cli import main as cli


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    return [tiny.save_model(name, tmp_path_factory.mktemp(name), 400) for name in ("llama", "gpt2")]


@pytest.fixture
def run(monkeypatch, models):
    def run(*arguments, command="evaluate", model=models[0]):
        given = [command, "--model", model, *arguments]
        monkeypatch.setattr(sys, "argv", ["tomlens", *map(str, given)])
        with pytest.raises(SystemExit) as stopped:
            cli.main()
        return stopped.value.code

    return run


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", ["evaluation.csv", "index.html", "evaluation.tomlens"])
def test_a_users_file_stops_the_run_before_the_model_loads(run, tmp_path, name):
    (tmp_path / name).write_text("clean,corrupt,answer,foil\nAnna,Ben,box,bag\n")
    before = contents(tmp_path)
    stories = ["--stories", tmp_path / name] if name.endswith(".csv") else []
    assert "--overwrite" in run(*stories, "--out", tmp_path, model="./no/such/model")
    assert contents(tmp_path) == before
    assert run("--n", 2, "--out", tmp_path, "--overwrite") == 0
    assert (tmp_path / name).read_bytes() != before[tmp_path / name]


def test_stories_that_tomlens_wrote_are_not_the_runs_own(run, tmp_path):
    path = tomlens.write_pairs(transfers(2), tmp_path / "evaluation.csv")
    before = path.read_bytes()
    assert "not written by this run" in run("--stories", path, "--out", tmp_path)
    assert path.read_bytes() == before


def test_two_runs_in_one_folder_stay_apart_and_each_can_be_repeated(run, models, tmp_path):
    options = ["--n", 2, "--out", tmp_path]
    assert run(*options) == 0
    first = {path: held for path, held in contents(tmp_path).items() if path.name[0] != "."}
    for _ in range(2):
        assert run(*options, model=models[1]) == 0
    (second,) = (path for path in tmp_path.iterdir() if path.is_dir())
    assert first.items() <= contents(tmp_path).items()

    names = set(contents(tmp_path))
    assert run(*options) == 0
    assert set(contents(tmp_path)) == names
    for folder, model in zip((tmp_path, second), models, strict=True):
        assert tomlens.load_result(folder / "evaluation.tomlens").record["model"] == str(model)


def test_a_tilde_is_the_home_folder(run, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.chdir(tmp_path)
    assert run("--n", 2, "--out=~/x") == 0
    assert (tmp_path / "home" / "x" / "index.html").is_file()
    assert not (tmp_path / "~").exists()


def test_a_report_keeps_a_users_page(model, no_passes, tmp_path):
    (tmp_path / "index.html").write_text("mine")
    for out in (tmp_path, tmp_path / "index.html"):
        with pytest.raises(TomlensError, match="overwrite=True"):
            tomlens.report(model, transfers(4), out=out)
    assert (tmp_path / "index.html").read_text() == "mine"


def test_other_stories_in_the_same_file_are_another_run(run, tmp_path):
    for n in (2, 3):
        path = tomlens.write_pairs(transfers(n), tmp_path / "s.csv")
        assert run("--stories", path, "--out", tmp_path / "u") == 0
    saved = sorted((tmp_path / "u").rglob("evaluation.tomlens"))
    assert sorted(len(tomlens.load_result(path).pairs) for path in saved) == [2, 3]
