"""Models that the user brings: in memory, with adapters, in an adapter's folder, or quantized."""

import json
from copy import deepcopy
from functools import cache
from importlib.util import find_spec

import peft
import pytest
import torch
import transformers
from numpy.testing import assert_allclose
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin
from typer.testing import CliRunner

import tomlens
from tests import tiny
from tests.samples import EQUAL, transfers
from tomlens import TomlensError, TomlensWarning
from tomlens.cli.main import app
from tomlens.engine.model.fingerprints import digest_model
from tomlens.engine.model.quantized import quantization_config
from tomlens.engine.model.view import ModelView
from tomlens.stories.items import to_json

TOKENS = torch.arange(5, 21)[None]
TEXT = "Anna puts the key in the box"
pytestmark = pytest.mark.filterwarnings("ignore:.*(fan_in_fan_out|tie_word|save_embedding)")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return cache(lambda name: str(tiny.save_model(name, tmp_path_factory.mktemp(name))))


@pytest.fixture
def llama(folder):
    return AutoModelForCausalLM.from_pretrained(folder("llama"))


def lora(targets="all-linear", **options):
    return peft.LoraConfig(target_modules=targets, lora_dropout=0.5, **options)


def trained(base, config, size=0.1):
    adapted, generator = peft.get_peft_model(base, config), torch.Generator().manual_seed(0)
    for weight in adapted.parameters():
        if weight.requires_grad:
            weight.data += size * torch.randn(weight.shape, generator=generator)
    return adapted


@torch.no_grad()
def logits(model):
    """Those of a Hugging Face model come from a copy, so that its mode is left alone."""
    if hasattr(model, "original_model"):
        return model(TOKENS).float()
    return deepcopy(model).eval()(TOKENS).logits.float()


def state(model):
    """All that loading must leave as it is."""
    return (
        [(n, id(m), m.training, len(m._forward_hooks)) for n, m in model.named_modules()],
        [(n, w.requires_grad, w.dtype, w.tolist()) for n, w in model.named_parameters()],
        (model.config.to_dict(), model.config._attn_implementation),
    )


def addresses(model):
    return {name: weight.data_ptr() for name, weight in model.named_parameters()}


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_a_model_in_training_is_served_without_dropout_and_left_as_it_was(folder, architecture):
    dropout = {"attention_dropout": 0.5} if architecture == "llama" else {}  # GPT-2 has its own
    own = AutoModelForCausalLM.from_pretrained(folder(architecture), **dropout)
    own.train().gradient_checkpointing_enable()
    own.enable_input_require_grads()
    own.config.use_cache = False
    assert not torch.allclose(own(TOKENS).logits, logits(own), atol=0.01)
    before, model = state(own), tomlens.load_model(own)
    by_name = tomlens.load_model(folder(architecture))
    assert_allclose(logits(model), logits(own), atol=1e-4)
    assert torch.equal(model.to_tokens(TEXT), by_name.to_tokens(TEXT))
    found, expected = (
        tomlens.patch(one, EQUAL[:1], "pattern", layers=1, engine="fast").scores
        for one in (model, by_name)
    )
    assert_allclose(found, expected, atol=1e-4)
    with torch.no_grad():
        assert not model.embed(TOKENS).requires_grad
    model(TOKENS).sum().backward()
    model.enable_compatibility_mode(disable_warnings=True)
    assert state(own) == before
    assert all(weight.grad is None for weight in own.parameters())


def test_weights_are_shared_unless_they_are_cast_or_merged_into(llama):
    def copied(own, **options):
        ours = addresses(tomlens.load_model(own, **options).original_model).values()
        return [name for name, address in addresses(llama).items() if address not in ours]

    before = state(llama)
    assert not copied(llama)
    assert len(copied(llama, dtype="bfloat16")) == len(addresses(llama))
    assert state(llama) == before
    assert all(".v_proj." in name for name in copied(trained(llama, lora(["v_proj"]))))


def test_training_on_after_loading_is_noticed(llama):
    model = tomlens.load_model(llama)
    first = tomlens.evaluate(model, EQUAL).record
    llama(TOKENS, labels=TOKENS).loss.backward()
    torch.optim.Adam(llama.parameters(), lr=1e-6).step()
    with pytest.raises(TomlensError, match="changed since load_model"):
        tomlens.evaluate(model, EQUAL)
    assert (
        tomlens.evaluate(tomlens.load_model(llama), EQUAL).record["revision"] != first["revision"]
    )


