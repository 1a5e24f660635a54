import gc

import pytest
import torch
from numpy.testing import assert_allclose

import tomlens
from tests.samples import EQUAL, UNEQUAL
from tomlens import TomlensError
from tomlens.engine.fast import runner
from tomlens.engine.fast.unedited import UneditedRun
from tomlens.engine.model.view import ModelView
from tomlens.engine.runners.jobs import Copy, Item, Pass, Patch


def snapshot(model):
    modules = ModelView(model).modules
    return (
        [(m.training, list(m._forward_hooks), list(m._forward_pre_hooks)) for m in modules],
        {name: list(point.fwd_hooks) for name, point in model.hook_dict.items()},
        [(w.sum().item(), w.requires_grad, w.grad) for m in modules for w in m.parameters(False)],
        repr(model.cfg),
        torch.is_grad_enabled(),
    )


@pytest.mark.parametrize("engine", ["fast", "reference"])
@pytest.mark.parametrize("stop", [None, KeyboardInterrupt, RuntimeError])
def test_the_model_is_left_as_it_was(build, kind, engine, stop):
    model = build("gpt2", kind)
    model(EQUAL[0].clean)  # the libraries wire their own hooks on first use
    model.train()
    before, calls = snapshot(model), []

    def metric(out):
        calls.append(1)
        if stop and len(calls) == 3:
            raise stop
        return out.logits[:, 0]

    if stop:
        with pytest.raises(stop):
            tomlens.patch(model, EQUAL, "head", engine=engine, metric=metric)
    else:
        tomlens.patch(model, EQUAL, "head", engine=engine, metric=metric)
    assert snapshot(model) == before


def test_an_interrupt_in_the_middle_of_a_pass_keeps_the_users_hook_only(build, kind):
    model, calls = build("llama", kind), []

    def interrupt(value, hook):
        calls.append(1)
        if len(calls) == 9:
            raise KeyboardInterrupt

    model.add_hook("blocks.1.attn.hook_z", interrupt)
    model(EQUAL[0].clean)
    before = snapshot(model)
    with pytest.raises(KeyboardInterrupt):
        tomlens.patch(model, EQUAL, "head")
    assert snapshot(model) == before
    model(EQUAL[0].clean)
    assert len(calls) == 10


@pytest.mark.parametrize("engine", ["fast", "reference"])
def test_dropout_is_off_in_a_model_left_in_training_mode(build, engine):
    model = build("gpt2")
    expected = tomlens.patch(model, EQUAL, "head").scores
    model.train()
    assert_allclose(tomlens.patch(model, EQUAL, "head", engine=engine).scores, expected, atol=1e-4)


def test_a_hook_that_never_fires_is_an_error(build, kind, monkeypatch):
    model = build("llama", kind)
    monkeypatch.setattr(type(model.blocks[0].mlp), "forward", lambda self, x: x * 0)
    if kind == "hooked":
        monkeypatch.setattr(type(model.blocks[0]), "apply_mlp", lambda self, x: x * 0)
    with pytest.raises(TomlensError, match="'mlp' never fired"):
        tomlens.patch(model, EQUAL, "mlp", at="last", engine="reference")


def test_a_hook_whose_result_is_ignored_is_an_error(build, kind):
    model = build("llama", kind)
    model.add_hook("blocks.1.hook_attn_out", lambda value, hook: torch.zeros_like(value))
    with pytest.raises(TomlensError, match="does not reach"):
        tomlens.patch(model, EQUAL, "head", layers=1)


def test_no_tensor_outlives_a_call(model):
    def count():
        gc.collect()
        return sum(issubclass(type(thing), torch.Tensor) for thing in gc.get_objects())

    tomlens.patch(model, UNEQUAL, "head", ablation="mean")
    before = count()
    kept = [tomlens.patch(model, UNEQUAL, "head", ablation="mean") for _ in range(3)]
    assert count() <= before
    assert len(kept) == 3


def test_only_what_is_asked_for_is_stored_and_for_few_pairs_at_a_time(model, monkeypatch):
    tomlens.evaluate(model, EQUAL)
    made = []
    monkeypatch.setattr(runner, "UneditedRun", lambda *a: made.append(UneditedRun(*a)) or made[-1])
    tomlens.activations(model, [f"{n} " + EQUAL[0].clean for n in range(40)], "mlp", layers=1)
    assert all(list(unedited.values) == [("mlp", 1)] for unedited in made)
    assert len(made) > 1
    assert max(len(unedited.tree) for unedited in made) < 250


def test_overlapping_or_misfit_edits_are_refused():
    item = Item((5, 6, 7))
    with pytest.raises(TomlensError, match="Two edits write"):
        Pass(item, (Patch("head", 0, None, (1, 2), 0.0), Patch("head", 0, 3, (2,), 0.0)))
    with pytest.raises(TomlensError, match="outside the prompt"):
        Pass(item, (Patch("mlp", 0, None, (3,), 0.0),))
    with pytest.raises(TomlensError, match="copies 1 tokens into 2"):
        Patch("mlp", 0, None, (1, 2), Copy(item, (0,)))
