"""Answers that need no belief: the option that the prompt mentions first, or last."""

import re
from collections.abc import Sequence

from tomlens.stories.pair import Pair, split_shared_words
from tomlens.stories.sentences import UNSPACED, is_english

# No word boundary shows beside these letters. Korean has spaces, but attaches particles to nouns.
_UNBOUNDED = f"{UNSPACED}가-힣"
_LETTER = rf"[^\W{_UNBOUNDED}]"
# An article changes with the case or the preposition: "in den Korb", but "in dem Korb".
_ARTICLES = re.compile(
    r"(?:(?:the|an?|in|on|der|die|das|de[mns]?|eine?[mnr]?|im|ins|auf|het|een|les?|la|une?|dans"
    r"|el|l[oa]s|una|en|il|lo|nel(?:la)?) +|l['’])+(?=\w)",
    re.IGNORECASE,
)
_STOPS = ".!?。！？"


def find_words(options: Sequence[str], text: str) -> list[re.Match[str]]:
    """Where any of them stands as whole words, in any case. A match's last group is its number."""

    def pattern(number: int) -> str:
        word = options[number]
        before = f"(?<!{_LETTER})" if re.match(_LETTER, word[:1]) else ""
        after = f"(?!{_LETTER})" if re.match(_LETTER, word[-1:]) else ""
        return f"{before}(?P<n{number}>{re.escape(word)}){after}"

    # The longer first, in case it begins with another.
    order = sorted(range(len(options)), key=lambda number: -len(options[number]))
    return list(re.finditer("|".join(map(pattern, order)), text, re.IGNORECASE)) if order else []


def mentions(options: Sequence[str], text: str) -> list[str]:
    return [options[int(str(found.lastgroup)[1:])] for found in find_words(options, text)]


def mention_margins(pair: Pair, *, last: bool) -> tuple[int, int]:
    """For clean and corrupt: 1 where the rule picks the answer, -1 the foil, 0 neither."""
    story = f"{pair.clean}\n{pair.corrupt}"
    options = _telling_words(pair)
    nouns = [option.split()[-1] for option in options]
    # A phrase may stand in the story with another preposition or in another case.
    if len(set(mentions(options, story))) < 2 and nouns[0].lower() != nouns[1].lower():
        options = nouns
    signs = {
        form: sign
        for sign, option in zip((1, -1), options, strict=True)
        for form in _forms(option, story)
    }

    def margin(prompt: str) -> int:
        picks = [signs[found] for found in mentions(list(signs), prompt)]
        return picks[-1 if last else 0] if picks else 0

    return margin(pair.clean), margin(pair.corrupt)


def _telling_words(pair: Pair) -> list[str]:
    """The answer and the foil, less their articles and whatever both begin with."""
    _, rests = split_shared_words(pair.answer, pair.foil)
    options = [rest.strip().rstrip(_STOPS) or rest for rest in rests]
    bare = [o[found.end() :] if (found := _ARTICLES.match(o)) else o for o in options]
    if all(re.match(f"[{_UNBOUNDED}]", option) for option in options):
        # Such as the 在 and 里 of 在盒子里, "in the box".
        bare = [re.sub("^在|[里裡中上面下]+$|[のにで][中上]?に?$|에서?$", "", o) for o in options]
    return bare if all(bare) and bare[0].lower() != bare[1].lower() else options


def _forms(option: str, story: str) -> list[str]:
    """The option, and the story's words that differ from it in the ending alone."""
    if is_english(story) or not re.fullmatch(rf"{_LETTER}{{4,}}", option):
        return [option]
    stem = option[: max(4, len(option) - 2) if len(option) > 4 else 3].lower()
    return [option, *re.findall(rf"\b{stem}\w{{0,3}}\b", story.lower())]
