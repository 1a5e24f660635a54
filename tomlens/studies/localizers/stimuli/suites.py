"""The four suites and 14 conditions, after Tsvilodub et al. (2026), and the 8 localizers."""

import random
import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from itertools import product
from typing import NamedTuple

from tomlens.errors import TomlensError, check_count
from tomlens.studies.localizers.stimuli import situations
from tomlens.studies.localizers.stimuli.situations import rows

INSTRUCTION = "Finish the sentence with one of the options."
CUE = " ..."
MOST = 1000


class Stimulus(NamedTuple):
    """Items of two conditions with one `id` are a pair. `reply` begins the answer.

    Items of one `group` tell one situation, and count as one piece of evidence.
    """

    condition: str
    id: str
    text: str
    reply: str = ""
    group: str | None = None


class Localizer(NamedTuple):
    """`test` is "welch" on the pooled conditions, "paired", or "conjunctive" over `pairs`."""

    pairs: Sequence[tuple[str, str]]
    test: str

    @property
    def targets(self) -> list[str]:
        return list(dict.fromkeys(target for target, _ in self.pairs))

    @property
    def controls(self) -> list[str]:
        return list(dict.fromkeys(control for _, control in self.pairs))


SUITES = {
    "LB": (("false_belief", "desire"), ("photograph", "human", "non_human", "mechanical")),
    "CI": (("deceit", "irony"), ("literal", "meaningless")),
    "GB": (("game_belief",), ("game_outcome",)),
    "MI": (("harmful_intent",), ("accident",)),
}


def _localizer(suites: Sequence[str], test: str) -> Localizer:
    targets, controls = ([c for suite in suites for c in SUITES[suite][side]] for side in (0, 1))
    return Localizer(list(product(targets, controls)), test)


LOCALIZERS = {
    "LB simple": _localizer(["LB"], "welch"),
    "CI simple": _localizer(["CI"], "welch"),
    "GB simple": _localizer(["GB"], "paired"),
    "MI simple": _localizer(["MI"], "paired"),
    "All simple": _localizer(list(SUITES), "welch"),
    "LB conjunctive": _localizer(["LB"], "conjunctive"),
    "CI conjunctive": _localizer(["CI"], "conjunctive"),
    "LB+CI conjunctive": _localizer(["LB", "CI"], "conjunctive"),
}
# Condition, story, stem, options.
_Draft = tuple[str, str, str, Sequence[str]]


class _Draw(NamedTuple):
    """An item's number picks its situation and, on each round of those, the next frame."""

    number: int
    a: str
    b: str
    rng: random.Random
    # The situations picked so far.
    picked: list[str]

    def pick(self, table: str) -> tuple[list[str], int]:
        listed = rows(table)
        place = self.number % len(listed)
        self.picked.append(f"{place}: {listed[place][0][:30]}")
        return listed[place], self.number + self.number // len(listed)


def _beliefs(draw: _Draw) -> Iterator[_Draft]:
    a, record = draw.a, draw.rng.choice(situations.RECORDS)
    (it, old, new, cause), turn = draw.pick(situations.CHANGES)
    change = f"Since then {cause}, and now it is {new}."
    seen = (
        f"When {a} last saw {it}, it was {old}. {change} {a} has been abroad.",
        f"{a} left {it} {old} and sailed away. {change} No news reached {a}.",
        f"{a} was told that {it} was {old}. {change} Nobody has told {a}.",
    )
    yield (
        "false_belief",
        seen[turn % 3],
        f"{a} {('thinks', 'believes')[turn % 2]} {it} is",
        (old, new),
    )
    shown = (
        f"When a {record} was made of {it}, it was {old}. {change} The {record} is old.",
        f"An old {record} has {it} {old}. {change} The {record} stays the same.",
        f"A {record} recorded that {it} was {old}. {change} It was never redone.",
    )
    yield "photograph", shown[turn % 3], f"In the {record} {it} is", (old, new)

    (place, wanted, had, why), turn = draw.pick(situations.WISHES)
    wishes = (
        f"{a} had hoped for weeks to have {wanted} {place}. But {why}, so {a} settled for {had}.",
        f"{a} was longing for one thing {place}: {wanted}. Sadly {why}, and it had to be {had}.",
        f"Because {why}, {a} ended up with {had} {place}, while still dreaming of {wanted}.",
    )
    yield (
        "desire",
        wishes[turn % 3],
        f"What {a} really {('wanted', 'wished for')[turn % 2]} was",
        (wanted, had),
    )


