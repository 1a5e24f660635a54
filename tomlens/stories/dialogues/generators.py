"""Model-written negotiations and persuasions, labelled by following each act."""

import random
from collections.abc import Iterator, Sequence

from tomlens.errors import check_choice, check_count
from tomlens.stories.dialogues.asking import INTENTS, UNLABELLED, make_asks
from tomlens.stories.dialogues.dialogue import NARRATOR, Dialogue
from tomlens.stories.dialogues.minds import AGENTS, Minds, other
from tomlens.stories.dialogues.settings import HELD_OUT, NEGOTIATION, PERSUASION, Setting

_ACTS = ("greet", "sympathise", "offer", "object", "doubt", "ask", "need", "spare", "filler")
_INTENT_OF = dict(zip(_ACTS, INTENTS, strict=True)) | {"guess": "Discover-Preference"}
_BLUFFS = 0.25
# Speaker, act, item.
Act = tuple[str, str, str | None]


def negotiations(
    n: int = 32, seed: int = 0, *, held_out: str | None = None, rounds: bool = False
) -> list[Dialogue]:
    """Two campers with hidden rankings of three items, who claim, guess and sometimes bluff.

    Args:
        n: How many conversations, of 4 to 8 turns.
        held_out: "wordings" or "items": use those that the default never does.
        rounds: Give each conversation as it stands after every two turns, not only at its end.
    """
    return _generate(NEGOTIATION, n, seed, held_out, rounds)


def persuasions(
    n: int = 32, seed: int = 0, *, held_out: str | None = None, rounds: bool = False
) -> list[Dialogue]:
    """As `negotiations`, between two friends who rank three concerns about a plan."""
    return _generate(PERSUASION, n, seed, held_out, rounds)


def _generate(
    setting: Setting, n: int, seed: int, held_out: str | None, rounds: bool
) -> list[Dialogue]:
    check_count("n", n)
    check_count("seed", seed, least=0)
    check_choice("value of held_out", held_out, ("wordings", "items", None))
    items = setting.held_out_items if held_out == "items" else setting.items
    usable = slice(-HELD_OUT, None) if held_out == "wordings" else slice(-HELD_OUT)
    dialogues = []
    for number in range(n):
        name = ".".join(filter(None, [setting.name, held_out, str(seed), str(number)]))
        rng = random.Random(name)
        acts = list(_draw_acts(rng, items))
        lines = [
            rng.choice(setting.wordings[act][usable]).format(item=item, agent=agent)
            for agent, act, item in acts
        ]
        secrets = acts[0][1] == "secret"
        ends = [*range(secrets + 2, len(acts), 2), len(acts)]
        for index, end in list(enumerate(ends))[0 if rounds else -1 :]:
            dialogues.append(_dialogue(setting, items, acts[:end], lines, name, index))
    return dialogues


def _draw_acts(rng: random.Random, items: Sequence[str]) -> Iterator[Act]:
    speaker, minds = rng.choice(AGENTS), Minds(items)
    rankings = {agent: rng.sample(items, 3) for agent in AGENTS}
    unsaid = {
        a: {"need": r[0], "spare": r[2], "guess": rng.choice(items)} for a, r in rankings.items()
    }
    bluffer = rng.choice(AGENTS) if rng.random() < _BLUFFS else None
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
            act = "need"  # or there would be no bluff
        item = own.pop(act, None)
        minds.hear(speaker, act, item)
        yield speaker, act, item
        speaker = other(speaker)


def _dialogue(
    setting: Setting, items: Sequence[str], acts: list[Act], lines: list[str], name: str, index: int
) -> Dialogue:
    minds, turns = Minds(items), [(NARRATOR, setting.scene.format(*items))]
    for (agent, act, item), line in zip(acts, lines, strict=False):
        minds.hear(agent, act, item)
        turns.append((NARRATOR if act == "secret" else agent, line))
    labels = {"dialogue_id": f"{name}-{index}", **minds.labels()}
    for number, (agent, act, _) in enumerate(acts[-2:], start=1):
        labels[f"utterance{number}_agent"] = agent
        labels[f"utterance{number}_intent"] = _INTENT_OF.get(act, UNLABELLED)
    done = {act for _, act, _ in acts}
    meta = {"task": setting.name, "round": index}
    meta |= {"bluff": "secret" in done, "guess": "guess" in done}
    asks = make_asks(turns, labels, setting, items, one_intent=True)
    return Dialogue(tuple(turns), asks, name, meta, labels=labels)
