"""Each private name of another library that tomlens uses still exists, and does what it did."""

import io
import zipfile
from datetime import datetime, timedelta
from pathlib import Path

import accelerate
import openpyxl
import pytest
import torch
from torch import nn

from tests import tiny
from tomlens import private_names


def test_openpyxl_parses_a_sheet_with_dates_durations_and_formulas():
    book, file = openpyxl.Workbook(), io.BytesIO()
    book.active.append([datetime(2020, 1, 2), timedelta(hours=30), "=1+1"])
    book.save(file)
    with zipfile.ZipFile(file).open("xl/worksheets/sheet1.xml") as source:
        parser = private_names.openpyxl_sheet_parser(source, [], openpyxl.load_workbook(file))
        [(_, cells)] = parser.parse()
    assert [cell["value"] for cell in cells] == [datetime(2020, 1, 2), timedelta(hours=30), None]
    assert [cell["is_formula"] for cell in cells] == [False, False, True]


def test_openpyxl_gives_built_in_and_custom_number_formats():
    book = openpyxl.Workbook()
    cells = [book.active.cell(1, column) for column in (1, 2, 3)]
    cells[1].number_format, cells[2].number_format = "0.00", "000"
    styles = [cell.style_id for cell in cells]
    formats = private_names.openpyxl_number_formats(book)
    assert [formats[style] for style in styles] == ["General", "0.00", "000"]


def test_torch_gives_a_submodule_under_each_of_its_names():
    norm = nn.LayerNorm(2)
    parent = nn.ModuleDict({"first": norm, "second": norm})
    assert private_names.submodule(parent, "second") is norm
    assert private_names.submodule(parent, "third") is None


def test_torch_keeps_hooks_in_a_dict_that_can_be_watched_and_replaced():
    module, calls = nn.Identity(), []
    hooks = private_names.forward_hooks(module)
    before, after = (lambda *_: calls.append("before")), (lambda *_: calls.append("after"))
    module.register_forward_pre_hook(before)
    module.register_forward_hook(after)
    assert list(hooks.values()) == [after]
    assert private_names.all_forward_hooks(module) == [before, after]
    for replacement in (type(hooks)(), hooks):
        private_names.set_forward_hooks(module, replacement)
        module(0)
    assert calls == ["before", "before", "after"]


def test_torch_tells_persistent_buffers_from_the_others():
    module = nn.Module()
    for value, name in enumerate("cba"):
        module.register_buffer(name, torch.tensor(value), persistent=name != "b")
    assert private_names.persistent_buffers(module) == [2, 0]


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")
def test_onednn_applies_a_plain_and_a_packed_weight():
    weight, bias, rows = torch.arange(12.0).view(3, 4), torch.ones(3), torch.eye(4)
    for given in (weight, private_names.onednn_pack(torch.ops, weight)):
        found = private_names.onednn_linear(torch.ops, given, bias, rows)
        assert torch.allclose(found, weight.T + 1)


def test_accelerate_marks_the_modules_that_it_places():
    layer = nn.Linear(2, 2)
    assert not private_names.has_accelerate_hook(layer)
    accelerate.cpu_offload(layer, torch.device("cpu"))
    assert private_names.has_accelerate_hook(layer)


def test_a_bridge_notes_that_its_weights_were_processed(build):
    model = build("gpt2")
    assert private_names.has_processed_weights(model) is False
    model.enable_compatibility_mode(disable_warnings=True)
    assert private_names.has_processed_weights(model) is True


def test_a_bridge_runs_a_replaced_module_and_its_weights_keep_their_names(build):
    model, identity = build("llama"), nn.Identity()
    names = {name for name, _ in model.original_model.named_parameters()}
    name = "model.layers.0.mlp.down_proj.weight"
    assert name not in names
    assert name in map(private_names.unwrapped_name, names)
    component = model.blocks[0].mlp.out
    private_names.set_wrapped_module(component, identity)
    assert component.original_component is identity
    assert component(torch.ones(1, 1, 3)).tolist() == [[[1, 1, 1]]]


@pytest.mark.skipif(not tiny.HAS_HOOKED, reason="needs TransformerLens 3.9")
def test_a_hooked_transformer_keeps_one_copy_of_grouped_keys_and_values(shared):
    model = shared("llama", "hooked")
    attention, repeats = model.blocks[0].attn, model.cfg.n_heads // model.cfg.n_key_value_heads
    keys, values = private_names.grouped_key_value_weights(attention)
    public = attention.W_K, attention.b_K, attention.W_V, attention.b_V
    assert repeats > 1
    for own, repeated in zip((*keys, *values), public, strict=True):
        assert torch.equal(own.repeat_interleave(repeats, 0), repeated)


def test_torch_says_whether_the_cpu_has_bfloat16():
    flags = Path("/proc/cpuinfo")
    if not flags.exists():
        pytest.skip("needs Linux, to know the answer")
    assert private_names.has_native_bfloat16(torch.cpu) == ("avx512_bf16" in flags.read_text())
