import pytest
import torch
from numpy.testing import assert_allclose
from torch.testing import assert_close
from transformers import DynamicCache

import tomlens
from tests import by_hand
from tests.samples import UNEQUAL
from tomlens import TomlensError

TEXTS = ["Anna puts the key in the box and then leaves the", "Ben sees this"]
PUSH = torch.linspace(-6, 9, 8)
SCOPES = ["reply", "last", "everywhere", "all", (1, -2)]


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def pushed(at="reply"):
    return tomlens.add_vector((1, 2), PUSH, at=at) + tomlens.scale(
        (0, 1), 0.3, site="pattern", at=at
    )


def state(model):
    hooks = {
        name: len(point.fwd_hooks) + len(point._forward_hooks)
        for name, point in model.hook_dict.items()
    }
    return hooks, {"forward", "generate", "generate_stream", "hf_generate"} & set(vars(model))


def test_a_head_moves_its_layers_output_by_its_vector_at_the_steered_token_alone(model):
    names = ["blocks.1.attn.hook_z", "blocks.1.hook_attn_out"]
    _, before = model.run_with_cache(TEXTS[0], names_filter=names)
    with tomlens.intervene(model, tomlens.add_vector((1, 2), PUSH)):
        _, after = model.run_with_cache(TEXTS[0], names_filter=names)
    z, out = (after[name][0] - before[name][0] for name in names)
    assert_close(out[-1], PUSH @ model.W_O[1, 2], atol=1e-4, rtol=0)
    assert_close(z[-1, 2], PUSH)
    assert not out[:-1].any()
    assert not z[:, [0, 1, 3]].any()


def test_no_strength_changes_nothing(model):
    with tomlens.intervene(model, 0 * tomlens.add_vector((1, 2), PUSH)):
        steered = model(TEXTS[0])
    assert torch.equal(steered, model(TEXTS[0]))


@pytest.mark.parametrize("at", SCOPES)
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_padded_batch_equals_its_texts_alone(model, at, side):
    tokens = model.to_tokens(TEXTS, padding_side=side)
    mask = (tokens != model.tokenizer.pad_token_id).long()
    with tomlens.intervene(model, pushed(at)):
        alone = [model(text)[0] for text in TEXTS]
        batches = [model(tokens, attention_mask=mask)]
        if side == "right":
            batches += [model(tokens), model(TEXTS, padding_side="right")]
    if side == "right":
        for prompts in (TEXTS, tokens):
            hooks = tomlens.fwd_hooks(model, pushed(at), prompts)
            batches.append(model.run_with_hooks(tokens, fwd_hooks=hooks))
    for batch in batches:
        for row, real, expected in zip(batch, mask.bool(), alone, strict=True):
            assert_close(row[real], expected, atol=1e-4, rtol=0)
    assert (alone[1] - model(TEXTS[1])[0]).abs().max() > 0.01


def new_tokens(model, prompts, **options):
    options |= {"max_new_tokens": 6, "do_sample": False, "stop_at_eos": False, "verbose": False}
    return model.generate(prompts, return_type="tokens", **options)[:, -6:].tolist()


@pytest.mark.parametrize("at", ["reply", "last", "everywhere"])
def test_the_models_generate_agrees_with_and_without_the_cache_batched_or_alone(model, at):
    edits = pushed(at)
    with tomlens.intervene(model, edits):
        alone = [new_tokens(model, text, use_past_kv_cache=False)[0] for text in TEXTS]
        for cache in (True, False):
            assert new_tokens(model, TEXTS, use_past_kv_cache=cache) == alone
            assert (
                new_tokens(model, model.to_tokens(TEXTS[0]), use_past_kv_cache=cache) == alone[:1]
            )
    for prompts, cache in ((TEXTS[0], True), (TEXTS[0], False), (None, True)):
        with model.hooks(tomlens.fwd_hooks(model, edits, prompts)):
            assert new_tokens(model, TEXTS[0], use_past_kv_cache=cache) == alone[:1]
    ours = tomlens.generate(model, TEXTS, edits=edits, max_new_tokens=6)
    assert ours == [model.tokenizer.decode(tokens) for tokens in alone]
    assert alone != new_tokens(model, TEXTS)


def test_a_stream_is_steered_through_its_reply(model):
    options = {"max_new_tokens": 6, "do_sample": False, "stop_at_eos": False, "verbose": False}
    with tomlens.intervene(model, pushed()):
        tokens = model.to_tokens(TEXTS[0])
        pieces = model.generate_stream(
            tokens, use_past_kv_cache=False, max_tokens_per_yield=2, **options
        )
        assert torch.cat(list(pieces), dim=1)[:, -6:].tolist() == new_tokens(model, TEXTS[0])


def test_a_cache_goes_on_from_its_own_prompt_whatever_ran_since(model, kind):
    def new_cache():
        if kind == "bridge":
            return {"past_key_values": DynamicCache()}
        from transformer_lens import TransformerLensKeyValueCache as Cache

        return {"past_kv_cache": Cache.init_cache(model.cfg, "cpu", 1)}

    tokens, edits = (
        model.to_tokens(f"{TEXTS[1]} box and"),
        pushed() + tomlens.scale((2, 0), 3, at="last"),
    )
    expected = model.run_with_hooks(tokens, fwd_hooks=tomlens.fwd_hooks(model, edits, TEXTS[1]))
    inside, outside = new_cache(), new_cache()
    model(tokens[:, :-2], **outside)
    with tomlens.intervene(model, edits):
        model(tokens[:, :-2], **inside)
        model(TEXTS[0])
        assert_close(model(tokens[:, -2:], **inside), expected[:, -2:], atol=1e-4, rtol=0)
        with pytest.raises(TomlensError, match="not begun inside the block"):
            model(tokens[:, -2:], **outside)


