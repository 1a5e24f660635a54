"""The fast engine serves a model by what it computes, and not by its name."""

from contextlib import nullcontext
from functools import cache

import pytest
import torch
import transformers
from numpy.testing import assert_allclose

import tomlens
from tests import families, tiny
from tests.samples import EQUAL, UNEQUAL
from tomlens import TomlensError
from tomlens.engine.fast.device import pretend_gpu

pytestmark = pytest.mark.skipif(tiny.HAS_HOOKED, reason="TransformerLens 3 lacks some of these")
UNSERVED = {"qwen3_5": "no attention", "gemma4": "logits differed", "opt350": "not laid out"}
SERVED = [*(name for name in families.FAMILIES if name not in UNSERVED), "multimodal gemma3"]


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    def save(name):
        folder = tmp_path_factory.mktemp("family")
        return families.save(name, folder) if " " not in name else families.save_multimodal(folder)

    return cache(save)


@pytest.fixture(scope="module")
def family(saved):
    return cache(lambda name: tomlens.load_model(saved(name)))


@pytest.mark.parametrize("name", SERVED)
def test_every_site_and_generation_equal_the_reference(family, name):
    model, texts = family(name), [pair.clean for pair in UNEQUAL[:2]]

    def run(engine):
        sweeps = [
            tomlens.patch(model, EQUAL[:1], site, at="all", layers=1, engine=engine).scores.values
            for site in ("resid", "q", "k", "v", "pattern", "head", "attn", "mlp")
        ]
        return sweeps, tomlens.generate(model, texts, max_new_tokens=3, engine=engine)

    expected, replies = run("reference")
    for form in (nullcontext(), pretend_gpu(2**30)):
        with form:
            found, made = run("fast")
        assert made == replies
        for ours, theirs in zip(found, expected, strict=True):
            assert_allclose(ours, theirs, atol=1e-4)


@pytest.mark.parametrize("name", SERVED)
@torch.no_grad()
def test_a_head_patch_equals_one_in_transformers_alone(family, saved, name):
    model, pair, layer, head = family(name), EQUAL[0], 1, 2
    native = transformers.AutoModelForCausalLM.from_pretrained(
        saved(name), attn_implementation="eager"
    )
    suffix = f"layers.{layer}.self_attn.o_proj"
    (output,) = (m for n, m in native.named_modules() if n.endswith(suffix))
    clean, part = [], slice(8 * head, 8 * head + 8)
    with output.register_forward_pre_hook(lambda _, given: clean.append(given[0].clone())):
        native(model.to_tokens(pair.clean))

    def write(_, given):
        given[0][..., part] = clean[0][..., part]

    with output.register_forward_pre_hook(write):
        logits = native(model.to_tokens(pair.corrupt)).logits[0, -1]
    answer, foil = (model.to_single_token(f" {word}") for word in (pair.answer, pair.foil))
    sweep = tomlens.patch(model, [pair], "head", at="all", engine="fast")
    found = sweep.scores.sel(layer=layer, head=head).item()
    assert found == pytest.approx(float(logits[answer] - logits[foil]), abs=1e-4)
    assert abs(found - sweep.corrupt.item()) > 1e-3


@pytest.mark.parametrize(("name", "reason"), UNSERVED.items())
def test_the_check_refuses_what_the_engine_would_get_wrong(family, name, reason):
    with pytest.raises(TomlensError, match=reason):
        tomlens.evaluate(family(name), EQUAL, engine="fast")


def test_a_rotation_that_changes_on_long_texts_is_served_only_below_that_length(
    tmp_path, monkeypatch
):
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
    options = {"original_max_position_embeddings": 12, "rope_parameters": rope}
    monkeypatch.setitem(families.FAMILIES, "longrope", ("Phi3Config", options))
    model = tomlens.load_model(families.save("longrope", tmp_path))
    short = tomlens.Pair("It is in the box in the", "It is in the bag in the", "box", "bag")
    assert tomlens.evaluate(model, [short]).engine == "fast"
    assert tomlens.evaluate(model, EQUAL).engine != "fast"
    with pytest.raises(TomlensError, match="on texts of over 11 tokens"):
        tomlens.generate(model, short.clean, max_new_tokens=12, engine="fast")


@torch.no_grad()
def test_a_layer_that_hid_its_rotation_is_watched_again(saved):
    model = tomlens.load_model(saved("smollm3"))
    weight = model.blocks[1].attn.q.original_component.weight
    kept = weight.clone()
    weight.zero_()
    tomlens.evaluate(model, EQUAL)
    weight.copy_(kept)
    fast, slow = (tomlens.evaluate(model, EQUAL, engine=e).clean for e in ("fast", "reference"))
    assert_allclose(fast, slow, atol=1e-4)
