"""A checkpoint is used only by a run that is shown to be the same."""

import importlib
import random
import sys
from types import ModuleType

import pytest
import torch

import tomlens
from tests.samples import transfers
from tomlens import TomlensError, TomlensWarning
from tomlens.engine.model.fingerprints import NoFingerprintError, digest

PAIRS = transfers(3)


def sweep(model, folder, **options):
    return tomlens.patch(model, PAIRS, "head", layers=[2], checkpoint=folder, **options)


def test_another_function_is_refused_though_the_first_pair_scores_the_same(model, tmp_path):
    def scaled(factor):
        # The last layer's first position reaches no answer, so no score shows the difference.
        return tomlens.transform([(2, 0)], lambda x: x * factor, at=0)

    first = sweep(model, tmp_path, edits=scaled(1))
    assert sweep(model, tmp_path, edits=scaled(1)).effect.equals(first.effect)
    with pytest.raises(TomlensError, match=r"another run.*edits"):
        sweep(model, tmp_path, edits=scaled(0))


def test_a_changed_helper_of_a_metric_is_refused(model, tmp_path, monkeypatch):
    source = "def cap(x): return x.clamp(max={})\ndef metric(out): return cap(out.logits[:, 5])\n"
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    (tmp_path / "own_metric.py").write_text(source.format(1000))
    module = importlib.import_module("own_metric")
    for _ in range(2):
        sweep(model, tmp_path / "run", metric=importlib.reload(module).metric)
    (tmp_path / "own_metric.py").write_text(source.format(999))
    with pytest.raises(TomlensError, match=r"another run.*metric"):
        sweep(model, tmp_path / "run", metric=importlib.reload(module).metric)
    del sys.modules["own_metric"]


def test_a_run_with_no_fingerprint_is_not_resumed(model, tmp_path):
    edits = tomlens.transform([(0, 0)], lambda x: x * random.choice([1]))
    with pytest.warns(TomlensWarning, match=r"No checkpoint is read or kept.*random"):
        sweep(model, tmp_path, edits=edits)
    assert not list(tmp_path.iterdir())


def test_one_changed_number_in_any_weight_is_another_model(build, tmp_path):
    model = build("llama")
    sweep(model, tmp_path)
    with torch.no_grad():
        model.embed.W_E[-1, 3] += 1
    with pytest.raises(TomlensError, match=r"another run.*model"):
        sweep(model, tmp_path)


def test_a_digest_follows_what_a_function_reads():
    def reading(value):
        return lambda x: x + value["shift"]

    ones = [digest(reading({"shift": torch.ones(3)})) for _ in range(2)]
    assert ones[0] == ones[1] != digest(reading({"shift": torch.zeros(3)}))


def test_a_digest_follows_a_module_that_is_passed_on_and_refuses_chance():
    settings = ModuleType("settings")

    def scaled(x, given):
        return x * given.FACTOR

    def now(factor):
        settings.FACTOR = factor
        return digest(lambda x: scaled(x, settings))

    assert now(1) == now(1) != now(0)
    with pytest.raises(NoFingerprintError, match="rand_like"):
        digest(lambda x: x * torch.rand_like(x))


def test_a_processed_sibling_is_told_by_any_layer(build):
    model = build("llama")
    model.enable_compatibility_mode()
    steering = tomlens.contrast_steering(model, PAIRS, [(1, 0)], alpha=1)
    with torch.no_grad():
        model.unembed.W_U.normal_()
    with pytest.raises(TomlensError, match="fitted on another model"):
        tomlens.evaluate(model, PAIRS, edits=steering)


def test_a_steering_is_refused_by_a_sibling_with_any_one_weight_redrawn(build):
    model = build("llama")
    steering = tomlens.contrast_steering(model, PAIRS, [(1, 0)], alpha=1)
    for weight in model.original_model.parameters():
        kept = weight.detach().clone()
        with torch.no_grad():
            weight.normal_()
            with pytest.raises(TomlensError, match="fitted on another model"):
                tomlens.evaluate(model, PAIRS, edits=steering)
            weight.copy_(kept)
    assert tomlens.evaluate(model, PAIRS, edits=steering).record["edits"]