ADAPTERS = {
    "fused and tied": ("gpt2", lambda: lora(["c_attn", "c_fc", "lm_head"])),
    "dora": ("llama", lambda: lora(["q_proj", "embed_tokens"], use_dora=True)),
    "whole modules": ("llama", lambda: lora(["o_proj"], modules_to_save=["lm_head"])),
    "tokens": ("gpt2", lambda: lora(["c_proj"], trainable_token_indices=[6, 7])),
    "ia3": ("llama", peft.IA3Config),
}


@pytest.mark.parametrize("name", ADAPTERS)
def test_an_adapted_model_gives_its_own_logits_from_memory_and_its_folder(folder, name, tmp_path):
    architecture, config = ADAPTERS[name]
    base = AutoModelForCausalLM.from_pretrained(folder(architecture))
    unadapted, own = logits(base), trained(base, config())
    expected, before = logits(own), state(own)
    assert not torch.allclose(expected, unadapted, atol=0.05)
    own.save_pretrained(tmp_path)
    models = [tomlens.load_model(source) for source in (own, tmp_path)]
    assert state(own) == before
    for weight in own.parameters():  # training the adapter further changes neither
        weight.data += weight.requires_grad
    for model in models:
        assert_allclose(logits(model), expected, atol=1e-4)


def test_only_the_adapter_that_is_switched_on_counts(llama):
    unadapted, own = logits(llama), trained(deepcopy(llama), lora())
    own.add_adapter("other", lora(["v_proj"], init_lora_weights=False))
    # With no PeftModel around it, as after transformers' own load_adapter.
    peft.inject_adapter_in_model(lora(init_lora_weights=False), llama)
    assert_allclose(logits(tomlens.load_model(llama)), logits(llama), atol=1e-4)
    own.set_adapter("other")
    assert_allclose(logits(tomlens.load_model(own)), logits(own), atol=1e-4)
    own.merge_adapter()
    assert_allclose(logits(tomlens.load_model(own)), logits(own), atol=1e-4)
    with own.disable_adapter():
        before = state(own)
        assert_allclose(logits(tomlens.load_model(own)), unadapted, atol=1e-4)
        assert state(own) == before


def test_a_small_lora_survives_half_precision_and_copies_no_weight(folder, monkeypatch):
    monkeypatch.setenv("TOMLENS_HALF", "widened")
    base = AutoModelForCausalLM.from_pretrained(folder("llama"), dtype=torch.bfloat16)
    theirs, own = set(addresses(base).values()), trained(base, lora(), size=0.002)
    model = tomlens.load_model(own)
    assert theirs <= set(addresses(model.original_model).values())
    exact = tomlens.load_model(own, dtype="float32")
    rounded = tomlens.load_model(deepcopy(own).merge_and_unload())
    found, expected, lossy = (
        tomlens.patch(one, EQUAL[:1], "head", engine="fast").scores
        for one in (model, exact, rounded)
    )
    assert_allclose(found, expected, atol=1e-4)
    assert abs(lossy - expected).max() > 1e-3


def test_an_adapter_is_trained_on_top_of_one_that_stays(tmp_path):
    dialogues = tomlens.stories.negotiations(2)
    corpus = [f"{d.text} {a.question} {a.answer}" for d in dialogues for a in d.asks]
    saved = tiny.save_model("llama", tmp_path, context=2048, corpus=corpus)
    own = trained(
        AutoModelForCausalLM.from_pretrained(saved, dtype=torch.bfloat16), lora(["q_proj"])
    )
    model = tomlens.load_model(own)
    before = logits(model)
    adapter = tomlens.costom.align(model, dialogues[:1], 0, steps=1, validation=0)
    assert adapter.low_rank[0].factors[0, "attn.q"][1].any()
    assert torch.equal(logits(model), before)


