"""How each experiment's original and counterfactual story differ, and drawing such cases.

A lookback experiment (`catalogue.py`) copies activations from a counterfactual story into an
original one, and the two together are a *case*. In a story, or `Tale` (`stimuli.py`), two
characters each fill a container. A *row* is one such action: its character, its container and its
*state*, which is what the container is filled with. These three are the row's *entities*.
"""

import random
from collections.abc import Callable, Mapping, Sequence

from tomlens.engine.text.tokens import Encoder
from tomlens.errors import TomlensError, warn
from tomlens.stories.case import Case
from tomlens.studies.lookbacks.stimuli import WORDS, Row, Tale

# A design makes the original and the counterfactual story of a case. It is given four rows of
# distinct entities, and the indices of the row that is asked about (i) and of the other one (j).
Design = Callable[[Sequence[Row], int, int], tuple[Tale, Tale]]
_ROWS = 4


def renewed(asks: str) -> Design:
    """A design whose counterfactual has the two rows in the other order, with new states.

    `asks` gives the rows of the character and of the container that the original asks about: "ii",
    "ij" or "ji". The counterfactual always asks about row i.
    """

    def design(rows: Sequence[Row], i: int, j: int) -> tuple[Tale, Tale]:
        who, what = ({"i": i, "j": j}[index] for index in asks)
        new = [(*rows[1][:2], rows[2][2]), (*rows[0][:2], rows[3][2])]
        return Tale(rows[:2], rows[who][0], rows[what][1]), Tale(new, *rows[i][:2])

    return design


def reversed_rows(rows: Sequence[Row], i: int, j: int) -> tuple[Tale, Tale]:
    """The counterfactual tells the same two rows in the other order, and asks the same question."""
    return Tale(rows[:2], *rows[i][:2]), Tale(rows[1::-1], *rows[i][:2])


def newly_seen(rows: Sequence[Row], i: int, j: int) -> tuple[Tale, Tale]:
    """Both stories ask the first character about the second's container.

    Only in the counterfactual, which has other entities, does the first see what the second does.
    """
    original = Tale(rows[:2], rows[0][0], rows[1][1], [])
    return original, Tale(rows[2:], rows[2][0], rows[3][1], [(1, 2)])


def watched(rows: Sequence[Row], i: int, j: int) -> tuple[Tale, Tale]:
    """A story in which the first character sees the second, for `lookbacks.block`.

    It is returned twice, since knocking out attention needs no counterfactual.
    """
    return (Tale(rows[:2], rows[0][0], rows[1][1], [(1, 2)]),) * 2


def replaced(entity: int) -> Design:
    """A design for `lookbacks.trace`: the original's story, not its question, has a new entity.

    `entity` is its index in the first row: 0 for the character, 1 the container and 2 the state.
    """

    def design(rows: Sequence[Row], i: int, j: int) -> tuple[Tale, Tale]:
        c, o, s = (rows[2 if n == entity else 0][n] for n in range(3))
        return Tale([(c, o, s), rows[1]], *rows[0][:2]), Tale(rows[:2], *rows[0][:2])

    return design


def usable_words(encoder: Encoder) -> dict[str, list[str]]:
    """The words of each kind that are one token after a space, so that all stories line up."""
    usable = {kind: [w for w in words if encoder.is_one_token(w)] for kind, words in WORDS.items()}
    for kind, words in usable.items():
        if len(words) < _ROWS:
            raise TomlensError(
                f"Only {len(words)} of the {kind} words are one token for this tokenizer, and "
                f"{_ROWS} are needed. Write your own cases for tomlens.interchange."
            )
    if dropped := [w for kind, words in WORDS.items() for w in words if w not in usable[kind]]:
        warn(f"These words are left out, since they take several tokens: {', '.join(dropped)}.")
    return usable


def draw(
    design: Design, words: Mapping[str, Sequence[str]], n: int, seed: int, instruction: str
) -> list[Case]:
    """Draw n cases of a design from these words. They ask about the two rows in turn."""
    if not isinstance(instruction, str):
        raise TomlensError(f"instruction must be text, not {instruction!r}.")
    rng, cases = random.Random(seed), []
    for number in range(n):
        columns = [rng.sample(list(of_kind), _ROWS) for of_kind in words.values()]
        rows: list[Row] = list(zip(*columns, strict=True))
        i = number % 2
        original, counterfactual = design(rows, i, 1 - i)
        text, spans = original.tell(instruction)
        other, other_spans = counterfactual.tell(instruction)
        group = "-".join(sorted(word for row in rows[:2] for word in row))
        meta = {"row": next(n for n, row in enumerate(rows, 1) if row[1] == original.what)}
        inputs = original.inputs, counterfactual.inputs
        cases.append(Case(text, other, *inputs, spans, other_spans, group=group, meta=meta))
    return cases
