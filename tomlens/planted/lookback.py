"""A transformer that answers CausalToM stories by lookbacks, in known layers.

Block 0 writes the ordering ID (OI) of each entity of the story, and on a positive visibility
statement who sees whom. Block 1 copies its sentence's two OIs to each state token as its address,
and to each entity of the question the OI of the same word in the story. In block 2 the last token
fetches the question's OIs, what lies at each address, and the visibility, and keeps the state OI
that fits as its pointer. In block 3 it attends to the state with that OI, and copies the word.
"""

import re
from dataclasses import dataclass
from itertools import product

import numpy as np

from tomlens.engine.model.view import Model
from tomlens.errors import check_choice
from tomlens.planted.circuit import ONE, Mix, earliest, latest
from tomlens.planted.rotary import RotaryCircuit, same
from tomlens.studies.lookbacks.stimuli import INSTRUCTION, UNKNOWN, WORDS, Tale

OIS = ("1", "2")
CHARACTERS, CONTAINERS, STATES = WORDS.values()
# The layers at which each experiment's writes must give its prediction.
_WINDOWS = {
    "order": {
        "answer_pointer": [2],
        "answer_payload": [3],
        "binding_address": [1, 2],
        "binding_source": [0, 1, 2, 3],
        "character_oi": [0],
        "container_oi": [0],
        "character_pointer": [1],
        "container_pointer": [1],
        "both_pointers": [1],
        "visibility_source": [0, 1],
        "visibility_payload": [2],
        "visibility_address": [1, 2],
    },
    "word": {"answer_payload": [2, 3]},
}


@dataclass(frozen=True)
class LookbackModel:
    """`windows` has the layers at which the construction predicts an IIA of 1; elsewhere, 0."""

    model: Model
    windows: dict[str, list[int]]

    def __repr__(self) -> str:
        return f"<{self.model.cfg.model_name}: {self.windows}>"


def lookback_model(binds_by: str = "order", *, device: str = "cpu") -> LookbackModel:
    """Build the model: a Llama of 4 blocks, with no download and no training.

    With binds_by="word" it gives the same answers by matching the words themselves, with no OIs.
    """
    check_choice("value of binds_by", binds_by, _WINDOWS)
    rows = [(c, o, s) for c, o, s in zip(*WORDS.values(), strict=False)]
    example, _ = Tale(rows[:2], *rows[0][:2], [(1, 2)]).tell(INSTRUCTION)
    circuit = RotaryCircuit(
        [*re.findall("[A-Za-z]+", example), *CHARACTERS, *CONTAINERS, *STATES, UNKNOWN], 4
    )
    for kind, words in WORDS.items():
        for word in words:
            circuit.embed(f" {word}", {kind: 1, f"is {word}": 1})
    circuit.embed(" always", {"adverb": 1, "positive": 1})
    if binds_by == "order":
        _number(circuit)
        _bind(circuit)
        _look_back(circuit)
    else:
        _match_words(circuit)

    rng = np.random.default_rng(0)
    for word in circuit.vocabulary:
        circuit.predict(word, {ONE: rng.normal(0, 0.5)})
    for word in (*STATES, UNKNOWN):
        circuit.predict(f" {word}", {f"say {word}": 12})
    name = "planted lookbacks" + " by word" * (binds_by == "word")
    return LookbackModel(
        circuit.build(name, device), {n: list(w) for n, w in _WINDOWS[binds_by].items()}
    )


def _moves(source: str, target: str, names: tuple[str, ...]) -> list[tuple[Mix, Mix]]:
    return [({f"{source} {name}": 1}, {f"{target} {name}": 1}) for name in names]


def _number(circuit: RotaryCircuit) -> None:
    flags = {
        "Story": ["part"],
        "Question": ["part", "question"],
        " never": ["adverb"],
        " doing": ["doing"],
    }
    for word, features in flags.items():
        circuit.embed(word, dict.fromkeys(features, 1))
    circuit.head(0, latest("part"), [({"question": 1}, {"asked": 1})])
    for kind, words in WORDS.items():
        circuit.head(0, earliest(kind), _moves("is", "first is", words))
        circuit.all_of(0, [kind], {f"{kind} OI 2": 1, "numbered": 1}, unless=["asked"])
        for word in words:
            first = {f"{kind} OI 1": 1, f"{kind} OI 2": -1}
            circuit.all_of(0, [f"is {word}", f"first is {word}"], first, unless=["asked"])

    circuit.head(0, latest("adverb"), [({"positive": 1}, {"sees": 1})])
    circuit.head(0, latest("character"), _moves("is", "observed is", CHARACTERS))
    circuit.all_of(0, ["doing", "sees"], {"1 sees 2": 1})
    for name in CHARACTERS:
        flagged = ["doing", "sees", f"observed is {name}", f"first is {name}"]
        circuit.all_of(0, flagged, {"2 sees 1": 1, "1 sees 2": -1})


def _bind(circuit: RotaryCircuit) -> None:
    for kind in ("character", "container"):
        circuit.head(1, latest(kind), _moves(f"{kind} OI", f"{kind} address", OIS))
        circuit.head(
            1,
            same("is", "is", WORDS[kind], "numbered"),
            _moves(f"{kind} OI", f"{kind} pointer", OIS),
        )
    for oi in OIS:
        circuit.all_of(1, ["state", f"container address {oi}"], {f"filed under {oi}": 1})


def _look_back(circuit: RotaryCircuit) -> None:
    for kind in ("character", "container"):
        circuit.head(2, latest(kind), _moves(f"{kind} pointer", f"{kind} wanted", OIS))
    for oi, other in (OIS, OIS[::-1]):
        found = _moves("character address", f"{oi} is filled by", OIS) + _moves(
            "state OI", f"{oi} holds", OIS
        )
        circuit.head(2, latest(f"filed under {oi}"), found)
        circuit.head(
            2,
            latest(f"{oi} sees {other}"),
            [({f"{oi} sees {other}": 1}, {f"{oi} watched {other}": 1})],
        )
    for who, what, filler, state in product(OIS, repeat=4):
        flags = [
            f"character wanted {who}",
            f"container wanted {what}",
            f"{what} is filled by {filler}",
            f"{what} holds {state}",
        ]
        circuit.all_of(
            2, flags + [f"{who} watched {filler}"] * (who != filler), {f"pointer {state}": 1}
        )

    nothing: tuple[Mix, Mix] = {"first token": 1}, {f"say {UNKNOWN}": 1}
    circuit.head(
        3, same("pointer", "state OI", OIS, "state"), [*_moves("is", "say", STATES), nothing]
    )


def _match_words(circuit: RotaryCircuit) -> None:
    for kind in ("character", "container"):
        circuit.head(1, latest(kind), _moves("is", "after", WORDS[kind]))
    fetched = _moves("is", "found", STATES) + _moves("after", "filled by", CHARACTERS)
    circuit.head(2, same("after", "after", CONTAINERS, "state"), fetched)
    circuit.head(
        2, same("after", "after", CHARACTERS, "positive"), [({"positive": 1}, {"watched": 1})]
    )
    circuit.all_of(2, ["watched"], {"knows": 1})
    for name in CHARACTERS:
        circuit.all_of(2, [f"after {name}", f"filled by {name}"], {"knows": 1}, unless=["watched"])
    circuit.neuron(3, {ONE: 1}, {f"say {UNKNOWN}": 1})
    for state in STATES:
        circuit.all_of(3, [f"found {state}", "knows"], {f"say {state}": 1, f"say {UNKNOWN}": -1})