def test_an_adapter_is_told_from_its_base_however_small(folder, llama, tmp_path):
    own = trained(llama, lora(["v_proj"]), size=1e-4)
    own.save_pretrained(tmp_path / "adapter")
    models = [tomlens.load_model(one) for one in (folder("llama"), own, tmp_path / "adapter")]
    views = [ModelView(model) for model in models]
    assert digest_model(views[0]) not in map(digest_model, views[1:])
    names = [view.describe()["model"].removeprefix(folder("llama")) for view in views]
    assert names == ["", " + LORA (in memory)", f" + {tmp_path / 'adapter'}"]
    steering = tomlens.contrast_steering(models[1], transfers(4), [(1, 0)])
    tomlens.evaluate(models[2], EQUAL, edits=steering)
    with pytest.raises(TomlensError, match="differs in its adapter"):
        tomlens.evaluate(models[0], EQUAL, edits=steering)


def test_a_command_takes_an_adapter_that_added_a_token(llama, tmp_path):
    tokenizer = tiny.make_tokenizer()
    tokenizer.add_tokens(["<belief>"])
    llama.resize_token_embeddings(len(tokenizer), mean_resizing=False)
    own = trained(llama, lora())
    for one in (own, tokenizer):
        one.save_pretrained(tmp_path / "adapter")
    model = tomlens.load_model(tmp_path / "adapter")
    assert model.to_single_token("<belief>") == len(tokenizer) - 1
    assert_allclose(logits(model), logits(own), atol=1e-4)

    (tmp_path / "pairs.jsonl").write_text("\n".join(map(to_json, transfers(2))))
    flags = ["--model", tmp_path / "adapter", "--stories", tmp_path / "pairs.jsonl"]
    done = CliRunner().invoke(app, ["evaluate", *map(str, flags), "--out", str(tmp_path / "out")])
    assert done.exit_code == 0, done.exception
    (saved,) = (tmp_path / "out").glob("*.tomlens")
    assert tomlens.load_result(saved).record["model"] == model.cfg.model_name


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2), "virtual tokens"),
        (lora(["q_proj"], task_type="CAUSAL_LM", alora_invocation_tokens=[5]), "on the prompt"),
        (lora(["q_proj"], task_type="FEATURE_EXTRACTION"), "not a causal language model"),
    ],
)
def test_an_adapter_that_cannot_be_served_is_refused(llama, tmp_path, config, message):
    own = peft.get_peft_model(llama, config)
    own.save_pretrained(tmp_path)
    for source in (own, tmp_path):
        with pytest.raises(TomlensError, match=message):
            tomlens.load_model(source)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"base_model_name_or_path": "/moved/away"}, "names '/moved/away' as its base"),
        ({"target_modules": ["q_proj", "k_proj"]}, "no counterpart.*k_proj"),
        ({"layers_to_transform": [0]}, "no counterpart"),
        ({"r": 3}, "trained on that model"),
    ],
)
def test_a_saved_adapter_that_does_not_fit_is_refused(llama, tmp_path, change, message):
    trained(llama, lora(["q_proj"])).save_pretrained(tmp_path)
    path = tmp_path / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(TomlensError, match=message):
        tomlens.load_model(tmp_path)


def test_a_tokenizer_is_given_where_none_is_found_and_is_not_changed(tmp_path):
    tokenizer = tiny.make_tokenizer()
    own = tiny.randomise(transformers.GPT2LMHeadModel(tiny.make_config("gpt2", len(tokenizer))))
    built = deepcopy(own)
    own.save_pretrained(tmp_path)
    before = tokenizer(TEXT).input_ids
    for source in (built, tmp_path):
        with pytest.raises(TomlensError, match="tokenizer="):
            tomlens.load_model(source)
        model = tomlens.load_model(source, tokenizer=tokenizer)
        assert model.to_tokens(TEXT).tolist() == [[tokenizer.bos_token_id, *before]]
        assert_allclose(logits(model), logits(own), atol=1e-4)
    assert tokenizer(TEXT).input_ids == before


def test_a_tokenizer_that_does_not_fit_is_refused(llama):
    with pytest.raises(TomlensError, match="does not fit the model"):
        tomlens.load_model(llama, tokenizer=tiny.make_tokenizer(corpus=["many other words"]))
    with pytest.raises(TomlensError, match="not a Hugging Face tokenizer"):
        tomlens.load_model(llama, tokenizer=str.split)
    llama.config.eos_token_id = 50
    with pytest.warns(TomlensWarning, match="may be another model's"):
        tomlens.load_model(llama, tokenizer=tiny.make_tokenizer())
    llama.resize_token_embeddings(5000, mean_resizing=False)
    with pytest.raises(TomlensError, match="embedding has 5,000"):
        tomlens.load_model(llama, tokenizer=tiny.make_tokenizer())


