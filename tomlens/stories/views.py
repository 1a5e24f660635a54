"""Converting between kinds of item, so that the same stories can be patched, asked and probed.

A `Pair` is a clean and a corrupt prompt, a `Question` is multiple-choice, and a `Statement` is a
labelled text for probes. Pairs convert to questions, and both convert to statements. *Twins*, the
true-belief and the false-belief version of a question, convert to a pair.

A *built-in* pair comes from `generate/generators.py`. Its `meta` holds the words of its story, from
which new sentences are written here. Among them are two *states*, which are places or contents:
`OLD` is the one that a false belief holds, and `NEW` is the true one.
"""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any, NamedTuple

from tomlens.errors import TomlensError
from tomlens.stories.generate.beats import NEW, OLD
from tomlens.stories.generate.generators import NON_MENTAL, PHOTOGRAPH
from tomlens.stories.items import group_labels, name_item
from tomlens.stories.pair import Pair, check_pairs, span_ranges
from tomlens.stories.question import FALSE_BELIEF, TRUE_BELIEF, Question, check_questions, lead_in
from tomlens.stories.sentences import join
from tomlens.stories.statement import Statement


class _Phrasings(NamedTuple):
    """The templates of a built-in task's claim and questions.

    `claim` states where the thing is, or what it holds, and `question` asks for the belief. Two
    controls involve no belief, and need other questions: `in_photo` is for the one about a
    photograph, and `in_fact` for the non-mental one, which asks what is true.
    """

    claim: str
    question: str
    in_photo: str
    in_fact: str


_TRANSFER = _Phrasings(
    "The {thing} is in the {state}.",
    "Where does {name1} think the {thing} is?",
    "Where is the {thing} in the photo?",
    "Where is the {thing}?",
)
_PHRASINGS = {
    "false_belief": _TRANSFER,
    "belief_vs_reality": _TRANSFER,
    "whose_belief": _TRANSFER,
    "second_order": _TRANSFER._replace(
        question="Where does {name2} think that {name1} believes the {thing} is?"
    ),
    "unexpected_contents": _Phrasings(
        "The {thing} is full of {state}.",
        "What does {name1} think is in the {thing}?",
        "What is in the {thing} in the photo?",
        "What is in the {thing}?",
    ),
}


class _BeliefStory(NamedTuple):
    """One side of a built-in pair without its question, and the state that is believed in it."""

    text: str
    believed: str
    group: str | int | None
    meta: dict[str, Any]

    def claim(self, state: str) -> str:
        """Return the sentence that asserts this state, such as "The key is in the box"."""
        return _PHRASINGS[self.meta["task"]].claim.format(**self.meta, state=state)


def statements(items: Iterable[Pair] | Iterable[Question]) -> list[Statement]:
    """Turn pairs or questions into labelled statements for probing.

    A built-in pair gives four: both of its stories, each with both claims. The label "oracle" says
    whether the claim is true, and "protagonist" whether it is the belief asked about. Other pairs,
    and questions, give each prompt with each answer, labelled by "correct".

    Args:
        items: Pairs or questions.

    Returns:
        The statements, in the groups of their items.

    Examples:
        >>> statements = tomlens.stories.statements(tomlens.stories.false_belief(1))
        >>> len(statements), statements[0].labels
        (4, {'oracle': 1, 'protagonist': 1})
    """
    listed = check_stimuli(items)
    if not all(map(is_built_in, listed)) or isinstance(listed[0], Question):
        asked = listed if isinstance(listed[0], Question) else questions(listed)
        return [
            Statement(join(lead_in(q), text), {"correct": int(text == q.answer)}, g, meta=q.meta)
            for q, g in zip(asked, group_labels(asked), strict=True)
            for text in q.options
        ]
    made = []
    for story in _stories(listed):
        disbelieved = story.meta[OLD if story.believed == story.meta[NEW] else NEW]
        for state in (story.believed, disbelieved):
            # A non-mental control asks for a fact, so its answer is the true state.
            true = story.believed if story.meta.get("control") == NON_MENTAL else story.meta[NEW]
            labels = {"oracle": int(state == true), "protagonist": int(state == story.believed)}
            text = f"Story: {story.text}\nBelief: {story.claim(state)}"
            made.append(Statement(text, labels, story.group, meta=story.meta))
    return made


