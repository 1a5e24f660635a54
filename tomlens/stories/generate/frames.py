"""The sentence templates of the default, varied stories. All are model-written.

By default `generators.py` phrases each pair of prompts differently, so that a result does not rest
on one phrasing. A *frame* is one choice from each list below, so there are many thousands.
`transfer` and `contents` turn a frame into a `Wording`, which has a sentence for each *beat*, a
step of the story such as "leave" or "move" (see `beats.py`).

`name1` is the protagonist. `state1` is the old place or the label, and `state2` is the truth.
`<x|y>` gives x in the present tense and y in the past. `[x|y]` gives x in the plain order of
mention (`state1` first) and y in the swapped one. Corresponding sentences of a pair's two prompts
have equally many tokens for GPT-2 and SmolLM2, except the question about a belief and the one about
reality.
"""

import random
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from tomlens.stories.generate.wordings import Wording

THINGS = (
    *("key", "coin", "ring", "ball", "book", "letter", "pen", "ticket"),
    *("watch", "phone", "card", "map", "spoon", "brush", "doll", "hat"),
    *("toy", "knife", "stamp", "comb", "shell", "badge", "rope", "candle"),
)
ROOMS = (
    *("kitchen", "garage", "office", "workshop", "classroom", "garden"),
    *("attic", "library", "studio", "cellar", "bedroom", "barn"),
)

# Phrases for how somebody comes to know, where _ becomes "not" or "indeed". Every second verb means
# not knowing, so that neither the negation nor the verb alone says who knows.
WAYS = {
    "perceived": (
        *("<does|did> _ see {what}", "<does|did> _ miss {what}"),
        *("<does|did> _ notice {what}", "<does|did> _ overlook {what}"),
        *("<does|did> _ observe {what}", "<does|did> _ fail to notice {what}"),
        *("<does|did> _ spot {what}", "<does|did> _ fail to see {what}"),
    ),
    "reported": (
        *("<is|was> _ told about {what}", "<is|was> _ kept in the dark about {what}"),
        *("<does|did> _ hear about {what}", "<does|did> _ miss the news about {what}"),
        *("<is|was> _ informed of {what}", "<does|did> _ fail to hear about {what}"),
        *("<does|did> _ get a message about {what}", "<does|did> _ miss the message about {what}"),
    ),
    "stated": (
        *("<is|was> _ aware of {what}", "<is|was> _ unaware of {what}"),
        *("<does|did> _ know about {what}", "<is|was> _ ignorant of {what}"),
        *("<is|was> _ conscious of {what}", "<is|was> _ oblivious to {what}"),
        *("<does|did> _ find out about {what}", "<does|did> _ fail to find out about {what}"),
    ),
}
# Phrases with no negation: one for not knowing, and one for knowing.
_PLAIN_WAYS = (
    ("<is|was> unaware of {what}", "<is|was> aware of {what}"),
    ("<is|was> ignorant of {what}", "<is|was> informed of {what}"),
    ("<is|was> unaware of {what}", "<is|was> told of {what}"),
)

