"""Write a transformer's weights in terms of named features of its residual stream."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
from jaxtyping import Float

from tomlens.engine.model.building import build_gpt2, make_vocabulary, spell
from tomlens.engine.model.view import Model

# A linear combination of features. ONE is a feature that is always 1.
Mix = Mapping[str, float]
# What attention scores: a sum of products of a query and a key.
Rule = Sequence[tuple[Mix, Mix]]
ONE = "one"
HEADS, HEAD_SIZE, NEURONS, CONTEXT = 8, 16, 64, 1024
WIDTH = HEADS * HEAD_SIZE
# Two features hold ± this, which dwarfs all others and so makes each layer norm all but linear.
BALLAST = 1000.0
# The lead in score at which attention goes to one token alone, to float32's precision.
DECISIVE = 32.0
# No two positions of the context agree in all of these.
_PERIODS = (4, 5, 7, 9)


def back(distance: int) -> Rule:
    """Attend to the token so many before this one."""
    strength, rule = DECISIVE / (1 - np.cos(2 * np.pi / max(_PERIODS))), []
    for period in _PERIODS:
        cos, sin = f"cos {period}", f"sin {period}"
        c, s = (strength * wave(2 * np.pi * distance / period) for wave in (np.cos, np.sin))
        rule += [({cos: c, sin: s}, {cos: 1.0}), ({sin: c, cos: -s}, {sin: 1.0})]
    return rule


def latest(flag: str, sign: float = 1.0) -> Rule:
    """Attend to the last token with a flag, or else to the text's first token."""
    return [({ONE: DECISIVE * CONTEXT}, {flag: 3.0, "first token": 1.5, "time": sign})]


def earliest(flag: str) -> Rule:
    return latest(flag, -1.0)


def steady(position: int) -> Mix:
    """What every position holds. A model with no more knows nothing of order."""
    return {ONE: 1.0, "ballast": BALLAST, "counterweight": -BALLAST}


class Circuit:
    def __init__(
        self,
        words: Iterable[str],
        n_layers: int,
        rng: np.random.Generator,
        clock: Callable[[int], Mix] | None = None,
        first: Iterable[str] = (),
    ) -> None:
        """`first` names the features that take the lowest dimensions."""
        self.vocabulary, self._rng = make_vocabulary(words), rng
        self._features: dict[str, int] = defaultdict(lambda: len(self._features))
        self._tokens, self._logits = np.zeros((2, len(self.vocabulary), WIDTH))
        self._qkv = np.zeros((n_layers, WIDTH, 3, HEADS, HEAD_SIZE))
        self._out = np.zeros((n_layers, HEADS, HEAD_SIZE, WIDTH))
        self._neurons: list[list[tuple[np.ndarray, np.ndarray]]] = [[] for _ in range(n_layers)]
        self._vector(dict.fromkeys(first, 0.0))
        self._positions = np.array([self._write((clock or _clock)(n)) for n in range(CONTEXT)])

    def index(self, feature: str) -> int:
        return self._features[feature]

    def embed(self, word: str, features: Mix) -> None:
        """`word` is one token: with its space, where it has one."""
        self._tokens[self.vocabulary[spell(word)]] += self._write(features)

    def predict(self, word: str, features: Mix) -> None:
        self._logits[self.vocabulary[spell(word)]] += self._read(features)

    def head(self, layer: int, head: int, rule: Rule, moves: Sequence[tuple[Mix, Mix]]) -> None:
        """Each move reads a mix at the attended token, and writes it to a mix at this one."""
        for unit, (query, key) in enumerate(rule):
            self._qkv[layer, :, 0, head, unit] = self._read(query) * HEAD_SIZE**0.5
            self._qkv[layer, :, 1, head, unit] = self._read(key)
        # As in a trained model, no move lies along an axis of the head.
        axes = np.linalg.qr(self._rng.standard_normal((HEAD_SIZE, HEAD_SIZE))).Q
        for axis, (source, target) in zip(axes[: len(moves)], moves, strict=True):
            self._qkv[layer, :, 2, head] += np.outer(self._read(source), axis)
            self._out[layer, head] += np.outer(axis, self._write(target))

    def clear_heads(self, layer: int, heads: list[int]) -> None:
        self._qkv[layer, :, :, heads], self._out[layer, heads] = 0, 0

    def neuron(self, layer: int, source: Mix, target: Mix) -> None:
        """Writes relu(source) to the target."""
        self._neurons[layer].append((self._read(source), self._write(target)))

    def build(self, name: str, device: str) -> Model:
        weights = {
            "transformer.wte.weight": self._tokens,
            "transformer.wpe.weight": self._positions,
            "lm_head.weight": self._logits,
            **_norm("transformer.ln_f"),
        }
        for layer, neurons in enumerate(self._neurons):
            reads, writes = np.zeros((2, NEURONS, WIDTH))
            reads[: len(neurons)], writes[: len(neurons)] = zip(*neurons, strict=True)
            matrices = {
                "attn.c_attn": self._qkv[layer].reshape(WIDTH, -1),
                "attn.c_proj": self._out[layer].reshape(WIDTH, WIDTH),
                "mlp.c_fc": np.ascontiguousarray(reads.T),
                "mlp.c_proj": writes,
            }
            block = f"transformer.h.{layer}"
            weights |= _norm(f"{block}.ln_1") | _norm(f"{block}.ln_2")
            for part, matrix in matrices.items():
                weights[f"{block}.{part}.weight"] = matrix
                weights[f"{block}.{part}.bias"] = np.zeros(matrix.shape[1])
        return build_gpt2(name, weights, HEADS, self.vocabulary, device)

    def _vector(self, mix: Mix) -> Float[np.ndarray, " d_model"]:
        vector = np.zeros(WIDTH)
        for feature, weight in mix.items():
            vector[self._features[feature]] = weight
        return vector

    def _read(self, mix: Mix) -> Float[np.ndarray, " d_model"]:
        """Against a feature that stays 0, which cancels the rounding of a layer norm's mean."""
        return self._vector({**mix, "zero": -sum(mix.values())})

    def _write(self, mix: Mix) -> Float[np.ndarray, " d_model"]:
        """With a mean of zero, which a layer norm then leaves as it is."""
        return self._vector({**mix, "balance": -sum(mix.values())})


def _clock(position: int) -> Mix:
    clock = {ONE: 1.0, "time": position / CONTEXT, "first token": float(position == 0)}
    for period in _PERIODS:
        angle = 2 * np.pi * position / period
        clock |= {f"cos {period}": np.cos(angle), f"sin {period}": np.sin(angle)}
    return {**clock, **steady(position)}


def _norm(name: str) -> dict[str, np.ndarray]:
    gain = np.full(WIDTH, BALLAST * (2 / WIDTH) ** 0.5)
    return {f"{name}.weight": gain, f"{name}.bias": np.zeros(WIDTH)}
