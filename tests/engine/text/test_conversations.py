"""Prompts that are lists of messages, judged by the tokenizer's own `apply_chat_template`."""

from contextlib import contextmanager
from dataclasses import replace
from datetime import datetime
from unittest.mock import patch

import pytest
import torch
from numpy.testing import assert_allclose

import tomlens
from tests import by_hand
from tests.engine.text.test_chat import TEMPLATES, chat_model, tokens_of
from tomlens import Format, Pair, Question, Statement, TomlensError, TomlensWarning, stories
from tomlens.engine.model.view import ModelView
from tomlens.engine.text.alignment import align
from tomlens.engine.text.columns import choose_columns
from tomlens.engine.text.tokens import Encoder
from tomlens.stories.items import group_labels, to_json
from tomlens.stories.pair import from_json

STEM = "Anna thinks it is in the"


def chat(*contents, system=None):
    """Turns of the user and the assistant by turns."""
    turns = [{"role": ("user", "assistant")[n % 2], "content": c} for n, c in enumerate(contents)]
    return [{"role": "system", "content": system}, *turns] if system else turns


def told(cue, thing="key"):
    return chat(f"Ben puts the {thing} in the box.", "Ben does.", f"Anna {cue} the bag.", STEM)


def pair_on(thing):
    sides = told("leaves", thing), told("sees", thing)
    return Pair(*sides, "box", "bag", {"cue": ("leaves", "sees")})


PAIRS = [pair_on(thing) for thing in ("key", "coin")]


@contextmanager
def templated(model, text):
    with patch.object(model.tokenizer, "chat_template", text):
        yield


def written(model, messages, **options):
    with patch("transformers.utils.chat_template_utils.datetime") as clock:
        clock.now.return_value = datetime(2025, 1, 1)
        return model.tokenizer.apply_chat_template(messages, tokenize=False, **options)


def as_text(model, messages):
    is_open = messages[-1]["role"] == "assistant"
    options = {"continue_final_message": is_open, "add_generation_prompt": not is_open}
    return written(model, messages, **options)


def encoder_of(model, **format):
    return Encoder(ModelView(model), Format(**format))


def span_texts(prompt):
    words = prompt.disjoint_texts
    return {name: "".join(words[p] for p in at).strip() for name, at in prompt.spans.items()}


def check_oracle(model):
    has_system = "System role not supported" not in model.tokenizer.chat_template
    turns = ["user", "assistant", "user", "It is in the"]  # words that the template has too
    encoder = encoder_of(model)
    for count in (3, 4):
        messages = chat(*turns[:count], system="Be brief." if has_system else None)
        prompt = encoder.lone(messages, "").clean
        assert prompt.item.prompt == tokens_of(model, as_text(model, messages))
        assert list(span_texts(prompt).values()) == [m["content"] for m in messages]
        firsts = [at[0] for at in prompt.spans.values()]
        assert firsts == sorted(set(firsts))
        item = encoder.lone(messages, "", ["box", "bag"]).clean.item
        reply = "It is in the box" if count == 4 else "box"
        whole = written(model, [*messages[: 3 + has_system], *chat("", reply)[1:]])
        expected = whole[: whole.rindex(reply) + len(reply)]
        assert item.prompt + item.answers[0] == tokens_of(model, expected)


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    """A model that has the control tokens of all the templates."""
    model = chat_model(tmp_path_factory.mktemp("talker"), "".join(TEMPLATES.values()))
    model.tokenizer.chat_template = TEMPLATES["a line after the role"]
    return model


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_tokens_are_the_templates_own_and_each_turn_is_a_span(talker, name):
    with templated(talker, TEMPLATES[name]):
        check_oracle(talker)


def test_published_templates(data, tmp_path):
    texts = [path.read_text("utf-8") for path in sorted(data("chat_templates").glob("*.jinja"))]
    assert texts
    model = chat_model(tmp_path, "".join(texts))
    for text in texts:
        with templated(model, text):
            check_oracle(model)


def test_an_item_gives_back_what_it_was_given_also_after_saving():
    pair = Pair(told("leaves"), tuple(told("sees")), ["box", "jar"], {"bag", "coin"})
    for one in (pair, from_json(to_json(pair))):
        assert (one.clean, one.corrupt) == (told("leaves"), told("sees"))
        assert (one.answer, one.foil) == (["box", "jar"], {"bag", "coin"})
        assert one == pair
        assert hash(one) == hash(pair)


def test_spans_are_found_in_turns_that_are_trimmed_or_hold_control_tokens(talker):
    messages = chat("  the key <|close|> is a user\n", "the key", "the key", STEM)
    statement = Statement(messages, {}, spans={"mark": "<|close|> is", "role": "user"})
    with templated(talker, talker.tokenizer.chat_template.replace("content", "content | trim")):
        prompt = encoder_of(talker).items([statement])[0].clean
    assert span_texts(prompt) == {
        "user 1": "the key <|close|> is a user",
        "mark": "<|close|> is",
        "role": "user",
        "assistant 1": "the key",
        "user 2": "the key",
        "assistant 2": STEM,
    }
    assert prompt.item.prompt.count(talker.tokenizer.convert_tokens_to_ids("<|close|>")) == 3


