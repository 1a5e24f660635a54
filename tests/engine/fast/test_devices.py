"""With no second device at hand, "meta" stands in: it too refuses tensors from elsewhere."""

from functools import partial

import pytest
import torch
from numpy.testing import assert_allclose
from transformers import AutoModelForCausalLM

import tomlens
from tests import tiny
from tests.samples import EQUAL
from tomlens import TomlensError
from tomlens.cli.models import OneModel
from tomlens.edits.sites import HOOKS
from tomlens.engine.fast.layout import find_layout
from tomlens.engine.fast.runner import FastRunner
from tomlens.engine.model import loading
from tomlens.engine.model.view import ModelView
from tomlens.engine.run.experiment import Experiment
from tomlens.engine.runners.jobs import Copy, Pass, Patch


@pytest.mark.parametrize("architecture", ["gpt2", "gemma2"])
def test_values_and_edits_follow_their_layers_device(build, architecture):
    model = build(architecture)
    edits = [
        tomlens.add_vector([1], torch.ones(32), site="mlp"),
        tomlens.project_out([2], torch.ones(32), site="resid"),
    ]
    find_layout(ModelView(model))  # which has to see numbers
    model.blocks[1].to("meta"), model.blocks[2].to("meta")
    experiment = Experiment(model, format=None, engine="fast", progress=False, edits=edits)
    (pair,) = experiment.encode(EQUAL[:1])
    late = tuple(range(5, len(pair.clean)))
    passes = [
        Pass(pair.corrupt.item, (Patch(site, layer, None, late, Copy(pair.clean.item, late)),))
        for site in HOOKS
        for layer in (0, 1)
    ]
    keys = [("resid_post", 0), ("resid_post", 2)]
    for values in FastRunner(experiment.view).record(passes, keys, late[-1:]):
        assert [values[key].device.type for key in keys] == ["cpu", "meta"]


def test_a_device_map_loads_and_gives_the_same_numbers(shared, tmp_path):
    folder = tiny.save_model("llama", tmp_path)
    expected = tomlens.patch(shared("llama", "bridge"), EQUAL, "head")
    found = tomlens.patch(tomlens.load_model(folder, device_map="auto"), EQUAL, "head")
    assert found.engine == "fast"
    assert_allclose(found.scores, expected.scores, atol=1e-4)
    with pytest.raises(TomlensError, match="Unknown device_map"):
        tomlens.load_model(folder, device_map="everywhere")


@pytest.mark.skipif(torch.cuda.device_count() < 1, reason="needs a GPU")
def test_on_gpus(shared, tmp_path):
    model = tomlens.load_model(tiny.save_model("llama", tmp_path), device_map="balanced")
    for options in ({}, {"screen": 3}, {"ablation": "mean"}):
        found, expected = (
            tomlens.patch(one, EQUAL, "head", engine="fast", **options).scores
            for one in (model, shared("llama", "bridge"))
        )
        assert_allclose(found, expected, atol=1e-3)


@pytest.mark.parametrize(("has_gpu", "expected"), [(True, "cuda"), (False, "cpu")])
def test_a_gpu_is_taken_when_there_is_one(tmp_path, monkeypatch, has_gpu, expected):
    folder, asked, empty = str(tiny.save_model("llama", tmp_path)), [], torch.empty

    def boot(_, device, **options):
        asked.append(device)
        raise torch.OutOfMemoryError

    monkeypatch.setattr(torch.cuda, "is_available", lambda: has_gpu)
    monkeypatch.setattr(torch, "empty", lambda *size, **_: empty(*size))
    monkeypatch.setattr(loading.TransformerBridge, "boot_transformers", boot)
    for load in (
        partial(tomlens.load_model, folder),
        OneModel(model=folder).load,
        OneModel(model=folder, device="cpu").load,
    ):
        with pytest.raises(TomlensError, match="does not fit the GPU"):
            load()
    assert asked == [expected, expected, "cpu"]


def test_a_model_keeps_the_type_that_it_was_saved_in(tmp_path):
    folder = str(tiny.save_model("llama", tmp_path))
    AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(folder)
    assert ModelView(OneModel(model=folder).load()).dtype == torch.bfloat16
    assert ModelView(tomlens.load_model(folder, dtype="float32")).dtype == torch.float32
