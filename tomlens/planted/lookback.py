"""A planted Llama that answers CausalToM stories by lookbacks, in known layers.

"Planted" means that code sets its weights, in named features (see `features.py`). It is a ground
truth for `tomlens.lookbacks`, which runs the experiments of Prakash et al. (2025). In their
CausalToM stories, two characters each fill a container with a *state*, such as milk. A *visibility
statement* may say that one sees what the other does. The question asks what a character believes a
container holds. In a *lookback*, an *address* is stored beside a fact, its *payload*. A later token
holds a *pointer* of the same value, attends to the address, and so fetches the payload.

Block 0 writes the ordering ID (OI) of each entity of the story, which says whether it is the first
or the second of its kind. On a positive visibility statement it also writes who sees whom. Block 1
copies a sentence's character and container OIs to its state token, as that token's address, and
gives each entity of the question the OI of the same word in the story. In block 2 the last token
fetches the question's OIs, what lies at each address, and the visibility, and keeps the state OI
that fits as its pointer. In block 3 it attends to the state with that OI, and copies the word.
"""

import re
from copy import deepcopy
from dataclasses import dataclass
from itertools import product

import numpy as np

from tomlens.engine.model.view import Model
from tomlens.errors import check_choice
from tomlens.planted.features import ONE, Mix, earliest, latest
from tomlens.planted.llama import LlamaBuilder, same
from tomlens.studies.lookbacks.stimuli import INSTRUCTION, UNKNOWN, WORDS, Tale

OIS = ("1", "2")
CHARACTERS, CONTAINERS, STATES = WORDS.values()
# For each value of `binds_by` and each experiment, the layers at which the experiment must succeed.
# An experiment is an interchange: it copies activations from another prompt's run, and succeeds if
# the answer changes as the hypothesis predicts.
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
    """The planted lookback model, and the layers at which each experiment should succeed.

    Attributes:
        model: The model.
        windows: For each experiment, the layers at which the interchange intervention accuracy is 1
            by construction. At the others it is 0.
    """

    model: Model
    windows: dict[str, list[int]]

    def __repr__(self) -> str:
        return f"<{self.model.cfg.model_name}: {self.windows}>"


def lookback_model(binds_by: str = "order", *, device: str = "cpu") -> LookbackModel:
    """Build a Llama of 4 blocks that tracks beliefs by lookbacks, with no download or training.

    Args:
        binds_by: "order" binds characters, containers and states by their ordering IDs. "word"
            gives the same answers by matching the words themselves, and is the negative control.
        device: The device to put the model on.

    Returns:
        An object with the `model`, and the `windows` of layers at which each experiment succeeds.

    Examples:
        >>> tomlens.planted.lookback_model().windows["answer_pointer"]
        [2]
    """
    check_choice("value of binds_by", binds_by, _WINDOWS)
    rows = [(c, o, s) for c, o, s in zip(*WORDS.values(), strict=False)]
    example, _ = Tale(rows[:2], *rows[0][:2], [(1, 2)]).tell(INSTRUCTION)
    vocabulary = [*re.findall("[A-Za-z]+", example), *CHARACTERS, *CONTAINERS, *STATES, UNKNOWN]
    builder = LlamaBuilder(vocabulary, 4)
    for kind, words in WORDS.items():
        for word in words:
            builder.embed(f" {word}", {kind: 1, f"is {word}": 1})
    builder.embed(" always", {"adverb": 1, "positive": 1})
    if binds_by == "order":
        _assign_ordering_ids(builder)
        _write_addresses(builder)
        _look_back(builder)
    else:
        _match_words(builder)

    rng = np.random.default_rng(0)
    for word in builder.vocabulary:
        builder.predict(word, {ONE: rng.normal(0, 0.5)})
    for word in (*STATES, UNKNOWN):
        builder.predict(f" {word}", {f"say {word}": 12})
    name = "planted lookbacks by word" if binds_by == "word" else "planted lookbacks"
    return LookbackModel(builder.build(name, device), deepcopy(_WINDOWS[binds_by]))


def _moves(source: str, target: str, names: tuple[str, ...]) -> list[tuple[Mix, Mix]]:
    """Return moves that copy the feature "{source} {name}" to "{target} {name}" for each name."""
    return [({f"{source} {name}": 1}, {f"{target} {name}": 1}) for name in names]