def test_spans_follow_a_template_that_rewrites_turns(talker):
    messages = chat("the key is in the jar", "<think>the box</think>the box", "the bag")
    rewriting = "content.split('</think>')[-1] | replace('key', 'red coin')"
    encoder, spans = encoder_of(talker), {"thing": "key", "place": "jar"}
    with templated(talker, talker.tokenizer.chat_template.replace("content", rewriting)):
        with pytest.warns(TomlensWarning, match="rewrites or removes"):
            prompt = encoder.items([Statement(messages, {}, spans=spans)])[0].clean
        assert prompt.item.prompt == tokens_of(talker, as_text(talker, messages))
        with pytest.raises(TomlensError, match="'thought' covers no token"):
            encoder.items([Statement(messages, {}, spans={"thought": "<think>the box"})])
    found = span_texts(prompt)
    assert (found["thing"], found["place"], found["assistant 1"]) == ("red coin", "jar", "the box")
    assert found["user 1"] == "the red coin is in the jar"


def test_the_format_adds_a_system_message_and_the_start_of_the_reply(talker):
    format = {"chat": True, "system": "Be brief.", "reply_start": STEM}
    prompt = encoder_of(talker, **format).lone(chat("Be brief."), "").clean
    full = encoder_of(talker).lone(chat("Be brief.", STEM, system="Be brief."), "").clean
    assert prompt.item == full.item
    assert prompt.spans == {"user 1": full.spans["user 1"]}
    with pytest.raises(TomlensError, match="other system messages"):
        encoder_of(talker, **format).lone(chat("Hello.", system="Be kind."), "")


def test_a_sweep_over_turns_equals_patches_written_by_hand(talker, tmp_path):
    sweep = tomlens.patch(talker, PAIRS, "resid", at="spans", layers=1)
    names = ["user 1", "assistant 1", "user 2", "cue", "assistant 2", "last"]
    assert list(sweep.scores.position.values) == names

    def tokens(text):
        return ModelView(talker).indices([tokens_of(talker, text)])

    clean, corrupt = (as_text(talker, told(cue)) for cue in ("leaves", "sees"))
    start = clean.index("Anna leaves")
    turn = range(*(tokens(clean[:end]).shape[1] for end in (start, clean.index("<|", start))))
    with torch.no_grad():
        values = talker.run_with_cache(tokens(clean))[1]["blocks.1.hook_resid_pre"][0, turn]
        hooks = [by_hand.write("resid", 1, None, turn, values)]
        logits = talker.run_with_hooks(tokens(corrupt), fwd_hooks=hooks)[0, -1]
    box, bag = tokens(" box bag")[0]
    patched = sweep.scores.sel(position="user 2").values[0].item()
    assert patched == pytest.approx((logits[box] - logits[bag]).item(), abs=1e-4)
    assert patched != pytest.approx(sweep.corrupt.values[0], abs=1e-3)

    sweep.save(tmp_path / "sweep.tomlens")
    loaded = tomlens.load_result(tmp_path / "sweep.tomlens")
    assert list(loaded.pairs) == PAIRS
    assert loaded.to_frame(per_pair=True)["clean_prompt"][0].startswith("user: Ben puts the key")


def test_turns_are_matched_from_the_end_and_those_that_some_pairs_lack_are_noted(talker):
    short = Pair(told("leaves"), told("sees")[2:], "box", "bag")
    (pair,) = encoder_of(talker).pairs([short])
    assert span_texts(pair.corrupt) == {"user 2": "Anna sees the bag.", "assistant 2": STEM}
    assert set(zip(*pair.spans["user 2"], strict=True)) <= set(align(pair).links)
    pairs = [short, replace(PAIRS[1], spans=None)]
    sweep = tomlens.patch(talker, pairs, "resid", at="spans", layers=1)
    assert list(sweep.scores.position.values) == ["user 2", "assistant 2", "last"]
    assert any("left out: 'user 1', 'assistant 1'" in note for note in sweep.notes)


@pytest.mark.parametrize("spans", [None, {"cue": ("does not see", "sees")}])
def test_shared_words_of_turns_of_unequal_length_are_patched_into_themselves(talker, spans):
    cues = "does not see", "sees"
    sides = (chat(f"Ben moves the key to the bag. Anna {cue} this.", STEM) for cue in cues)
    pair = Pair(*sides, "box", "bag", spans)
    (tokens,) = encoder_of(talker).pairs([pair])
    for at in ("user 1", "spans"):
        links = choose_columns([tokens], at).by_pair[0][0].links
        words = [(tokens.clean.token_texts[a], tokens.corrupt.token_texts[b]) for a, b in links]
        assert [both for both in words if both[0] != both[1]] == [(" see", " sees")]
        assert len(links) == len(tokens.corrupt.spans["user 1"])


