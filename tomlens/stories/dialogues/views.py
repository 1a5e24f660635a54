"""Dialogues as pairs to patch and as statements to probe; stories as dialogues."""

import re
from collections.abc import Iterable
from itertools import pairwise

from tomlens.errors import TomlensError, check_choice, warn
from tomlens.stories.dialogues.dialogue import NARRATOR, Ask, Dialogue, check_dialogues
from tomlens.stories.dialogues.minds import LEVELS
from tomlens.stories.items import group_labels
from tomlens.stories.pair import Pair
from tomlens.stories.question import Question
from tomlens.stories.statement import Statement

ANSWER = "Answer:"


def twins(dialogues: Iterable[Dialogue], state: str = "belief") -> list[Pair]:
    """Each dialogue against itself with its first two items swapped, before a question on `state`.

    Those items are one token each in common tokenizers, so the pair can be patched. The question is
    the first whose answer the swap changes. Dialogues with none are left out, with a warning.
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
    first, second = ask.options[:2]
    word = re.compile(rf"\b({re.escape(first)}|{re.escape(second)})\b", re.IGNORECASE)

    def swapped(found: re.Match[str]) -> str:
        new = second if found[0].lower() == first else first
        return new.upper() if found[0].isupper() else new.title() if found[0].istitle() else new

    # The scene lists all items. Left as it is, it keeps the twins alike up to the first claim.
    has_scene = "round" in (dialogue.meta or {}) and dialogue.turns[0][0] == NARRATOR
    scene = dialogue.text.find("\n") + 1 if has_scene else 0
    start, rest = dialogue.text[:scene], dialogue.text[scene:]
    if not word.search(rest):
        return None
    texts, question = (start + rest, start + word.sub(swapped, rest)), f"\n{asking(ask)}\n{ANSWER}"
    ranges = []
    for text in texts:
        named = list(word.finditer(text, scene))
        edges = 0, named[0].start(), named[-1].end(), len(text) + 1, len(text + question)
        ranges.append(list(pairwise(edges)))
    spans = dict(
        zip(("opening", "claims", "closing", "question"), zip(*ranges, strict=True), strict=True)
    )
    foil = second if ask.answer == first else first
    meta = {**(dialogue.meta or {}), "agent": ask.agent, "level": ask.part}
    return Pair(texts[0] + question, texts[1] + question, ask.answer, foil, spans, group, meta)


def asking(ask: Ask) -> str:
    return f"Question: {ask.question}"


def as_statements(dialogues: list[Dialogue], state: str, agent: str, part: str) -> list[Statement]:
    """The dialogues that have this question, labelled by its answer."""
    return [
        Statement(dialogue.text, {state: ask.answer}, group, meta=dialogue.meta)
        for dialogue, group in zip(dialogues, group_labels(dialogues), strict=True)
        for ask in [ask for ask in dialogue.asks if ask[:3] == (state, agent, part)][-1:]
    ]


def narrated(questions: Iterable[Question]) -> list[Dialogue]:
    return [
        Dialogue(
            ((NARRATOR, q.story),),
            (Ask("belief", "character", "", q.question, tuple(q.options), q.answer),),
            q.group,
        )
        for q in questions
    ]
