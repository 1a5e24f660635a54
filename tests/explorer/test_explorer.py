import gc
import re
import threading
import weakref
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose

import tomlens
from tests.samples import UNEQUAL, transfers
from tomlens import TomlensError
from tomlens.edits.sites import HOOKS
from tomlens.engine.fast import unedited
from tomlens.engine.run.options import Engine
from tomlens.explorer import session
from tomlens.explorer.worker import shared_worker


def act(explorer, **choices):
    """What the front end does, and the work that follows."""
    with explorer.hold_trait_notifications():
        for name, value in choices.items():
            setattr(explorer, f"_{name}", value)
    shared_worker().wait()
    return explorer


def send(explorer, message):
    explorer._handle_custom_msg({"do": message}, [])


def opened(model, pairs, **options):
    explorer = tomlens.explore(model, pairs, **options)
    send(explorer, "start")
    return act(explorer)


def answer(explorer, side, run):
    (row,) = (r for r in explorer._scores["rows"] if (r["side"], r["name"]) == (side, run))
    return row["answer"][0]


@pytest.fixture
def explorer(planted):
    return opened(planted.model, planted.pairs(8))


@pytest.fixture
def gate(monkeypatch):
    """Holds the scores of an edit until it is opened, and lists the edits that were asked for."""
    reached, go, asked, score = threading.Event(), threading.Event(), [], session.evaluate

    def held(*arguments, edits, **options):
        if edits is not None:
            asked.append(repr(edits))
            reached.set()
            assert go.wait(30)
        return score(*arguments, edits=edits, **options)

    monkeypatch.setattr(session, "evaluate", held)
    yield reached, go, asked
    go.set()


def test_a_head_shows_its_effects_attention_and_probe(explorer, planted):
    sweep = tomlens.patch(planted.model, planted.pairs(8), "head")
    assert_allclose(explorer._grid["values"], sweep.effect, atol=1e-5)
    detail = act(explorer, cell=[2, 3], pair=1)._detail
    assert_allclose(detail["changes"], sweep.scores[:, 2, 3] - sweep.corrupt, atol=1e-4)
    tokens = detail["sides"][0]["tokens"]
    assert "".join(token["text"] for token in tokens[1:]) == sweep.pairs[1].clean
    assert [token["patched"] for token in tokens] == [False] * (len(tokens) - 1) + [True]
    assert sum(token["attention"] for token in tokens) == pytest.approx(1, abs=1e-4)
    assert explorer._probe.startswith("Probe for 'protagonist': 1.00")


def test_the_relay_moves_answers_and_the_decoy_does_not(explorer, planted):
    act(explorer, heads=[[2, 3]], action="steer", strength=2.0)
    assert (
        answer(explorer, "corrupt", "edited") > 0.9 > 0.1 > answer(explorer, "corrupt", "unedited")
    )
    assert answer(explorer, "corrupt", "random heads") < 0.1
    assert explorer._replies["edited"][1] != explorer._replies["unedited"][1]
    assert answer(act(explorer, heads=[list(planted.decoy)]), "corrupt", "edited") < 0.1


@pytest.mark.parametrize(("action", "at"), [("ablate", "last"), ("steer", "cue"), ("steer", "all")])
def test_the_code_repeats_the_screen(shared, action, at, monkeypatch):
    monkeypatch.setattr("plotly.graph_objects.Figure.show", lambda _: None)
    model, pairs = shared("llama", "bridge"), transfers(6)
    explorer = act(opened(model, pairs, format=tomlens.Format(chat=True), seed=3), at=at)
    act(explorer, cell=[1, 2], pair=2, heads=[[0, 1], [1, 2]], action=action, strength=0.75)
    assert not explorer._error
    printed = {}
    names = {"tomlens": tomlens, "model": model, "pairs": pairs}
    names["print"] = lambda name, *values: printed.update({str(name): values})
    exec(explorer.code, names)
    assert_allclose(names["sweep"].scores, explorer.sweep.scores, atol=1e-5)
    for run in ("unedited", "edited", "random heads"):
        shown = [answer(explorer, side, run) for side in ("clean", "corrupt")]
        assert_allclose(printed[run][:2], shown, rtol=1e-3)
    assert all(printed[run][2] == explorer._replies[run] for run in ("unedited", "edited"))


def test_every_site_and_place_opens_a_cell(shared):
    explorer = opened(shared("llama", "bridge"), transfers(2))
    for site in HOOKS:
        for at in explorer._menu["places"][site]:
            grid = act(explorer, site=site, at=at)._grid
            act(explorer, cell=[1] if grid["axis"] == "layer" else [1, 1])
            assert (explorer._error, len(explorer._detail["changes"])) == ("", 2), (site, at)


