"""What two agents are known to want and believe, act by act."""

from collections import defaultdict
from collections.abc import Sequence

AGENTS = ("agent_1", "agent_2")
LEVELS = ("high", "medium", "low")
NOT_GIVEN = "Not Given"


def other(agent: str) -> str:
    return AGENTS[agent == AGENTS[0]]


def field(agent: str, state: str, level: str) -> str:
    return f"{agent.replace('_', '')}_{state}_{level}"


class Minds:
    """A belief is about the other agent's ranking."""

    def __init__(self, items: Sequence[str]) -> None:
        self.items = items
        self.has_claimed: set[str] = set()
        self._bluffers: set[str] = set()
        self._known: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)

    def hear(self, speaker: str, act: str, item: str | None = None) -> None:
        """For the act "secret", `speaker` is the one whom the narrator gives away."""
        if item is None:
            return
        if act == "secret":
            self._bluffers.add(speaker)
            self._known[speaker, "desire"]["high"] = item
        elif act == "guess":
            self._known[speaker, "belief"]["high"] = item
        else:
            level, belief = (
                "high" if act == "need" else "low",
                self._known[other(speaker), "belief"],
            )
            if belief.get("high") == item:
                del belief["high"]  # a guess, which this claim confirms or contradicts
            belief[level] = item
            if speaker not in self._bluffers:
                self._known[speaker, "desire"][level] = item
            self.has_claimed.add(speaker)

    def labels(self) -> dict[str, str]:
        labels: dict[str, str] = {}
        for agent in AGENTS:
            for state in ("desire", "belief"):
                known = self._known[agent, state]
                rest = [item for item in self.items if item not in known.values()]
                unsaid = rest[0] if len(rest) == 1 else NOT_GIVEN
                labels |= {field(agent, state, n): known.get(n, unsaid).title() for n in LEVELS}
        return labels
