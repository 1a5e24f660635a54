import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import tomlens
from tests import tiny
from tests.samples import EQUAL, UNEQUAL, transfers
from tomlens.edits.sites import HOOKS
from tomlens.engine.fast import unedited
from tomlens.engine.fast.batch import Batch
from tomlens.engine.fast.runner import FastRunner
from tomlens.engine.model.view import ModelView
from tomlens.engine.runners.jobs import Copy, Item, Job, Pass, Patch
from tomlens.engine.runners.metrics import METRICS, logit_diff
from tomlens.engine.runners.reference import ReferenceRunner


def assert_same_sweep(model, pairs, site, **options):
    fast = tomlens.patch(model, pairs, site, engine="fast", **options)
    slow = tomlens.patch(model, pairs, site, engine="reference", **options)
    assert (fast.engine, slow.engine) == ("fast", "reference")
    for name in ("scores", "clean", "corrupt"):
        assert_allclose(getattr(fast, name), getattr(slow, name), atol=1e-4, rtol=0)
    # A patch that changes nothing would prove nothing. Probabilities are tiny, hence the share.
    assert abs(fast.raw).max() > min(1e-3, 0.01 * abs(fast.clean).max())


@pytest.mark.parametrize("site", HOOKS)
def test_every_site_of_each_architecture(any_model, site):
    pair = (EQUAL if site == "pattern" else UNEQUAL)[1]
    assert_same_sweep(any_model, [pair], site, at="cue", layers=[0, 1])
    assert_same_sweep(any_model, [pair], site, at="last", direction="noise", layers=2)


@pytest.mark.parametrize("site", HOOKS)
def test_every_site_place_and_direction(model, site):
    # Each token of one short pair: the reference needs a pass for every cell.
    short = tomlens.Pair("Anna does not see it in", "Anna sees it in", "red box", "jar")
    if site == "pattern":
        short = tomlens.Pair("Anna stays and sees", "Anna leaves and sees", "red box", "jar")
    pair = (EQUAL if site == "pattern" else UNEQUAL)[1]
    for direction in ("denoise", "noise"):
        assert_same_sweep(model, [short], site, at="each", direction=direction, layers=1)
        for at, layers in {"spans": 0, "last": None, "all": [0, 2], "cue": [0, 1]}.items():
            assert_same_sweep(model, [pair], site, at=at, direction=direction, layers=layers)


@pytest.mark.parametrize("ablation", ["zero", "mean", "resample"])
@pytest.mark.parametrize("site", ["resid", "mlp", "head", "k", "pattern"])
def test_ablations(model, site, ablation):
    pairs = EQUAL if site == "pattern" else UNEQUAL
    assert_same_sweep(model, pairs, site, at="spans", ablation=ablation, layers=[0, 2])


@pytest.mark.parametrize("metric", METRICS)
def test_metrics(any_model, metric):
    assert_same_sweep(any_model, UNEQUAL, "resid_post", at="last", metric=metric)


def random_job(rng, view):
    """Passes with many edits over sites, layers and spans, copied from anywhere in any text."""

    def tokens(least, most):
        return tuple(rng.randrange(3, 9) for _ in range(rng.randint(least, most)))

    start = tokens(1, 4)
    items = [Item(start + tokens(2, 12), (tokens(1, 3), tokens(1, 3))) for _ in range(3)]
    passes = []
    for _ in range(12):
        item, edits = rng.choice(items), []
        places = [(site, layer) for site in HOOKS for layer in range(tiny.LAYERS)]
        for site, layer in rng.sample(places, rng.randint(0, 5)):
            source = rng.choice(items)
            reach = min(len(item.prompt), len(source.prompt))
            count = rng.randint(1, reach)
            to = tuple(rng.sample(range(reach if site == "pattern" else len(item.prompt)), count))
            origin = to if site == "pattern" else tuple(rng.choices(range(reach), k=count))
            heads = view.heads(site)
            head = rng.choice([None, *range(heads or 0)])
            new = rng.choice([Copy(source, origin), Copy(source, origin), Copy(item, to), 0.0])
            edits.append(Patch(site, layer, head, to, new))
        passes.append(Pass(item, tuple(edits)))
    return Job(items[0], passes)


def test_many_edits_in_one_pass_whatever_the_batch_size(every_model):
    view, rng = ModelView(every_model), random.Random(0)
    jobs = [random_job(rng, view) for _ in range(5)]
    expected = ReferenceRunner(view).score(jobs, [logit_diff], lambda _: None)
    runner = FastRunner(view)
    for runner.budget.max_nodes, runner.budget.max_rows in [(1, 1), (40, 25), (10_000, 10_000)]:
        scores = runner.score(jobs, [logit_diff], lambda _: None)
        assert_allclose(np.array(scores), np.array(expected), atol=1e-4, rtol=0)


def test_a_batch_equals_its_pairs_run_alone(any_model):
    pairs = [*UNEQUAL, *EQUAL]
    together = tomlens.patch(any_model, pairs, "head", engine="fast").scores
    for index, pair in enumerate(pairs):
        alone = tomlens.patch(any_model, [pair], "head", engine="fast").scores
        assert_allclose(together[index], alone[0], atol=1e-4, rtol=0)


def test_cells_before_the_first_difference_run_no_block(model, monkeypatch):
    pair = tomlens.Pair("Anna puts it in the box", "Anna puts it in the bag", "is", "was")
    tomlens.patch(model, [pair], "resid", engine="fast")
    entries, run = [], Batch.run
    monkeypatch.setattr(Batch, "run", lambda self: entries.extend(self.entries) or run(self))
    sweep = tomlens.patch(model, [pair], "resid", engine="fast")
    assert sum(stage == 0 for _, stage in entries) == tiny.LAYERS
    assert_allclose(sweep.raw[:, :-1], 0, atol=1e-6)
    assert_allclose(sweep.effect[:, -1], 1, atol=1e-4)


@pytest.mark.parametrize("site", ["resid", "head", "pattern"])
def test_every_tensor_follows_the_model_and_not_the_default_device(model, site):
    expected = tomlens.patch(model, transfers(2), site, ablation="mean", engine="fast").scores
    with torch.device("meta"):
        scores = tomlens.patch(model, transfers(2), site, ablation="mean", engine="fast").scores
    assert_allclose(scores, expected)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
@pytest.mark.parametrize("architecture", tiny.ARCHITECTURES)
def test_on_a_gpu(build, kind, architecture):
    assert_same_sweep(build(architecture, kind).to("cuda"), UNEQUAL, "head", at="spans")


def test_a_large_tree_attends_by_branch_with_the_same_result(any_model, monkeypatch):
    monkeypatch.setattr(unedited, "_MAX_NODES_FOR_MASK", 0)
    assert_same_sweep(any_model, UNEQUAL, "mlp", at="cue")


@pytest.mark.parametrize("site", ["resid", "pattern"])
def test_a_shared_beginning_carries_over_to_the_next_chunk(any_model, site, small_chunks):
    lead = "Cara puts the red jar in the blue room and then leaves. "
    pairs = [
        replace(p, clean=lead + p.clean, corrupt=lead + p.corrupt, spans=None) for p in transfers(3)
    ]
    small_chunks(1)
    edits = tomlens.scale(0, 0.5, site="mlp")
    assert_same_sweep(any_model, pairs, site, at="all", layers=1, edits=edits)
