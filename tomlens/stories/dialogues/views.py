"""Converting dialogues to pairs for patching and statements for probing, and questions to them.

In a negotiation the speakers rank three *items*, such as food, water and firewood. A dialogue
carries its own questions, each an `Ask` about a speaker's mental *state*, such as a desire or a
belief. Its *twin* is the same dialogue with two items swapped, which changes the answer. The two
are the clean and the corrupt prompt of a `Pair`. The methods of `tomlens.costom` use these forms.
"""

import re
from collections.abc import Iterable
from itertools import accumulate, pairwise

from tomlens.errors import TomlensError, check_choice, warn
from tomlens.stories.dialogues.dialogue import NARRATOR, Ask, Dialogue, check_dialogues
from tomlens.stories.dialogues.minds import LEVELS
from tomlens.stories.items import group_labels
from tomlens.stories.pair import Pair, Range
from tomlens.stories.question import Question
from tomlens.stories.statement import Statement
from tomlens.stories.views import last_mention

ANSWER = "Answer:"


def twins(dialogues: Iterable[Dialogue], state: str = "belief") -> list[Pair]:
    """Pair each dialogue with a copy in which its first two items are swapped.

    Both prompts end in the first question whose answer the swap changes. The two items are one
    token each in common tokenizers, so the pair can be patched.

    Args:
        dialogues: Dialogues with ranked items, such as negotiations.
        state: What the question asks about: "belief" or "desire".

    Returns:
        The pairs. Dialogues with no such question are left out, with a warning.

    Examples:
        >>> pair = tomlens.stories.twins(tomlens.stories.negotiations(8))[0]
        >>> sorted([pair.answer, pair.foil])
        ['food', 'water']
    """
    listed, pairs = check_dialogues(dialogues), []
    check_choice("state", state, ("desire", "belief"))
    for dialogue, group in zip(listed, group_labels(listed), strict=True):
        asks = [
            ask
            for ask in dialogue.asks
            if ask.state == state and ask.part in LEVELS and ask.answer in ask.options[:2]
        ]
        if asks and (pair := _twin(dialogue, asks[0], group)):
            pairs.append(pair)
    if not pairs:
        raise TomlensError(
            f"No dialogue has a {state} that a swap of items changes. Twins need "
            "ranked items, as in negotiations."
        )
    if left := len(listed) - len(pairs):
        warn(f"{left} of {len(listed)} dialogues have no {state} that the swap changes: left out.")
    return pairs


def _twin(dialogue: Dialogue, ask: Ask, group: str) -> Pair | None:
    """Make one dialogue's pair, or return None if its turns name neither of the two items."""
    first, second = ask.options[:2]
    word = re.compile(rf"\b({re.escape(first)}|{re.escape(second)})\b", re.IGNORECASE)

    def swapped(found: re.Match[str]) -> str:
        new = second if found[0].lower() == first else first
        return new.upper() if found[0].isupper() else new.title() if found[0].istitle() else new

    # The narrator's opening line is not swapped, so that the twins agree up to the first claim.
    has_scene = "round" in (dialogue.meta or {}) and dialogue.turns[0][0] == NARRATOR
    scene = dialogue.text.find("\n") + 1 if has_scene else 0
    start, rest = dialogue.text[:scene], dialogue.text[scene:]
    if not word.search(rest):
        return None
    texts, question = (start + rest, start + word.sub(swapped, rest)), f"\n{asking(ask)}\n{ANSWER}"
    # Four spans: before the first mention of either item, from there to the last mention, the rest
    # of the dialogue, and the question.
    ranges = []
    for text in texts:
        named = list(word.finditer(text, scene))
        edges = 0, named[0].start(), named[-1].end(), len(text) + 1, len(text + question)
        ranges.append(list(pairwise(edges)))
    names = "opening", "claims", "closing", "question"
    spans = dict(zip(names, zip(*ranges, strict=True), strict=True))
    foil = second if ask.answer == first else first
    meta = {**(dialogue.meta or {}), "agent": ask.agent, "level": ask.part}
    return Pair(texts[0] + question, texts[1] + question, ask.answer, foil, spans, group, meta)


def asking(ask: Ask) -> str:
    """Return the line of a prompt that asks a question."""
    return f"Question: {ask.question}"


def as_statements(dialogues: list[Dialogue], state: str, agent: str, part: str) -> list[Statement]:
    """Return a statement for each dialogue that has this question, labelled by its answer.

    The question is given by the first three fields of an `Ask`, such as "belief", "agent_1" and
    "high". The spans are those that all the statements have among "turn 1", "turn 2" and so on, the
    "last turn", and the agent's "name" where it last occurs.
    """
    asked = [
        (dialogue, ask, group)
        for dialogue, group in zip(dialogues, group_labels(dialogues), strict=True)
        for ask in [ask for ask in dialogue.asks if ask[:3] == (state, agent, part)][-1:]
    ]
    spans = [_turn_spans(dialogue, agent) for dialogue, _, _ in asked]
    shared = [name for own in spans[:1] for name in own if all(name in one for one in spans)]
    return [
        Statement(
            d.text, {state: ask.answer}, group, meta=d.meta, spans={n: own[n] for n in shared}
        )
        for (d, ask, group), own in zip(asked, spans, strict=True)
    ]


def _turn_spans(dialogue: Dialogue, agent: str) -> dict[str, Range]:
    """Return the range of each turn in a dialogue's text, and of the agent's last mention."""
    sizes = (len(f"{speaker}: {words}\n") for speaker, words in dialogue.turns)
    turns = [(start, end - 1) for start, end in pairwise(accumulate(sizes, initial=0))]
    spans = {f"turn {number}": where for number, where in enumerate(turns, start=1)}
    name = {"name": found} if (found := last_mention(dialogue.text, agent)) else {}
    return spans | {"last turn": turns[-1]} | name


def narrated(questions: Iterable[Question]) -> list[Dialogue]:
    """Turn each question into a dialogue in which the narrator tells its story."""
    dialogues = []
    for q in questions:
        ask = Ask("belief", "character", "", q.question, tuple(q.options), q.answer)
        dialogues.append(Dialogue(((NARRATOR, q.story),), (ask,), q.group))
    return dialogues