def questions(pairs: Iterable[Pair]) -> list[Question]:
    """Turn each pair into two multiple-choice questions.

    A built-in pair gives one on its true-belief story and one on its false-belief story. Any other
    pair asks which answer comes next, and its clean prompt counts as the false belief.

    Args:
        pairs: The pairs.

    Returns:
        The questions, in the groups of their pairs.

    Examples:
        >>> questions = tomlens.stories.questions(tomlens.stories.false_belief(1))
        >>> [question.meta["condition"] for question in questions]
        ['true_belief', 'false_belief']
    """
    listed, made = check_pairs(pairs), []
    if not all(map(is_built_in, listed)):
        return list(chain.from_iterable(map(_next_word_questions, listed, group_labels(listed))))
    for story in _stories(listed):
        phrasing = _PHRASINGS[story.meta["task"]]
        mindless = {PHOTOGRAPH: phrasing.in_photo, NON_MENTAL: phrasing.in_fact}
        asked = mindless.get(story.meta.get("control", ""), phrasing.question)
        options = [story.claim(story.meta[state]) for state in (NEW, OLD)]
        texts = story.text, asked.format(**story.meta), options, story.claim(story.believed)
        made.append(Question(*texts, story.group, story.meta))
    return made


def check_stimuli(items: Any) -> list[Any]:
    """Check that these are all valid pairs or all valid questions, and return them as a list."""
    listed = list(items) if isinstance(items, Iterable) and not isinstance(items, str) else items
    first = listed[0] if isinstance(listed, list) and listed else listed
    return check_questions(listed) if isinstance(first, Question) else check_pairs(listed)


def is_built_in(item: Pair | Question) -> bool:
    """Whether an item's meta shows that it comes from one of the built-in story generators."""
    meta = item.meta or {}
    return str(meta.get("task")) in _PHRASINGS and {OLD, NEW, "thing", "wording"} <= set(meta)


def twin_pair(true: Question, false: Question) -> Pair:
    """Make a pair from a true-belief question and its twin. The false belief is the clean side."""
    texts = [lead_in(question) for question in (false, true)]
    starts = [text.index(q.story) for text, q in zip(texts, (false, true), strict=True)]
    story = [(start, start + len(q.story)) for start, q in zip(starts, (false, true), strict=True)]
    asked = [(end + 1, len(text)) for (_, end), text in zip(story, texts, strict=True)]
    spans: Any = {"story": tuple(story), "question": tuple(asked)}
    meta = {k: v for k, v in (false.meta or {}).items() if (true.meta or {}).get(k) == v}
    has_spans = all(start < end for start, end in [*story, *asked])
    answers = false.answer, true.answer
    if max(answers, key=len).startswith(min(answers, key=len)):
        # Without a full stop, an answer could never be less likely than one that extends it.
        answers = f"{answers[0]}.", f"{answers[1]}."
    return Pair(texts[0], texts[1], *answers, spans if has_spans else None, false.group, meta)


def _next_word_questions(pair: Pair, group: str) -> Iterator[Question]:
    """Yield a question for each prompt of a user's pair, which asks what comes next."""
    foil, answer = options = pair.foil.strip(), pair.answer.strip()
    after_corrupt = answer if pair.same_answer else foil
    sides = {TRUE_BELIEF: (pair.corrupt, after_corrupt), FALSE_BELIEF: (pair.clean, answer)}
    for condition, (text, right) in sides.items():
        meta = {**(pair.meta or {}), "condition": condition}
        yield Question(text, "Which option comes next?", options, right, group, meta, stem="")


def _stories(pairs: list[Pair]) -> Iterator[_BeliefStory]:
    """Yield the corrupt and then the clean story of each built-in pair."""
    for index, pair in enumerate(pairs):
        meta = dict(pair.meta or {})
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
            yield _BeliefStory(text, believed, pair.group, meta | {"condition": condition})


def _without_question(pair: Pair) -> tuple[str, str]:
    """Return a built-in pair's clean and corrupt story, up to the span "question"."""
    (clean_start, _), (corrupt_start, _) = span_ranges(pair)["question"]
    return pair.clean[:clean_start].rstrip(), pair.corrupt[:corrupt_start].rstrip()