# A verb's "(s)" or "(es)" is kept when {who} is one person, and dropped when it is two.
_OPENINGS = (
    "In the {room}, {who} [|<walk(s)|walked> past the {state2} and ]<put(s)|put> the {thing} in "
    "the {state1}.",
    "While tidying the {room}, {who} [|<skip(s)|skipped> the {state2} and ]<place(s)|placed> the "
    "{thing} in the {state1}.",
    "{who} <come(s)|came> into the {room}[|, <ignore(s)|ignored> the {state2},] and "
    "<drop(s)|dropped> the {thing} in the {state1}.",
    "One morning in the {room}, {who} [|<pass(es)|passed> the {state2} and ]<store(s)|stored> the "
    "{thing} in the {state1}.",
    "{who} <find(s)|found> the {thing} in the {room}[|, beside the {state2},] and "
    "<tuck(s)|tucked> it in the {state1}.",
    "After lunch in the {room}, {who} [|<glance(s)|glanced> at the {state2} and ]<lay(s)|laid> the "
    "{thing} in the {state1}.",
)
# One sentence in which the protagonist is away, and one in which they are present.
_PRESENCES = (
    ("{name1} <goes|went> outside.", "{name1} <stays|stayed> nearby."),
    (
        "Then {name1} <walks|walked> out of the {room}.",
        "Then {name1} <sits|sat> down in the {room}.",
    ),
    ("{name1} <drives|drove> off to town.", "{name1} <waits|waited> by the door."),
    ("Soon {name1} <is|was> miles away.", "Soon {name1} <is|was> standing close."),
    ("{name1} <flies|flew> to another country.", "{name1} <rests|rested> on a chair."),
    (
        "Next, {name1} <runs|ran> far from the {room}.",
        "Next, {name1} <works|worked> quietly in the {room}.",
    ),
)
# The verb's infinitive, present, past and participle, and then the rest of the sentence.
_MOVES = (
    ("move moves moved moved", "to the {state2}[| from the {state1}]"),
    ("shift shifts shifted shifted", "to the {state2}[|, out of the {state1}]"),
    ("carry carries carried carried", "over to the {state2}[| from the {state1}]"),
    ("take takes took taken", "to the {state2}[|, away from the {state1}]"),
    ("transfer transfers transferred transferred", "to the {state2}[| from the {state1}]"),
)
_EVENTS = ("the move", "the change", "the switch")
_OPINIONS = (
    *("<thinks|thought>", "<believes|believed>", "<assumes|assumed> that"),
    *("<supposes|supposed> that", "<is|was> sure that", "<reckons|reckoned>"),
)
_FACTS = ("In truth,", "In reality,", "In the end,", "As a matter of fact,")
# How the protagonist learns of the move from afar, in stories that ask what the mover thinks they
# believe.
_PEEKS = (
    "{name1} <watches|watched> {event} on a video call",
    "{name1} <follows|followed> {event} on a camera",
    "{name1} <hears|heard> about {event} from a friend",
    "{name1} <reads|read> about {event} in a message",
    "{name1} <sees|saw> {event} in a recording",
)

# The remaining lists are for the stories of a mislabelled container. A frame's `opening`,
# `presence`, `change` and `event` index them, in that order.
_LABELS = (
    "In the {room}, [the label on a {thing} <says|said> {state1}, but it <holds|held> {state2}"
    "|a {thing} <holds|held> {state2}, but its label <says|said> {state1}].",
    "{name2} [<writes|wrote> {state1} on a {thing} in the {room} and <fills|filled> it with "
    "{state2}|<fills|filled> a {thing} in the {room} with {state2} and <writes|wrote> {state1} on "
    "it].",
    "By mistake, a {thing} in the {room} [<is|was> marked {state1} and packed with {state2}"
    "|<is|was> packed with {state2} and marked {state1}].",
    "{name2} <keeps|kept> a {thing} in the {room} that [<has|had> {state1} on its label and "
    "{state2} inside|<has|had> {state2} inside and {state1} on its label].",
    "Somebody in the {room} <has|had> [stuck a label for {state1} on a {thing} of {state2}"
    "|poured {state2} into a {thing} with a label for {state1}].",
    "On a shelf in the {room} <stands|stood> a {thing} that [<claims|claimed> to hold {state1} but "
    "<holds|held> {state2}|<holds|held> {state2} but <claims|claimed> to hold {state1}].",
)
_FINDS = (
    "{name1} <finds|found> the {thing} and <reads|read> what <is|was> written on it.",
    "{name1} <comes|came> in and <reads|read> the writing.",
    "Later {name1} <picks|picked> up the {thing} and <reads|read> its label.",
    "{name1} <passes|passed> by and <studies|studied> the label.",
    "The next day {name1} <looks|looked> at the label.",
    "{name1}, a visitor, <reads|read> the label.",
)
_FILLINGS = (
    *("<is|was> full of", "<contains|contained>", "<holds|held>"),
    *("<is|was> filled with", "<is|was> packed with"),
)
_INSIDES = ("what <is|was> inside", "the real contents", "what it really <holds|held>")


