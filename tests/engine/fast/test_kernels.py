import pytest
import torch
from numpy.testing import assert_allclose

import tomlens
from tests.samples import EQUAL, UNEQUAL
from tomlens.engine.fast import kernels, runner


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
@pytest.mark.parametrize("kernel", ["onednn", "packed"])
@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_each_kernel_is_exact_and_never_stale(build, architecture, kernel, monkeypatch):
    used, bind = set(), kernels.bind
    kernels.choose_kernel(architecture == "gpt2", True), kernels.choose_kernel(False, True)
    monkeypatch.setattr(kernels, "bind", lambda name, *rest: used.add(name) or bind(name, *rest))
    monkeypatch.setattr(kernels, "_MIN_WEIGHTS", 1)
    monkeypatch.setattr(runner, "_MIN_ROWS_TO_PACK", 0)
    monkeypatch.setenv("TOMLENS_KERNEL", kernel)
    model = build(architecture)
    for _ in range(2):
        fast, slow = (
            tomlens.patch(model, UNEQUAL, "head", engine=e) for e in ("fast", "reference")
        )
        assert_allclose(fast.scores, slow.scores, atol=1e-4)
        model.blocks[1].mlp.out.original_component.weight.data.mul_(-2)
    assert kernel in used


def test_the_fastest_kernel_is_chosen_and_onednn_must_clearly_win(monkeypatch):
    rates = {"default": 100, "onednn": 120, "packed": 130}
    monkeypatch.setattr(kernels, "cpu_rates", lambda *_: rates)
    assert kernels.choose_kernel(False, may_pack=True) == "default"
    rates |= {"onednn": 150, "packed": 200}
    assert kernels.choose_kernel(False, may_pack=True) == "packed"
    assert kernels.choose_kernel(False, may_pack=False) == "onednn"


@pytest.mark.parametrize("n_rows", [8, 200])
def test_onednn_never_gets_a_slice_of_a_weight(monkeypatch, n_rows):
    def dense_only(_, weight, bias, rows):
        assert weight.is_contiguous() or weight.T.is_contiguous()
        return rows @ weight.T

    monkeypatch.setattr(kernels, "onednn_linear", dense_only)
    queries, rows = torch.arange(48.0).view(4, 12)[:, :4].T, torch.ones(n_rows, 4)
    assert_allclose(kernels.bind("onednn", queries, None)(rows), rows @ queries.T)


def test_a_misspelt_kernel_is_not_blamed_on_the_model(build, monkeypatch):
    model = build("llama")
    monkeypatch.setenv("TOMLENS_KERNEL", "fastest")
    with pytest.raises(tomlens.TomlensError, match="Unknown TOMLENS_KERNEL"):
        tomlens.evaluate(model, EQUAL)
    monkeypatch.delenv("TOMLENS_KERNEL")
    assert tomlens.evaluate(model, EQUAL).engine == "fast"
