"""Stories in other languages get right baselines, and no English."""

import re
from dataclasses import replace

import pytest

from tomlens import Pair, stories
from tomlens.stories.baselines import mention_margins
from tomlens.stories.sentences import is_english, join, unfinished_start

CHINESE = Pair(
    "小明把钥匙放在盒子里。他走了。小红把它放到袋子里。小明认为钥匙在",
    "小明把钥匙放在盒子里。他留下。小红把它放到袋子里。小明认为钥匙在",
    "盒子里",
    "袋子里",
)
GERMAN = Pair(
    "Anna legt den Ball in den Korb. Sie geht. Ben legt ihn in die Kiste. Anna sucht in",
    "Anna legt den Ball in den Korb. Sie bleibt. Ben legt ihn in die Kiste. Anna sucht in",
    "dem Korb",
    "der Kiste",
)


@pytest.mark.parametrize("pair", [CHINESE, GERMAN])
def test_mentions_are_found(pair):
    assert mention_margins(pair, last=False) == (1, 1)
    assert mention_margins(pair, last=True) == (-1, -1)


@pytest.mark.parametrize("pair", [CHINESE, replace(GERMAN, answer="Korb", foil="Kiste")])
def test_variations_bring_no_new_words(pair):
    own = set(re.findall("[A-Za-z]+", f"{pair.clean} {pair.corrupt}"))
    varied = [
        one
        for name in ("names", "places", "order", "distractor")
        for one in stories.vary([pair], name)
    ]
    assert varied
    assert all(set(re.findall("[A-Za-z]+", f"{one.clean} {one.corrupt}")) <= own for one in varied)


@pytest.mark.parametrize(
    ("story", "answer", "foil"),
    [
        (
            "Er liegt in die rote Kiste. Ben legt ihn in den blauen Korb.",
            "der roten Kiste",
            "dem blauen Korb",
        ),
        ("Ayşe onu kutuya koyar. Ali onu çantaya koyar.", "kutuda", "çantada"),
        (
            "It is in the red box. Ben moves it to the blue bag.",
            "in the red box",
            "inside the blue bag",
        ),
    ],
)
def test_a_mention_in_another_case_counts(story, answer, foil):
    pair = Pair(f"{story} 1", f"{story} 2", answer, foil)
    assert [mention_margins(pair, last=last)[0] for last in (False, True)] == [1, -1]


def test_danish_is_not_taken_for_english():
    assert not is_english("Anna går ud for at lege. Anna tror at den er i")
    assert is_english("Anna thinks it is in the")


def test_a_line_of_its_own_is_a_request_where_the_model_is_to_write():
    assert unfinished_start("Translate to French:\nGood morning", is_answered=False) is None
    assert unfinished_start("Anna leaves. She looks in the", is_answered=False) == 13


def test_an_answer_joins_its_prompt_as_in_writing():
    assert [join("它在", "盒子"), join("in the", "box"), join("열쇠는", "상자")] == [
        "它在盒子",
        "in the box",
        "열쇠는 상자",
    ]


@pytest.mark.parametrize(
    ("text", "stem"),
    [
        ("Dr. Lee leaves. Then Mrs. Lee looks in the", "Then Mrs. Lee looks in the"),
        ("Where is it?\nAnswer:", "Answer:"),
        (CHINESE.clean, "小明认为钥匙在"),
        ('She asks, "Where is it?"', None),
        ("Anna geht. Am 3. Mai sucht sie im", "Am 3. Mai sucht sie im"),
        ("It rains. Sam J. Smith looks in the", "Sam J. Smith looks in the"),
        ("Facts:\n1. She looks in the", "1. She looks in the"),
        ("Where is the key? Answer with one word", None),
        ("Where is it?\nOptions: box, bag", None),
        ("Where is it?\na) box\nb) bag", None),
    ],
)
def test_the_unfinished_sentence(text, stem):
    start = unfinished_start(text)
    assert (None if start is None else text[start:]) == stem
