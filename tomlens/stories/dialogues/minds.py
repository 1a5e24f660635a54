"""Tracking what a dialogue has revealed of its two agents' desires and beliefs.

Each agent ranks three items, such as food, water and firewood, at the *levels* high, medium and
low. `generators.py` feeds each turn to `Minds`, and takes the dialogue's labels from it. The labels
have the form of those in NegotiationToM, a published data set of such negotiations.
"""

from collections import defaultdict
from collections.abc import Sequence

AGENTS = ("agent_1", "agent_2")
LEVELS = ("high", "medium", "low")
NOT_GIVEN = "Not Given"


def other(agent: str) -> str:
    """Return the other agent."""
    return AGENTS[1] if agent == AGENTS[0] else AGENTS[0]


def label_name(agent: str, state: str, level: str) -> str:
    """Return NegotiationToM's name of a label, such as "agent1_desire_high"."""
    return f"{agent.replace('_', '')}_{state}_{level}"


class Minds:
    """What is known so far of each agent's desires and beliefs.

    An agent's desire is their own ranking of the items. Their belief is about the other's ranking.

    Attributes:
        has_claimed: The agents who have said what they need or can spare.
    """

    def __init__(self, items: Sequence[str]) -> None:
        self.items = items
        self.has_claimed: set[str] = set()
        self._bluffers: set[str] = set()
        self._known: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)

    def hear(self, speaker: str, act: str, item: str | None = None) -> None:
        """Take in one speech act. Only the four that name an item reveal anything.

        With "need" the speaker claims to want the item most, and with "spare" least. With "guess"
        they suppose that the other wants it most. With "secret" the narrator reveals what `speaker`
        really wants most, so their own claims are then bluffs, which change only the other's
        belief.
        """
        if item is None:
            return
        if act == "secret":
            self._bluffers.add(speaker)
            self._known[speaker, "desire"]["high"] = item
        elif act == "guess":
            self._known[speaker, "belief"]["high"] = item
        else:
            level = "high" if act == "need" else "low"
            belief = self._known[other(speaker), "belief"]
            if belief.get("high") == item:
                del belief["high"]  # a guess, which this claim confirms or contradicts
            belief[level] = item
            if speaker not in self._bluffers:
                self._known[speaker, "desire"][level] = item
            self.has_claimed.add(speaker)

    def labels(self) -> dict[str, str]:
        """Return the item at each level of each desire and belief, or `NOT_GIVEN` if unknown.

        Once the items at two levels are known, the remaining item takes the third.
        """
        labels: dict[str, str] = {}
        for agent in AGENTS:
            for state in ("desire", "belief"):
                known = self._known[agent, state]
                rest = [item for item in self.items if item not in known.values()]
                unsaid = rest[0] if len(rest) == 1 else NOT_GIVEN
                labels |= {
                    label_name(agent, state, n): known.get(n, unsaid).title() for n in LEVELS
                }
        return labels
