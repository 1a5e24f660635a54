"""The features of the word-count baselines: which words and phrases a text has.

A *baseline* is a classifier that `fitter.py` trains on these features, with the labels of the
probes. It needs no language model, so a probe that does no better may be reading only the words. A
feature is present or absent, however often it occurs. Like the model, a baseline sees a text only
up to the position that is probed.
"""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from functools import lru_cache
from itertools import chain

import numpy as np
import xarray as xr
from jaxtyping import Float

from tomlens.stories.statement import Statement

# The names of the baselines. A text's last line or sentence is its claim, and the rest its story.
BASELINES = (
    *("words of the claim", "words of the claim × 'not'", "words of the whole text"),
    *("n-grams of the whole text", "overlap of claim and story"),
)
# Each baseline takes at most this many features, the commonest.
_MAX_FEATURES = 5000
_BOUNDARY = re.compile(r"(?<=[.!?])\s+")
_NEGATION = re.compile(r"\b(?:not|never|nothing)\b|n['’]t\b", re.IGNORECASE)


def texts_seen(statements: Sequence[Statement], data: xr.DataArray | xr.Dataset) -> np.ndarray:
    """The texts over position and statement, each cut off at the coordinate `seen` of `data`."""
    whole = np.full(len(statements), None)
    seen = data["seen"].values if "seen" in data.coords else whole
    both = zip(statements, seen.reshape(len(statements), -1), strict=True)
    return np.array([[str(s.text)[:end] for end in ends] for s, ends in both], object).T


@lru_cache(maxsize=4096)
def features(text: str) -> tuple[frozenset[str], ...]:
    """The features of a text, as a set for each of the `BASELINES`.

    The second set tags each word of the claim with whether the story ends in a negation.
    """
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
    """Features for how much of the claim is in the story, and what precedes its last word there."""
    places = [place for place, word in enumerate(story) if [word] == claim[-1:]]
    contexts = {f"after:{' '.join(story[max(0, place - 2) : place])}" for place in places}
    return contexts | {f"missing:{len(set(claim) - set(story))}", f"mentions:{len(places)}"}


def vocabularies(texts: Sequence[str]) -> list[list[str]]:
    """For each baseline, the commonest features of these texts, sorted."""
    by_baseline = zip(*map(features, texts), strict=True)
    counts = (Counter(chain(*map(sorted, found))) for found in by_baseline)
    return [sorted(dict(count.most_common(_MAX_FEATURES))) for count in counts]


def presence(
    texts: Collection[str], vocabulary: Sequence[str]
) -> Float[np.ndarray, "text feature"]:
    """A table with 1 where a text has a feature of the vocabulary, and 0 elsewhere."""
    columns = {feature: column for column, feature in enumerate(vocabulary)}
    table = np.zeros((len(texts), len(columns)), np.float32)
    for row, text in zip(table, texts, strict=True):
        row[[columns[f] for f in frozenset().union(*features(text)) if f in columns]] = 1
    return table
