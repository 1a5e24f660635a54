"""The built-in stories as statements to probe and as questions to ask."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from tomlens.errors import TomlensError
from tomlens.stories.beats import NEW, OLD
from tomlens.stories.generators import NON_MENTAL
from tomlens.stories.items import name_item
from tomlens.stories.pair import Pair, check_pairs, span_ranges
from tomlens.stories.question import FALSE_BELIEF, TRUE_BELIEF, Question
from tomlens.stories.statement import Statement


class _Phrasing(NamedTuple):
    claim: str
    question: str
    in_photo: str


_TRANSFER = _Phrasing(
    "The {thing} is in the {state}.",
    "Where does {name1} think the {thing} is?",
    "Where is the {thing} in the photo?",
)
_PHRASINGS = {
    "false_belief": _TRANSFER,
    "belief_vs_reality": _TRANSFER,
    "whose_belief": _TRANSFER,
    "second_order": _TRANSFER._replace(
        question="Where does {name2} think that {name1} believes the {thing} is?"
    ),
    "unexpected_contents": _Phrasing(
        "The {thing} is full of {state}.",
        "What does {name1} think is in the {thing}?",
        "What is in the {thing} in the photo?",
    ),
}


class _Story(NamedTuple):
    text: str
    believed: str
    group: str | int | None
    meta: dict[str, Any]

    def claim(self, state: str) -> str:
        return _PHRASINGS[self.meta["task"]].claim.format(**self.meta, state=state)


def statements(pairs: Iterable[Pair]) -> list[Statement]:
    """Four statements for each built-in pair: both of its stories, each with both claims.

    "oracle" is whether the claim is true. "protagonist" is whether it is the belief asked about.
    """
    made = []
    for story in _stories(pairs):
        disbelieved = story.meta[OLD if story.believed == story.meta[NEW] else NEW]
        for state in (story.believed, disbelieved):
            labels = {"oracle": state == story.meta[NEW], "protagonist": state == story.believed}
            text = f"Story: {story.text}\nBelief: {story.claim(state)}"
            as_numbers = {name: int(label) for name, label in labels.items()}
            made.append(Statement(text, as_numbers, story.group, meta=story.meta))
    return made


def questions(pairs: Iterable[Pair]) -> list[Question]:
    """Two questions for each built-in pair: its true-belief and its false-belief story."""
    made = []
    for story in _stories(pairs):
        phrasing = _PHRASINGS[story.meta["task"]]
        asked = phrasing.in_photo if story.meta.get("control") == NON_MENTAL else phrasing.question
        options = [story.claim(story.meta[state]) for state in (NEW, OLD)]
        texts = story.text, asked.format(**story.meta), options, story.claim(story.believed)
        made.append(Question(*texts, story.group, story.meta))
    return made


def _stories(pairs: Iterable[Pair]) -> Iterator[_Story]:
    for index, pair in enumerate(check_pairs(pairs)):
        meta = dict(pair.meta or {})
        if meta.get("task") not in _PHRASINGS or not {OLD, NEW, "thing"} <= set(meta):
            raise TomlensError(
                f"{name_item(index, pair)} is not from a built-in generator. Write "
                "tomlens.Statement or tomlens.Question yourself, or probe the pairs as they are."
            )
        clean, corrupt = _without_question(pair)
        if clean == corrupt and "saw" in (pair.controls or {}):
            # The sides differ only in what is asked, so the true belief comes from a control.
            corrupt = _without_question((pair.controls or {})["saw"])[1]
        if clean == corrupt or meta.get("control") == "reality":
            raise TomlensError(
                f"{name_item(index, pair)} does not set two stories' beliefs side by side. Use "
                "false_belief's pairs, or their controls other than 'reality'."
            )
        beliefs = pair.answer if pair.same_answer else pair.foil, pair.answer
        for text, believed in zip((corrupt, clean), beliefs, strict=True):
            condition = TRUE_BELIEF if believed == meta[NEW] else FALSE_BELIEF
            yield _Story(text, believed, pair.group, meta | {"condition": condition})


def _without_question(pair: Pair) -> tuple[str, str]:
    (clean_start, _), (corrupt_start, _) = span_ranges(pair)["question"]
    return pair.clean[:clean_start].rstrip(), pair.corrupt[:corrupt_start].rstrip()
