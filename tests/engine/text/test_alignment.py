import random

import pytest

from tomlens import Format, Pair
from tomlens.engine.model.view import ModelView
from tomlens.engine.text.alignment import align
from tomlens.engine.text.columns import choose_columns
from tomlens.engine.text.tokens import Encoder


@pytest.fixture
def encoder(model):
    return Encoder(ModelView(model), Format(bos=False))


def matched(encoder, clean, corrupt, spans=None):
    (pair,) = encoder.pairs([Pair(clean, corrupt, "box", "bag", spans)])
    left, right = encoder.words(pair.clean), encoder.words(pair.corrupt)
    return " ".join(f"{left[a].strip()}={right[b].strip()}" for a, b in align(pair).links)


def test_a_differing_stretch_matches_at_its_end(encoder):
    links = matched(encoder, "Anna does not see this.", "Anna sees this.")
    assert links == "Anna=Anna see=sees this=this .=."


def test_equal_lengths_match_position_for_position(encoder):
    links = matched(encoder, "Anna sees the key in", "Anna the key sees in")
    assert links == "Anna=Anna sees=the the=key key=sees in=in"


def test_named_spans_match_each_other_even_when_they_change_places(encoder):
    spans = {"a": "box", "b": "jar"}
    links = matched(encoder, "Anna box and jar is", "Anna jar and box is", spans)
    assert links == "Anna=Anna box=box and=and jar=jar is=is"


def test_a_span_inside_another_keeps_its_partner(encoder):
    spans = {"all of it": ("Anna does not see", "Ben sees"), "who": ("Anna", "Ben")}
    links = matched(encoder, "Anna does not see it", "Ben sees it", spans)
    assert links == "Anna=Ben see=sees it=it"


def test_no_token_has_two_partners_and_the_last_ones_always_match(encoder):
    rng, words = random.Random(0), ["box", "bag", "jar", "the", "in"]
    for _ in range(200):
        texts = [
            f"{n} {' '.join(rng.choices(words, k=rng.randint(1, 8)))}" for n in ("Anna", "Ben")
        ]
        spans = {
            name: tuple(tuple(sorted(rng.sample(range(len(text) + 1), 2))) for text in texts)
            for name in "abc"[: rng.randint(0, 3)]
        }
        (pair,) = encoder.pairs([Pair(*texts, "red", "blue", spans)])
        alignment = align(pair)
        left, right = zip(*alignment.links, strict=True)
        assert len(set(left)) == len(set(right)) == len(left)
        assert (pair.clean.item.last, pair.corrupt.item.last) in alignment.links
        assert bool(alignment.unequal) == (len(left) < max(len(pair.clean), len(pair.corrupt)))


def test_pairs_with_no_spans_get_one_per_sentence(encoder):
    pairs = encoder.pairs([Pair("Anna stays. Ben sees it", "Anna leaves. Ben sees it", "a", "b")])
    columns = choose_columns(pairs, "spans")
    assert columns.names == ["sentence 1", "sentence 2", "last"]
    assert [column.clean for column in columns.by_pair[0]] == [(0, 1, 2), (3, 4), (5,)]


def test_sentences_that_do_not_correspond_give_before_change_and_after(encoder):
    pair = Pair("Anna stays. Ben leaves. Cara sees it", "Anna sees and Cara sees it", "a", "b")
    columns = choose_columns(encoder.pairs([pair]), "spans")
    assert columns.names == ["before", "change", "after", "last"]
    assert [c.links for c in columns.by_pair[0]] == [
        [(0, 0)],
        [(4, 1), (5, 2)],
        [(6, 3), (7, 4)],
        [(8, 5)],
    ]


def test_the_last_sentence_takes_the_words_that_moved_into_the_prompt(encoder):
    pair = Pair("Dr. Anna stays. Ben", "Dr. Anna leaves. Ben", "sees the box", "sees the bag")
    (tokens,) = encoder.pairs([pair])
    _, second, _ = choose_columns([tokens], "spans").by_pair[0]
    assert [encoder.words(tokens.clean)[p] for p in second.clean] == [" Ben", " sees"]


def test_shifts_that_cancel_are_pointed_out(encoder):
    clean = "Anna leaves. Ben moves the key. Anna does not see it"
    for corrupt, is_shifted in [
        ("Anna stays in room. Ben moves the key. Anna sees it", True),
        ("Anna stays. Ben moves the key. Anna then sees this it", False),
    ]:
        notes = choose_columns(encoder.pairs([Pair(clean, corrupt, "a", "b")]), "each").notes
        assert any("different positions" in note for note in notes) == is_shifted
