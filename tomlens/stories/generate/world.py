"""A belief simulator. It tracks what happened, who witnessed it, and who knows that they did.

The story generators (`beats.py`) and the tasks of `studies/behaviour/` play a story's events in a
`World`, and take the right answer from it. An agent is a character, given by any name.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field


@dataclass
class Event:
    """Something that happened in a story, and who witnessed it.

    Attributes:
        state: What holds afterwards, such as the place of a thing.
        witnesses: The agents who know of it.
        unnoticed: The witnesses whom the others did not notice.
        real: False for an appearance, such as a wrong label, which only changes beliefs.
        fact: What the state is about, where a story has more than one thing.
    """

    state: str
    witnesses: set[str]
    unnoticed: set[str] = field(default_factory=set)
    real: bool = True
    fact: str = ""


class World:
    """The events of a story so far, and the agents who are present.

    Everyone believes the latest event that they witnessed. A camera is one more witness.
    """

    def __init__(self, present: Iterable[str]) -> None:
        self.present = set(present)
        self.events: list[Event] = []

    def happen(self, state: str, *, real: bool = True, fact: str = "") -> None:
        """Add an event, which everyone who is present witnesses."""
        self.events.append(Event(state, set(self.present), real=real, fact=fact))

    def leave(self, agent: str) -> None:
        """Let an agent leave, so that they miss the events that follow."""
        self.present.discard(agent)

    def enter(self, agent: str) -> None:
        """Let an agent enter, so that they witness the events that follow."""
        self.present.add(agent)

    def saw(self, agent: str, *, noticed: bool = True) -> None:
        """Make an agent a witness of the latest event, wherever they are."""
        self.events[-1].witnesses.add(agent)
        if not noticed:
            self.events[-1].unnoticed.add(agent)

    def missed(self, agent: str) -> None:
        """Make an agent miss the latest event, wherever they are."""
        self.events[-1].witnesses.discard(agent)

    def reality(self) -> str:
        """Return the true state."""
        return str(self.belief())

    def witnessed(self, *chain: str) -> list[Event]:
        """Return the events that an agent knows of, or with no agent those that really happened.

        With agents A and B, return those that A thinks B knows of, and so on for longer chains.
        """
        if not chain:
            return [event for event in self.events if event.real]
        return [
            event
            for event in self.events
            if event.witnesses.issuperset(chain) and not event.unnoticed & (set(chain) - {chain[0]})
        ]

    def belief(self, *chain: str, fact: str = "") -> str | None:
        """Return the state that a chain of agents believes (see `witnessed`), or None if none."""
        states = [event.state for event in self.witnessed(*chain) if event.fact == fact]
        return states[-1] if states else None


def posterior(prior: Sequence[float], *likelihoods: Sequence[float]) -> list[float]:
    """Return the probability of each hypothesis by Bayes' rule, after some observations."""
    weights = [math.prod(terms) for terms in zip(prior, *likelihoods, strict=True)]
    return [weight / sum(weights) for weight in weights]
