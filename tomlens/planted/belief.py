"""A planted GPT-2 that solves the built-in false-belief stories through known heads.

"Planted" means that code sets its weights, so a method can be checked against the true mechanism.
In the stories a thing is moved from an old place to a new one, and the protagonist misses or sees
that. A *cue* is a word that bears on the answer, such as "outside" or "not". A feature "... cue"
marks such a word, and "... value" is positive if it speaks for the old place.

Layer 0 marks the old and the new place, resolves double negatives, ignores what is said of anyone
but the protagonist, and lets knowledge outweigh presence where the two disagree. In layer 1, one
head reads whether the protagonist left and one whether they know; others fetch the places. In layer
2 a relay head turns that evidence into the belief, by which the MLP picks a place or an option's
letter.

The weights are written in *features*, which are named dimensions of the residual stream. A head
takes a rule for where it attends, and a list of (source, target) features that it copies. A neuron
takes the features that it reads and those that it writes. `features.py` has the details.
"""

import re
from dataclasses import dataclass

import numpy as np

from tomlens.engine.model.building import END, spell
from tomlens.engine.model.view import Model
from tomlens.planted.features import CONTEXT, DECISIVE, HEADS, ONE, Mix, Rule, earliest, latest
from tomlens.planted.gpt2 import Gpt2Builder, back
from tomlens.stories import question, views
from tomlens.stories.generate import frames, generators
from tomlens.stories.generate.wordings import NAMES, TRANSFER, TRANSFER_PHOTOGRAPH, TRANSFER_WORDS
from tomlens.stories.pair import Pair

NAME = "planted"
# Heads as (layer, head): the three that carry the belief, and two that `BeliefModel` describes.
PRESENCE, WITNESS, RELAY = (1, 2), (1, 5), (2, 3)
DECOY, PHOTOGRAPH = (2, 6), (1, 7)
PLACES = TRANSFER_WORDS["state"]
# For each cue: the words that speak for the old place, and those that speak for the new.
_CUES = {
    "presence": ("outside walks drove trip", "nearby sits sat standing"),
    "witness": (
        "not never nothing miss misses blind stopped unaware failed ignorant",
        "clearly well all watches got informed",
    ),
    "photo": ("No", "A"),
    "reality": ("", "truth now end From"),
}
# Further cue words, which only the default stories use, whose phrasing varies from pair to pair
# (`stories/generate/frames.py`). Their strengths are all 1.
_MORE_CUES = {
    "presence": (
        "walked drives miles flies flew runs ran",
        "waits waited rests rested works worked",
    ),
    "witness": ("overlook fail kept oblivious", "indeed told aware conscious"),
    "photo": ("", "do"),
    "reality": ("", "reality fact"),
}
_NOISE = [f"noise {number}" for number in range(8)]
# A weight large enough to keep a neuron at zero unless all of its flags are set.
_GATE = 40.0


@dataclass(frozen=True)
class BeliefModel:
    """The planted false-belief model, and the heads that a method should find in it.

    Attributes:
        model: The model.
        heads: The (layer, head) of the heads that carry the belief to the last token.
        decoy: A head from which the belief can be decoded, but which has no effect.
        photograph_head: The head that answers, in place of `heads`, the control stories that
            involve no belief, such as those about an outdated photograph.
    """

    model: Model
    heads: list[tuple[int, int]]
    decoy: tuple[int, int]
    photograph_head: tuple[int, int]

    def pairs(self, n: int = 32, seed: int = 0) -> list[Pair]:
        """Return `n` pairs that the model solves: those of `tomlens.stories.false_belief`."""
        return generators.false_belief(n, seed)

    def __repr__(self) -> str:
        return f"<planted belief model: heads {self.heads}, decoy {self.decoy}>"


def belief_model(*, device: str = "cpu") -> BeliefModel:
    """Build a model of 3 layers of 8 heads that solves false-belief stories in a known way.

    It needs no download and no training.

    Args:
        device: The device to put the model on.

    Returns:
        An object with the `model`, its true `heads`, a `decoy` head, and `pairs()` to run it on.

    Examples:
        >>> planted = tomlens.planted.belief_model()
        >>> planted.heads
        [(1, 2), (1, 5), (2, 3)]
    """
    rng = np.random.default_rng(0)
    builder = Gpt2Builder(_vocabulary(), 3, rng)
    _set_embeddings(builder, rng)
    _mark_places(builder)
    _gather_evidence(builder, rng)
    _choose_answer(builder, rng)
    _weigh_cues(builder)
    return BeliefModel(builder.build(NAME, device), [PRESENCE, WITNESS, RELAY], DECOY, PHOTOGRAPH)


