"""The fast engine's form for a GPU, run on any device and judged by the reference."""

import random
from collections import Counter

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from torch.overrides import TorchFunctionMode

import tomlens
from tests.engine.fast.test_fast_equals_reference import assert_same_sweep, random_job
from tests.samples import EQUAL, UNEQUAL, transfers
from tomlens.edits.sites import HOOKS, SCORES
from tomlens.engine.fast import tiles
from tomlens.engine.fast.budget import Budget
from tomlens.engine.fast.device import pretend_gpu
from tomlens.engine.fast.runner import FastRunner
from tomlens.engine.model.view import ModelView
from tomlens.engine.runners.jobs import Hide, Item, Job, Pass, Patch, PlacedEdits, TokenEdit
from tomlens.engine.runners.metrics import kl, logit_diff
from tomlens.engine.runners.reference import ReferenceRunner


@pytest.fixture
def gpu_form():
    with pretend_gpu(1e9):
        yield


def score(runner, jobs, metric=logit_diff):
    return np.array(runner.score(jobs, [metric], lambda _: None))


@pytest.mark.parametrize("metric", [logit_diff, kl])
def test_many_edits_at_every_site_whatever_the_tile(any_model, gpu_form, monkeypatch, metric):
    view, rng = ModelView(any_model), random.Random(1)
    jobs = [random_job(rng, view) for _ in range(3)]
    assert {p.site for job in jobs for run in job.passes for p in run.patches} == set(HOOKS)
    knockout = Pass(jobs[0].clean, (Patch(SCORES, 1, None, (2,), Hide((0, 1))),))
    jobs = [Job(job.clean, [*job.passes, knockout]) for job in jobs]
    expected = score(ReferenceRunner(view), jobs, metric)
    for rows in (1, 5, 64):
        monkeypatch.setattr(tiles, "_TILE_ROWS", rows)
        assert_allclose(score(FastRunner(view), jobs, metric), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("site", ["head", "pattern"])
@pytest.mark.parametrize("options", [{"ablation": "mean"}, {"screen": 2}])
def test_ablations_and_gradients_over_several_chunks(model, gpu_form, small_chunks, site, options):
    small_chunks(1)
    edits = tomlens.scale(0, 0.5, site="mlp")
    assert_same_sweep(model, EQUAL[:2], site, at="all", layers=1, edits=edits, **options)


def test_prompts_with_the_same_answers_share_a_readout(model, gpu_form):
    assert_same_sweep(model, [*transfers(4), *UNEQUAL], "mlp", at="last")


def test_a_value_that_is_not_finite_reaches_only_its_readers(model, gpu_form):
    item = Item((3, 4, 5, 6), ((7,), (8,)))
    breaking = (TokenEdit("v", 0, None, lambda values: values * torch.nan),)
    broken = Item(item.prompt, item.answers, (PlacedEdits(breaking, frozenset([2]), False),))
    passes = [Pass(item, (Patch("v", 0, None, (1,), new),)) for new in (torch.inf, 0.0)]
    jobs, view = [Job(item, [*passes, Pass(broken), Pass(item)])], ModelView(model)
    found = score(FastRunner(view), jobs)
    assert np.isnan(found).ravel().tolist() == [True, False, True, False]
    assert_allclose(found, score(ReferenceRunner(view), jobs), atol=1e-4)


def test_a_layer_attends_once_and_never_waits(model, gpu_form):
    class Counting(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            calls[func.__name__] += 1
            return func(*args, **kwargs or {})

    waits = []
    for layers in ([1], [1], [0, 1, 2]):  # the first call also checks the model
        calls = Counter()
        with Counting():
            tomlens.patch(model, transfers(3), "resid", layers=layers, engine="fast")
        waits.append([calls[name] for name in ("__bool__", "item", "tolist", "cpu", "as_tensor")])
    assert waits[1] == waits[2]
    # Three layers, in the unedited run and in one batch.
    assert calls["scaled_dot_product_attention"] == 6


def test_batches_follow_the_free_memory_of_the_fullest_gpu(model, monkeypatch):
    view = ModelView(model)
    view.device, _ = view.devices = [torch.device("cuda", 0), torch.device("cuda", 1)]
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda gpu: ([6400, 1500][gpu.index], 9000))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda _: 300)
    monkeypatch.setattr(torch.cuda, "memory_allocated", lambda _: 200)
    assert Budget(view).max_numbers == 100
