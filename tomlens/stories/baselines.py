"""Finding where a text mentions an answer, and the baselines that are built on that.

The baselines answer with the option that the prompt mentions first, or last. They need no belief,
so a set of stories on which they succeed can be solved by a shortcut.

`evaluate` reports them beside the model's accuracy. In a `Pair`, the two options are the `answer`,
which is right after the clean prompt, and the `foil`, which it is compared with.
"""

import re
from collections.abc import Sequence
from itertools import product

from tomlens.stories.answers import answer_strings
from tomlens.stories.conversation import without_roles
from tomlens.stories.pair import Pair, split_shared_words
from tomlens.stories.sentences import UNSPACED, is_english

# Scripts in which a word need not end at a space. Korean has spaces, but attaches particles.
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
    """Find every place where the text has one of the options as whole words, ignoring case."""

    def pattern(number: int) -> str:
        word = options[number]
        before = f"(?<!{_LETTER})" if re.match(_LETTER, word[:1]) else ""
        after = f"(?!{_LETTER})" if re.match(_LETTER, word[-1:]) else ""
        return f"{before}(?P<n{number}>{re.escape(word)}){after}"

    # Longer options are tried first, in case one begins with another.
    order = sorted(range(len(options)), key=lambda number: -len(options[number]))
    return list(re.finditer("|".join(map(pattern, order)), text, re.IGNORECASE)) if order else []


def matched_option(options: Sequence[str], match: re.Match[str]) -> str:
    """Return the option that a match from `find_words` stands for."""
    return options[int(str(match.lastgroup)[1:])]


def mentions(options: Sequence[str], text: str) -> list[str]:
    """Return the options that the text mentions, in order and with repeats."""
    return [matched_option(options, match) for match in find_words(options, text)]


def mention_margins(pair: Pair, *, last: bool) -> tuple[int, int]:
    """Score the baseline that picks the first-mentioned option, or with `last` the last.

    There is a score for the clean prompt and one for the corrupt: 1 if the baseline picks the
    answer, -1 if it picks the foil, and 0 if the prompt mentions neither.
    """
    prompts = without_roles(pair.clean), without_roles(pair.corrupt)
    story, signs = "\n".join(prompts), dict[str, int]()
    for both in product(answer_strings(pair.answer), answer_strings(pair.foil)):
        options = _distinguishing_words(*both)
        nouns = [option.split()[-1] for option in options]
        # A phrase may stand in the story with another preposition or in another case.
        if len(set(mentions(options, story))) < 2 and nouns[0].lower() != nouns[1].lower():
            options = nouns
        answer_forms, foil_forms = (_inflections(option, story) for option in options)
        signs |= dict.fromkeys(answer_forms, 1) | dict.fromkeys(foil_forms, -1)

    def margin(prompt: str) -> int:
        picks = [signs[found] for found in mentions(list(signs), prompt)]
        return picks[-1 if last else 0] if picks else 0

    return margin(prompts[0]), margin(prompts[1])


def _distinguishing_words(answer: str, foil: str) -> list[str]:
    """Return the answer and the foil without their articles and the words that both begin with."""
    _, rests = split_shared_words(answer, foil)
    options = [rest.strip().rstrip(_STOPS) or rest for rest in rests]
    bare = [o[found.end() :] if (found := _ARTICLES.match(o)) else o for o in options]
    if all(re.match(f"[{_UNBOUNDED}]", option) for option in options):
        # Remove particles of place, such as the 在 and 里 of 在盒子里, "in the box".
        bare = [re.sub("^在|[里裡中上面下]+$|[のにで][中上]?に?$|에서?$", "", o) for o in options]
    return bare if all(bare) and bare[0].lower() != bare[1].lower() else options


def _inflections(option: str, story: str) -> list[str]:
    """Return the option and, outside English, the story's words that differ only in the ending."""
    if is_english(story) or not re.fullmatch(rf"{_LETTER}{{4,}}", option):
        return [option]
    stem = option[: max(4, len(option) - 2) if len(option) > 4 else 3].lower()
    return [option, *re.findall(rf"\b{stem}\w{{0,3}}\b", story.lower())]
