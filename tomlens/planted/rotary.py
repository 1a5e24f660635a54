"""Named features in a Llama, whose positions lie in attention and so do not move with a patch."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from tomlens.engine.model.building import START, build_llama, make_vocabulary, spell
from tomlens.engine.model.view import Model
from tomlens.planted.circuit import BALLAST, CONTEXT, DECISIVE, HEADS, ONE, Mix, Rule

HEAD_SIZE, NEURONS = 32, 64
WIDTH = HEADS * HEAD_SIZE
# Pair i of a head's units then turns by 10 ** -i for each token.
_THETA = 10.0 ** (HEAD_SIZE // 2)
# This pair turns by under a quarter circle over the context, so its sine tells earlier from later.
_CLOCK = 3
# Units that all but stand still, the stillest first. Large scores must come first in a rule.
_STILL = [pair + half for half in (0, HEAD_SIZE // 2) for pair in range(HEAD_SIZE // 2 - 1, 5, -1)]


def same(query: str, key: str, words: Sequence[str], flag: str) -> Rule:
    """Attend to the flagged token whose key is this token's query, or else to the first token."""
    rule = [({ONE: 2 * DECISIVE}, {flag: 1.0, "first token": 1.5})]
    return rule + [({f"{query} {word}": 2 * DECISIVE}, {f"{key} {word}": 1.0}) for word in words]


class RotaryCircuit:
    """As `Circuit`. In a rule's key, "time" stands for the token's position."""

    def __init__(self, words: Iterable[str], n_layers: int) -> None:
        self.vocabulary = make_vocabulary(words)
        self._features: dict[str, int] = defaultdict(lambda: len(self._features))
        self._tokens, self._logits = np.zeros((2, len(self.vocabulary), WIDTH))
        self._tokens += self._vector({ONE: 1, "ballast": BALLAST})
        self._heads = np.zeros((n_layers, 4, HEADS, HEAD_SIZE, WIDTH))
        self._neurons = np.zeros((n_layers, 2, NEURONS, WIDTH))
        self._used = [[0, 0] for _ in range(n_layers)]
        self.embed(START, {"first token": 1})

    def embed(self, word: str, features: Mix) -> None:
        self._tokens[self.vocabulary[spell(word)]] += self._vector(features)

    def predict(self, word: str, features: Mix) -> None:
        self._logits[self.vocabulary[spell(word)]] += self._vector(features)

    def head(self, layer: int, rule: Rule, moves: Sequence[tuple[Mix, Mix]]) -> None:
        """The layer's next free head."""
        q, k, v, o = self._heads[layer, :, self._used[layer][0]]
        self._used[layer][0] += 1
        for unit, (query, key) in zip(_STILL[: len(rule)], rule, strict=True):
            q[unit] = self._vector(query) * HEAD_SIZE**0.5
            k[unit] = self._vector({name: weight for name, weight in key.items() if name != "time"})
            if "time" in key:
                q[_CLOCK + HEAD_SIZE // 2], k[_CLOCK] = q[unit], self._vector({ONE: key["time"]})
        for unit, (source, target) in enumerate(moves):
            v[unit], o[unit] = self._vector(source), self._vector(target)

    def neuron(self, layer: int, source: Mix, target: Mix) -> None:
        self._neurons[layer, :, self._used[layer][1]] = self._vector(source), self._vector(target)
        self._used[layer][1] += 1

    def all_of(
        self, layer: int, flags: Iterable[str], target: Mix, unless: Iterable[str] = ()
    ) -> None:
        source = dict.fromkeys(flags, 1.0)
        self.neuron(layer, source | {ONE: 1 - len(source)} | dict.fromkeys(unless, -1.0), target)

    def build(self, name: str, device: str) -> Model:
        gain = np.full(WIDTH, BALLAST / WIDTH**0.5)
        weights = {"model.embed_tokens": self._tokens, "model.norm": gain, "lm_head": self._logits}
        for layer, (heads, (reads, writes)) in enumerate(
            zip(self._heads, self._neurons, strict=True)
        ):
            q, k, v, o = heads.reshape(4, WIDTH, WIDTH)
            parts = {"input_layernorm": gain, "post_attention_layernorm": gain}
            parts |= {f"self_attn.{n}_proj": m for n, m in zip("qkvo", (q, k, v, o.T), strict=True)}
            # A gate times a constant is a plain neuron.
            parts |= {
                "mlp.gate_proj": reads,
                "mlp.up_proj": np.tile(self._vector({ONE: 1}), (NEURONS, 1)),
            }
            parts["mlp.down_proj"] = writes.T
            weights |= {f"model.layers.{layer}.{part}": matrix for part, matrix in parts.items()}
        named = {f"{part}.weight": matrix for part, matrix in weights.items()}
        return build_llama(name, named, HEADS, CONTEXT, _THETA, self.vocabulary, device)

    def _vector(self, mix: Mix) -> np.ndarray:
        vector = np.zeros(WIDTH)
        for feature, weight in mix.items():
            vector[self._features[feature]] = weight
        return vector
