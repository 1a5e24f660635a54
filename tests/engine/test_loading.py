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
    assert footprint(str(tmp_path)).download == 0


def test_an_unknown_model_is_named(tmp_path):
    with pytest.raises(TomlensError, match=r"Unknown model.*missing"):
        tomlens.load_model(tmp_path / "missing")


def test_a_folder_with_no_weights_is_named(tmp_path):
    (tiny.save_model("llama", tmp_path) / "model.safetensors").unlink()
    with pytest.raises(TomlensError, match="Cannot load model"):
        tomlens.load_model(tmp_path)


@pytest.mark.parametrize("option", [{"device": "abacus"}, {"dtype": "int4"}])
def test_a_bad_option_is_named(tmp_path, option):
    with pytest.raises(TomlensError, match=next(iter(option.values()))):
        tomlens.load_model(tmp_path, **option)


@pytest.mark.skipif(tiny.HAS_HOOKED, reason="needs TransformerLens 4")
def test_hooked_names_its_extra():
    with pytest.raises(TomlensError, match="extra 'hooked'"):
        tomlens.load_model("gpt2", hooked=True)