def test_only_the_latest_position_of_the_slider_is_computed(explorer, gate):
    reached, go, asked = gate
    explorer._heads = [[2, 3]]
    assert reached.wait(30)
    for strength in (0.2, 0.4, 0.6, 0.75):
        explorer._strength = strength
    go.set()
    assert act(explorer)._scores["strength"] == explorer._replies["strength"] == 0.75
    assert {re.search(r"\((.*)\)", edits)[1] for edits in asked} == {"by 0", "by 0.25"}


def test_a_move_runs_only_the_last_tokens(explorer, monkeypatch):
    act(explorer, heads=[[1, 2]], action="steer")
    rows, run = [], unedited.from_heads
    monkeypatch.setattr(unedited, "from_heads", lambda *a: rows.append(len(a[2])) or run(*a))
    act(explorer, strength=3.0)
    assert 0 < max(rows) <= 2 * 8


@pytest.mark.parametrize("at", ["reply", "cue", "everywhere"])
def test_a_prefix_cache_changes_no_score(any_model, at):
    prefixes = {}
    for factor in (0, 2):
        options = {"edits": tomlens.scale([(0, 1), (1, 2)], factor, at=at), "controls": False}
        expected = tomlens.evaluate(any_model, UNEQUAL, engine="reference", **options)
        found = tomlens.evaluate(any_model, UNEQUAL, engine=Engine("fast", prefixes), **options)
        assert_allclose([found.clean, found.corrupt], [expected.clean, expected.corrupt], atol=1e-3)
    assert bool(prefixes) == (at != "everywhere")


def test_cancel_stops_the_work_and_it_can_run_again(explorer, gate):
    reached, go, _ = gate
    explorer._heads = [[2, 3]]
    assert reached.wait(30)
    send(explorer, "cancel")
    go.set()
    assert (act(explorer)._error, explorer._scores, explorer._status) == ("Cancelled.", {}, {})
    send(explorer, "run")
    assert (act(explorer)._error, explorer._scores["strength"]) == ("", 1)


def test_progress_and_errors_show_in_the_widget(shared):
    explorer, shares = opened(shared("llama", "bridge"), UNEQUAL), []
    explorer.observe(lambda change: shares.append(change.new.get("share")), "_status")
    assert "pattern" in act(explorer, site="pattern")._error
    assert act(explorer, site="mlp")._error == ""
    assert 0 in shares


def test_a_cell_of_the_notebook_makes_it_forget(build):
    model = build("llama")
    explorer = act(opened(model, transfers(2)), heads=[[1, 2]])
    before = answer(explorer, "clean", "unedited")
    shared_worker().pause()
    next(model.embed.parameters()).data.mul_(-1)
    shared_worker().resume()
    assert explorer._grid["is_old"]
    assert not np.isclose(answer(act(explorer, strength=0.5), "clean", "unedited"), before)


def test_a_closed_explorer_lets_go_of_its_model(planted):
    explorer = opened(planted.model, planted.pairs(2))
    kept = weakref.ref(explorer._session)
    explorer.close()
    del explorer
    gc.collect()
    assert kept() is None


def test_a_steering_of_nothing_says_so(explorer):
    act(explorer, at=explorer._session.spans[0])
    assert "nothing to steer along" in act(explorer, heads=[[2, 3]], action="steer")._error


def test_bad_input_is_refused_at_once(model, planted_probes, no_passes):
    with pytest.raises(TomlensError, match="another model"):
        tomlens.explore(model, UNEQUAL, probes=planted_probes)
    with pytest.raises(TomlensError, match="probes must be"):
        tomlens.explore(model, UNEQUAL, probes="mine")
    with pytest.raises(TomlensError, match="context"):
        tomlens.explore(model, [tomlens.Pair("box " * 200 + "in", "a", "box", "bag")])


def test_the_widget_sets_one_named_value_at_a_time():
    """anywidget's model has set(key, value) alone, though Jupyter's also takes an object."""
    source = (Path(tomlens.__file__).parent / "explorer/explorer.js").read_text(encoding="utf-8")
    calls = re.findall(r"model\.set\((.*)\);", source)
    assert calls
    assert all(re.fullmatch(r"[`\"][^,]+[`\"], .+", call) for call in calls)


def test_a_foil_of_more_words_than_the_answer_shows_its_whole_probability(model):
    pairs = [replace(pair, foil=f"{pair.foil} in the") for pair in UNEQUAL]
    explorer = act(opened(model, pairs), heads=[[2, 3]])
    row = next(
        r for r in explorer._scores["rows"] if (r["side"], r["name"]) == ("clean", "unedited")
    )
    whole = tomlens.evaluate(model, pairs, metric=lambda out: out.foil_logprobs.sum(1).exp())
    found = explorer._session.probabilities(None)["clean"]["foil"]
    assert_allclose(found, whole.clean, rtol=1e-3)
    assert row["foil"][0] == pytest.approx(found.mean(), abs=1e-4)
    explorer.close()
