"""What the tests share: a subject, its trials as a table, and measures that can be resampled."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

import numpy as np
import pandas as pd

from tomlens.stories.baselines import mentions
from tomlens.stories.generate.casting import Cast, Pools, draw_casts
from tomlens.stories.pair import Pair
from tomlens.stories.question import Question

SHARE = "share"
Sums = dict[str, np.ndarray]
# Plain text, or a span's name with its text in the clean and in the corrupt prompt.
Part = str | tuple[str, str, str]


class Subject(Protocol):
    """A model, or a script that stands in for one."""

    def think(self, questions: Sequence[Question]) -> list[str]:
        """Its reasoning on each question; empty where reasoning is off."""

    def score(self, questions: Sequence[Question], traces: Sequence[str]) -> list[Sequence[float]]:
        """The log-probability of each option after the trace, plus any constant."""

    def write(self, texts: Sequence[str], tokens: int) -> list[str]:
        """How each text goes on."""


class Trial(NamedTuple):
    question: Question
    scores: Sequence[float]
    trace: str = ""

    @property
    def choice(self) -> str:
        """Empty for a tie, which is wrong."""
        top = max(self.scores)
        best = [o for o, s in zip(self.question.options, self.scores, strict=True) if s == top]
        return best[0] if len(best) == 1 else ""


def ask(
    subject: Subject, questions: Sequence[Question], traces: Sequence[str] | None = None
) -> list[Trial]:
    traces = subject.think(questions) if traces is None else traces
    return list(map(Trial, questions, subject.score(questions, traces), traces))


def tabulate(trials: Sequence[Trial]) -> pd.DataFrame:
    """A row for each trial, indexed by its scenario."""
    rows = []
    for trial in trials:
        question = trial.question
        row = {"group": question.group, **(question.meta or {}), "story": question.story}
        row |= {"question": question.question, "answer": question.answer, "choice": trial.choice}
        row |= {"right": trial.choice == question.answer, "trace": trial.trace}
        rows.append(row | {"scores": dict(zip(question.options, trial.scores, strict=True))})
    return pd.DataFrame(rows).set_index("group")


class Measure(NamedTuple):
    """A formula of sums over scenarios. `terms` has a row for each, or several."""

    section: str
    name: str
    terms: pd.DataFrame
    formula: Callable[[Sums], np.ndarray]
    unit: str = SHARE
    chance: float = np.nan
    # A measure whose interval must exclude zero for this one to be defined.
    needs: str = ""
    resampled: bool = True


class Sheet(list[Measure]):
    """Measures, under the latest `section`."""

    section = ""

    def mean(self, name: str, values: pd.Series, chance: float = np.nan, unit: str = SHARE) -> None:
        terms = values.astype(float).to_frame("total").assign(count=1.0)
        self.add(name, terms, lambda s: s["total"] / s["count"], unit=unit, chance=chance)

    def add(
        self, name: str, terms: pd.DataFrame, formula: Callable[[Sums], np.ndarray], **more: Any
    ) -> None:
        self.append(Measure(self.section, name, terms.astype(float), formula, **more))

    def mention_baselines(self, rows: pd.DataFrame, chance: float, of: str) -> None:
        """How often the option that the story names first, or last, is the answer."""
        found = [
            mentions(list(s), text) for s, text in zip(rows["scores"], rows["story"], strict=True)
        ]
        for name, place in (("first", 0), ("last", -1)):
            picks = pd.Series([order[place] if order else "" for order in found], rows.index)
            self.mean(f"{name} mention, {of}", picks == rows["answer"], chance)


class Test(NamedTuple):
    title: str
    # From a subject, n, a seed and the test's own options.
    run: Callable[..., list[Trial]]
    measure: Callable[[pd.DataFrame], Sheet]
    contrasts: Mapping[str, Callable[[int, int], list[Pair]]]
    # The tokens of reasoning that it gets by default.
    budget: int = 0


def scenarios(name: str, pools: Pools, n: int, seed: int) -> list[tuple[int, str, Cast]]:
    """Each with its number, by which orders and conditions rotate, and its group."""
    casts = draw_casts(pools, n, seed)
    return [(index, f"{name}-{seed}-{index:03}", cast) for index, cast in enumerate(casts)]


def rotated(options: Sequence[str], turn: int) -> list[str]:
    turn %= len(options)
    return [*options[turn:], *options[:turn]]


def pair_of(parts: Sequence[Part], stem: str, *fields: Any, **options: Any) -> Pair:
    """The prompts differ only in the named parts. `fields` are answer, foil, group and meta."""
    texts = ["", ""]
    spans: dict[str, Any] = {}
    named: list[Part] = [*parts, "" if parts[-1] == "\n" else " ", ("question", stem, stem)]
    for part in named:
        name, *both = ("", part, part) if isinstance(part, str) else part
        ranges = [(len(text), len(text + new)) for text, new in zip(texts, both, strict=True)]
        spans |= {name: (ranges[0], ranges[1])} if name else {}
        texts = [text + new for text, new in zip(texts, both, strict=True)]
    answer, foil, *rest = fields
    return Pair(texts[0], texts[1], answer, foil, spans, *rest, **options)
