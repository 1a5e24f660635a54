"""One oracle: prompt and answer have the tokens that the template gives the finished conversation.

The templates here are written for these tests, each with a habit of a published one. To try
published ones too, put their .jinja files in chat_templates/ of the folder that TOMLENS_DATA names.
"""

import re
from dataclasses import fields, replace
from datetime import datetime
from unittest.mock import patch

import pytest
import transformers
from tokenizers import AddedToken

import tomlens
from tests import tiny
from tests.samples import EQUAL
from tomlens import Format, Pair, Question, TomlensError, stories
from tomlens.engine.model.view import ModelView
from tomlens.engine.text.tokens import Encoder

CHAT = Format(chat=True)
TURNS = "{% for m in messages %}<|open|>{{ m.role }}BEFORE{{ m.content }}<|close|>{% endfor %}"
PROMPTED = "{% if add_generation_prompt %}<|open|>assistantAFTER{% endif %}"
IF_REPLY = "{% if m.role == 'assistant' %}TEXT{% endif %}"


def template(header, before_answer="", generation="", start="{{ bos_token }}"):
    before = header + IF_REPLY.replace("TEXT", before_answer)
    return start + TURNS.replace("BEFORE", before) + PROMPTED.replace("AFTER", header + generation)


LINE = "{{ '\\n' }}"
TEMPLATES = {
    "a line after the role": template(LINE),
    "a header that ends in a control token": template("<|sep|>"),
    "a space after the role": template(": "),
    "no BOS": template(LINE, start=""),
    "thinking left to the model": template(LINE, "<think></think>" + LINE),
    "thinking opened by the template": template(LINE, "<think></think>" + LINE, "<think>"),
    "a channel": template("", "<|channel|>final<|message|>").replace(
        "{{ m.content }}", "{{ '' if m.role == 'assistant' else '<|message|>' }}{{ m.content }}"
    ),
    "today's date": template(LINE, start="{{ bos_token }}{{ strftime_now('%d %b %Y') }}"),
}
ASKED = Pair("Anna leaves. Where is the key?", "Anna stays. Where is the key?", "jar", "red box")
STORY, STEM = "Anna puts the key in the box. Anna leaves.", "Anna thinks it is in the"


