"""Changes to a story that should leave its answer alone."""

import random
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tomlens.errors import check_choice, check_count, warn
from tomlens.stories import views
from tomlens.stories.baselines import find_words, mentions
from tomlens.stories.generate import generators
from tomlens.stories.generate.names import find_names, swapped_names
from tomlens.stories.generate.rewriting import TokenEdit, moved, rewrite
from tomlens.stories.pair import Pair, span_ranges, split_shared_words
from tomlens.stories.question import Question, last_sentence
from tomlens.stories.sentences import UNSPACED, is_english

VARIATIONS = ("names", "places", "order", "distractor", "wording")
Item = Pair | Question
# Model-written, with no minds, containers or words of absence in them.
DISTRACTORS = (
    "Buses rumble along the street.",
    "The weather is mild for the season.",
    "Somewhere a dog barks twice.",
    "The paint on the ceiling is new.",
    "Trains whistle at the station.",
    "The grass was cut last week.",
)
_ARTICLE = re.compile(r"\b([Aa]n?) $")
# Answers that name nothing, and would turn a story's meaning if swapped.
_REPLIES = ("yes", "no", "not", "true", "false", "more", "less")


def vary(
    items: Iterable[Any], variation: str, seed: int = 0, *, names: Iterable[str] | None = None
) -> list[Any]:
    """Pairs or questions under one variation. It omits, with a warning, any that it cannot change.

    Args:
        variation: "names" or "places", swapped; "order" of mention; a "distractor" sentence; or
            another "wording".
        names: The characters' names. By default they are told by their capital letters.
    """
    listed = views.check_stimuli(items)
    varied = [item for item in try_vary(listed, variation, seed, names) if item is not None]
    if len(varied) < len(listed):
        warn(
            f"{variation!r} can change only {len(varied)} of {len(listed)} items, and keeps those."
        )
    return varied


def try_vary(
    items: Sequence[Any], variation: str, seed: int, names: Iterable[str] | None
) -> list[Any]:
    """None for an item that the variation does not apply to."""
    check_choice("variation", variation, VARIATIONS)
    check_count("seed", seed, least=0)
    rng, texts = random.Random(int(seed)), [" ".join(_prompts(item)) for item in items]
    known = find_names(texts, names) if variation == "names" else set()
    if names is None:
        casts = (item.meta for item in items if views.is_built_in(item))
        known |= {cast[role] for cast in casts for role in ("name1", "name2") if role in cast}

    def one(item: Item, text: str) -> Item | None:
        if variation == "names":
            words = swapped_names(text, known)
            return _with_controls(item, partial(_exchanged, words=words, any_case=False))
        if variation == "places":
            places = _places(item)
            words = dict(zip(places, places[::-1], strict=True))
            return _with_controls(item, partial(_exchanged, words=words, any_case=True))
        if variation == "distractor":
            return _with_controls(item, partial(_distracted, sentence=rng.choice(DISTRACTORS)))
        if retold := _retold(item, variation):
            return retold
        if variation == "order":
            return _with_controls(item, _reordered)
        return _reworded(item, by_group)

    by_group: dict[object, list[Item]] = {}
    for item in items:
        by_group.setdefault(item.group, []).append(item)
    varied = map(one, items, texts)
    return [None if new == item else new for new, item in zip(varied, items, strict=True)]


def _prompts(item: Item) -> list[str]:
    return [item.clean, item.corrupt] if isinstance(item, Pair) else [item.story, item.question]


def _edited(item: Item, changes: Callable[[str], list[TokenEdit]], *, everywhere: bool) -> Item:
    """The story, or with `everywhere` all texts. A pair's spans move with its words."""

    def new(text: str, is_story: bool = False) -> str:
        return rewrite(text, changes(text)) if is_story or everywhere else text

    if isinstance(item, Question):
        options, stem = [new(option) for option in item.options], item.stem and new(item.stem)
        texts = new(item.story, True), new(item.question), options, new(item.answer)
        return Question(*texts, item.group, item.meta, stem=stem)
    spans = {
        name: (moved(clean, changes(item.clean)), moved(corrupt, changes(item.corrupt)))
        for name, (clean, corrupt) in span_ranges(item).items()
    }
    clean, corrupt = new(item.clean, True), new(item.corrupt, True)
    if (clean, corrupt) == (item.clean, item.corrupt):
        return item
    answers = new(item.answer), new(item.foil)
    return Pair(
        clean, corrupt, *answers, spans or None, item.group, item.meta, same_answer=item.same_answer
    )


