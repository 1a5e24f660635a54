"""`Dialogue`, a conversation between two speakers, and `Ask`, a question about it.

The questions are about a speaker's mental *state*: what they want (desire), what they think that
the other wants (belief), or what they mean to do (intention). The methods of `tomlens.costom` put
them to a model. Dialogues are generated, or read from data sets such as NegotiationToM.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, NamedTuple

from tomlens.errors import TomlensError
from tomlens.stories.items import check_common, check_items

# The speaker of lines that the reader sees, and that no agent hears.
NARRATOR = "narrator"
STATES = ("desire", "belief", "intention")
# Two more values of `Ask.state`: a control question on a plain fact, such as who spoke first, and a
# choice of the offer that a speaker should make next.
NON_MENTAL, OFFER = "non-mental", "offer"
YES_NO = ("yes", "no")


class Ask(NamedTuple):
    """A multiple-choice question about a dialogue.

    Attributes:
        state: What it asks about, such as "desire", "belief", "intention" or "non-mental".
        agent: Whose state that is.
        part: Which part of the state: a level of priority such as "high", or an intent's label.
        question: The text of the question.
        options: The texts of the options.
        answer: The text of the right option.
    """

    state: str
    agent: str
    part: str
    question: str
    options: tuple[str, ...]
    answer: str


@dataclass(frozen=True)
class Dialogue:
    """A conversation between two speakers, and perhaps a "narrator", with questions about it.

    Attributes:
        turns: The `(speaker, words)` of each turn.
        asks: The questions about it.
        group: The name of the conversation. Dialogues that are the same conversation, cut off at
            different turns, share it, and so stay together in splits and confidence intervals.
        meta: Plain values by which a result can be broken down.
        labels: The annotations that the questions were made from, such as "agent1_desire_high".

    Examples:
        >>> print(tomlens.Dialogue([("Ann", "I need water most."), ("Bo", "Take it.")]).text)
        Ann: I need water most.
        Bo: Take it.
    """

    turns: Sequence[tuple[str, str]]
    asks: Sequence[Ask] = ()
    group: str | int | None = None
    meta: Mapping[str, Any] | None = None
    _: KW_ONLY
    labels: Mapping[str, Any] | None = None

    def __post_init__(self) -> None:
        turns = self.turns if isinstance(self.turns, list | tuple) else [None]
        if not all(isinstance(turn, list | tuple) and len(turn) == 2 for turn in turns):
            raise TomlensError("A dialogue's turns must be a list of (speaker, words).")

    @property
    def text(self) -> str:
        """The turns as lines of "speaker: words"."""
        return "\n".join(self._lines)

    def to_record(self) -> dict[str, Any]:
        """Return the labels and the lines as one dict.

        If the labels are those of the NegotiationToM data set, this is one of its records.
        """
        return {**(self.labels or {}), "dialogue": self._lines}

    @property
    def _lines(self) -> list[str]:
        return [f"{speaker}: {words}" for speaker, words in self.turns]

    def __repr__(self) -> str:
        return f"Dialogue({self.text!r})"


def speakers(turns: Iterable[tuple[str, str]]) -> list[str]:
    """Return the speakers other than the narrator, in the order in which they first speak."""
    return list(dict.fromkeys(speaker for speaker, _ in turns if speaker != NARRATOR))


def next_speaker(dialogue: Dialogue) -> tuple[str, str]:
    """Return who speaks next, and whom they reply to."""
    latest = speakers(reversed(dialogue.turns))
    # Questions may name roles, such as "persuader", in place of speakers.
    agents = [ask.agent for ask in dialogue.asks]
    others = latest[1:] + (agents if set(latest) & set(agents) else [])
    if not latest:
        raise TomlensError("only the narrator speaks, so nobody can reply. Add a turn.")
    return next((name for name in others if name not in (latest[0], "")), "partner"), latest[0]


def mental(dialogue: Dialogue) -> list[Ask]:
    """Return a dialogue's questions about desires, beliefs and intentions."""
    return [ask for ask in dialogue.asks if ask.state in STATES]


def check_dialogues(dialogues: Dialogue | Iterable[Dialogue]) -> list[Dialogue]:
    """Check that these are valid dialogues, and return them as a list."""
    return check_items(dialogues, Dialogue, "turns", check_dialogue)


def check_dialogue(dialogue: Dialogue) -> None:
    """Raise unless the dialogue is valid."""
    if not dialogue.turns:
        raise TomlensError("there are no turns. Give a list of (speaker, words).")
    for number, turn in enumerate(dialogue.turns, start=1):
        if not all(isinstance(part, str) and part.strip() for part in turn):
            raise TomlensError(f"turn {number} is {turn!r}. Give a speaker and some words.")
    if len(names := speakers(dialogue.turns)) > 2:
        raise TomlensError(
            f"{names[2]!r} is an unknown speaker beside {names[0]!r} and {names[1]!r}. Correct "
            f"the name, or give the line to {NARRATOR!r}."
        )
    for ask in dialogue.asks:
        if len(set(ask.options)) < max(2, len(ask.options)) or ask.answer not in ask.options:
            raise TomlensError(
                f"{ask.question!r} has the options {ask.options!r} and the answer {ask.answer!r}. "
                "Give different options, with the answer among them."
            )
    check_common(dialogue, ("meta", "labels"))


def from_json(text: str) -> Dialogue:
    """Rebuild a dialogue from the text that `to_json` of `stories/items.py` wrote."""
    fields = json.loads(text)
    saved = [Ask(*ask) for ask in fields.pop("asks")]
    asks = tuple(ask._replace(options=tuple(ask.options)) for ask in saved)
    return Dialogue(tuple(map(tuple, fields.pop("turns"))), asks, **fields)