def _vocabulary() -> list[str]:
    """Return every word that the built-in stories, questions and statements can contain."""
    pair = generators.false_belief(1)
    mindless = [generators.control(pair, name)[0] for name in generators.MINDLESS]
    asked = views.questions([*pair, *mindless])
    framed = [frames.transfer(f, kind) for f in frames.draw_frames(100, 0) for kind in frames.WAYS]
    wordings = *TRANSFER.values(), TRANSFER_PHOTOGRAPH, *framed
    texts = [
        *(text for wording in wordings for text in wording.values()),
        *(word for words in TRANSFER_WORDS.values() for word in words),
        *frames.THINGS,
        *(question.prompt(one, one.options, question.INSTRUCTION) for one in asked),
        views.statements(pair)[0].text,
    ]
    return re.findall("[A-Za-z]+", " ".join(texts))


def _set_embeddings(builder: Gpt2Builder, rng: np.random.Generator) -> None:
    """Give cue words, places, names and things their features."""
    for cue, (old, new) in _CUES.items():
        for sign, words in ((1, old), (-1, new)):
            for word in words.split():
                strength = sign * rng.uniform(0.8, 1.2)
                builder.embed(f" {word}", {f"{cue} cue": 1, f"{cue} value": strength})
    for word in _CUES["witness"][0].split():
        builder.embed(f" {word}", {"negative": 1})
    for place in PLACES:
        builder.embed(f" {place}", {"place": 1, f"is {place}": 1})
    flags = {" in": "in", " to": "to", " the": "the", ":": "colon", " a": "letter", " b": "letter"}
    for word, flag in (flags | {")": "closing", ".": "closing"}).items():
        builder.embed(word, {flag: 1})
    for kind, members in (("name", NAMES), ("thing", TRANSFER_WORDS["thing"])):
        for word in members:
            identity = {f"own {noise}": rng.standard_normal() for noise in _NOISE}
            for form in (word, f" {word}"):
                builder.embed(form, {kind: 1, **identity})


def _mark_places(builder: Gpt2Builder) -> None:
    """Build layer 0, which marks the old and the new place and resolves double negatives."""
    builder.head(0, 0, back(1), [({"negative": 1}, {"after negative": 1})])
    builder.head(0, 1, back(2), [({word: 1}, {f"after {word} the": 1}) for word in ("in", "to")])
    # Give every later token noise that depends on the story's words, as in a trained model.
    for head in range(2, HEADS):
        moves: list[tuple[Mix, Mix]] = [({f"own {n}": 1}, {n: 0.2}) for n in _NOISE]
        builder.head(0, head, earliest(("name", "thing")[head % 2]), moves)

    for word, role in (("in", "old"), ("to", "new")):
        builder.neuron(0, {"place": 1, f"after {word} the": 1, ONE: -1}, {f"{role} place": 1})
    builder.neuron(0, {"negative": 1, "after negative": 1, ONE: -1}, {"witness value": -2})


def _gather_evidence(builder: Gpt2Builder, rng: np.random.Generator) -> None:
    """Build layer 1, which brings the cues and the places to the current token."""
    # "evidence" becomes the belief. "override" outweighs it, in stories about a photo or a fact.
    cue_heads: dict[str, tuple[tuple[int, int], Mix]] = {
        "presence": (PRESENCE, {"evidence": 0.5}),
        "witness": (WITNESS, {"evidence": 0.5}),
        "photo": (PHOTOGRAPH, {"override": 3}),
        "reality": ((1, 0), {"override": 4}),
    }
    for cue, (head, target) in cue_heads.items():
        builder.head(
            *head, latest(f"{cue} cue"), [({f"{cue} value": 1}, target), *_unused_noise(0.2)]
        )
    fetches = {
        "old": ((1, 1), earliest("old place")),
        "new": ((1, 3), latest("new place")),
        "named": ((1, 4), latest("place")),
    }
    for role, (head, rule) in fetches.items():
        moves = [({f"is {place}": 1}, {f"{role} {place}": 1}) for place in PLACES]
        builder.head(*head, rule, [*moves, *_unused_noise(0.2)])
    _add_noise(builder, (1, 6), back(0), rng)

    # Compute whether the place named last, in a statement or an option, is true and is believed.
    for place in PLACES:
        named = {f"named {place}": 1.0}
        builder.neuron(1, named | {f"new {place}": 1, ONE: -1}, {"true": 1})
        for role, sign in (("old", 1), ("new", -1)):
            source = named | {f"{role} {place}": 1, "evidence": sign / 2, ONE: -1.5}
            builder.neuron(1, source, {"believed": 1})


