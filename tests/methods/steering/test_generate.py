import pytest
import torch

import tomlens
from tomlens import TomlensError
from tomlens.engine.fast import decode

TEXTS = ["Anna puts the key in the box and then leaves the", "Ben sees", "Anna puts the key in it"]


def steering(model):
    push = torch.linspace(-6, 9, model.cfg.d_head)
    return [
        tomlens.add_vector([(1, 2), (2, 0)], push),
        tomlens.scale((0, 1), 0.2, site="k"),
        tomlens.scale((1, 1), 0.0, site="pattern", at="reply"),
        tomlens.scale(0, 0.9, site="resid_post", at="last"),
    ]


def test_the_cache_and_the_batch_change_no_token(any_model):
    options = {"edits": steering(any_model), "max_new_tokens": 12}
    batched = tomlens.generate(any_model, TEXTS, engine="fast", **options)
    assert batched == tomlens.generate(any_model, TEXTS, engine="reference", **options)
    assert batched == [tomlens.generate(any_model, text, **options)[0] for text in TEXTS]
    assert batched != tomlens.generate(any_model, TEXTS, max_new_tokens=12)


def test_each_step_computes_one_token_of_each_text(model, monkeypatch):
    rows, project = [], decode.project
    monkeypatch.setattr(decode, "project", lambda *a: rows.append(len(a[2])) or project(*a))
    tomlens.generate(model, TEXTS, max_new_tokens=4)
    assert rows == [len(TEXTS)] * 3 * model.cfg.n_layers


def test_a_text_that_ends_leaves_the_others_running(planted):
    pair = planted.pairs(1)[0]
    prompts = [f"{pair.clean} box", pair.clean, pair.corrupt, f"{pair.clean} box."]
    replies = tomlens.generate(planted.model, prompts, engine="fast")
    assert replies == [".", f" {pair.answer}.", f" {pair.foil}.", ""]


def test_a_continuation_keeps_its_leading_space(build):
    model = build("llama", sentencepiece=True)
    token = model.tokenizer.convert_tokens_to_ids("▁box")
    push = tomlens.add_vector(
        2, 1e3 * model.W_U[:, token] / model.ln_final.weight, site="resid_post"
    )
    assert tomlens.generate(model, "Anna sees", edits=push, max_new_tokens=2) == [" box box"]


def test_sampling_repeats_for_a_seed_in_any_batch(model):
    options = {"temperature": 2.0, "max_new_tokens": 8}
    first, other, again = tomlens.generate(model, [TEXTS[0], TEXTS[1], TEXTS[0]], **options)
    assert tomlens.generate(model, TEXTS[1], engine="reference", **options) == [other]
    assert first != again
    assert tomlens.generate(model, TEXTS[1], seed=1, **options) != [other]
    cold = tomlens.generate(model, TEXTS, temperature=1e-6, max_new_tokens=8)
    assert cold == tomlens.generate(model, TEXTS, max_new_tokens=8)


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        ([], {}, "no prompts"),
        (["Anna", 3], {}, "Prompt 1 is a int"),
        (TEXTS, {"max_new_tokens": 0}, "max_new_tokens"),
        (TEXTS, {"max_new_tokens": 155}, "prompt 0.*context of 160"),
        (TEXTS, {"temperature": -1}, "temperature"),
        (TEXTS, {"edits": tomlens.ablate((0, 0), at="cue")}, "prompt 0 is a plain text"),
    ],
)
def test_bad_input_is_refused_before_any_pass(model, no_passes, prompts, options, message):
    with pytest.raises(TomlensError, match=message):
        tomlens.generate(model, prompts, **options)