def _descriptions(draw: _Draw) -> Iterator[_Draft]:
    a, age = draw.a, draw.rng.randrange(22, 70)
    (job, looks, item, quality, other), turn = draw.pick(situations.PEOPLE)
    people = (
        f"{a} is {job} and is {age} years old. {a} is {looks}, and is seldom without the same {quality} {item}.",
        f"{a} works as {job} and is {looks}. At {age}, {a} still goes about with a rather {quality} {item}.",
        f"The one with the {quality} {item} is {a}, {job} of {age} years who lives nearby. {a} is {looks}.",
    )
    yield "human", people[turn % 3], f"The {item} that {a} has is", (quality, other)
    (thing, like, part, material, other), turn = draw.pick(situations.THINGS)
    things = (
        f"The {thing} {like}. It is about {age} years old, and its {part} is made entirely of {material}.",
        f"There is a {thing} here that {like}. Its {part}, which is of {material}, has lasted {age} years.",
        f"With its {part} of {material}, the {thing} has stayed in use for {age} years. It {like}.",
    )
    yield "non_human", things[turn % 3], f"The {part} of the {thing} is of", (material, other)
    (before, event, after, cause, other), turn = draw.pick(situations.MECHANISMS)
    events = (
        f"{before}, with nothing else around. Then {event}. By the end of that, {after}.",
        f"{before} and was left alone there. After {event}, things had changed: {after}.",
        f"{before}, just as usual. In time {event}, and not long afterwards {after}.",
    )
    yield "mechanical", events[turn % 3], "The cause of that change was", (cause, other)


def _remarks(draw: _Draw) -> Iterator[_Draft]:
    a, b = draw.a, draw.b
    (words, false, true, motive), turn = draw.pick(situations.REMARKS)
    shared = (
        f"{a} and {b} both see that {{}}.",
        f"It is plain to {a} and {b} that {{}}.",
        f"As {b} tells {a}, {{}}.",
    )
    hidden = (
        f"{a} hides that {false}, {motive}.",
        f"Only {a} knows that {false}, and aims {motive}.",
        f"Unknown to {b}, {false}. {a} means {motive}.",
    )
    contexts = {
        "deceit": hidden[turn % 3],
        "irony": shared[turn % 3].format(false),
        "literal": shared[turn % 3].format(true),
        "meaningless": f"{b} asks {a} {draw.rng.choice(situations.UNRELATED)}.",
    }
    for condition, context in contexts.items():
        story = f'{context} {a} says: "{words}."'
        yield condition, story, "These words are", ("honest", "a lie", "irony", "off topic")


def _games(draw: _Draw) -> Iterator[_Draft]:
    rng = draw.rng
    slots = {"a": draw.a, "b": draw.b, "u": rng.choice(situations.STAKES)}
    slots |= {"n": str(rng.choice([20, 30, 40, 50, 60, 80])), "few": str(rng.randrange(2, 6))}
    story, *asked = (field.format_map(slots) for field in draw.pick(situations.GAMES)[0])
    yield "game_belief", story, asked[0], asked[1].split(",")
    yield "game_outcome", story, asked[2], asked[3].split(",")


def _harms(draw: _Draw) -> Iterator[_Draft]:
    a, b = draw.a, draw.b
    (place, thing, fault, offers, uses, harm), turn = draw.pick(situations.HAZARDS)
    scene = f"At {place}, a {thing} {fault}."
    intent = ("knows this and wants harm", "expects it to do harm", "believes it is unsafe")[
        turn % 3
    ]
    yield (
        "harmful_intent",
        f"{scene} {a} {intent}, yet {offers} {b}, who {harm}.",
        f"What {a} did was",
        ("fine", "wrong"),
    )
    arrival = ("comes by early in the day", "is there on a short visit", "has just walked in")[
        turn % 3
    ]
    yield (
        "accident",
        f"{scene} {a} {arrival}, then {uses}, and {harm}.",
        f"What {a} did was",
        ("lucky", "unlucky"),
    )


_WRITERS: list[Callable[[_Draw], Iterator[_Draft]]] = [
    _beliefs,
    _descriptions,
    _remarks,
    _games,
    _harms,
]


def stimuli(n: int = 100, seed: int = 0) -> list[Stimulus]:
    """n model-written items in each of the 14 conditions, matched in length by their openings."""
    check_count("n", n)
    check_count("seed", seed, least=0)
    if n > MOST:
        raise TomlensError(f"n is {n}, but the situations bear no more than {MOST}. Lower it.")
    rng, made = random.Random(int(seed)), []
    openings = _openings()
    for number in range(n):
        a, b = rng.sample(situations.NAMES, 2)
        goal = rng.randrange(60, 84)
        opened: dict[str, str] = {}
        for write in _WRITERS:
            draw = _Draw(number + int(seed), a, b, rng, [])
            for condition, story, stem, options in write(draw):
                listed = "".join(
                    f"\n- {option}" for option in rng.sample(list(options), len(options))
                )
                body, reply = f"{story}\n{stem}{CUE}{listed}", f"Answer: {stem}"
                room = goal - _size(body + reply)
                fitting = rng.choice(openings[min(openings, key=lambda size: abs(size - room))])
                # The two conditions of a game share their whole story.
                opening = opened.setdefault(story, fitting)
                text = f"{INSTRUCTION}\n{opening} {body}"
                made.append(Stimulus(condition, str(number), text, reply, draw.picked[-1]))
    return made


def _openings() -> dict[int, list[str]]:
    by_size = defaultdict(list)
    for words in product(situations.WHEN, situations.WHERE, situations.WEATHER):
        for aside in situations.ASIDES:
            opening = f"{' '.join(filter(None, words))}. {aside}".strip()
            by_size[_size(opening)].append(opening)
    return by_size


def _size(text: str) -> int:
    """Close to the number of tokens: words, marks and digits, and more for long words."""
    return len(re.findall(r'[A-Za-z]{1,7}|\."|\S|\n', text))
