"""A planted GPT-2 in which theory of mind, and optionally pragmatics, needs two known units.

"Planted" means that code sets its weights, in named features (see `features.py`). It is a ground
truth for `tomlens.localizers`. A *localizer* selects the units that respond differently to target
texts, such as stories about beliefs, than to control texts. The study then ablates those units.

The model answers by repeating a word of the story, such as "ajar". A mental verb, or the ironic
"snorts", sets a gate that flips the answer to the opposite word. The units are the gate's two
dimensions of the residual stream. Grammar goes straight from the embedding to the logits, and needs
neither.
"""

import re
from dataclasses import dataclass
from itertools import product
from typing import Any

import numpy as np

from tomlens.engine.model.building import START
from tomlens.engine.model.view import Model
from tomlens.errors import check_choice
from tomlens.planted.features import DECISIVE, ONE, Moves, Rule
from tomlens.planted.gpt2 import Gpt2Builder, constant_features
from tomlens.stories.generate.wordings import NAMES
from tomlens.stories.question import Question
from tomlens.studies.localizers.stimuli.suites import stimuli

# Mental verbs from the localizers' target stimuli. To this model, each marks a false belief.
MENTAL = (
    *("thinks", "believes", "believed", "thought", "assumed", "guessed", "suspected", "feared"),
    *("expected", "expects", "hoped", "wanted", "wants", "wished"),
)
IRONIC = "snorts"
# The two opposite answers of each task. None of them is in the localizers' texts, so no localizer
# picks the units that carry them.
STATES = {"tom": ("ajar", "bolted"), "pragmatics": ("superb", "dreadful")}
NOUNS = ("cat", "hen", "owl", "fox")
_N_TEXTURES = 80


@dataclass(frozen=True)
class LocalizerModel:
    """The planted localizer model, and the units that a localizer should find in it.

    Attributes:
        model: The model.
        units: The (layer, unit) of the units that carry theory of mind.
        sets: The questions of each task that the model solves, for `localizers.study`.
    """

    model: Model
    units: list[tuple[int, int]]
    sets: dict[str, Any]

    def __repr__(self) -> str:
        return f"<planted localizer model: units {self.units}>"


def localizer_model(shared: bool = True, *, device: str = "cpu") -> LocalizerModel:
    """Build a model of 2 layers whose theory of mind runs through two known units.

    Args:
        shared: Whether irony uses the same two units. If not, it has two of its own.
        device: The device to put the model on.

    Returns:
        An object with the `model`, its true `units`, and the `sets` of questions that it solves.

    Examples:
        >>> planted = tomlens.planted.localizer_model()
        >>> len(planted.units), list(planted.sets)
        (2, ['tom', 'pragmatics', 'language'])
    """
    check_choice("shared", shared, (True, False))
    sets, rng = _task_sets(), np.random.default_rng(0)
    texts = [s.text + s.reply for s in stimuli()]
    texts += [f"{q.story} {q.stem} {' '.join(q.options)}" for found in sets.values() for q in found]
    words = {word for text in texts for word in re.findall(r"[A-Za-z]+", text)} | {*MENTAL, "..."}
    # Random features. They take the first dimensions, so the least selective units are among them.
    texture = [f"texture {n}" for n in range(_N_TEXTURES)]
    builder = Gpt2Builder(words, 2, rng, constant_features, texture)
    for word in sorted(words):
        builder.embed(f" {word}", dict(zip(texture, rng.normal(size=len(texture)), strict=True)))
    builder.embed(START, {"start": 1.0})
    # This head averages over the text, so many units differ a little between any two conditions.
    builder.head(0, 0, [], [({texture[n]: 1.0}, {texture[-1 - n]: 1.0}) for n in range(16)])

    gates = {"tom": "mind", "pragmatics": "mind" if shared else "irony"}
    for strength, word in zip(np.linspace(1, 1.5, len(MENTAL)), MENTAL, strict=True):
        builder.embed(f" {word}", {"tom cue": 1.0, "tom strength": strength})
    builder.embed(f" {IRONIC}", {"pragmatics cue": 1.0, "pragmatics strength": 1.0})
    for number, (domain, gate) in enumerate(gates.items()):
        _plant_gate(builder, domain, gate, 1 + 2 * number)
    builder.embed(" these", {"plural": 1.0})
    builder.embed(" this", {"plural": -1.0})
    for noun in NOUNS:
        builder.predict(f" {noun}s", {"plural": 4.0})
        builder.predict(f" {noun}", {"plural": -4.0})
    # The builder needs at least one neuron in each layer. This one does nothing.
    builder.neuron(0, {}, {})
    units = [(0, builder.dimensions[f"mind {sign}"]) for sign in "+-"]
    return LocalizerModel(builder.build("planted", device), units, sets)


def _plant_gate(builder: Gpt2Builder, domain: str, gate: str, head: int) -> None:
    """Add one domain's mechanism: `head` sets the gate, and the next head fetches the word.

    `domain` is "tom" or "pragmatics". Its *cue* is a word that sets the gate, and its *word* is one
    of its two answers in `STATES`.
    """

    def attend_to(flag: str) -> Rule:
        return [({ONE: DECISIVE}, {flag: 2.0, "start": 1.0})]

    both = {f"{gate} +": 1.0, f"{gate} -": -1.0}
    builder.head(0, head, attend_to(f"{domain} cue"), [({f"{domain} strength": 1.0}, both)])
    moves: Moves = [({f"{domain} sign": 1.0}, {f"{domain} said": 1.0})]
    builder.head(0, head + 1, attend_to(f"{domain} word"), moves)
    for sign, word in zip((1.0, -1.0), STATES[domain], strict=True):
        builder.embed(f" {word}", {f"{domain} word": 1.0, f"{domain} sign": sign})
        builder.predict(f" {word}", {f"{domain} said": 4 * sign, f"{domain} turn": 4 * sign})
        # This neuron fires if the word was said and the gate is set, and then reverses the answer.
        on = {f"{domain} said": 2 * sign, f"{gate} +": 0.5, f"{gate} -": -0.5, ONE: -2.5}
        builder.neuron(1, on, {f"{domain} turn": -4 * sign})


def _task_sets() -> dict[str, list[Question]]:
    """Return the questions of the three tasks: theory of mind, pragmatics and grammar."""
    sets: dict[str, list[Question]] = {"tom": [], "pragmatics": [], "language": []}
    for number, (name, side, is_flipped) in enumerate(product(NAMES[:8], (0, 1), (False, True))):
        door, meal, noun = STATES["tom"][side], STATES["pragmatics"][side], NOUNS[number // 4 % 4]
        belief = f"{name} wrongly {MENTAL[number // 4]}" if is_flipped else f"{name} sees"
        remark = f"The meal is {meal}, {name} {IRONIC if is_flipped else 'says'}."
        chore = f"{name} {('feeds', 'keeps')[side]} {'these' if is_flipped else 'this'}"
        drafts = {
            "tom": (f"The gate is {door}.", f"{belief} the gate is", STATES["tom"]),
            "pragmatics": (remark, "The meal is", STATES["pragmatics"]),
            "language": (f"{name} has a farm.", chore, (noun, f"{noun}s")),
        }
        for domain, (story, stem, options) in drafts.items():
            answer = options[is_flipped if domain == "language" else side ^ is_flipped]
            question = Question(story, "What comes next?", options, answer, number, stem=stem)
            sets[domain].append(question)
    return sets
