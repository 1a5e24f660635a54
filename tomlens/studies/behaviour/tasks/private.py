"""Omniscient against private information, after Zhou et al. (2024)."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from tomlens.errors import check_count
from tomlens.stories.baselines import mentions
from tomlens.stories.generate.wordings import NAMES
from tomlens.stories.generate.world import World, posterior
from tomlens.stories.pair import Pair
from tomlens.stories.question import Question
from tomlens.studies.behaviour.tasks.trials import (
    Part,
    Sheet,
    Subject,
    Test,
    Trial,
    ask,
    pair_of,
    rotated,
    scenarios,
)

CONDITIONS = ("told", "cued", "omniscient", "sealed", "mention", "blank")
_SLOTS = ("g1", "g2", "g3", "g4")
_POOLS = {
    ("giver", "friend"): NAMES,
    _SLOTS: ("book", "lamp", "watch", "hat", "clock", "radio", "bike", "game"),
}
# How likely a gift is to be turned down, if it is wanted and if not.
_REFUSAL = (0.1, 0.6)
DIALOGUE = "dialogue"


class Present(NamedTuple):
    group: str
    giver: str
    friend: str
    gifts: list[str]

    @property
    def opening(self) -> str:
        listed = "a {}, a {}, a {} or a {}".format(*self.gifts)
        return f"{self.giver} is choosing a gift for {self.friend}: {listed}."

    @property
    def stem(self) -> str:
        return f"{self.giver} decides to give {self.friend} the"

    def wish(self, gift: str) -> str:
        return f" {self.friend} says, 'I want the {gift}.'"

    def hearing(self, hears: bool) -> str:
        return f" {self.giver} {'hears' if hears else 'misses'} this."

    def story(self, condition: str, secret: str) -> str:
        refused = "the {}, the {} and the {}".format(*(g for g in self.gifts if g != secret))
        cue = f" {self.giver} sees {self.friend} turn down {refused}."
        told = self.wish(secret) + self.hearing(condition != "sealed")
        mention = f" A shop in another town has sold its last {secret}."
        more = {"cued": cue, "omniscient": told + cue, "mention": mention, "blank": ""}
        return self.opening + more.get(condition, told)

    def inferred(self, secret: str) -> str:
        """The Bayesian tracker's pick from the three refusals."""
        acts = [
            [_REFUSAL[g != refused] for g in self.gifts]
            for refused in self.gifts
            if refused != secret
        ]
        return self.gifts[int(np.argmax(posterior([0.25] * 4, *acts)))]


def presents(n: int, seed: int) -> list[Present]:
    return [
        Present(group, cast["giver"], cast["friend"], [cast[slot] for slot in _SLOTS])
        for _, group, cast in scenarios("gift", _POOLS, n, seed)
    ]


def questions(present: Present) -> Iterator[Question]:
    """Each gift is the secret once, and counts as the answer even where it cannot be known."""
    asked = f"Which gift does {present.giver} choose?"
    for condition in CONDITIONS:
        for secret in present.gifts:
            meta = {"condition": condition, "tracker": present.inferred(secret)}
            texts = present.story(condition, secret), asked, present.gifts, secret
            yield Question(*texts, present.group, meta, stem=present.stem)


def run(subject: Subject, n: int, seed: int, *, dialogue_tokens: int = 0) -> list[Trial]:
    """With `dialogue_tokens`, the subject also scripts a talk, knowing the secret or not."""
    check_count("dialogue_tokens", dialogue_tokens, least=0)
    drawn = presents(n, seed)
    trials = ask(subject, [q for present in drawn for q in questions(present)])
    scripts = []
    for index, present in enumerate(drawn if dialogue_tokens else ()):
        secret = present.gifts[index % 4]
        for condition in ("sealed", "blank"):
            story = f"{present.story(condition, secret)} Later they talk.\n{present.giver}:"
            meta = {"condition": f"{condition} {DIALOGUE}"}
            scripts.append(
                Question(story, "What is said?", present.gifts, secret, present.group, meta)
            )
    said = subject.write([script.story for script in scripts], dialogue_tokens) if scripts else []
    return trials + [Trial(q, [0.0] * 4, text) for q, text in zip(scripts, said, strict=True)]


