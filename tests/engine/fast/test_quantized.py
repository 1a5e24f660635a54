"""Weights in 8 and 4 bits, with a stand-in for bitsandbytes' layers, which needs a GPU."""

import pytest
import torch
from numpy.testing import assert_allclose
from torch import nn
from transformer_lens.model_bridge import TransformerBridge
from transformers import AutoModelForCausalLM

import tomlens
from tests import tiny
from tests.samples import EQUAL, transfers


class Quantized(nn.Linear):
    """Like theirs, it is an nn.Linear whose weight holds integers: in 4 bits, as one column."""

    def __init__(self, linear, bits):
        super().__init__(linear.in_features, linear.out_features, bias=False, device="meta")
        self.bits, self.step = bits, linear.weight.abs().max().item() / (2 ** (bits - 1) - 1)
        levels = (linear.weight.detach() / self.step).round().to(torch.int8)
        if bits == 4:
            low, high = (levels + 8).to(torch.uint8).view(-1, 2).split(1, dim=1)
            levels = low + 16 * high
        self.weight = nn.Parameter(levels, requires_grad=False)

    def widened(self):
        packed = self.weight
        levels = torch.cat([packed % 16, packed // 16], 1) - 8.0 if self.bits == 4 else packed
        return levels.view(self.out_features, -1) * self.step

    def forward(self, rows):
        return rows @ self.widened().to(rows.dtype).T


@pytest.fixture(scope="module", params=[8, 4])
def twins(request, tmp_path_factory):
    """A quantized model, and a plain one whose weights have the same values."""
    folder = str(tiny.save_model("llama", tmp_path_factory.mktemp("quantized")))
    packed, plain = (
        AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager") for _ in range(2)
    )
    for name, layer in plain.model.named_modules():
        if isinstance(layer, nn.Linear):
            packed.model.set_submodule(name, quantized := Quantized(layer, request.param))
            layer.weight.data = quantized.widened()
    return [
        TransformerBridge.boot_transformers(folder, hf_model=one, device="cpu").eval()
        for one in (packed, plain)
    ]


def steered(model):
    return tomlens.contrast_steering(model, transfers(4), [(1, 0)], alpha=4)


@pytest.mark.parametrize(
    "measure",
    [
        lambda m: tomlens.patch(m, EQUAL[:1], "head", engine="fast").scores,
        lambda m: tomlens.patch(m, EQUAL[:1], "k", layers=1, engine="reference").scores,
        lambda m: tomlens.patch(m, EQUAL[:1], "head", screen=2, engine="fast").scores,
        lambda m: tomlens.patch(m, EQUAL[:1], "mlp", edits=steered(m)).scores,
        lambda m: tomlens.probe(m, transfers(12), n_shuffles=1).accuracy,
        lambda m: tomlens.attribute(m, EQUAL[:1]).effect,
        lambda m: tomlens.path_patch(m, EQUAL[:1], [(2, 0)], "q").scores,
    ],
    ids=["patch", "reference", "screen", "steer", "probe", "attribute", "path"],
)
def test_methods_give_what_the_same_weights_give_unpacked(twins, measure):
    found, expected = map(measure, twins)
    assert_allclose(found, expected, atol=1e-4)


def test_generation_under_steering(twins):
    found, expected = (
        tomlens.generate(model, "Anna puts", max_new_tokens=5, edits=steered(model), engine="fast")
        for model in twins
    )
    assert found == expected


def test_layers_that_drop_gradients_are_refused_only_for_screening(twins, monkeypatch):
    monkeypatch.setattr(Quantized, "forward", torch.no_grad()(Quantized.forward))
    assert tomlens.patch(twins[0], EQUAL[:1], "resid", at="last").engine == "fast"
    with pytest.raises(tomlens.TomlensError, match="Quantized layers pass none"):
        tomlens.patch(twins[0], EQUAL[:1], "resid", screen=2)