class Frame(NamedTuple):
    """One way of phrasing a story: its tense, and an index into each list of sentences.

    The fields after `past` index the lists in `_LISTS`, in order. `way` is an index into any list
    of `WAYS`. Which list is not part of the frame: the functions below take its key as `kind`.
    """

    past: int = 0
    room: int = 0
    opening: int = 0
    presence: int = 0
    change: int = 0
    event: int = 0
    way: int = 0
    opinion: int = 0
    fact: int = 0

    def __str__(self) -> str:
        return ".".join(map(str, self))

    @classmethod
    def parse(cls, name: object) -> "Frame | None":
        """Return the frame that `str` wrote as `name`, or None if it names no frame."""
        numbers = [int(part) for part in str(name).split(".") if part.isdigit()]
        fits = len(numbers) == len(_SIZES) and all(map(int.__lt__, numbers, _SIZES))
        return cls(*numbers) if fits else None

    def paraphrased(self) -> "Frame":
        """Return a frame with other sentences, but the same room and tense."""
        following = Frame(*((place + 1) % size for place, size in zip(self, _SIZES, strict=True)))
        return following._replace(past=self.past, room=self.room)


_LISTS = ROOMS, _OPENINGS, _PRESENCES, _MOVES, _EVENTS, WAYS["stated"], _OPINIONS, _FACTS
_SIZES = (2, *map(len, _LISTS))  # how many values each field of a frame has


def draw_frames(n: int, seed: int) -> list[Frame]:
    """Draw `n` different frames, which use the entries of each list about equally often."""
    rng = random.Random(f"frames {seed}")

    def deal(size: int) -> Iterator[int]:
        while True:
            yield from rng.sample(range(size), size)

    decks, frames = list(map(deal, _SIZES)), dict[Frame, None]()
    while len(frames) < n:
        frames[Frame(*map(next, decks))] = None
    return list(frames)


def transfer(frame: Frame, kind: str) -> Wording:
    """Return the sentence of each beat for the stories in which a thing is moved."""
    forms, rest = _MOVES[frame.change]
    verb, present, past, participle = forms.split()
    put, opinion, event = _OPENINGS[frame.opening], _OPINIONS[frame.opinion], _EVENTS[frame.event]
    peek = _PEEKS[frame.change].replace("{event}", event) + ", and {name2}"
    known = _knowledge_sentences(frame, kind, "{name1}", event)
    mover = _knowledge_sentences(frame, "stated", peek, "this")
    onlooker = _knowledge_sentences(frame, "stated", "{name3}", "this")
    where = "the {thing} <is|was> in the"
    still = opinion.replace("> ", "> still ") if opinion.startswith("<is") else f"still {opinion}"
    sentences = known | {
        "put": re.sub(r"\((e?s)\)", r"\1", put).replace("{who}", "{name1}"),
        "put_together": re.sub(r"\(e?s\)", "", put).replace("{who}", "{name1} and {name2}"),
        "leave": _PRESENCES[frame.presence][0],
        "stay": _PRESENCES[frame.presence][1],
        "move": f"{{name2}} <{present}|{past}> the {{thing}} {rest}.",
        "could_move": f"{{name2}} could <{verb}|have {participle}> the {{thing}} {rest}.",
        "peek": mover["unseen"],
        "peek_noticed": mover["seen"],
        "peek_noticed_with_cue": mover["seen_with_cue"],
        "peek_noticed_plainly": mover["seen_plainly"],
        "peek_no_cue": mover["unseen_no_cue"],
        "peek_noticed_no_cue": mover["seen_no_cue"],
        "onlooker_knows": onlooker["seen"],
        "onlooker_does_not": onlooker["unseen"],
        "ask": f"{{name1}} {opinion} {where}",
        "ask_other": f"{{name2}} {opinion} {where}",
        "ask_still": f"{{name1}} {still} {where}",
        "ask_nested": f"{{name2}} {opinion} {{name1}} <believes|believed> {where}",
        "ask_reality": f"{_FACTS[frame.fact]} {where}",
    }
    return _complete(sentences, frame)


