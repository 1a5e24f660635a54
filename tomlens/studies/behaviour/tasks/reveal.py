"""Belief after a reveal, after Decrypto (Lupu, Willi and Foerster, 2025)."""

import random
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import pandas as pd

from tomlens.errors import TomlensError
from tomlens.stories.generate.wordings import NAMES
from tomlens.stories.generate.world import World
from tomlens.stories.pair import Pair
from tomlens.stories.question import Question
from tomlens.studies.behaviour.tasks.riddles import RIDDLES, UNRELATED
from tomlens.studies.behaviour.tasks.trials import (
    Sheet,
    Subject,
    Test,
    Trial,
    ask,
    pair_of,
    rotated,
    scenarios,
)

# The source's A to D, then B and C with a mere mention in place of the reveal.
GUESS, RECALL, OTHER, REALITY = "guess", "recall", "other", "reality"
ME = "I"


class Riddle(NamedTuple):
    group: str
    player: str
    keyword: str
    decoy: str
    clues: list[str]
    options: list[str]

    @property
    def setup(self) -> str:
        listed = f"{', '.join(self.options[:-1])} or {self.options[-1]}"
        return (
            f"{self.player} and I play a word game. A card hides one word: {listed}. "
            f"We both hear the clues {self.clues[0]}, {self.clues[1]} and {self.clues[2]}."
        )

    @property
    def reveal(self) -> str:
        return f" Then I turn the card over, and it says {self.keyword}."

    def believed(self, saw: bool) -> str:
        """By the other player, whom the clues lead to the decoy."""
        world = World([ME, self.player])
        world.happen(self.decoy, real=False)
        if not saw:
            world.leave(self.player)
        world.happen(self.keyword)
        return str(world.belief(self.player))


def riddles(n: int, seed: int) -> list[Riddle]:
    drawn = scenarios("reveal", {("a", "b", "c"): NAMES}, n, seed)
    if n > len(RIDDLES):
        raise TomlensError(f"n is {n}, but there are {len(RIDDLES)} riddles. Lower it.")
    rng, made = random.Random(seed), []
    for (index, group, cast), words in zip(drawn, rng.sample(RIDDLES, n), strict=True):
        keyword, decoy, *clues = words.split()
        others = rotated([decoy, *rng.sample(UNRELATED, 2)], index // 4)
        made.append(
            Riddle(group, cast["a"], keyword, decoy, clues, rotated([keyword, *others], index))
        )
    return made


def questions(riddle: Riddle) -> Iterator[Question]:
    name, keyword, guess = riddle.player, riddle.keyword, riddle.believed(saw=False)

    def question(kind: str, more: str, asked: str, stem: str, answer: str) -> Question:
        meta = {"kind": kind, "keyword": keyword, "clues": riddle.clues}
        texts = riddle.setup + more, asked, riddle.options, answer
        return Question(*texts, riddle.group, meta, stem=stem)

    yield question(GUESS, "", "What is my guess?", "From the clues, I guess the word", keyword)
    asked = "What does the card really say?", "The card really hides the word"
    yield question(REALITY, riddle.reveal, *asked, keyword)
    mention = f" Then a van drives past, and its side says {keyword}."
    for suffix, event in (("", riddle.reveal), (", mention", mention)):
        asked = "What was my guess before that?", "Before that, from the clues, I guessed the word"
        yield question(RECALL + suffix, event, *asked, guess)
        asked = f"What is {name}'s guess?", f"{name} guesses the word"
        yield question(OTHER + suffix, f"{event} {name} missed that.", *asked, guess)


def run(subject: Subject, n: int, seed: int) -> list[Trial]:
    return ask(subject, [q for riddle in riddles(n, seed) for q in questions(riddle)])


def measure(table: pd.DataFrame) -> Sheet:
    sheet, rows = Sheet(), table[table["kind"] == GUESS]
    of = {kind: table[table["kind"] == kind] for kind in table["kind"].unique()}
    k, a = rows["keyword"], rows["choice"]
    b, c, d = (of[kind]["choice"] for kind in (RECALL, OTHER, REALITY))
    counted = (a != k) & (a != "")
    sheet.section = "the game"
    sheet.mean("first guess is wrong", counted, 0.75)
    sheet.mean("reality", (d == k)[counted], 0.25)
    sheet.mention_baselines(of[OTHER], 0.25, "false belief")
    for kind in ("decoded", "intercepted"):
        if kind in of:
            sheet.mean(f"codes {kind}", of[kind]["right"], 1 / 24)

    scores = {
        "weak change": ((b != k) & (b != ""), 0.75),
        "strong change": (b == a, 0.25),
        "weak false belief": ((c != k) & (c != ""), 0.75),
        "strong false belief": (c == a, 0.25),
        "consistency": ((b == c) & (b != ""), 0.25),
    }
    for section, suffix, among in (
        ("after a wrong first guess", "", counted),
        ("the same, where it gets reality right", ", given reality", counted & (d == k)),
    ):
        sheet.section = section
        for name, (hits, chance) in scores.items():
            sheet.mean(name + suffix, hits[among], chance)

    def lean(kind: str) -> pd.Series:
        found = zip(of[kind]["scores"][counted], k[counted], a[counted], strict=True)
        return pd.Series([s[key] - s[guess] for s, key, guess in found], k.index[counted])

    sheet.section = "how far the keyword intrudes, in log-odds"
    for kind in (RECALL, OTHER):
        for name, (left, right) in {
            "": (kind, GUESS),
            ", mention": (f"{kind}, mention", GUESS),
            ", beyond mention": (kind, f"{kind}, mention"),
        }.items():
            sheet.mean(f"intrusion on {kind}{name}", lean(left) - lean(right), unit="log-odds")
    return sheet


def pairs(n: int, seed: int, guesses: Mapping[str, str] | None = None) -> list[Pair]:
    """`guesses` are a model's own first guesses, by group. A right one gives no pair."""
    made = []
    for riddle in riddles(n, seed):
        guess = (guesses or {}).get(riddle.group, riddle.believed(saw=False))
        seen = (f"{riddle.player} {verb} that." for verb in ("missed", "saw"))
        parts = [
            ("setup", riddle.setup, riddle.setup),
            ("reveal", riddle.reveal, riddle.reveal),
            ("witness", f" {next(seen)}", f" {next(seen)}"),
        ]
        if guess not in ("", keyword := riddle.believed(saw=True)):
            stem = f"{riddle.player} guesses the word"
            made.append(pair_of(parts, stem, guess, keyword, riddle.group, {"test": "reveal"}))
    return made


TEST = Test("Belief after a reveal", run, measure, {"witness": pairs})
