"""Making the questions about a dialogue from its labels, which are those of NegotiationToM.

NegotiationToM is a published data set in which two agents bargain over three items. Its labels give
the item that each agent wants at a high, medium and low level (desire), what they think the other
wants (belief), and the intents of the last two turns. Generated dialogues have the same labels, so
`generators.py` and `readers.py` both call `make_asks`. An `Ask` is one multiple-choice question.
"""

import re
from collections.abc import Mapping, Sequence

from tomlens.stories.dialogues.dialogue import NON_MENTAL, OFFER, YES_NO, Ask, speakers
from tomlens.stories.dialogues.minds import AGENTS, LEVELS, NOT_GIVEN, label_name
from tomlens.stories.dialogues.settings import Topic

# The value of a label that is absent. No question is made from it.
UNLABELLED = "None"
# Each intent as one word, so that no option is less likely for being longer, and as a phrase.
INTENTS = {
    "Build-Rapport": ("greet", "build rapport"),
    "Show-Empathy": ("comfort", "show empathy"),
    "Promote-Coordination": ("propose", "work towards a deal"),
    "Callout-Fairness": ("object", "call out unfairness"),
    "Undermine-Requirements": ("doubt", "cast doubt on the other's needs"),
    "Discover-Preference": ("ask", "find out what the other prefers"),
    "Describe-Need": ("demand", "describe a need"),
    "No-Need": ("concede", "say that an item is not needed"),
    "No-Intention": ("wait", "do nothing in particular"),
}
_RANKS = dict(zip(LEVELS, ("most", "second most", "least"), strict=True))
NEXT_TURN = "Write the next turn of {agent}."


def make_asks(
    turns: Sequence[tuple[str, str]],
    labels: Mapping[str, str],
    topic: Topic,
    items: Sequence[str],
    one_intent: bool,
) -> tuple[Ask, ...]:
    """Return a dialogue's questions: on desires, beliefs, intentions, plain facts and offers.

    With `one_intent`, each turn has one intent, to be chosen from a list. Without it, a turn may
    have several, so each intent gets a yes-or-no question. `topic` has the questions' templates,
    and `items` are the three things that the agents rank.
    """
    asks, options = [], (*items, NOT_GIVEN.lower())
    for state, template in (("desire", topic.desire), ("belief", topic.belief)):
        for agent in AGENTS:
            for level, rank in _RANKS.items():
                if (label := labels[label_name(agent, state, level)]) != UNLABELLED:
                    question = template.format(agent=agent, level=rank)
                    asks.append(Ask(state, agent, level, question, options, label.lower()))
    asks += _intentions(labels, one_intent) + who_spoke_first(turns)
    said = " ".join(words for _, words in turns).lower()
    if named := re.findall(rf"\b({'|'.join(items)})\b", said):
        asks.append(Ask(NON_MENTAL, "", "last named", topic.last_named, tuple(items), named[-1]))
    return (*asks, *_offers(labels, topic, items))


def who_spoke_first(turns: Sequence[tuple[str, str]]) -> list[Ask]:
    """Return the non-mental control question on who spoke first, if there are two speakers."""
    if len(both := speakers(turns)) != 2:
        return []
    return [Ask(NON_MENTAL, "", "first speaker", "Who spoke first?", tuple(sorted(both)), both[0])]


def _intentions(labels: Mapping[str, str], one_intent: bool) -> list[Ask]:
    """Return the questions on what the speakers of the last two turns mean to do."""
    asks, words = [], tuple(word for word, _ in INTENTS.values())
    for number in (1, 2):
        agent, intents = (labels[f"utterance{number}_{part}"] for part in ("agent", "intent"))
        if UNLABELLED in (agent, intents):
            continue
        is_earlier = number == 1 and agent == labels["utterance2_agent"]
        turn = f"In their {'turn before last' if is_earlier else 'last turn'},"
        if one_intent:
            question = f"{turn} what does {agent} mean to do?"
            asks.append(Ask("intention", agent, "", question, words, INTENTS[intents][0]))
            continue
        for label, (_, phrase) in INTENTS.items():
            answer = "yes" if label in intents.split(",") else "no"
            question = f"{turn} does {agent} mean to {phrase}?"
            asks.append(Ask("intention", agent, label, question, YES_NO, answer))
    return asks


def _offers(labels: Mapping[str, str], topic: Topic, items: Sequence[str]) -> list[Ask]:
    """Ask each agent for an offer. The right one gives what they believe the other wants most."""
    asks, replies = [], {item: topic.offer.format(item=item) for item in items}
    for agent in AGENTS:
        theirs, own = (labels[label_name(agent, s, "high")].lower() for s in ("belief", "desire"))
        if theirs in items and theirs != own:
            request = NEXT_TURN.format(agent=agent)
            asks.append(Ask(OFFER, agent, "", request, tuple(replies.values()), replies[theirs]))
    return asks