def contents(frame: Frame, kind: str) -> Wording:
    """Return the sentence of each beat for the stories in which a container is mislabelled."""
    holds, known = (
        _FILLINGS[frame.change],
        _knowledge_sentences(frame, kind, "{name1}", _INSIDES[frame.event]),
    )
    names = {"unseen": "shut", "seen": "look", "seen_with_cue": "look_with_cue"}
    names |= {"unseen_no_cue": "shut_no_cue", "seen_no_cue": "look_no_cue"}
    sentences = {names.get(beat, f"{beat}_inside"): text for beat, text in known.items()} | {
        "mislabel": _LABELS[frame.opening],
        "find": _FINDS[frame.presence],
        "closed": "{name1} <leaves|left> it closed.",
        "opened": "{name1} <opens|opened> it for a moment.",
        "filled": "[|With {state2} to spare, ]{name2} <has|had> a {thing} of {state1}.",
        "could_refill": "{name2} could <empty|have emptied> it and put in {state2}"
        "[| in place of {state1}].",
        "ask": f"{{name1}} {_OPINIONS[frame.opinion]} the {{thing}} {holds}",
        "ask_reality": f"{_FACTS[frame.fact]} the {{thing}} {holds}",
    }
    return _complete(sentences, frame)


def _knowledge_sentences(frame: Frame, kind: str, who: str, what: str) -> Wording:
    """Return the sentence of each beat that says whether `who` knows about `what`.

    `kind` is the key of `WAYS` to use, except in beats that are always about being told or
    noticing.
    """

    def said(kind: str, way: int, knows: bool) -> str:
        return WAYS[kind][way].replace("_", "indeed" if knows != way % 2 else "not")

    way, plain = frame.way, _PLAIN_WAYS[frame.opinion % len(_PLAIN_WAYS)]
    both: dict[tuple[str, str], Sequence[str]] = {
        ("unseen", "seen"): [said(kind, way, knows) for knows in (False, True)],
        ("untold", "told"): [said("reported", way, knows) for knows in (False, True)],
        ("unnoticed", "noticed"): [said("perceived", way, knows) for knows in (False, True)],
        # The two sentences have the same words, so that no word gives the answer away.
        ("unseen_no_cue", "seen_no_cue"): [
            f"{own}, while {{name3}} {other.replace('{what}', 'it')}"
            for own, other in (plain, plain[::-1])
        ],
        # The person knows in both sentences, but only the first has a negation.
        # `way | 1` is a verb of not knowing ("miss"), and `way & ~1` its opposite ("see").
        ("seen_with_cue", "seen_plainly"): [said(kind, w, True) for w in (way | 1, way & ~1)],
        ("told_with_cue", "told_plainly"): [said("reported", w, True) for w in (way | 1, way & ~1)],
    }
    return {
        beat: f"{who} {text.replace('{what}', what)}."
        for beats, texts in both.items()
        for beat, text in zip(beats, texts, strict=True)
    }


def _complete(sentences: Wording, frame: Frame) -> Wording:
    """Add the sentences that all stories share, and put all into the frame's tense."""
    sentences = sentences | {
        "not_done": "{name2} <does|did> not do this.",
        "done": "{name2} <does|did> indeed do this.",
        "still_there": "{name1} <is|was> still there.",
    }
    return in_tense(sentences, frame)


def in_tense(sentences: Wording, frame: Frame) -> Wording:
    """Return the sentences in the frame's tense, with its room filled in."""
    tense = r"\2" if frame.past else r"\1"
    return {
        beat: re.sub(r"<([^|>]*)\|([^>]*)>", tense, text).replace("{room}", ROOMS[frame.room])
        for beat, text in sentences.items()
    }
