"""A model in which theory of mind, and perhaps pragmatics, runs through two known units."""

import re
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from tomlens.engine.model.building import START
from tomlens.engine.model.view import Model
from tomlens.errors import check_choice
from tomlens.planted.circuit import DECISIVE, ONE, Circuit, Mix, steady
from tomlens.stories.generate.wordings import NAMES
from tomlens.stories.question import Question
from tomlens.studies.localizers.stimuli.suites import stimuli

# Words of the built-in target stimuli. Here each marks a false belief.
MENTAL = (
    *("thinks", "believes", "believed", "thought", "assumed", "guessed", "suspected", "feared"),
    *("expected", "expects", "hoped", "wanted", "wants", "wished"),
)
IRONIC = "snorts"
# None of these is in a stimulus, so no localizer picks the units that carry them.
STATES = {"tom": ("ajar", "bolted"), "pragmatics": ("superb", "dreadful")}
NOUNS = ("cat", "hen", "owl", "fox")
_TEXTURE = 80


@dataclass(frozen=True)
class LocalizerModel:
    """`units` are the true (layer, unit) of ToM. `sets` are the tasks, for `localizers.study`."""

    model: Model
    units: list[tuple[int, int]]
    sets: dict[str, Any]

    def __repr__(self) -> str:
        return f"<planted localizer model: units {self.units}>"


def localizer_model(shared: bool = True, *, device: str = "cpu") -> LocalizerModel:
    """Two blocks. A mental word, or a snort, sets a gate that turns the stated word over.

    With `shared`, both set the same two residual dimensions; without, irony has two of its own.
    Grammar goes straight from the embedding to the logits.
    """
    check_choice("shared", shared, (True, False))
    sets, rng = _sets(), np.random.default_rng(0)
    texts = [s.text + s.reply for s in stimuli()]
    texts += [f"{q.story} {q.stem} {' '.join(q.options)}" for found in sets.values() for q in found]
    words = {word for text in texts for word in re.findall(r"[A-Za-z]+", text)} | {*MENTAL, "..."}
    # These come first, so that the least selective units are among them.
    texture = [f"texture {n}" for n in range(_TEXTURE)]
    circuit = Circuit(words, 2, rng, steady, texture)
    for word in sorted(words):
        circuit.embed(f" {word}", dict(zip(texture, rng.normal(size=_TEXTURE), strict=True)))
    circuit.embed(START, {"start": 1.0})
    # An average over the text, so that many units differ a little between any two conditions.
    circuit.head(0, 0, [], [({texture[n]: 1.0}, {texture[-1 - n]: 1.0}) for n in range(16)])

    gates = {"tom": "mind", "pragmatics": "mind" if shared else "irony"}
    for strength, word in zip(np.linspace(1, 1.5, len(MENTAL)), MENTAL, strict=True):
        circuit.embed(f" {word}", {"tom cue": 1.0, "tom strength": strength})
    circuit.embed(f" {IRONIC}", {"pragmatics cue": 1.0, "pragmatics strength": 1.0})
    for number, (domain, gate) in enumerate(gates.items()):
        _plant(circuit, domain, gate, 1 + 2 * number)
    circuit.embed(" these", {"plural": 1.0})
    circuit.embed(" this", {"plural": -1.0})
    for noun in NOUNS:
        circuit.predict(f" {noun}s", {"plural": 4.0})
        circuit.predict(f" {noun}", {"plural": -4.0})
    circuit.neuron(0, {}, {})
    units = [(0, circuit.index(f"mind {sign}")) for sign in "+-"]
    return LocalizerModel(circuit.build("planted", device), units, sets)


def _plant(circuit: Circuit, domain: str, gate: str, head: int) -> None:
    def attend_to(flag: str) -> list[tuple[Mix, Mix]]:
        return [({ONE: DECISIVE}, {flag: 2.0, "start": 1.0})]

    both = {f"{gate} +": 1.0, f"{gate} -": -1.0}
    circuit.head(0, head, attend_to(f"{domain} cue"), [({f"{domain} strength": 1.0}, both)])
    moves: list[tuple[Mix, Mix]] = [({f"{domain} sign": 1.0}, {f"{domain} said": 1.0})]
    circuit.head(0, head + 1, attend_to(f"{domain} word"), moves)
    for sign, word in zip((1.0, -1.0), STATES[domain], strict=True):
        circuit.embed(f" {word}", {f"{domain} word": 1.0, f"{domain} sign": sign})
        circuit.predict(f" {word}", {f"{domain} said": 4 * sign, f"{domain} turn": 4 * sign})
        # On only where this word was said and the gate is open, and then it outweighs the word.
        on = {f"{domain} said": 2 * sign, f"{gate} +": 0.5, f"{gate} -": -0.5, ONE: -2.5}
        circuit.neuron(1, on, {f"{domain} turn": -4 * sign})


def _sets() -> dict[str, list[Question]]:
    sets: dict[str, list[Question]] = {"tom": [], "pragmatics": [], "language": []}
    for number, (name, side, is_turned) in enumerate(product(NAMES[:8], (0, 1), (False, True))):
        door, meal, noun = STATES["tom"][side], STATES["pragmatics"][side], NOUNS[number // 4 % 4]
        belief = f"{name} wrongly {MENTAL[number // 4]}" if is_turned else f"{name} sees"
        drafts = {
            "tom": (f"The gate is {door}.", f"{belief} the gate is", STATES["tom"]),
            "pragmatics": (
                f"The meal is {meal}, {name} {IRONIC if is_turned else 'says'}.",
                "The meal is",
                STATES["pragmatics"],
            ),
            "language": (
                f"{name} has a farm.",
                f"{name} {('feeds', 'keeps')[side]} {('this', 'these')[is_turned]}",
                (noun, f"{noun}s"),
            ),
        }
        for domain, (story, stem, options) in drafts.items():
            answer = options[is_turned if domain == "language" else side ^ is_turned]
            sets[domain].append(
                Question(story, "What comes next?", options, answer, number, stem=stem)
            )
    return sets
