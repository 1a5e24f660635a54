import pytest
from numpy.testing import assert_allclose

import tomlens
from tests import by_hand
from tomlens import Format, Pair, TomlensError
from tomlens.engine.model.view import ModelView
from tomlens.engine.text.tokens import Encoder

PAIR = Pair("Anna puts the key in the", "Ben puts the key in the", "box", "bag")


def encode(model, pair=PAIR, **options):
    return Encoder(ModelView(model), Format(**options)).pairs([pair])[0].clean


def text_of(model, prompt, positions=None):
    tokens = prompt.item.prompt
    return model.tokenizer.decode([tokens[p] for p in positions or range(len(tokens))])


@pytest.mark.parametrize("bos", [None, True, False])
def test_positions_agree_with_to_tokens(any_model, bos):
    expected = any_model.to_tokens(PAIR.clean, prepend_bos=bos)[0].tolist()
    assert list(encode(any_model, bos=bos).item.prompt) == expected


@pytest.mark.parametrize("adds_bos", [False, True])
@pytest.mark.parametrize("sentencepiece", [False, True])
def test_bos_is_never_doubled(shared, adds_bos, sentencepiece):
    model = shared("llama", adds_bos=adds_bos, sentencepiece=sentencepiece)
    assert list(encode(model).item.prompt) == model.to_tokens(PAIR.clean)[0].tolist()
    with_bos = Pair(f"<s>{PAIR.clean}", f"<s>{PAIR.corrupt}", "box", "bag")
    for prompt in (encode(model), encode(model, with_bos), encode(model, chat=True)):
        assert prompt.item.prompt[0] == 0
        assert prompt.item.prompt.count(0) == 1


@pytest.mark.parametrize("sentencepiece", [False, True])
def test_spaces_around_the_answer_do_not_matter(shared, sentencepiece):
    model = shared("llama", sentencepiece=sentencepiece)
    items = {
        encode(model, Pair(PAIR.clean + after, PAIR.corrupt, before + "box", "bag")).item
        for after in ("", " ")
        for before in ("", " ")
    }
    (item,) = items
    whole = model.to_tokens(f"{PAIR.clean} box")[0].tolist()
    assert [*item.prompt, *item.answers[0]] == whole
    assert len(item.answers[0]) == 1


@pytest.mark.parametrize(
    ("prompt", "answer", "joined"),
    [
        ("It is in\n", "box", "It is in\nbox"),
        ("Pick (", "box", "Pick (box"),
        ('It says "', "box", 'It says "box'),
        ('It says "no"', "box", 'It says "no" box'),
        ("钥匙在", "盒子", "钥匙在盒子"),
        ("It is there", ".", "It is there."),
        ("It is $", "5", "It is $5"),
        ("Room B-", "1", "Room B-1"),
        ("Anna", "'s key", "Anna's key"),
    ],
)
def test_an_answer_joins_its_prompt_as_in_writing(model, prompt, answer, joined):
    item = encode(model, Pair(prompt, "Other", answer, "bag"), bos=False).item
    assert model.tokenizer.decode(item.prompt + item.answers[0]) == joined
    assert model.tokenizer.decode(item.prompt) == prompt


def test_shared_whole_words_move_into_the_prompt(model):
    prompt = encode(model, Pair("Anna", "Ben", "is in the boxes now", "is in the box now"))
    assert text_of(model, prompt) == "<s>Anna is in the"
    assert model.tokenizer.batch_decode(prompt.item.answers) == [" boxes now", " box now"]


def test_an_answer_that_begins_the_foil_keeps_a_word(model):
    prompt = encode(model, Pair("Anna", "Ben", "the red", "the red box"))
    assert model.tokenizer.batch_decode(prompt.item.answers) == [" red", " red box"]


def test_a_span_takes_every_token_of_a_character(model):
    pair = Pair("Anna 🔑 é sees", "Ben 🔑 é sees", "box", "bag", {"key": "🔑", "verb": " sees"})
    prompt = encode(model, pair)
    words = Encoder(ModelView(model), Format()).words(prompt)
    assert [words[position] for position in prompt.spans["key"]] == ["🔑"] * 4
    assert text_of(model, prompt, prompt.spans["key"]) == "🔑"
    assert text_of(model, prompt, prompt.spans["verb"]) == " sees"


def test_a_trailing_space_in_a_span_does_not_take_the_next_word(model):
    prompt = encode(model, Pair(PAIR.clean, PAIR.corrupt, "box", "bag", {"verb": "puts "}))
    assert text_of(model, prompt, prompt.spans["verb"]) == " puts"


def test_spans_carry_through_the_chat_template(model):
    pair = Pair(f"  {PAIR.clean}", PAIR.corrupt, "box", "bag", {"thing": "key"})
    options = {"system": PAIR.clean, "reply_start": "It is in the", "thinking": False}
    prompt = encode(model, pair, chat=True, **options)
    assert text_of(model, prompt) == (
        f"<s>[system]\n{PAIR.clean}\n[user]\n{PAIR.clean}\n[assistant]\n[no thoughts]\nIt is in the"
    )
    (position,) = prompt.spans["thing"]
    assert text_of(model, prompt, range(position + 1)).endswith("[user]\nAnna puts the key")


def test_chat_options_need_chat():
    with pytest.raises(TomlensError, match="chat=True"):
        Format(system="Be brief.")


def test_a_tokenizer_with_no_chat_template_says_so(build):
    model = build("gpt2")
    model.tokenizer.chat_template = None
    with pytest.raises(TomlensError, match="no chat template"):
        tomlens.evaluate(model, [PAIR], format=Format(chat=True))


@pytest.mark.parametrize("engine", ["fast", "reference"])
def test_left_padding_and_a_bos_that_is_the_pad_token_change_nothing(build, kind, engine):
    model = build("gpt2", kind)
    pairs = [PAIR, Pair("Anna sees the coin and then puts it in the", "Ben", "red box", "bag")]
    expected = [by_hand.score(model, pair.clean, pair) for pair in pairs]
    model.tokenizer.padding_side, model.tokenizer.pad_token = "left", "<s>"
    assert_allclose(tomlens.evaluate(model, pairs, engine=engine).clean, expected, atol=1e-4)
