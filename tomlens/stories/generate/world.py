"""A belief simulator: what happened, who witnessed it, and who knows that they did."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field


@dataclass
class Event:
    state: str
    witnesses: set[str]
    # Witnesses whom the others did not notice.
    unnoticed: set[str] = field(default_factory=set)
    # False for an appearance, such as a wrong label: it sways its witnesses and changes nothing.
    real: bool = True
    # What the state is of, where a story has more than one thing.
    fact: str = ""


class World:
    """Everyone believes the latest event that they witnessed. A camera is one more witness."""

    def __init__(self, present: Iterable[str]) -> None:
        self.present = set(present)
        self.events: list[Event] = []

    def happen(self, state: str, *, real: bool = True, fact: str = "") -> None:
        self.events.append(Event(state, set(self.present), real=real, fact=fact))

    def leave(self, agent: str) -> None:
        self.present.discard(agent)

    def enter(self, agent: str) -> None:
        self.present.add(agent)

    def saw(self, agent: str, *, noticed: bool = True) -> None:
        """The agent witnessed the latest event, wherever they were."""
        self.events[-1].witnesses.add(agent)
        if not noticed:
            self.events[-1].unnoticed.add(agent)

    def missed(self, agent: str) -> None:
        self.events[-1].witnesses.discard(agent)

    def reality(self) -> str:
        return str(self.belief())

    def witnessed(self, *chain: str) -> list[Event]:
        """What the first agent thinks that the next thinks... happened. With none, what did."""
        if not chain:
            return [event for event in self.events if event.real]
        return [
            event
            for event in self.events
            if event.witnesses.issuperset(chain) and not event.unnoticed & (set(chain) - {chain[0]})
        ]

    def belief(self, *chain: str, fact: str = "") -> str | None:
        """The latest state that all of the chain witnessed; None with nothing to go on."""
        states = [event.state for event in self.witnessed(*chain) if event.fact == fact]
        return states[-1] if states else None


def posterior(prior: Sequence[float], *likelihoods: Sequence[float]) -> list[float]:
    """A belief in hypotheses, after acts with these likelihoods under each."""
    weights = [math.prod(terms) for terms in zip(prior, *likelihoods, strict=True)]
    return [weight / sum(weights) for weight in weights]