def test_generating_and_editing_equal_those_on_the_templated_text(talker):
    prompts = [told("sees"), told("sees")[:3]]
    texts = [as_text(talker, messages) for messages in prompts]
    replies = tomlens.generate(talker, texts, max_new_tokens=3)
    assert tomlens.generate(talker, prompts, max_new_tokens=3) == replies
    assert tomlens.generate(talker, prompts[0], max_new_tokens=3) == replies[:1]

    def gap(edits):
        return tomlens.evaluate(talker, PAIRS, edits=edits).clean.values

    def moved(source):
        return gap(tomlens.transplant([1], source, site="resid"))

    def averaged(reference):
        return gap(tomlens.ablate([1], "mean", site="resid", at="last", reference=reference))

    for edited, given, same in ((moved, prompts[0], texts[0]), (averaged, prompts, texts)):
        assert_allclose(edited(given), edited(same), atol=1e-4)
        assert abs(edited(given) - gap(None)).max() > 1e-3

    positions = encoder_of(talker).lone(prompts[0], "").clean.spans["user 2"]
    by_name, by_number = (
        tomlens.activations(
            talker, prompts[0], "resid", edits=tomlens.scale([0], 9.0, site="resid", at=at)
        )
        for at in ("user 2", positions)
    )
    assert_allclose(by_name, by_number)
    assert abs(by_name - tomlens.activations(talker, prompts[0], "resid")).max() > 1e-3


@pytest.mark.parametrize("method", ["likelihood", "text"])
def test_a_question_on_messages_is_asked_in_the_users_last_turn(talker, method):
    asked = Question(told("sees")[:3], "Where?", ["box", "bag"], "box", stem=STEM)
    answers = tomlens.evaluate(talker, [asked], method=method, instruction="")
    listed = "Question: Where?\nChoose one of the following:\na) bag\nb) box"
    request, reply = ("Where?", STEM) if method == "text" else (listed, "Answer:")
    messages = [*told("sees")[:2], *chat(f"Anna sees the bag.\n{request}", reply)]
    options = ("box", "bag") if method == "text" else ("b", "a")
    expected = tomlens.evaluate(talker, [Pair(messages, told("sees"), *options)]).clean.values[0]
    assert answers.data["margin"].values[0, 0, 0] == pytest.approx(expected, abs=1e-4)


def test_variations_and_templates_keep_the_turns():
    pair = replace(PAIRS[0], answer=["box", "jar"])
    (renamed,) = stories.vary([pair], "names", names=["Anna", "Ben"])
    assert renamed.clean[2] == {"role": "user", "content": "Ben leaves the bag."}
    assert str(renamed.clean)[slice(*renamed.spans["cue"][0])] == "leaves"
    (swapped,) = stories.vary([pair], "places")
    assert swapped.clean[0]["content"] == "Ben puts the key in the bag."
    assert (swapped.answer, swapped.foil) == ("bag", ["box", "jar"])
    for variation, turn in (("order", 0), ("distractor", 2)):
        (varied,) = stories.vary([pair], variation)
        assert [n for n in range(4) if varied.clean[n] != pair.clean[n]] == [turn]
    filled = stories.from_template(pair_on("{thing}"), {"thing": ["key", "coin"]})
    assert {one.clean for one in filled} == {one.clean for one in PAIRS}


def test_copies_of_a_conversation_stay_together():
    pairs = [*PAIRS, pair_on("key")]
    assert group_labels(pairs) == ["#0", "#1", "#0"]
    assert sorted(map(len, tomlens.split(pairs))) == [1, 2]


REFUSING = "{% if messages[0].role != 'user' %}{{ raise_exception('Users begin') }}{% endif %}"
SKIPPING = "{% for m in messages if m.role != 'tool' %}{{ m.content }} {% endfor %}"


@pytest.mark.parametrize(
    ("messages", "template", "message"),
    [
        ([{"content": "Hello."}], SKIPPING, "no role in message 0"),
        ([{"role": "usr", "content": "Hello."}], SKIPPING, "the role 'usr'"),
        ([{"role": "user"}], SKIPPING, "the content None"),
        (chat("Hello.", " ", "Hello."), SKIPPING, "no text in message 1"),
        ([*chat("Hello."), "Hello."], SKIPPING, "a str as message 1"),
        (told("leaves")[1:], REFUSING + SKIPPING, "Users begin. The turns were: assistant, user"),
        ([{"role": "tool", "content": "1"}, *chat("Hello.")], SKIPPING, "leaves out .*'tool 1'"),
        (told("leaves"), None, "needs a chat template"),
    ],
)
def test_bad_input(model, no_passes, messages, template, message):
    calls = [
        lambda: tomlens.evaluate(model, [Pair(messages, told("sees"), "box", "bag")]),
        lambda: tomlens.evaluate(model, [Question(messages, "Where?", ["box", "bag"], "box")]),
        lambda: tomlens.activations(model, [Statement(messages, {})], "resid"),
        lambda: tomlens.generate(model, messages),
    ]
    for call in calls:
        with templated(model, template), pytest.raises(TomlensError, match=rf"In .* 0.*{message}"):
            call()