def chat_model(folder, text, **options):
    tokenizer = tiny.make_tokenizer(**options)
    marks = sorted(set(re.findall(r"<\|\w+\|>|<\w+_of_turn>", text)))
    tokenizer.add_tokens([AddedToken(mark, special=True) for mark in marks], special_tokens=True)
    tokenizer.chat_template = text
    config = tiny.make_config("llama", len(tokenizer), 2048)
    tiny.randomise(transformers.AutoModelForCausalLM.from_config(config)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return tomlens.load_model(folder)


@pytest.fixture(scope="module")
def talker(tmp_path_factory):
    return chat_model(tmp_path_factory.mktemp("chat"), TEMPLATES["a line after the role"])


def finished(model, user, reply, system=None):
    turns = {"system": system, "user": user, "assistant": reply}
    messages = [{"role": role, "content": text} for role, text in turns.items() if text]
    with patch("transformers.utils.chat_template_utils.datetime") as clock:
        clock.now.return_value = datetime(2025, 1, 1)
        text = model.tokenizer.apply_chat_template(messages, tokenize=False)
    return text[: text.rindex(reply) + len(reply)]


def tokens_of(model, text):
    return tuple(model.tokenizer(text, add_special_tokens=False)["input_ids"])


def item_of(model, pair, format=CHAT):
    return Encoder(ModelView(model), format).pairs([pair])[0].clean.item


def check_oracle(model):
    cases = [
        (ASKED, CHAT, ASKED.clean, ""),
        (ASKED, replace(CHAT, system="Be brief."), ASKED.clean, ""),
        (ASKED, replace(CHAT, reply_start="It is in the"), ASKED.clean, "It is in the "),
        (EQUAL[0], CHAT, STORY, f"{STEM} "),
        (EQUAL[0], replace(CHAT, prefill=False), EQUAL[0].clean, ""),
    ]
    for pair, format, user, begun in cases:
        if format.system and "System role not supported" in model.tokenizer.chat_template:
            continue
        item = item_of(model, pair, format)
        for answer, tokens in zip((pair.answer, pair.foil), item.answers, strict=True):
            expected = finished(model, user, begun + answer, format.system)
            assert item.prompt + tokens == tokens_of(model, expected), expected


@pytest.mark.parametrize("name", TEMPLATES)
@pytest.mark.parametrize(
    "options", [{}, {"sentencepiece": True, "adds_bos": True}], ids=["bpe", "sp"]
)
def test_prompt_and_answer_are_those_of_the_finished_conversation(tmp_path, name, options):
    check_oracle(chat_model(tmp_path, TEMPLATES[name], **options))


def test_published_templates(data, tmp_path):
    paths = sorted(data("chat_templates").glob("*.jinja"))
    assert paths
    for path in paths:
        check_oracle(chat_model(tmp_path / path.stem, path.read_text(encoding="utf-8")))


def test_the_score_is_that_of_the_conversation_built_by_hand(tmp_path):
    model = chat_model(tmp_path, TEMPLATES["a header that ends in a control token"])

    def logprob(answer):
        tokens = tokens_of(model, finished(model, ASKED.clean, answer))
        rows = model(ModelView(model).indices([tokens]))[0].log_softmax(-1)
        return sum(rows[n - 1, tokens[n]].item() for n in range(1, len(tokens)))

    score = tomlens.evaluate(model, [ASKED], format=CHAT).to_frame(per_pair=True)["clean"][0]
    assert score == pytest.approx(logprob("jar") - logprob("red box"), abs=1e-3)
    assert score != pytest.approx(logprob(" jar") - logprob(" red box"), abs=0.1)


def test_spans_follow_their_words_into_both_turns(talker):
    (pair,) = Encoder(ModelView(talker), CHAT).pairs(EQUAL[:1])
    words = {
        n: "".join(pair.clean.token_texts[p] for p in at) for n, at in pair.clean.spans.items()
    }
    assert words == {"place": " box", "cue": " leaves.", "ask": " thinks it is"}


def test_the_date_is_fixed_and_recorded(tmp_path):
    model = chat_model(tmp_path, TEMPLATES["today's date"])
    assert tomlens.evaluate(model, [ASKED], format=CHAT).record["format"]["date"] == "2025-01-01"
    later = item_of(model, ASKED, replace(CHAT, date="2030-03-04"))
    assert "04 Mar 2030" in model.tokenizer.decode(later.prompt)


@pytest.mark.parametrize("format", [Format(), CHAT, replace(CHAT, system="No <|close|> here.")])
def test_a_control_token_in_a_story_stays_text(talker, format):
    odd = replace(ASKED, clean="Anna wrote </s> and <|close|> down. Where is the key?")
    plain, item = (item_of(talker, pair, format) for pair in (ASKED, odd))
    controls = set(talker.tokenizer.added_tokens_decoder)
    assert [t for t in item.prompt if t in controls] == [t for t in plain.prompt if t in controls]
    assert odd.clean in talker.tokenizer.decode(item.prompt)
    assert item.prompt.count(talker.tokenizer.convert_tokens_to_ids("<|close|>")) == (
        format.chat + bool(format.system)
    )


@pytest.mark.parametrize("format", [Format(), CHAT])
def test_a_prompt_templated_by_hand_is_not_templated_twice(talker, format):
    def by_hand(text):
        messages = [{"role": "user", "content": text}]
        return talker.tokenizer.apply_chat_template(
            messages, tokenize=False, add_generation_prompt=True
        )

    templated = replace(ASKED, clean=by_hand(ASKED.clean), corrupt=by_hand(ASKED.corrupt))
    assert item_of(talker, templated, format) == item_of(talker, ASKED)
    with pytest.raises(TomlensError, match="templated already"):
        item_of(talker, templated, replace(CHAT, system="Be brief."))


def test_every_field_of_format_has_a_flag():
    import typer

    from tomlens.cli.main import app

    commands = typer.main.get_command(app).commands
    for name in ("evaluate", "patch", "probe", "steer", "report"):
        flags = {parameter.name for parameter in commands[name].params}
        assert {field.name for field in fields(Format)} <= flags, name


def test_an_answer_that_begins_the_other_is_refused(model, no_passes):
    with pytest.raises(TomlensError, match=r"shorter would always win.*full stop"):
        tomlens.evaluate(model, [replace(EQUAL[0], answer="box", foil="boxes")])


def test_length_alone_does_not_decide_accuracy(planted):
    pairs = planted.pairs(8)
    longer = [replace(p, answer=f"{p.answer} in the room", controls=None) for p in pairs]
    result = tomlens.evaluate(planted.model, longer)
    assert result.accuracy["both"].value == 1


def test_no_verdict_where_the_model_would_give_neither_answer(planted):
    pairs = planted.pairs(8)
    assert tomlens.evaluate(planted.model, pairs).verdict.startswith("Passes")
    unlikely = [replace(p, answer="photo", foil="sees", controls=None) for p in pairs]
    result = tomlens.evaluate(planted.model, unlikely)
    assert result.verdict.startswith("No verdict")
    shared = [replace(p, answer=f"photo the {p.answer}", foil=f"photo the {p.foil}") for p in pairs]
    assert tomlens.evaluate(planted.model, shared, controls=False).verdict.startswith("No verdict")
    assert tomlens.validate(planted.model, planted.heads[:1], unlikely).verdict == result.verdict


def test_a_questions_stem_begins_the_reply(talker):
    question = Question(STORY, "Where is it?", ["box", "bag"], "box", stem=STEM)
    pair = Pair(f"{STORY}\nWhere is it? {STEM}", "Other.", "box", "bag")
    by_stem = tomlens.evaluate(talker, [question], method="text", format=CHAT).replies()
    as_pair = tomlens.evaluate(talker, [pair], format=CHAT).to_frame(per_pair=True)["clean"][0]
    assert by_stem["margin"][0] == pytest.approx(as_pair, abs=1e-4)


@pytest.mark.pretrained
def test_a_chat_model_finishes_the_last_sentence_as_its_own():
    model = tomlens.load_model("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="float32")
    pairs = stories.belief_vs_reality(2, wording="knows")
    for pair in pairs:
        story, _, stem = pair.clean.rpartition(". ")
        item = item_of(model, pair)
        expected = finished(model, f"{story}.", f"{stem} {pair.answer}")
        assert item.prompt + item.answers[0] == tokens_of(model, expected)
    assert not tomlens.evaluate(model, pairs, format=CHAT).verdict.startswith("No verdict")
    cut_off = tomlens.evaluate(model, pairs, format=replace(CHAT, prefill=False))
    assert cut_off.verdict.startswith("No verdict")