def test_what_is_no_causal_language_model_is_refused(llama, shared, tmp_path):
    classifier = transformers.LlamaForSequenceClassification(llama.config)
    classifier.save_pretrained(tmp_path)
    for source in (llama.model, classifier, tmp_path, nn.Linear(2, 2)):
        with pytest.raises(TomlensError, match="not a causal language model"):
            tomlens.load_model(source)
    with pytest.raises(TomlensError, match="in TransformerLens already"):
        tomlens.load_model(shared("llama", "bridge"))
    with pytest.raises(TomlensError, match="Leave them out for a model in memory"):
        tomlens.load_model(llama, quantization="4bit")


def test_a_change_that_transformerlens_would_pass_by_is_refused(folder):
    own = AutoModelForCausalLM.from_pretrained(folder("gpt2"))
    own.transformer.h[0].attn.c_attn.register_forward_hook(lambda _, __, output: 2 * output)
    with pytest.raises(TomlensError, match="logits differ from its own"):
        tomlens.load_model(own)


@register_quantization_config("rounding")
class RoundingConfig(QuantizationConfigMixin):
    def __init__(self, bits=8, **_):
        self.quant_method, self.bits = "rounding", bits


class Rounded(nn.Linear):
    def forward(self, rows):
        return rows @ (self.weight * self.step).T


@register_quantizer("rounding")
class RoundingQuantizer(HfQuantizer):
    """Stands in for bitsandbytes: transformers has it turn the blocks' weights into integers."""

    requires_calibration, is_trainable = False, True

    def _process_model_before_weight_loading(self, model, **_):
        return model

    def _process_model_after_weight_loading(self, model, **_):
        for layer in model.model.modules():
            if isinstance(layer, nn.Linear):
                layer.step = layer.weight.abs().max().item() / 2 ** (
                    self.quantization_config.bits - 1
                )
                levels = (layer.weight / layer.step).round().to(torch.int8)
                layer.__class__, layer.weight = Rounded, nn.Parameter(levels, requires_grad=False)
        return model

    def is_serializable(self, *_, **__):
        return False


def test_a_quantization_reaches_transformers_and_spares_the_adapter(folder, llama, tmp_path):
    own = AutoModelForCausalLM.from_pretrained(
        folder("llama"), quantization_config=RoundingConfig(4)
    )
    assert not torch.allclose(logits(own), logits(llama), atol=0.05)
    model = tomlens.load_model(folder("llama"), quantization=RoundingConfig(4))
    assert_allclose(logits(model), logits(own), atol=1e-4)
    assert tomlens.evaluate(model, EQUAL).record["dtype"] == "4-bit (rounding)"
    with pytest.raises(TomlensError, match="stays as it was loaded"):
        tomlens.load_model(own, dtype="float16")

    trained(llama, lora(["v_proj"])).save_pretrained(tmp_path)
    adapted = peft.PeftModel.from_pretrained(own, tmp_path)
    assert not torch.allclose(logits(adapted), logits(model), atol=0.05)
    for source, options in ((adapted, {}), (tmp_path, {"quantization": RoundingConfig(4)})):
        assert_allclose(logits(tomlens.load_model(source, **options)), logits(adapted), atol=1e-4)


@pytest.mark.skipif(find_spec("bitsandbytes") is not None, reason="bitsandbytes is installed")
@pytest.mark.parametrize(
    ("setting", "message"),
    [("4bit", "bitsandbytes"), ("8bit", "bitsandbytes"), ("3bit", "Choose one of: '4bit'")],
)
def test_a_quantization_that_cannot_be_had_is_explained(folder, setting, message):
    with pytest.raises(TomlensError, match=message):
        tomlens.load_model(folder("llama"), quantization=setting)


def test_four_bits_are_nf4_and_compute_in_the_models_type():
    config = quantization_config("4bit", torch.bfloat16)
    assert (config.quantization_method(), config.bnb_4bit_compute_dtype) == ("nf4", torch.bfloat16)
