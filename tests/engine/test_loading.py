import os
from pathlib import Path

import pytest
import torch

import tomlens
from tests import tiny
from tomlens import TomlensError
from tomlens.engine.loading import footprint


def test_a_folder_loads_as_an_unprocessed_float32_bridge(tmp_path):
    model = tomlens.load_model(tiny.save_model("llama", tmp_path))
    assert type(model).__name__ == "TransformerBridge"
    assert {weight.dtype for weight in model.parameters()} == {torch.float32}
    assert not model.training
    assert footprint(str(tmp_path)).is_local


def test_an_unknown_model_is_named(tmp_path):
    with pytest.raises(TomlensError, match=r"Unknown model.*missing"):
        tomlens.load_model(tmp_path / "missing")


@pytest.mark.parametrize("harm", [Path.unlink, lambda path: os.truncate(path, 2000)])
def test_missing_or_damaged_weights_are_named(tmp_path, harm):
    harm(tiny.save_model("llama", tmp_path) / "model.safetensors")
    with pytest.raises(TomlensError, match="Cannot load model"):
        tomlens.load_model(tmp_path)


@pytest.mark.parametrize("option", [{"device": "abacus"}, {"dtype": "int4"}])
def test_a_bad_option_is_named(tmp_path, option):
    with pytest.raises(TomlensError, match=next(iter(option.values()))):
        tomlens.load_model(tmp_path, **option)


def test_hooked_says_what_it_needs(tmp_path):
    message = "not among them" if tiny.HAS_HOOKED else "extra 'hooked'"
    with pytest.raises(TomlensError, match=message):
        tomlens.load_model(tmp_path, hooked=True)
