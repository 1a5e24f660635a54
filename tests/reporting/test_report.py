import html
import re
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tomlens
from tests.cli.test_cli import run
from tests.samples import EQUAL, made_up_sweep, transfers
from tomlens import TomlensError
from tomlens.reporting import findings

SAVED = sorted((Path(__file__).parents[1] / "results" / "format_1").glob("*.tomlens"))


def body(path):
    page = path.read_text(encoding="utf-8")
    return page[page.rindex("<body>") :]


@pytest.fixture(scope="module")
def known(planted, tmp_path_factory):
    folder = tmp_path_factory.mktemp("report")
    return tomlens.report(planted.model, planted.pairs(24), k=3, out=folder), folder


def test_the_planted_model_gets_its_known_answers(known):
    task, where, heads, probes, same, ablated, steered = known[0].findings.values()
    assert task.startswith("Passes")
    assert "the last token in layer 2" in where
    assert re.search(r"no mind in it: 2.3, (1.2, 1.5|1.5, 1.2).$", heads)
    assert "“protagonist”. Decodable beyond word counts" in probes
    assert "1 of the 3 heads" in same
    assert "(2.3)" in same
    assert ablated.startswith("The heads matter more")
    assert steered.startswith("The steering vectors matter more")


def test_random_weights_get_nulls(shared):
    found = tomlens.report(shared("llama", "bridge"), transfers(5), k=2).findings
    assert list(found) != [] == [a for a in found.values() if re.search("Passes|s matter more", a)]
    assert "Not tested: a head needs 6 scenarios" in found["Which heads carry it?"]
    assert "no non-mental control" in found["Which heads carry it?"]


def test_swapped_answers_are_said_in_the_findings(planted):
    pairs = [replace(pair, answer=pair.foil, foil=pair.answer) for pair in planted.pairs(4)]
    assert "gap is negative" in findings.in_the_stream(
        tomlens.patch(planted.model, pairs, "resid", at="spans")
    )


def test_overlap_is_found_where_there_is_one(planted, planted_probes):
    def said(*heads):
        changes = np.zeros((8, 3, 8))
        changes[:, *np.transpose(heads)] = 1
        sweep = made_up_sweep(changes, np.linspace(2, 3, 8))
        return findings.same_heads(sweep, 5, planted_probes.view("protagonist"))

    assert said((2, 3), planted.decoy).startswith("More than by chance: 2")
    assert said((0, 0), (0, 1)).startswith("Not shown to be: 0")


def test_the_page_is_whole_and_its_code_repeats_it(known, planted):
    report, folder = known
    page = body(folder / "index.html")
    assert all(html.escape(answer) in page for answer in report.findings.values())
    assert page.count("Plotly.newPlot") == 9
    assert "src=" not in page
    assert {path.stem for path in folder.glob("*.tomlens")} == set(report.results)

    names = {"tomlens": tomlens, "model": planted.model, "pairs": planted.pairs(24)}
    exec(html.unescape(re.findall("<pre>(.*?)</pre>", page, re.S)[0]), names)
    for name, result in report.results.items():
        ours, theirs = (r.to_frame().select_dtypes("number") for r in (result, names[name]))
        assert_allclose(ours, theirs, atol=1e-4)
    assert not [
        note for name in ("ablated", "steered") for note in names[name].notes if "held" in note
    ]


def test_too_few_scenarios_for_probes_are_said(shared, tmp_path):
    found = tomlens.report(shared("llama", "bridge"), EQUAL, k=1, out=tmp_path / "one.html")
    assert found.findings["What do probes decode?"].startswith("Not tested. The statements have 2")
    assert [path.name for path in tmp_path.iterdir()] == ["one.html"]


@pytest.mark.parametrize(
    ("pairs", "options", "message"),
    [
        (EQUAL[:1], {}, "none can be held out"),
        (EQUAL, {"k": 13}, "only 12 heads"),
        (EQUAL, {"out": __file__}, "Cannot write"),
        (EQUAL, {"statements": ["text"]}, "Statement"),
    ],
)
def test_bad_input(model, no_passes, pairs, options, message):
    with pytest.raises(TomlensError, match=message):
        tomlens.report(model, pairs, **options)


def test_the_command_keeps_an_earlier_report(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "report-1").mkdir()
    assert run(monkeypatch, "--model", "planted", "--n", 4, command="report") == 0
    assert "Where is the effect?" in capsys.readouterr().out
    assert "tomlens report --model planted --n 4" in body(tmp_path / "report-2" / "index.html")


@pytest.mark.parametrize("path", SAVED, ids=lambda path: path.stem)
def test_show_opens_every_kind(path, tmp_path, monkeypatch, capsys):
    assert run(monkeypatch, path, "--out", tmp_path / "page.html", command="show") == 0
    assert repr(tomlens.load_result(path)) in capsys.readouterr().out
    assert "Plotly.newPlot" in body(tmp_path / "page.html")


@pytest.mark.slow
def test_show_needs_no_torch(tmp_path):
    arguments = ["show", str(SAVED[0].with_stem("sweep")), "--out", str(tmp_path / "a.html")]
    code = f"import sys, tomlens.cli.main as c; c.app({arguments}, standalone_mode=False); "
    said = subprocess.check_output([sys.executable, "-c", code + "print('torch' in sys.modules)"])
    assert said.endswith(b"False\n")


def test_show_names_what_is_wrong(monkeypatch):
    assert "sweep.tomlens" in run(monkeypatch, SAVED[0].parent, command="show")
    assert "ends in .html" in run(monkeypatch, SAVED[0], "--out", SAVED[0], command="show")
    assert "missing.tomlens" in run(monkeypatch, "missing.tomlens", command="show")


@pytest.mark.parametrize("seed", [0, 1])
def test_twelve_scenarios_find_the_planted_heads_and_not_the_decoy(planted, seed):
    found = tomlens.report(planted.model, planted.pairs(12, seed), seed=seed, progress=False)
    heads, said = found.results["heads"], list(found.findings.values())
    assert list(map(tuple, np.argwhere(heads.significant.values))) == planted.heads
    assert found.results["probes"].verdict.startswith("Decodable")
    assert said[0].startswith("Passes")
    assert "3 heads that patching finds" in said[4]
    assert "2.6" not in said[2] + said[4]
    assert "vectors matter more" in said[6]
    assert len(found.results["steered"].pairs) == 12
