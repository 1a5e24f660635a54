"""A mask is an edit like any other."""

import numpy as np
import pytest
import torch
import xarray as xr
from numpy.testing import assert_allclose

import tomlens
from tests import by_hand, tiny
from tests.samples import UNEQUAL
from tomlens import TomlensError, localizers

PAIR = UNEQUAL[1]
SITES = {"resid_post": "hook_resid_post", "neuron": "mlp.hook_post", "head": "attn.hook_z"}
TARGET = ["Anna thinks it is red", "Ben thinks the key is in the box", "Cara thinks that", "Ben is"]
CONTROL = ["Anna moves it", "the coin is in the jar", "Ben leaves the room and then", "it was"]


def mask_of(units, site="resid_post", width=32):
    values = np.zeros((tiny.LAYERS, width), bool)
    for layer, chosen in units.items():
        values[layer, chosen] = True
    return xr.DataArray(values, dims=("layer", "unit"), attrs={"site": site})


def localize(model, **options):
    options = {"alpha": None, "share": 0.1, "cue": " is"} | options
    return localizers.localize(model, TARGET, CONTROL, **options)


@pytest.mark.parametrize("site", SITES)
def test_a_mask_equals_hooks_written_by_hand(every_model, site):
    units, width = {0: [1, 3], 2: [0]}, {"neuron": every_model.cfg.d_mlp, "head": tiny.HEADS}
    mask = mask_of(units, site, width.get(site, 32))

    def zero(value, hook):
        value = value.clone()
        value[:, :, units[int(hook.name.split(".")[1])]] = 0
        return value

    hooks = [(f"blocks.{layer}.{SITES[site]}", zero) for layer in units]
    expected = by_hand.score(every_model, PAIR.clean, PAIR, hooks)
    assert abs(expected - by_hand.score(every_model, PAIR.clean, PAIR)) > 1e-3
    for engine in ("fast", "reference"):
        found = tomlens.evaluate(every_model, [PAIR], edits=mask, engine=engine)
        assert found.clean.item() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("site", SITES)
def test_streamed_responses_equal_those_of_single_passes(any_model, site):
    def respond(text):
        cache = any_model.run_with_cache(f"{text} is")[1]
        last = [cache[f"blocks.{n}.{SITES[site]}"][0, -1] for n in range(tiny.LAYERS)]
        return torch.stack(last).norm(dim=-1) if site == "head" else torch.stack(last)

    sides = [torch.stack(list(map(respond, texts))) for texts in (TARGET, CONTROL)]
    expected = localizers.select(*sides, share=0.1, alpha=None)
    for engine in ("fast", "reference"):
        found = localize(any_model, site=site, engine=engine)["own"]
        assert_allclose(found.t, expected.t, rtol=2e-3, atol=1e-3)
        assert (found.mask == expected.mask).all()


def test_masked_units_read_zero_and_earlier_blocks_are_unchanged(model):
    def read(edits):
        return tomlens.activations(model, [PAIR.clean], "resid_post", at="each", edits=edits).values

    before, after = read(None), read(mask_of({1: [2, 5]}))
    assert_allclose(after[0, 0], before[0, 0], atol=1e-5)
    assert (after[0, 1][..., [2, 5]] == 0).all()
    assert (before[0, 1][..., [2, 5]] != 0).all()


def test_masks_in_intervene_and_generate(model):
    plain, everything = model(PAIR.clean), mask_of({tiny.LAYERS - 1: slice(None)})
    with tomlens.intervene(model, mask_of({})):
        assert torch.equal(model(PAIR.clean), plain)
    with tomlens.intervene(model, everything):
        assert_allclose(
            model(PAIR.clean)[0, -1].detach(), model("Ben is")[0, 0].detach(), atol=1e-6
        )
    with pytest.raises(ZeroDivisionError), tomlens.intervene(model, everything):
        1 / (0 * model(PAIR.clean).numel())
    assert torch.equal(model(PAIR.clean), plain)
    assert len(set(tomlens.generate(model, TARGET, edits=everything))) == 1
    assert len(set(tomlens.generate(model, TARGET))) > 1


@pytest.mark.parametrize("site", SITES)
def test_a_mask_saves_and_can_set_units_to_their_mean(model, site, tmp_path):
    mask = localize(model, site=site, share=0.2)["own"]
    scores = []
    for edits in (None, mask, mask.to_mean(CONTROL)):
        scores.append(tomlens.evaluate(model, [PAIR], edits=edits, engine="fast").clean.item())
        loaded = edits and tomlens.load_result(edits.save(tmp_path / "mask.tomlens"))
        again = tomlens.evaluate(model, [PAIR], edits=loaded, engine="reference")
        assert again.clean.item() == pytest.approx(scores[-1], abs=1e-4)
    assert np.diff(sorted(scores)).min() > 1e-3


def test_a_mask_from_another_model_is_refused(model, shared, kind, planted):
    mask = localize(model)["own"]
    for other in (shared("gpt2", kind), planted.model):
        for edits in (mask, mask.random(), mask.mask & mask.mask):
            with pytest.raises(TomlensError, match="another model"):
                tomlens.generate(other, "Anna", edits=edits)
        with pytest.raises(TomlensError, match="another model"):
            localizers.study(other, mask)
