from dataclasses import replace

import pytest

import tomlens
from tomlens import Pair, TomlensError, TomlensWarning, stories

TEMPLATE = Pair(
    "{name} hid it in the {place1}, not the {place2}. It is in the",
    "{name} hid it in the {place2}, not the {place1}. It is in the",
    "{place1}",
    "{place2}",
    spans={"place": ("{place1}", "{place2}"), "who": "{name}"},
)
WORDS = {"name": ["Anna", "Ben"], "place": ["box", "bag", "jar"]}


def test_a_template_makes_every_combination_once():
    pairs = stories.from_template(TEMPLATE, WORDS)
    assert len({pair.clean for pair in pairs}) == len(pairs) == 12
    for pair in pairs:
        assert pair.spans == {"place": (pair.answer, pair.foil), "who": pair.meta["name"]}


@pytest.mark.parametrize(
    ("template", "words", "message"),
    [
        (TEMPLATE, {"name": ["Anna"]}, r"\{place1\} has no word list"),
        (TEMPLATE, WORDS | {"colour": ["red"]}, "No slot uses"),
        (TEMPLATE, WORDS | {"place": ["box"]}, "at least 2 words"),
        (TEMPLATE, WORDS | {"name": "Anna"}, "list of strings"),
        (replace(TEMPLATE, answer="{place1"), WORDS, "malformed"),
        (replace(TEMPLATE, spans={"who": (0, 6)}), WORDS, "substrings"),
    ],
)
def test_a_bad_template(template, words, message):
    with pytest.raises(TomlensError, match=message):
        stories.from_template(template, words)


def test_a_split_keeps_twins_together_and_loses_nothing():
    pairs = [*stories.false_belief(12, wording="sees"), *stories.false_belief(12, wording="past")]
    train, test = tomlens.split(pairs, 0.25)
    assert (len(train), len(test)) == (18, 6)
    assert not {pair.group for pair in train} & {pair.group for pair in test}
    assert tomlens.split(pairs, 0.25, seed=1)[1] != test
    with pytest.warns(TomlensWarning, match="both sides"):
        tomlens.split(pairs, by="wording")


def test_a_split_by_wording_holds_out_whole_wordings():
    train, test = tomlens.split(stories.false_belief(24), by="wording")
    assert sorted([len(train), len(test)]) == [8, 16]
    assert not {pair.meta["wording"] for pair in train} & {pair.meta["wording"] for pair in test}


def test_one_group_cannot_be_split():
    with pytest.raises(TomlensError, match="same group"):
        tomlens.split(stories.false_belief(1))


@pytest.mark.parametrize("seed", range(5))
def test_mirrored_pairs_never_put_a_prompt_on_both_sides(seed):
    made = stories.from_template(TEMPLATE, WORDS)
    for pairs in (made, [replace(pair, group=None) for pair in made]):
        train, test = tomlens.split(pairs, seed=seed)
        assert not {pair.clean for pair in train} & {pair.corrupt for pair in test}
