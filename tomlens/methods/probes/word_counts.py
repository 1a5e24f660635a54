"""What a classifier with no model can read from a text: which words and phrases are in it."""

import re
from collections import Counter
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain

import numpy as np
from jaxtyping import Float

# The last sentence, or the last line, is taken to be the claim.
BASELINES = (
    *("words of the claim", "words of the claim × 'not'", "words of the whole text"),
    *("n-grams of the whole text", "overlap of claim and story"),
)
# Each baseline takes at most so many features, the commonest.
_MOST_FEATURES = 5000
_BOUNDARY = re.compile(r"(?<=[.!?])\s+")
_NEGATION = re.compile(r"\b(?:not|never|nothing)\b|n['’]t\b", re.IGNORECASE)


@lru_cache(maxsize=4096)
def features(text: str) -> tuple[frozenset[str], ...]:
    """For each baseline. The second has a copy of each word for stories that end in a negation."""
    story, _, claim = text.strip().rpartition("\n")
    if not story:
        *earlier, claim = _BOUNDARY.split(claim)
        story = " ".join(earlier)
    ending = "not" if _NEGATION.search(_BOUNDARY.split(story.strip())[-1]) else "plain"
    sources = {"claim": claim, ending: claim, "text": text}
    singles = [{f"{name}:{word}" for word in _words(source)} for name, source in sources.items()]
    words = _words(text)
    grams = {f"text:{' '.join(words[i : i + n])}" for n in (1, 2, 3) for i in range(len(words))}
    overlap = _overlap(_words(story), _words(claim))
    return tuple(map(frozenset, [*singles, grams, overlap | {f"{ending} {f}" for f in overlap}]))


def _words(text: str) -> list[str]:
    return re.findall(r"\w\w+", text.lower())


def _overlap(story: list[str], claim: list[str]) -> set[str]:
    """How much of the claim the story has, and after which words it has the claim's last one."""
    places = [place for place, word in enumerate(story) if [word] == claim[-1:]]
    contexts = {f"after:{' '.join(story[max(0, place - 2) : place])}" for place in places}
    return contexts | {f"missing:{len(set(claim) - set(story))}", f"mentions:{len(places)}"}


def vocabularies(texts: Sequence[str]) -> list[list[str]]:
    counts = (
        Counter(chain(*map(sorted, found))) for found in zip(*map(features, texts), strict=True)
    )
    return [sorted(dict(count.most_common(_MOST_FEATURES))) for count in counts]


def presence(texts: Sequence[str], vocabulary: Sequence[str]) -> Float[np.ndarray, "text feature"]:
    columns = {feature: column for column, feature in enumerate(vocabulary)}
    table = np.zeros((len(texts), len(columns)), np.float32)
    for row, text in zip(table, texts, strict=True):
        row[[columns[f] for f in frozenset().union(*features(text)) if f in columns]] = 1
    return table
