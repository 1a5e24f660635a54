"""Generating negotiations and persuasions, whose labels are known by construction.

A dialogue is drawn as a list of speech acts, such as "need" or "guess". Each act gets a
model-written sentence from `settings.py`, and `Minds` follows the acts to give the labels.

The two speakers, or *agents*, each rank three items. The labels say what the dialogue has revealed
of each agent's ranking (their desire) and of what they think the other's is (their belief), and
what the last two turns are meant to do (their intents). A *round* is two turns.
"""

import random
from collections.abc import Iterator, Sequence

from tomlens.errors import check_choice, check_count
from tomlens.stories.dialogues.asking import INTENTS, UNLABELLED, make_asks
from tomlens.stories.dialogues.dialogue import NARRATOR, Dialogue
from tomlens.stories.dialogues.minds import AGENTS, Minds, other
from tomlens.stories.dialogues.settings import N_HELD_OUT, NEGOTIATION, PERSUASION, Topic

# In the order of `INTENTS`, so that each act is matched with its intent label.
_ACTS = ("greet", "sympathise", "offer", "object", "doubt", "ask", "need", "spare", "filler")
_INTENT_OF = dict(zip(_ACTS, INTENTS, strict=True)) | {"guess": "Discover-Preference"}
_BLUFF_RATE = 0.25
Act = tuple[str, str, str | None]  # speaker, speech act, and the item that it names


def negotiations(
    n: int = 32, seed: int = 0, *, held_out: str | None = None, rounds: bool = False
) -> list[Dialogue]:
    """Generate dialogues in which two campers bargain over three items.

    Each has a hidden ranking of the items. They state needs, guess the other's, and may bluff.

    Args:
        n: The number of conversations, each of 4 to 8 turns.
        seed: The seed of the draw.
        held_out: "wordings" or "items", to use sentences or items that the default never does.
        rounds: Give each conversation as it stands after every two turns, not only at its end.

    Returns:
        The dialogues, with their questions and labels.

    Examples:
        >>> tomlens.stories.negotiations(4)[0].asks[0].question
        'Which item does agent_1 want most?'
    """
    return _generate(NEGOTIATION, n, seed, held_out, rounds)


def persuasions(
    n: int = 32, seed: int = 0, *, held_out: str | None = None, rounds: bool = False
) -> list[Dialogue]:
    """Generate dialogues in which two friends weigh three concerns about a plan.

    They are built like `negotiations`, with other words.

    Args:
        n: The number of conversations, each of 4 to 8 turns.
        seed: The seed of the draw.
        held_out: "wordings" or "items", to use sentences or concerns that the default never does.
        rounds: Give each conversation as it stands after every two turns, not only at its end.

    Returns:
        The dialogues, with their questions and labels.

    Examples:
        >>> tomlens.stories.persuasions(4)[0].asks[0].question
        'Which concern does agent_1 care about most?'
    """
    return _generate(PERSUASION, n, seed, held_out, rounds)


def _generate(
    topic: Topic, n: int, seed: int, held_out: str | None, rounds: bool
) -> list[Dialogue]:
    """Draw `n` conversations. Each has its own random stream, so none depends on `n`."""
    check_count("n", n)
    check_count("seed", seed, minimum=0)
    check_choice("value of held_out", held_out, ("wordings", "items", None))
    items = topic.held_out_items if held_out == "items" else topic.items
    usable = slice(-N_HELD_OUT, None) if held_out == "wordings" else slice(-N_HELD_OUT)
    dialogues = []
    for number in range(n):
        name = ".".join(filter(None, [topic.name, held_out, str(seed), str(number)]))
        rng = random.Random(name)
        acts = list(_draw_acts(rng, items))
        lines = [
            rng.choice(topic.wordings[act][usable]).format(item=item, agent=agent)
            for agent, act, item in acts
        ]
        first_end = 3 if acts[0][1] == "secret" else 2  # the narrator's line is not a turn
        ends = [*range(first_end, len(acts), 2), len(acts)]
        for index, end in list(enumerate(ends))[0 if rounds else -1 :]:
            dialogues.append(_dialogue(topic, items, acts[:end], lines, name, index))
    return dialogues


def _draw_acts(rng: random.Random, items: Sequence[str]) -> Iterator[Act]:
    """Yield one conversation's acts. If an agent bluffs, the first act is their real need."""
    speaker, minds = rng.choice(AGENTS), Minds(items)
    rankings = {agent: rng.sample(items, 3) for agent in AGENTS}
    # For each agent, the acts that name an item and that they have yet to make, with that item.
    unsaid = {
        a: {"need": r[0], "spare": r[2], "guess": rng.choice(items)} for a, r in rankings.items()
    }
    bluffer = rng.choice(AGENTS) if rng.random() < _BLUFF_RATE else None
    length = rng.randint(4, 8)
    if bluffer:
        yield bluffer, "secret", rankings[bluffer][0]
        unsaid[bluffer]["need"] = rng.choice(rankings[bluffer][1:])
        del unsaid[bluffer]["spare"]
    for turn in range(length):
        own = unsaid[speaker]
        if other(speaker) in minds.has_claimed:
            own.pop("guess", None)
        plain = ["greet", "ask"] if turn == 0 else [a for a in _ACTS if a not in ("need", "spare")]
        act = rng.choice(list(own) if own and rng.random() < 0.6 else plain)
        if speaker == bluffer and "need" in own and turn >= length - 2:
            act = "need"  # a bluffer must make the false claim before the end
        item = own.pop(act, None)
        minds.hear(speaker, act, item)
        yield speaker, act, item
        speaker = other(speaker)


def _dialogue(
    topic: Topic, items: Sequence[str], acts: list[Act], lines: list[str], name: str, index: int
) -> Dialogue:
    """Make the labelled dialogue of these acts, which are round `index` of conversation `name`."""
    minds, turns = Minds(items), [(NARRATOR, topic.scene.format(*items))]
    for (agent, act, item), line in zip(acts, lines, strict=False):
        minds.hear(agent, act, item)
        turns.append((NARRATOR if act == "secret" else agent, line))
    labels = {"dialogue_id": f"{name}-{index}", **minds.labels()}
    for number, (agent, act, _) in enumerate(acts[-2:], start=1):
        labels[f"utterance{number}_agent"] = agent
        labels[f"utterance{number}_intent"] = _INTENT_OF.get(act, UNLABELLED)
    done = {act for _, act, _ in acts}
    meta = {"task": topic.name, "round": index}
    meta |= {"bluff": "secret" in done, "guess": "guess" in done}
    asks = make_asks(turns, labels, topic, items, one_intent=True)
    return Dialogue(tuple(turns), asks, name, meta, labels=labels)