def _assign_ordering_ids(builder: LlamaBuilder) -> None:
    """Build block 0, which numbers the story's entities and notes who sees whom."""
    flags = {
        "Story": ["part"],
        "Question": ["part", "question"],
        " never": ["adverb"],
        " doing": ["doing"],
    }
    for word, features in flags.items():
        builder.embed(word, dict.fromkeys(features, 1))
    builder.head(0, latest("part"), [({"question": 1}, {"asked": 1})])
    for kind, words in WORDS.items():
        builder.head(0, earliest(kind), _moves("is", "first is", words))
        # Every entity of the story gets OI 2. Those that equal the first of their kind trade it for
        # OI 1. "asked" marks the tokens of the question, which get no OI here.
        builder.all_of(0, [kind], {f"{kind} OI 2": 1, "numbered": 1}, unless=["asked"])
        for word in words:
            first = {f"{kind} OI 1": 1, f"{kind} OI 2": -1}
            builder.all_of(0, [f"is {word}", f"first is {word}"], first, unless=["asked"])

    builder.head(0, latest("adverb"), [({"positive": 1}, {"sees": 1})])
    builder.head(0, latest("character"), _moves("is", "observed is", CHARACTERS))
    builder.all_of(0, ["doing", "sees"], {"1 sees 2": 1})
    for name in CHARACTERS:
        flagged = ["doing", "sees", f"observed is {name}", f"first is {name}"]
        builder.all_of(0, flagged, {"2 sees 1": 1, "1 sees 2": -1})


def _write_addresses(builder: LlamaBuilder) -> None:
    """Build block 1, which gives states their addresses and the question its pointers."""
    for kind in ("character", "container"):
        builder.head(1, latest(kind), _moves(f"{kind} OI", f"{kind} address", OIS))
        same_word = same("is", "is", WORDS[kind], "numbered")
        builder.head(1, same_word, _moves(f"{kind} OI", f"{kind} pointer", OIS))
    for oi in OIS:
        builder.all_of(1, ["state", f"container address {oi}"], {f"filed under {oi}": 1})


def _look_back(builder: LlamaBuilder) -> None:
    """Build blocks 2 and 3, which find the ordering ID of the answer and then copy its word."""
    for kind in ("character", "container"):
        builder.head(2, latest(kind), _moves(f"{kind} pointer", f"{kind} wanted", OIS))
    for oi, other in (OIS, OIS[::-1]):
        found = _moves("character address", f"{oi} is filled by", OIS)
        found += _moves("state OI", f"{oi} holds", OIS)
        builder.head(2, latest(f"filed under {oi}"), found)
        sees = f"{oi} sees {other}"
        builder.head(2, latest(sees), [({sees: 1}, {f"{oi} watched {other}": 1})])
    for who, what, filler, state in product(OIS, repeat=4):
        asked = [f"character wanted {who}", f"container wanted {what}"]
        told = [f"{what} is filled by {filler}", f"{what} holds {state}"]
        seen = [] if who == filler else [f"{who} watched {filler}"]
        builder.all_of(2, asked + told + seen, {f"pointer {state}": 1})

    nothing: tuple[Mix, Mix] = {"first token": 1}, {f"say {UNKNOWN}": 1}
    pointed_at = same("pointer", "state OI", OIS, "state")
    builder.head(3, pointed_at, [*_moves("is", "say", STATES), nothing])


def _match_words(builder: LlamaBuilder) -> None:
    """Build the blocks of the control model, which matches words and uses no ordering IDs."""
    for kind in ("character", "container"):
        builder.head(1, latest(kind), _moves("is", "after", WORDS[kind]))
    fetched = _moves("is", "found", STATES) + _moves("after", "filled by", CHARACTERS)
    builder.head(2, same("after", "after", CONTAINERS, "state"), fetched)
    visibility = same("after", "after", CHARACTERS, "positive")
    builder.head(2, visibility, [({"positive": 1}, {"watched": 1})])
    builder.all_of(2, ["watched"], {"knows": 1})
    for name in CHARACTERS:
        builder.all_of(2, [f"after {name}", f"filled by {name}"], {"knows": 1}, unless=["watched"])
    builder.neuron(3, {ONE: 1}, {f"say {UNKNOWN}": 1})
    for state in STATES:
        builder.all_of(3, [f"found {state}", "knows"], {f"say {state}": 1, f"say {UNKNOWN}": -1})