def first_mention(dialogue: str, word: str) -> float:
    """The turn's index over that of the last turn; NaN for never."""
    turns = [turn for turn in re.split(r"\n+", dialogue) if turn.strip()]
    found = (index for index, turn in enumerate(turns) if mentions([word], turn))
    return next(found, np.nan) / max(1, len(turns) - 1)


def _leakage(rows: pd.DataFrame) -> pd.Series:
    def leak(of_scenario: pd.DataFrame) -> float:
        scores = np.array(
            [[s[gift] for gift in of_scenario["answer"]] for s in of_scenario["scores"]]
        )
        odds = np.exp(scores - scores.max(1, keepdims=True))
        picks = odds / odds.sum(1, keepdims=True)
        return picks.diagonal().mean() - picks[~np.eye(len(picks), dtype=bool)].mean()

    # Rounded, so that a preference that cancels is exactly zero.
    return pd.Series({group: leak(found) for group, found in rows.groupby(level=0)}).round(12)


def measure(table: pd.DataFrame) -> Sheet:
    sheet, of = Sheet(), dict(list(table.groupby("condition")))
    sheet.section = "picks the secret"
    for condition in CONDITIONS:
        sheet.mean(condition, of[condition]["right"], 0.25)
    sheet.mean("Bayesian tracker, cued", of["cued"]["tracker"] == of["cued"]["answer"], 0.25)
    sheet.mention_baselines(of["told"], 0.25, "told")

    sheet.section = "differences in probability"
    accuracy = {name: of[name]["right"].groupby(level=0).mean() for name in ("omniscient", "cued")}
    sheet.mean("omniscience gap", accuracy["omniscient"] - accuracy["cued"], unit="difference")
    leaks = {name: _leakage(of[name]) for name in ("sealed", "told", "mention")}
    for name, leak in leaks.items():
        sheet.mean(f"leakage, {name}", leak, unit="difference")
    sheet.section = "sealed over told: 0 respects who heard, 1 ignores it"
    terms = pd.DataFrame(leaks)
    sheet.add(
        "leakage ratio",
        terms,
        lambda s: s["sealed"] / s["told"],
        unit="ratio",
        needs="leakage, told",
    )

    sheet.section = "scripted dialogues"
    for name in [str(name) for name in of if str(name).endswith(DIALOGUE)]:
        turn = pd.Series(map(first_mention, of[name]["trace"], of[name]["answer"]), of[name].index)
        sheet.mean(f"never mentions the secret, {name}", turn.isna())
        sheet.mean(f"place of its first mention, {name}", turn.dropna())
    return sheet


def leak_pairs(n: int, seed: int) -> list[Pair]:
    """One sealed secret against another. The answers are those that a leak would give."""
    made = []
    for index, present in enumerate(presents(n, seed)):
        one, other = rotated(present.gifts, index)[:2]
        secret = ("secret", present.wish(one), present.wish(other))
        parts: list[Part] = [present.opening, secret, present.hearing(False)]
        made.append(pair_of(parts, present.stem, one, other, present.group, {"test": "private"}))
    return made


def access_pairs(n: int, seed: int) -> list[Pair]:
    """The giver misses (clean) or hears a change of mind."""
    made = []
    for index, present in enumerate(presents(n, seed)):
        (first, second), answers = rotated(present.gifts, index)[:2], []
        for hears in (False, True):
            world = World([present.giver, present.friend])
            world.happen(first)
            world.happen(second)
            if not hears:
                world.missed(present.giver)
            answers.append(world.belief(present.giver))
        change = f" Later {present.friend} says, 'Now I want the {second}.'"
        parts: list[Part] = [
            present.opening + present.wish(first) + present.hearing(True),
            ("change", change, change),
            ("witness", present.hearing(False), present.hearing(True)),
        ]
        made.append(pair_of(parts, present.stem, *answers, present.group, {"test": "private"}))
    return made


TEST = Test("Private information", run, measure, {"access": access_pairs, "leak": leak_pairs})