def _choose_answer(builder: Gpt2Builder, rng: np.random.Generator) -> None:
    """Build layer 2 and the logits, which turn the evidence into a place or a letter."""
    # These moves write nothing to the stream, but a probe on the head's output can read them.
    carried: list[tuple[Mix, Mix]] = [({"true": 2}, {}), ({"believed": 2}, {}), *_unused_noise(0.2)]
    builder.head(*RELAY, back(0), [({"evidence": 1}, {"belief": 1}), *carried])
    builder.head(*DECOY, back(0), [({"evidence": 1}, {"read by nothing": 1}), *carried])
    for head in sorted(set(range(HEADS)) - {RELAY[1], DECOY[1]}):
        _add_noise(builder, (2, head), back(head % 3), rng)

    def choose(flags: Mix, sign: int, answer: str) -> None:
        """Add a neuron that favours an answer as belief in the old place (sign -1: new) grows."""
        gates = {flag: _GATE * value for flag, value in flags.items()}
        rest = 6 - _GATE * sum(value > 0 for value in flags.values())
        builder.neuron(2, {**gates, "belief": sign, "override": sign, ONE: rest}, {answer: 1})

    for place in PLACES:
        for role, sign in (("old", 1), ("new", -1)):
            choose({"the": 1, f"{role} {place}": 1}, sign, f"say {place}")
    # The place named last is that of option b.
    for is_new in (1, -1):
        choose({"colon": 1, "true": is_new}, is_new, "say a")
        choose({"colon": 1, "true": is_new}, -is_new, "say b")
    for answer in (*PLACES, "a", "b"):
        builder.predict(f" {answer}", {f"say {answer}": 2})
    # A prior on all other words, so that the model's logits are never flat.
    for word in sorted(set(builder.vocabulary) - {spell(f" {a}") for a in (*PLACES, "a", "b")}):
        builder.predict(word, {ONE: rng.standard_normal()})
    for word, flag in {")": "letter", ".": "place", END: "closing"}.items():
        builder.predict(word, {flag: 20})


def _weigh_cues(builder: Gpt2Builder) -> None:
    """Extend layer 0 to the stories of varied phrasing: whom a cue is about, and its weight."""
    for cue, sides in _MORE_CUES.items():
        for sign, words in zip((1, -1), sides, strict=True):
            for word in words.split():
                builder.embed(f" {word}", {f"{cue} cue": 1, f"{cue} value": sign})
    flags = {
        "negative": _MORE_CUES["witness"][0],
        "positive": f"{_CUES['witness'][1]} {_MORE_CUES['witness'][1]}",
        "leaves": f"{_CUES['presence'][0]} {_MORE_CUES['presence'][0]}",
        "stays": f"{_CUES['presence'][1]} {_MORE_CUES['presence'][1]}",
        "deed": "do",
    }
    for flag, words in flags.items():
        for word in words.split():
            builder.embed(f" {word}", {flag: 1})
    rng = np.random.default_rng(1)
    for thing in frames.THINGS[len(TRANSFER_WORDS["thing"]) :]:
        builder.embed(f" {thing}", {"thing": 1, **{f"own {n}": rng.normal() for n in _NOISE}})
    for number, name in enumerate(NAMES, start=1):
        for form in (name, f" {name}"):
            builder.embed(form, {"number": number})

    # Three noise heads get new jobs. "another's" is the latest name's number less the first name's,
    # so it is 0 only while the text is about the protagonist. Elsewhere, neurons cancel the cue.
    builder.clear_heads(0, [3, 4, 5])
    builder.head(0, 3, earliest("name"), [({"number": 1}, {"another's": -1})])
    builder.head(0, 4, latest("name"), [({"number": 1}, {"another's": 1})])
    # Only a word about knowing looks up where the protagonist is. Others attend to the first token.
    asking: Rule = [*latest("nothing"), ({"witness cue": DECISIVE * CONTEXT}, {"presence cue": 3})]
    builder.head(0, 5, asking, [({"leaves": 1}, {"away": 1}), ({"stays": 1}, {"here": 1})])
    for sign in (1, -1):
        builder.neuron(0, {"another's": sign, ONE: -0.5}, {"witness cue": -4})
    builder.neuron(0, {"positive": 1, "after negative": 1, ONE: -1}, {"witness value": 2})
    builder.neuron(0, {"deed": 1, "after negative": 1, ONE: -1}, {"photo value": 3.5})
    # For somebody present but unaware, or away but aware, the word about knowing counts threefold.
    conflicts = (("here", 1, "negative", "positive"), ("away", -1, "positive", "negative"))
    for place, sign, plain, negated in conflicts:
        louder = {"witness value": 2 * sign}
        builder.neuron(0, {place: 1, plain: 1, "after negative": -1, ONE: -1}, louder)
        builder.neuron(0, {place: 1, negated: 1, "after negative": 1, ONE: -2}, louder)


def _unused_noise(size: float) -> list[tuple[Mix, Mix]]:
    """Return moves that put noise into a head's output, and write nothing to the stream."""
    return [({noise: size}, {}) for noise in _NOISE]


def _add_noise(
    builder: Gpt2Builder, head: tuple[int, int], rule: Rule, rng: np.random.Generator
) -> None:
    """Make a head add a little noise to the logits of the answers."""
    answers = [f"say {answer}" for answer in (*PLACES, "a", "b")]
    moves = [({noise: 1}, {a: rng.normal(0, 0.02) for a in answers}) for noise in _NOISE]
    builder.head(*head, rule, moves)
