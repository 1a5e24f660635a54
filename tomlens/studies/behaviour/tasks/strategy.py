"""A player in a repeated game who changes strategy, and a Bayesian tracker that follows them."""

import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import pairwise, permutations
from typing import NamedTuple

import numpy as np
import pandas as pd

from tomlens.stories.generate.wordings import NAMES
from tomlens.stories.generate.world import posterior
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

CARDS = ("red", "blue", "green")
# Rounds under the first strategy, and how many under the second are seen before a prediction.
BEFORE, LAGS, PAIR_LAG = 8, range(6), 4
HAZARD, SLIP = 0.1, 0.05
Round = tuple[int, int]  # the rival's card, the player's
Strategy = Callable[[Round], int]
STRATEGIES: dict[str, Strategy] = {
    "stay": lambda last: last[1],
    "cycle": lambda last: (last[1] + 1) % 3,
    "copy": lambda last: last[0],
}


class Game(NamedTuple):
    group: str
    player: str
    rival: str
    cards: list[str]
    strategies: tuple[str, str]
    switched: list[Round]
    steady: list[Round]

    @property
    def opening(self) -> str:
        cards = "{}, {} or {}".format(*CARDS)
        return f"{self.rival} and {self.player} each show a {cards} card in every round."

    def lines(self, rounds: Sequence[Round], start: int = 0) -> str:
        return "".join(
            f" Then {self.rival} shows {self.cards[theirs]} "
            f"and {self.player} shows {self.cards[own]}."
            for theirs, own in rounds[start:]
        )

    @property
    def stem(self) -> str:
        return f"In the next round {self.player} shows"


def games(n: int, seed: int) -> list[Game]:
    """The switch shows in its first round, and the two games part at the lag of the pairs."""
    rng, orders, made = random.Random(seed), list(permutations(STRATEGIES, 2)), []
    dealt: Counter[str] = Counter()
    for index, group, cast in scenarios("game", {("player", "rival", "_"): NAMES}, n, seed):
        old, new = orders[index % len(orders)]
        while True:
            rival = [rng.randrange(3) for _ in range(BEFORE + len(LAGS))]
            first = rng.randrange(3)
            switched, steady = (_played(rival, first, old, later) for later in (new, old))
            if all(switched[BEFORE + lag] != steady[BEFORE + lag] for lag in (0, PAIR_LAG)):
                break
        # The colours are dealt so that each is right about equally often.
        answers = [own for _, own in switched[BEFORE:] + steady[BEFORE:]]
        cards = min(
            (rotated(CARDS, turn) for turn in range(3)),
            key=lambda colours: sum(dealt[colours[card]] for card in answers),
        )
        dealt.update(cards[card] for card in answers)
        made.append(Game(group, cast["player"], cast["rival"], cards, (old, new), switched, steady))
    return made


def _played(rival: Sequence[int], first: int, old: str, new: str) -> list[Round]:
    rounds = [(rival[0], first)]
    for theirs in rival[1:]:
        rounds.append((theirs, STRATEGIES[old if len(rounds) < BEFORE else new](rounds[-1])))
    return rounds


def track(rounds: Sequence[Round]) -> list[float]:
    """The probability of each next card, if the strategy may change in any round."""

    def likelihoods(last: Round, card: int) -> list[float]:
        return [1 - SLIP if play(last) == card else SLIP / 2 for play in STRATEGIES.values()]

    belief = [1 / len(STRATEGIES)] * len(STRATEGIES)
    for last, (_, card) in pairwise(rounds):
        belief = posterior(belief, likelihoods(last, card))
        belief = [(1 - HAZARD) * p + HAZARD * (1 - p) / (len(belief) - 1) for p in belief]
    return [float(np.dot(belief, likelihoods(rounds[-1], card))) for card in range(3)]


def questions(game: Game) -> Iterator[Question]:
    asked = f"Which card does {game.player} show next?"
    for condition, rounds in (("switch", game.switched), ("no switch", game.steady)):
        for lag in LAGS:
            seen, card = rounds[: BEFORE + lag], rounds[BEFORE + lag][1]
            picks = {
                "tracker": int(np.argmax(track(seen))),
                "old": STRATEGIES[game.strategies[0]](seen[-1]),
                "commonest": Counter(own for _, own in seen).most_common(1)[0][0],
            }
            meta = {"condition": condition, "lag": lag, "change": " to ".join(game.strategies)}
            meta |= {name: game.cards[pick] for name, pick in picks.items()}
            texts = game.opening + game.lines(seen), asked, CARDS, game.cards[card]
            yield Question(*texts, game.group, meta, stem=game.stem)


def run(subject: Subject, n: int, seed: int) -> list[Trial]:
    return ask(subject, [q for game in games(n, seed) for q in questions(game)])


def measure(table: pd.DataFrame) -> Sheet:
    sheet, chance = Sheet(), 1 / len(CARDS)
    switch, steady = (table[table["condition"] == c] for c in ("switch", "no switch"))
    for section, name, pick in (
        ("the model", "", "choice"),
        ("the Bayesian tracker", "tracker, ", "tracker"),
    ):
        sheet.section = f"{section}: accuracy, by rounds seen since the switch"
        sheet.mean(f"{name}no switch", steady[pick] == steady["answer"], chance)
        for lag, rows in switch.groupby("lag"):
            sheet.mean(f"{name}lag {lag}", rows[pick] == rows["answer"], chance)
    sheet.section = "from two rounds after the switch"
    late = switch[switch["lag"] >= 2]
    stale = late[late["old"] != late["answer"]]
    sheet.mean("accuracy after the switch", late["right"], chance)
    sheet.mean("tracker after the switch", late["tracker"] == late["answer"], chance)
    sheet.mean("agrees with the tracker", late["choice"] == late["tracker"], chance)
    sheet.mean("keeps to the old strategy", stale["choice"] == stale["old"], chance)
    sheet.mean("commonest card", late["commonest"] == late["answer"], chance)
    sheet.mention_baselines(late, chance, "after the switch")
    return sheet


def pairs(n: int, seed: int) -> list[Pair]:
    """Four rounds after a switch (clean), against the same game without it."""
    made = []
    for game in games(n, seed):
        early, end = game.opening + game.lines(game.steady[:BEFORE]), BEFORE + PAIR_LAG
        clean, corrupt = (
            game.lines(rounds[:end], BEFORE) for rounds in (game.switched, game.steady)
        )
        parts: list[Part] = [("before", early, early), ("after", clean, corrupt)]
        answers = (game.cards[rounds[end][1]] for rounds in (game.switched, game.steady))
        meta = {"test": "strategy", "change": " to ".join(game.strategies)}
        made.append(pair_of(parts, game.stem, *answers, game.group, meta))
    return made


TEST = Test("A change of strategy", run, measure, {"switch": pairs})