def test_exported_hooks_serve_a_batched_generation_only_if_padded_left(model):
    with tomlens.intervene(model, pushed()):
        expected = new_tokens(model, TEXTS)
    with model.hooks(tomlens.fwd_hooks(model, pushed(), tuple(TEXTS), padding_side="left")):
        assert new_tokens(model, TEXTS) == expected
    hooks = tomlens.fwd_hooks(model, pushed(), TEXTS, padding_side="right")
    with model.hooks(hooks), pytest.raises(TomlensError, match="padding_side='left'"):
        new_tokens(model, TEXTS)
    with pytest.raises(TomlensError, match="prompts must be"):
        tomlens.fwd_hooks(model, pushed(), UNEQUAL)


def test_a_blocks_format_holds_for_the_methods_inside_it(model):
    edits, name = tomlens.transplant(2, TEXTS[0], site="resid_post"), "blocks.2.hook_resid_post"
    with tomlens.intervene(model, edits, format=tomlens.Format(chat=True)):
        expected = model.run_with_cache(TEXTS[1], names_filter=name)[1][name][0, -1]
        assert_allclose(tomlens.activations(model, TEXTS[1], "resid_post")[0, 2], expected)


def test_methods_inside_a_block_know_its_edits_and_stay_fast(model):
    outer, inner = tomlens.add_vector((1, 2), PUSH), tomlens.scale((1, 2), 3)
    expected = tomlens.patch(model, UNEQUAL, "head", edits=outer + inner)
    with tomlens.intervene(model, outer + inner):
        logits = model(TEXTS[0])
    with tomlens.intervene(model, outer), tomlens.intervene(model, inner):
        assert torch.equal(model(TEXTS[0]), logits)
        sweeps = [tomlens.patch(model, UNEQUAL, "head", engine=e) for e in ("auto", "reference")]
    assert sweeps[0].engine == "fast"
    for sweep in sweeps:
        assert_allclose(sweep.scores, expected.scores, atol=1e-4)
    assert tomlens.evaluate(model, UNEQUAL).record["edits"] == []


def test_spans_are_found_through_the_pairs(model):
    pair, edits = UNEQUAL[0], tomlens.ablate(0, site="mlp", at="cue")
    by_position = tomlens.ablate(0, site="mlp", at=[10, 11, 12])
    with tomlens.intervene(model, by_position):
        expected = model(pair.clean), new_tokens(model, pair.clean)
    with tomlens.intervene(model, edits, pairs=UNEQUAL):
        assert torch.equal(model(pair.clean), expected[0])
        assert new_tokens(model, [pair.clean, UNEQUAL[1].corrupt])[:1] == expected[1]
        with pytest.raises(TomlensError, match="span 'cue', but row 0 is a plain text"):
            model(TEXTS[0])
        replies = tomlens.generate(model, pair.clean)
    assert replies == tomlens.generate(model, pair.clean, edits=edits, pairs=UNEQUAL)
    assert replies == tomlens.generate(model, pair.clean, edits=by_position)


def test_nothing_survives_the_block_even_after_an_error(build, kind):
    model, seen = build("llama", kind), []
    model.add_hook("blocks.1.attn.hook_z", lambda z, hook: seen.append(z[0, -1, 2].clone()))
    before, logits = state(model), model(TEXTS[0])

    def interrupted(values):
        if len(values) > 3:
            raise KeyboardInterrupt
        return values

    with (
        pytest.raises(KeyboardInterrupt),
        tomlens.intervene(model, tomlens.transform((2, 0), interrupted)),
    ):
        model(TEXTS[0])
    assert state(model) == before
    assert torch.equal(model(TEXTS[0]), logits)
    with tomlens.intervene(model, tomlens.ablate((1, 2))):
        model(TEXTS[0])
        model.reset_hooks()
        assert not torch.equal(model(TEXTS[0]), logits)
    assert seen[0].any()
    assert not seen[-1].any()


def test_gradients_pass_through_edits(model):
    gain = torch.ones(8, requires_grad=True)
    with (
        torch.enable_grad(),
        tomlens.intervene(model, tomlens.transform((1, 2), lambda x: x * gain)),
    ):
        (gradient,) = torch.autograd.grad(model(TEXTS[0], return_type="loss"), gain)
    assert gradient.abs().min() > 0


def test_what_would_pass_by_the_edits_is_refused(shared):
    model = shared("llama", "bridge")
    with tomlens.intervene(model, pushed()), pytest.raises(TomlensError, match="hf_generate"):
        model.hf_generate(TEXTS[0])
    with pytest.raises(TomlensError, match="cannot see a batch's padding"):
        model.run_with_hooks(TEXTS, fwd_hooks=tomlens.fwd_hooks(model, pushed()))
    with pytest.raises(TomlensError, match="made for 1 × "):
        model.run_with_hooks(TEXTS[1], fwd_hooks=tomlens.fwd_hooks(model, pushed(), TEXTS[0]))


def test_an_architecture_that_the_fast_engine_lacks(shared):
    model, pair = shared("opt", "bridge"), UNEQUAL[0]
    edits = tomlens.ablate([(1, 2)])
    with tomlens.intervene(model, edits):
        expected = by_hand.score(model, pair.clean, pair)
    assert tomlens.evaluate(model, [pair], edits=edits).clean.item() == pytest.approx(
        expected, abs=1e-4
    )
    assert abs(expected - by_hand.score(model, pair.clean, pair)) > 1e-3
