import json
import os
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import errors as hub
from transformer_lens.model_bridge import TransformerBridge

import tomlens
from tests import families, tiny
from tests.samples import transfers
from tomlens import TomlensError
from tomlens.engine.model import loading
from tomlens.engine.model.loading import footprint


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


def test_loading_a_multimodal_model_runs_no_program(tmp_path, monkeypatch):
    folder, ran = families.save_multimodal(tmp_path), []

    def record(command, *_, **__):
        ran.append(command)
        raise OSError("no program may run")

    monkeypatch.setattr(subprocess, "Popen", record)
    model = tomlens.load_model(folder)
    assert not ran
    assert tomlens.evaluate(model, transfers(2)).pairs
    # The control: TransformerLens alone does try.
    with suppress(Exception):
        TransformerBridge.boot_transformers(str(folder))
    assert any("pip" in command for command in ran)


@pytest.mark.parametrize(
    ("cause", "offline", "message"),
    [
        (hub.GatedRepoError, False, "gated: accept its terms.*hf auth login"),
        (hub.RevisionNotFoundError, False, "no revision 'step7'"),
        (hub.LocalEntryNotFoundError, True, "offline mode is on. Unset HF_HUB_OFFLINE"),
        (hub.LocalEntryNotFoundError, False, "cannot be reached"),
    ],
)
def test_a_failed_download_names_its_real_cause(monkeypatch, cause, offline, message):
    def fail(*_, **__):
        raise OSError("as transformers wraps it") from cause.__new__(cause)

    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", fail)
    monkeypatch.setattr(loading, "find_adapter_config_file", fail)
    monkeypatch.setattr(loading, "is_offline_mode", lambda: offline)
    with pytest.raises(TomlensError, match=message):
        tomlens.load_model("someone/model", revision="step7")


def test_a_model_whose_config_only_transformerlens_reads_is_handed_to_it(monkeypatch, shared):
    def unrecognised(*_, **__):
        raise ValueError("Unrecognized model")

    model = shared("llama", "bridge")
    monkeypatch.setattr(transformers.AutoConfig, "from_pretrained", unrecognised)
    monkeypatch.setattr(loading, "find_adapter_config_file", lambda *_, **__: None)
    monkeypatch.setattr(TransformerBridge, "boot_transformers", lambda *_, **__: model)
    assert tomlens.load_model("gelu-2l") is model
    with pytest.raises(TomlensError, match="Unknown model"):
        tomlens.load_model("someone/model")


def test_packed_weights_are_recorded_as_such(build):
    model = build("llama")
    packed = torch.nn.Parameter(torch.zeros(4, dtype=torch.uint8), requires_grad=False)
    packed.quant_state, packed.quant_type = object(), "nf4"  # as bitsandbytes marks them
    model.blocks[0].mlp.register_parameter("packed", packed)
    record = tomlens.evaluate(model, transfers(2)).record
    assert (record["dtype"], record["compute_dtype"]) == ("4-bit (nf4)", "float32")


def test_a_model_that_comes_with_code_is_told_from_an_unknown_one(tmp_path):
    config = {"model_type": "own", "auto_map": {"AutoConfig": "configuration_own.OwnConfig"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(TomlensError, match="comes with code of its own"):
        tomlens.load_model(tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "own"}))
    with pytest.raises(TomlensError, match="Unknown model"):
        tomlens.load_model(tmp_path)
