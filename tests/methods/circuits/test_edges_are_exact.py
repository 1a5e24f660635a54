"""Edges' estimates and patches, beside hooks written by hand and sums that must hold."""

import gc

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import tomlens
from tests import families, tiny
from tests.methods.circuits import edges_by_hand
from tests.samples import EQUAL, UNEQUAL
from tomlens.engine.edges.lineup import line_up, span_order
from tomlens.engine.edges.patched import PatchedRun
from tomlens.engine.edges.sides import Sides
from tomlens.engine.run.edges import EdgePatch, EdgeRunner, graph_of
from tomlens.engine.run.experiment import Experiment

EDGES = [
    ("embed", "L0H1", "v"),
    ("embed", "L1H2", "k"),
    ("L0H1", "L1H3", "k"),
    ("MLP0", "L1H0", "q"),
    ("L0H2", "L2H3", "v"),
    ("L0H3", "MLP1", ""),
    ("L1H0", "logits", ""),
]
# Each has a part that edges must handle: a norm over all heads and none before them, a factor on
# what a layer writes, experts and attention sinks, and an interleaved rotation.
UNUSUAL = [] if tiny.HAS_HOOKED else ["olmo2", "granite", "gpt_oss", "cohere"]


@pytest.fixture(scope="module", params=UNUSUAL)
def unusual(request, tmp_path_factory):
    return tomlens.load_model(families.save(request.param, tmp_path_factory.mktemp("family")))


def runner_for(model, pairs, at="spans"):
    experiment = Experiment(model, progress=False)
    lineups = line_up(experiment.encode(pairs), at)
    graph = graph_of(experiment.view, span_order(lineups))
    return EdgeRunner(experiment, graph, lineups), graph, lineups


def check_by_hand(model):
    pair = EQUAL[0]
    runner, graph, lineups = runner_for(model, [pair], "all")
    numbers = [graph.numbers(*edge, "all")[0] for edge in EDGES]
    links = list(enumerate(lineups[0].partners))
    estimates, _ = runner.score("", [lineups], 2)
    patched, unedited = runner.patch(
        "", lineups, [EdgePatch(np.array([n]), False) for n in numbers]
    )
    exact = [edges_by_hand.exact(model, pair, edge, links) for edge in EDGES]
    assert_allclose(unedited[0, 0, 0] - patched[0], exact, atol=1e-4, rtol=0)
    expected = [edges_by_hand.estimate(model, pair, edge, links, 2) for edge in EDGES]
    assert_allclose(estimates[0, numbers], expected, atol=1e-4, rtol=0)
    assert np.median(np.abs([exact, expected])) > 3e-4


def check_sums(model):
    """On prompts of unequal length, with answers of several tokens."""
    runner, graph, lineups = runner_for(model, UNEQUAL)
    every = np.flatnonzero(graph.is_edge)
    some = np.random.default_rng(0).random(len(every)) < 0.6
    sets = [(every, True), (every[:0], True), (every, False), (every[some], True)]
    sets.append((every[~some], False))
    patched, unedited = runner.patch("", lineups, [EdgePatch(*one) for one in sets])
    plain = tomlens.evaluate(model, UNEQUAL, engine="reference")
    clean, corrupt = plain.clean.values, plain.corrupt.values
    assert_allclose(unedited[..., 0].T, [clean, corrupt], atol=1e-4, rtol=0)
    assert_allclose(patched.T[:3], [clean, corrupt, corrupt], atol=1e-4, rtol=0)
    assert_allclose(patched[:, 3], patched[:, 4], atol=1e-4, rtol=0)
    assert abs(patched[:, 3, None] - unedited[..., 0]).min() > 1e-3

    if any("experts" in name for name, _ in model.named_modules()):
        return  # the choice of experts jumps between the prompts, which no gradient shows
    scores, _ = runner.score("", [[one] for one in lineups], 200)
    from_embedding = graph.ends(np.arange(scores.shape[1])).sender == 0
    assert_allclose(scores[:, from_embedding].sum(1), clean - corrupt, rtol=0.03, atol=3e-3)


def test_edges_equal_hooks_written_by_hand(any_model):
    check_by_hand(any_model)


def test_both_ends_are_exact_and_the_estimates_add_up_to_the_gap(any_model):
    check_sums(any_model)


def test_unusual_families(unusual):
    check_by_hand(unusual)
    check_sums(unusual)


def test_verified_edges_at_spans_of_unequal_length_equal_hooks_written_by_hand(model):
    pair = tomlens.Pair(**vars(UNEQUAL[0]) | {"foil": "bag"})
    verified = tomlens.find_circuit(model, [pair], verify=30).verified
    (lineup,) = runner_for(model, [pair])[2]
    # The embedding's edges into values also carry the tokens that have no partner.
    rows = verified.query("not (sender == 'embed' and into == 'v')").groupby("span").head(2)
    assert rows["span"].nunique() > 1
    for row in rows.itertuples(index=False):
        both = zip(enumerate(lineup.partners), lineup.spans[0], strict=True)
        links = [link for link, span in both if span == row.span and link[1] is not None]
        assert row.exact == pytest.approx(edges_by_hand.exact(model, pair, row, links), abs=1e-4)


def test_spans_add_up_to_pooled_edges_however_the_pairs_are_batched(model):
    pairs = [*EQUAL, UNEQUAL[1]]
    runner, graph, lineups = runner_for(model, pairs)
    together, _ = runner.score("", [lineups], 3)
    runner, _, lineups = runner_for(model, pairs, "all")
    runner._budget.max_rows = 2
    apart, _ = runner.score("", [[one] for one in lineups], 3)
    assert_allclose(together.reshape(len(graph.spans), -1).sum(0), apart.sum(0), atol=1e-4, rtol=0)


def test_half_precision_gives_the_scores_of_float32(build, monkeypatch):
    monkeypatch.setenv("TOMLENS_HALF", "native")
    model = build("llama", dtype="bfloat16")
    half = tomlens.find_circuit(model, UNEQUAL, verify=3)
    model.original_model.to(torch.float32)
    full = tomlens.find_circuit(model, UNEQUAL, verify=3)
    for name in ("scores", "exact"):
        assert_allclose(half.data[name], full.data[name], atol=1e-4, rtol=0)


def test_a_batch_is_freed_without_the_garbage_collector(model):
    runner, _, lineups = runner_for(model, UNEQUAL)
    gc.collect()
    gc.disable()
    try:
        runner.score("", [lineups], 1)
        runner.patch("", lineups, [EdgePatch(np.arange(9), True)])
        assert not [one for one in gc.get_objects() if type(one) in (Sides, PatchedRun)]
    finally:
        gc.enable()