def _with_controls(item: Item, change: Callable[[Any], Any]) -> Item | None:
    """A pair's controls change as it does. One that the change cannot touch stays as it is."""
    varied = change(item)
    if not (isinstance(item, Pair) and item.controls and varied) or varied == item:
        return varied
    controls = {name: change(one) or one for name, one in item.controls.items()}
    return replace(varied, controls=controls)


def _exchanged(item: Item, words: Mapping[str, str], *, any_case: bool) -> Item:
    def changes(text: str) -> list[TokenEdit]:
        found = []
        for match in find_words(list(words), text) if words else ():
            old = list(words)[int(str(match.lastgroup)[1:])]
            if any_case or match[0] == old:
                new, is_raised = words[old], match[0][0].isupper() and not old[0].isupper()
                article = _ARTICLE.search(text, 0, match.start())
                if (
                    article
                    and is_english(text)
                    and (new[0].lower() in "aeiou") != (old[0].lower() in "aeiou")
                ):
                    found.append((*article.span(1), article[1][0] + "n" * (len(article[1]) == 1)))
                found.append((*match.span(), new[0].upper() + new[1:] if is_raised else new))
        return found

    varied = _edited(item, changes, everywhere=True)
    meta = {k: words.get(v, v) if isinstance(v, str) else v for k, v in (item.meta or {}).items()}
    return varied if varied == item else replace(varied, meta=meta or None)


def _places(item: Item) -> list[str]:
    """The words in which the answer differs from another, if the story mentions both."""
    others = (
        [item.foil] if isinstance(item, Pair) else [o for o in item.options if o != item.answer]
    )
    for other in others:
        _, rests = split_shared_words(item.answer.strip(" .!"), other.strip(" .!"))
        _, backwards = split_shared_words(*(rest[::-1] for rest in rests))
        stories = _prompts(item)[: 1 + isinstance(item, Pair)]
        words = [rest[::-1].strip() for rest in backwards]
        is_word = all(len(word) > 1 and word.lower() not in _REPLIES for word in words)
        if is_word and len(set(mentions(words, " ".join(stories)))) == 2:
            # As the story spells them, since an option may be capitalised.
            return [max(m[0] for m in find_words([word], " ".join(stories))) for word in words]
    return []


def _distracted(item: Item, sentence: str) -> Item | None:
    if not is_english(" ".join(_prompts(item))):
        return None
    if isinstance(item, Question) and item.story and item.stem != "":
        return replace(item, story=f"{item.story} {sentence}")

    def changes(text: str) -> list[TokenEdit]:
        end = len(text[: last_sentence(text)].rstrip())
        return [(end, end, f" {sentence}")] if end else []

    stories = _prompts(item)[: 1 + isinstance(item, Pair)]
    return _edited(item, changes, everywhere=False) if all(map(changes, stories)) else None


def _reordered(item: Item) -> Item | None:
    """Moving a user's sentences could change the facts, so a new first one changes the order."""
    if not (places := _places(item)):
        return None
    first = mentions(places, " ".join(_prompts(item)))[0]
    other = places[first == places[0]]
    opening = f"Two words to look out for: {other} and {first}. "
    if not is_english(" ".join(_prompts(item))):
        opening = (
            f"{other}、{first}。" if re.match(f"[{UNSPACED}]", first) else f"{other}, {first}. "
        )

    def changes(text: str) -> list[TokenEdit]:
        start = len("Story: ") * text.startswith("Story: ")
        return [(start, start, opening)]

    return _edited(item, changes, everywhere=False)


def _retold(item: Item, key: str) -> Item | None:
    """A built-in story in its next order or wording. One that was edited would lose the edit."""
    if not views.is_built_in(item):
        return None

    def told(change: str | None) -> Sequence[Item]:
        pair = generators.retell(item.meta or {}, change)
        return [] if pair is None else [pair] if isinstance(item, Pair) else views.questions([pair])

    same = (
        new
        for old, new in zip(told(None), told(key), strict=False)
        if _prompts(old) == _prompts(item)
    )
    return next((replace(new, group=item.group) for new in same), None)


def _reworded(item: Item, by_group: Mapping[object, list[Item]]) -> Item | None:
    """The next item of the group that differs from this one in its "wording" and not its answer."""
    members = by_group[item.group] if item.group is not None else [item]
    place, meta = members.index(item), item.meta or {}
    for other in members[place + 1 :] + members[:place]:
        theirs = other.meta or {}
        is_alike = other.answer == item.answer and theirs.get("condition") == meta.get("condition")
        if is_alike and theirs.get("wording") != meta.get("wording"):
            return other
    return None
