"""What a classifier with no model can read from a text: which words are in it."""

import re
from collections.abc import Sequence

import numpy as np
from jaxtyping import Float

# The last sentence, or the last line, is taken to be the claim.
BASELINES = ("words of the claim", "words of the claim × 'not'", "words of the whole text")
_BOUNDARY = re.compile(r"(?<=[.!?])\s+")
_NEGATION = re.compile(r"\b(?:not|never|nothing)\b|n['’]t\b", re.IGNORECASE)


def features(text: str) -> list[set[str]]:
    """For each baseline. The second has a copy of each word for stories that end in a negation."""
    story, _, claim = text.strip().rpartition("\n")
    if not story:
        *earlier, claim = _BOUNDARY.split(claim)
        story = " ".join(earlier)
    ending = "not" if _NEGATION.search(_BOUNDARY.split(story.strip())[-1]) else "plain"
    sources = {"claim": claim, ending: claim, "text": text}
    return [
        {f"{name}:{word}" for word in re.findall(r"\w\w+", source.lower())}
        for name, source in sources.items()
    ]


def vocabularies(texts: Sequence[str]) -> list[list[str]]:
    return [sorted(set().union(*found)) for found in zip(*map(features, texts), strict=True)]


def presence(texts: Sequence[str], vocabulary: Sequence[str]) -> Float[np.ndarray, "text feature"]:
    columns = {feature: column for column, feature in enumerate(vocabulary)}
    table = np.zeros((len(texts), len(columns)), np.float32)
    for row, text in zip(table, texts, strict=True):
        row[[columns[f] for f in set().union(*features(text)) if f in columns]] = 1
    return table
