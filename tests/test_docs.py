"""Runs each page's Python in order, on small models and few stories, and parses its commands."""

import re
import shlex
from functools import partial
from pathlib import Path

import pandas as pd
import pytest
import typer

import tomlens
from tests import samples
from tests.browser import CHROMIUM
from tomlens import behaviour, localizers, lookbacks, stories
from tomlens.cli.main import app
from tomlens.stories.benchmarks import catalogue

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The planted model knows only the words of its own stories.
FREE_TEXT = {"behaviour", "benchmarks", "dialogue", "interchange", "questions", "robustness"}


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


def at_most(most, function, *arguments, n=None, **options):
    return function(*arguments, n=min(n or most, most), **options)


@pytest.fixture(scope="module")
def readers(build):
    """Two tiny models, with room for long texts and whole tokens for their common words."""
    corpus = [dialogue.text for dialogue in stories.negotiations(40)]
    corpus += [f"{a.question} {a.answer}" for d in stories.negotiations(8) for a in d.asks]
    corpus += [pair.clean + pair.corrupt for pair in stories.false_belief(16)]
    corpus += [pair.clean + pair.corrupt for pair in behaviour.pairs("private", n=4)]
    return [build(name, context=2048, corpus=corpus) for name in ("llama", "gpt2")]


@pytest.fixture
def files(tmp_path, monkeypatch):
    """The user's own files, and invented rows in the layouts of the published sets."""
    monkeypatch.chdir(tmp_path)
    rows = [
        [item, cue, f"{kind} Belief", f"{item} {cue} {words}. It is in the ___.", answer]
        for item in ("Anna", "Ben", "Cara", "Dan")
        for cue in ("naps", "reads")
        for kind, words, answer in [("False", "outside", "box"), ("True", "nearby", "bag")]
    ]
    table = pd.DataFrame(rows, columns=["item", "cue", "condition", "text", "answer"])
    table.to_csv("stimuli.csv", index=False)
    table.query("cue == 'naps'").to_excel("stories.xlsx", index=False)
    samples.write_bigtom(Path("bigtom.csv"), map(samples.bigtom_row, range(4)))
    story = "1 The key is in the box.\n2 Al exited the den.\n3 Bo moved the key to the bag.\n4 "
    asked = {
        "memory": ("Where was the key at the beginning?", "box"),
        "first_order_0_no_tom": ("Where will Bo look for the key?", "bag"),
        "second_order_0_tom": ("Where does Bo think that Al searches for the key?", "box"),
        "reality": ("Where is the key really?", "bag"),
        "first_order_1_tom": ("Where will Al look for the key?", "box"),
        "second_order_1_tom": ("Where does Al think that Bo searches for the key?", "box"),
    }
    Path("test.txt").write_text("".join(f"{story}{q}\t{a}\t1\n" for q, a in asked.values()))
    Path("test.trace").write_text("".join(f"enter,{kind},false_belief\n" for kind in asked))
    monkeypatch.setattr(catalogue, "download", lambda _: tmp_path)


@pytest.mark.parametrize("page", [p for p in PAGES if blocks(p, "python")], ids=lambda p: p.stem)
def test_the_python_runs(page, planted, readers, lookback, files, monkeypatch):
    model = readers[0] if page.stem in FREE_TEXT else planted.model
    if page.stem == "lookbacks":
        model = lookback.model
    if page.stem == "localizers":
        known = tomlens.planted.localizer_model()
        model = known.model
        monkeypatch.setattr(
            localizers, "study", partial(localizers.study, **known.sets, n_random=1)
        )
        saved = tomlens.load_result(ROOT / "tests/results/format_1/across_models.tomlens")
        # It needs five different models, and has its own tests.
        monkeypatch.setattr(localizers, "across_models", lambda _: saved)
    monkeypatch.setattr(tomlens, "load_model", lambda _: model, raising=False)
    if page.stem == "figures" and not CHROMIUM:
        pytest.skip("needs Chrome or Chromium")
    for module, name, most in [
        (stories, "false_belief", 12),
        (behaviour, "run", 2),
        (behaviour, "pairs", 4),
        (lookbacks, "overview", 2),
        (localizers, "localize", 20),
    ]:
        monkeypatch.setattr(module, name, partial(at_most, most, getattr(module, name)))

    pairs = stories.false_belief(n=12)
    train, test = tomlens.split(pairs)
    heads = tomlens.patch(model, train, "head") if page.stem != "lookbacks" else None
    names = {"tomlens": tomlens, "model": model, "pairs": pairs, "train": train, "test": test}
    names |= {"heads": heads, "sweep": heads, "my_pairs": test, "other_model": readers[1]}
    names |= {"models": [model], "ask_your_provider": lambda _: "[0.5, 0.5, 0.5]"}
    for number, code in enumerate(blocks(page, "python"), start=1):
        exec(compile(code, f"{page.name}, block {number}", "exec"), names)


def test_the_commands_parse():
    text = "\n".join(code for page in PAGES for code in blocks(page, "sh")).replace("\\\n", " ")
    text = text.replace("$ARGS", re.search('ARGS="(.*)"', text)[1])
    commands = re.findall(r"(?:^|-- )tomlens (.*)", text, re.M)
    assert len(commands) > 10
    for command in commands:
        name, *arguments = shlex.split(command, comments=True)
        typer.main.get_command(app).commands[name].make_context(name, arguments)
