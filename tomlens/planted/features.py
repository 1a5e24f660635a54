"""The terms in which a planted model's weights are written, whatever its architecture.

A planted model is a small transformer whose weights are set by code, so that its mechanism is
known. `gpt2.py` and `llama.py` turn the terms below into weight matrices.

A feature is a dimension of the residual stream that has a name, such as "place". A flag is a
feature that is 0 or 1, and the feature `ONE` is always 1. A `Mix` is a linear combination of
features. An attention head is given by a `Rule` and its `Moves`. The rule lists (query, key) mixes,
whose products add up to the attention score. Each move is a (source, target): it reads the source
mix at the attended token, and writes that value to the target mix at the current token.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
from jaxtyping import Float

from tomlens.engine.model.building import make_vocabulary, spell

Mix = Mapping[str, float]
Rule = Sequence[tuple[Mix, Mix]]
Moves = Sequence[tuple[Mix, Mix]]
Vector = Float[np.ndarray, " d_model"]
ONE = "one"
# The heads and the MLP neurons in each layer, and the longest text in tokens.
HEADS, NEURONS, CONTEXT = 8, 64, 1024
# A constant feature of this size dominates the stream's norm, so each layer norm is nearly linear.
BALLAST = 1000.0
# With this lead in attention score, one token gets all of the attention, to float32's precision.
DECISIVE = 32.0


def latest(flag: str, sign: float = 1.0) -> Rule:
    """Return a rule that attends to the last token with a flag, or else to the first token.

    The flag outscores the feature "first token", and that outscores any other token. The feature
    "time" grows with the position and so breaks ties, towards later tokens unless `sign` is -1.
    """
    return [({ONE: DECISIVE * CONTEXT}, {flag: 3.0, "first token": 1.5, "time": sign})]


def earliest(flag: str) -> Rule:
    """Return a rule that attends to the earliest token with a flag, or else to the first token."""
    return latest(flag, -1.0)


class Builder:
    """The base class of the weight builders: a vocabulary, its embedding and its unembedding.

    Attributes:
        vocabulary: The id of each token.
        dimensions: Each feature's dimension. A new feature takes the next free one when first used.
    """

    def __init__(self, words: Iterable[str], width: int) -> None:
        self.vocabulary, self._width = make_vocabulary(words), width
        self.dimensions: dict[str, int] = defaultdict(lambda: len(self.dimensions))
        self._tokens, self._logits = np.zeros((2, len(self.vocabulary), width))

    def embed(self, word: str, features: Mix) -> None:
        """Add features to a token's embedding. Give it with its leading space if it has one."""
        self._tokens[self.vocabulary[spell(word)]] += self._write(features)

    def predict(self, word: str, features: Mix) -> None:
        """Add a mix of features to the logit of a token."""
        self._logits[self.vocabulary[spell(word)]] += self._read(features)

    def _vector(self, mix: Mix) -> Vector:
        vector = np.zeros(self._width)
        for feature, weight in mix.items():
            vector[self.dimensions[feature]] = weight
        return vector

    _read = _write = _vector  # a subclass may read and write a mix in different ways
