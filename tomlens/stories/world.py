"""A belief simulator: what became of one thing, who witnessed it, and who knows that they did."""

from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass
class Event:
    state: str
    witnesses: set[str]
    # Witnesses whom the others did not notice.
    unnoticed: set[str] = field(default_factory=set)
    # False for an appearance, such as a wrong label: it sways its witnesses and changes nothing.
    real: bool = True


class World:
    """Everyone believes the latest event that they witnessed. A camera is one more witness."""

    def __init__(self, present: Iterable[str]) -> None:
        self.present = set(present)
        self.events: list[Event] = []

    def happen(self, state: str, *, real: bool = True) -> None:
        self.events.append(Event(state, set(self.present), real=real))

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
        return [event.state for event in self.events if event.real][-1]

    def belief(self, agent: str, *, about: str | None = None) -> str | None:
        """What the agent believes, or thinks that `about` believes; None with nothing to go on."""
        for event in reversed(self.events):
            known_to_see = event.witnesses - event.unnoticed | {agent}
            if agent in event.witnesses and (about is None or about in known_to_see):
                return event.state
        return None
