"""A half-precision model gives the answers that the same weights give in float32."""

from functools import cache

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import tomlens
from tests import families, tiny
from tests.samples import transfers
from tomlens.engine.fast import differences

PAIRS = transfers(4)
FAMILIES = ["llama", "gpt2", "gemma2", *([] if tiny.HAS_HOOKED else ["gpt_oss", "qwen3_5"])]


@pytest.fixture(scope="module")
def twins(tmp_path_factory):
    """A model in half precision, and one in float32 whose weights have the same values."""

    def load(name, dtype="bfloat16"):
        folder = tmp_path_factory.mktemp(name)
        (families.save if name in families.FAMILIES else tiny.save_model)(name, folder)
        half, full = (tomlens.load_model(folder, dtype=one) for one in (dtype, "float32"))
        for weight in {*full.parameters(), *full.original_model.parameters()}:
            weight.data.copy_(weight.data.to(getattr(torch, dtype)))
        return half, full

    return cache(load)


def effects(model, site="head", **options):
    sweep = tomlens.patch(model, PAIRS, site, at="last", **options)
    return (sweep.scores - sweep.corrupt).values, sweep


def rms(values):
    return float(np.sqrt(np.mean(np.square(values))))


@pytest.mark.parametrize("name", FAMILIES)
def test_widened_weights_give_float32s_effects(twins, name, monkeypatch):
    monkeypatch.setenv("TOMLENS_HALF", "widened")
    half, full = twins(name)
    (found, sweep), (expected, _) = effects(half), effects(full)
    # Gemma keeps the factor on its embedding in the model's own type.
    assert_allclose(found, expected, atol=2e-3 if name == "gemma2" else 1e-4)
    assert sweep.record["rounding_noise"] < 1e-4
    assert {weight.dtype for weight in half.original_model.parameters()} == {torch.bfloat16}


def test_the_model_itself_rounds_far_more(twins):
    half, full = twins("llama")
    tokens = full.to_tokens(PAIRS[0].clean)
    assert half(tokens).dtype == torch.bfloat16
    assert (half(tokens) - full(tokens)).abs().max() > 1e-2


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_every_kind_of_method_is_widened(twins, dtype, monkeypatch):
    monkeypatch.setenv("TOMLENS_HALF", "widened")
    halve = torch.eye(32, dtype=getattr(torch, dtype)) / 2
    edits = tomlens.transform(0, lambda x: x @ halve.to(x.dtype), site="mlp")
    calls = [
        lambda m: effects(m, screen=0)[0],
        lambda m: effects(m, "resid", engine="reference", edits=edits)[0],
        lambda m: tomlens.activations(m, PAIRS, "resid").values,
        lambda m: tomlens.attribute(m, PAIRS).values,
        lambda m: tomlens.logit_lens(m, PAIRS).values,
        lambda m: list(tomlens.generate(m, PAIRS[0].clean, max_new_tokens=4)[0].encode()),
    ]
    for call in calls:
        assert_allclose(*map(call, twins("llama", dtype)), atol=2e-4)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_native_products_on_differences_round_with_the_effect(twins, name, monkeypatch):
    monkeypatch.setenv("TOMLENS_HALF", "native")
    half, full = twins(name)
    (found, sweep), (expected, _) = effects(half), effects(full)
    error = rms(found - expected)
    assert 1e-5 < error < 0.05 * rms(expected)
    assert error / 30 < sweep.record["rounding_noise"] < 30 * error

    monkeypatch.setattr(
        differences.Baselines, "subtract", lambda *_: lambda *a, **k: plain(*a, **k)
    )

    def plain(name, layer, function, x):
        return function(x)

    assert rms(effects(half)[0] - expected) > 1.5 * error


def test_an_unknown_way_is_refused(twins, monkeypatch):
    half, _ = twins("llama")
    monkeypatch.setenv("TOMLENS_HALF", "fast")
    with pytest.raises(tomlens.TomlensError, match="Unknown TOMLENS_HALF 'fast'"):
        effects(half)


def test_a_users_function_gets_float32_in_their_own_calls_too(twins):
    half, _ = twins("llama")
    tokens, seen = half.to_tokens(PAIRS[0].clean), set()
    plain = half(tokens)
    halve = tomlens.transform(1, lambda x: seen.add(x.dtype) or x @ torch.eye(32) / 2, site="mlp")
    with tomlens.intervene(half, halve):
        assert not torch.equal(half(tokens), plain)
    assert seen == {torch.float32}


def test_a_call_inside_another_models_metric_is_widened_too(twins, monkeypatch):
    monkeypatch.setenv("TOMLENS_HALF", "widened")
    (half, full), inner = twins("llama"), []

    def metric(out):
        inner.append(tomlens.activations(half, PAIRS[:1], "resid_post").values)
        return out.logits[:, 0]

    tomlens.evaluate(twins("gpt2")[1], PAIRS[:1], metric=metric)
    assert_allclose(inner[0], tomlens.activations(full, PAIRS[:1], "resid_post").values, atol=1e-4)


def test_small_gradients_survive_float16(twins, monkeypatch):
    monkeypatch.setenv("TOMLENS_HALF", "native")
    found, expected = (
        effects(model, screen=0, metric=lambda out: 1e-6 * out.logits[:, out.answer[0]])[0]
        for model in twins("llama", "float16")
    )
    assert rms(found - expected) < 0.05 * rms(expected)


@pytest.mark.skipif(tiny.HAS_HOOKED, reason="TransformerLens 3 refuses this device map")
def test_an_offloaded_model_keeps_its_type(tmp_path):
    folder = tiny.save_model("llama", tmp_path / "model")
    names = ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"]
    places = dict.fromkeys([*names, "model.layers.0", "model.layers.2"], "cpu")
    model = tomlens.load_model(
        folder, dtype="bfloat16", device_map=places | {"model.layers.1": "disk"}
    )
    tomlens.patch(model, PAIRS[:1], "head")
    assert {weight.dtype for weight in model.original_model.parameters()} == {torch.bfloat16}
