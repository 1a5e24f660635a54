"""Stories in other languages get right baselines, and no English."""

import re
from dataclasses import replace

import pytest

from tomlens import Pair, stories
from tomlens.stories.baselines import mention_margins
from tomlens.stories.sentences import join, unfinished_start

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
        ("Where is it?\na) box\nb) bag", None),
    ],
)
def test_the_unfinished_sentence(text, stem):
    start = unfinished_start(text)
    assert (None if start is None else text[start:]) == stem
