"""Writing the weights of a Llama by code, for a planted model, whose mechanism is then known.

A *feature* is a named dimension of the residual stream, a *flag* is one that is 0 or 1, and a `Mix`
is a linear combination of features. A head is given by a `Rule`, the (query, key) mixes of its
attention score, and by its `Moves`, the (source, target) mixes that it copies. `features.py` has
these terms in full, and `lookback.py` builds its model with this module.

A Llama encodes position by rotating queries and keys. So, unlike in GPT-2, patching the residual
stream from one token to another does not carry the position along.
"""

from collections.abc import Iterable, Sequence

import numpy as np

from tomlens.engine.model.building import START, build_llama
from tomlens.engine.model.view import Model
from tomlens.planted import features
from tomlens.planted.features import CONTEXT, DECISIVE, HEADS, NEURONS, ONE, Mix, Moves, Rule

HEAD_SIZE = 32
WIDTH = HEADS * HEAD_SIZE
# With this rotary base, pair i of a head's units turns by 10 ** -i radians for each token.
_THETA = 10.0 ** (HEAD_SIZE // 2)
# This pair turns by under a quarter circle over the context, so its sine tells earlier from later.
_CLOCK = 3
# The units that hardly turn, slowest first, which can match features wherever they are. A rule's
# terms take them in this order, so it must list its largest scores first.
_STILL = [pair + half for half in (0, HEAD_SIZE // 2) for pair in range(HEAD_SIZE // 2 - 1, 5, -1)]


def same(query: str, key: str, words: Sequence[str], flag: str) -> Rule:
    """Return a rule that attends to the flagged token that matches this one, or else the first.

    They match if, for one of `words`, this token has the feature "{query} {word}" and that one has
    "{key} {word}".
    """
    rule = [({ONE: 2 * DECISIVE}, {flag: 1.0, "first token": 1.5})]
    return rule + [({f"{query} {word}": 2 * DECISIVE}, {f"{key} {word}": 1.0}) for word in words]


class LlamaBuilder(features.Builder):
    """Collects embeddings, heads and neurons, and builds a Llama with those weights.

    In the key of a rule, "time" stands for the token's position.
    """

    def __init__(self, words: Iterable[str], n_layers: int) -> None:
        super().__init__(words, WIDTH)
        # The ballast is a large constant, which makes each RMS norm nearly linear.
        self._tokens += self._vector({ONE: 1, "ballast": features.BALLAST})
        self._heads = np.zeros((n_layers, 4, HEADS, HEAD_SIZE, WIDTH))
        self._neurons = np.zeros((n_layers, 2, NEURONS, WIDTH))
        self._n_heads, self._n_neurons = [0] * n_layers, [0] * n_layers
        self.embed(START, {"first token": 1})

    def head(self, layer: int, rule: Rule, moves: Moves) -> None:
        """Make the layer's next free head attend by `rule`, and copy features by `moves`."""
        q, k, v, o = self._heads[layer, :, self._n_heads[layer]]
        self._n_heads[layer] += 1
        for unit, (query, key) in zip(_STILL[: len(rule)], rule, strict=True):
            q[unit] = self._vector(query) * HEAD_SIZE**0.5
            k[unit] = self._vector({name: weight for name, weight in key.items() if name != "time"})
            if "time" in key:
                q[_CLOCK + HEAD_SIZE // 2], k[_CLOCK] = q[unit], self._vector({ONE: key["time"]})
        for unit, (source, target) in enumerate(moves):
            v[unit], o[unit] = self._vector(source), self._vector(target)

    def neuron(self, layer: int, source: Mix, target: Mix) -> None:
        """Add an MLP neuron that writes relu(source) to the target."""
        self._neurons[layer, :, self._n_neurons[layer]] = self._read(source), self._write(target)
        self._n_neurons[layer] += 1

    def all_of(
        self, layer: int, flags: Iterable[str], target: Mix, unless: Iterable[str] = ()
    ) -> None:
        """Add a neuron that writes the target where all `flags` are set and none of `unless` is."""
        source = dict.fromkeys(flags, 1.0)
        self.neuron(layer, source | {ONE: 1 - len(source)} | dict.fromkeys(unless, -1.0), target)

    def build(self, name: str, device: str) -> Model:
        """Return a model with these weights."""
        gain = np.full(WIDTH, features.BALLAST / WIDTH**0.5)
        weights = {"model.embed_tokens": self._tokens, "model.norm": gain, "lm_head": self._logits}
        for layer, (reads, writes) in enumerate(self._neurons):
            q, k, v, o = self._heads[layer].reshape(4, WIDTH, WIDTH)
            parts = {"input_layernorm": gain, "post_attention_layernorm": gain}
            parts |= {f"self_attn.{n}_proj": m for n, m in zip("qkvo", (q, k, v, o.T), strict=True)}
            # With a constant up-projection, a gated neuron acts as a plain one.
            ones = np.tile(self._vector({ONE: 1}), (NEURONS, 1))
            parts |= {"mlp.gate_proj": reads, "mlp.up_proj": ones, "mlp.down_proj": writes.T}
            weights |= {f"model.layers.{layer}.{part}": matrix for part, matrix in parts.items()}
        named = {f"{part}.weight": matrix for part, matrix in weights.items()}
        return build_llama(name, named, HEADS, CONTEXT, _THETA, self.vocabulary, device)
