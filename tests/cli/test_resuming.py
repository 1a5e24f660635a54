"""An interrupted command goes on from where it was, and cleans up after itself."""

from pathlib import Path

import pytest

import tomlens
from tests.cli.test_cli import run
from tomlens.engine.run.loop import Loop

SMALL = ["--model", "planted", "--n", 2]
EXPERIMENTS = [f"--experiment={name}" for name in tomlens.lookbacks.EXPERIMENTS[:3]]


class Work:
    """Lists the size of each stage that is computed, and presses Ctrl-C before stage `stop_at`."""

    def __init__(self, monkeypatch):
        self.stages, self.stop_at, original = [], None, Loop.run

        def run(loop, label, pieces, compute, **options):
            def counted(todo, *rest):
                if len(self.stages) == self.stop_at:
                    raise KeyboardInterrupt
                self.stages.append((label, len(todo)))
                return compute(todo, *rest)

            return original(loop, label, pieces, compute if loop.is_running else counted, **options)

        monkeypatch.setattr(Loop, "run", run)

    def restart(self, stop_at=None):
        done, self.stages, self.stop_at = self.stages, [], stop_at
        return done


@pytest.fixture
def work(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    return Work(monkeypatch)


def tables(folder):
    return {path.name: path.read_bytes() for path in Path(folder).glob("*.csv")}


def folders(folder):
    return [path for path in Path(folder).iterdir() if path.is_dir()]


QUICK = [
    ["lookbacks", "--n", 2, *EXPERIMENTS, "--knockout"],
    ["lookbacks", "--n", 2, "--stories", "false_belief"],
    ["report", "--n", 4, "--k", 1],
    ["patch", "--n", 2],
    ["evaluate", "--n", 2, "--stories", "false_belief", "--test", "hints"],
]
SLOW = [
    ["probe", "--n", 12],
    ["steer", "--n", 12, "--k", 1, "--alpha", 1, "--n-random", 1, "--no-transfer"],
    ["localize", "--n", 10, "--localizer", "LB simple", "--n-random", 1],
]


@pytest.mark.parametrize(
    "line",
    [*QUICK, *(pytest.param(line, marks=pytest.mark.slow) for line in SLOW)],
    ids=lambda line: line[0],
)
def test_a_repeated_command_does_only_the_rest(line, work, monkeypatch, capsys):
    def command(out):
        return run(monkeypatch, *line[1:], "--model", "planted", "--out", out, command=line[0])

    assert command("whole") == 0
    stop = len(work.stages) - 1
    whole = work.restart(stop_at=stop)
    assert stop > 0
    assert command("parts") == 130
    assert capsys.readouterr().err.endswith("\nInterrupted. Repeat the same command to resume.\n")
    assert work.restart() == whole[:stop]
    assert command("parts") == 0
    assert work.stages == whole[stop:]
    assert tables("parts") == tables("whole") != {}
    assert folders("parts") == folders("whole") == []


def test_lookbacks_keeps_the_experiments_that_are_done(work, monkeypatch):
    def command(out, experiments):
        options = "--model", "planted", "--n", 2, "--out", out, *experiments
        return run(monkeypatch, *options, command="lookbacks")

    assert command("two", EXPERIMENTS[:2]) == 0
    two = len(work.restart())
    assert command("whole", EXPERIMENTS) == 0
    whole = work.restart(stop_at=two)
    assert command("parts", EXPERIMENTS) == 130
    work.restart()
    assert command("parts", EXPERIMENTS) == 0
    assert work.stages == whole[two:] != []
    assert tables("parts") == tables("whole")


@pytest.mark.parametrize(
    ("out", "page"), [([], "report-1/index.html"), (["--out=a.html"], "a.html")]
)
def test_a_report_finds_its_progress_again(out, page, work, monkeypatch):
    options = "--model", "planted", "--n", 2, "--k", 1, *out
    work.restart(stop_at=1)
    assert run(monkeypatch, *options, command="report") == 130
    (first,) = work.restart()
    assert run(monkeypatch, *options, command="report") == 0
    assert work.stages[0] != first
    assert [path.name for path in Path().iterdir()] == [Path(page).parts[0]]
    assert "checkpoint" not in Path(page).read_text("utf-8").rpartition("The same in Python")[2]


def test_the_function_resumes_from_its_checkpoint(planted, work):
    def report():
        return tomlens.report(planted.model, planted.pairs(2), k=1, checkpoint="kept")

    first = report()
    assert work.restart()
    assert (report().findings, work.stages) == (first.findings, [])
    assert b"checkpoint" not in first.render().rpartition(b"The same in Python")[2]


def test_a_named_checkpoint_stays_and_serves_another_folder(work, monkeypatch):
    for out, computes in (("one", True), ("two", False)):
        options = *SMALL, "--checkpoint", "kept", "--out", out
        assert run(monkeypatch, *options, command="evaluate") == 0
        assert (bool(work.restart()), folders(out)) == (computes, [])
    assert tables("one") == tables("two")


def test_another_run_and_a_users_files_leave_each_other_alone(work, monkeypatch):
    def command(*more):
        return run(monkeypatch, *SMALL, "--out", "out", *more, command="patch")

    work.restart(stop_at=0)
    assert command() == 130
    (kept,) = folders("out")
    (mine := folders(kept)[0] / "notes.txt").write_text("mine")
    before = set(kept.rglob("*"))
    work.restart()
    assert command("--seed", 1) == 0
    assert (set(kept.rglob("*")), tables("out")) == (before, {})
    assert command() == 0
    assert tables("out")
    assert [path for path in kept.rglob("*") if path.is_file()] == [mine]


def test_align_keeps_its_checkpoint_for_more_steps(work, monkeypatch, readers):
    pytest.importorskip("peft")
    options = "--model", readers[0].original_model.name_or_path, "--n", 7, "--layer", 0, "--out=out"
    assert run(monkeypatch, *options, "--steps", 1, command="align") == 0
    (kept,) = folders("out")
    trained = set(kept.glob("*/align-*"))
    assert run(monkeypatch, *options, "--steps", 2, command="align") == 0
    assert set(kept.glob("*/align-*")) == trained != set()
    assert len(tomlens.load_result("out/adapter.tomlens").record["losses"]) == 2
