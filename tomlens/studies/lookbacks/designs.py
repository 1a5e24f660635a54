"""The original and the counterfactual story of each experiment."""

import random
from collections.abc import Callable, Mapping, Sequence

from tomlens.engine.text.tokens import Encoder
from tomlens.errors import TomlensError, check_count, warn
from tomlens.stories.case import Case
from tomlens.studies.lookbacks.stimuli import WORDS, Row, Tale

# From four rows of distinct entities, and the rows that are asked about (i) and not (j).
Design = Callable[[Sequence[Row], int, int], tuple[Tale, Tale]]
_ROWS = 4


def renewed(asks: str) -> Design:
    """The rows change places and get new states. `asks` is "ii", "ij" or "ji": who, then what."""

    def design(rows: Sequence[Row], i: int, j: int) -> tuple[Tale, Tale]:
        who, what = ({"i": i, "j": j}[index] for index in asks)
        new = [(*rows[1][:2], rows[2][2]), (*rows[0][:2], rows[3][2])]
        return Tale(rows[:2], rows[who][0], rows[what][1]), Tale(new, *rows[i][:2])

    return design


def reversed_rows(rows: Sequence[Row], i: int, j: int) -> tuple[Tale, Tale]:
    return Tale(rows[:2], *rows[i][:2]), Tale(rows[1::-1], *rows[i][:2])


def newly_seen(rows: Sequence[Row], i: int, j: int) -> tuple[Tale, Tale]:
    return Tale(rows[:2], rows[0][0], rows[1][1], []), Tale(
        rows[2:], rows[2][0], rows[3][1], [(1, 2)]
    )


def watched(rows: Sequence[Row], i: int, j: int) -> tuple[Tale, Tale]:
    """For a knockout, which has no use for a counterfactual."""
    return (Tale(rows[:2], rows[0][0], rows[1][1], [(1, 2)]),) * 2


def replaced(entity: int) -> Design:
    """For a trace: one entity of the first row is another, in the story but not the question."""

    def design(rows: Sequence[Row], i: int, j: int) -> tuple[Tale, Tale]:
        c, o, s = (rows[2 if n == entity else 0][n] for n in range(3))
        return Tale([(c, o, s), rows[1]], *rows[0][:2]), Tale(rows[:2], *rows[0][:2])

    return design


def usable_words(encoder: Encoder) -> dict[str, list[str]]:
    """Those that are one token after a space, so that all stories of a design line up."""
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
    check_count("n", n)
    if not isinstance(instruction, str):
        raise TomlensError(f"instruction must be text, not {instruction!r}.")
    rng, cases = random.Random(seed), []
    for number in range(n):
        rows: list[Row] = list(
            zip(*(rng.sample(list(of), _ROWS) for of in words.values()), strict=True)
        )
        i = number % 2
        original, counterfactual = design(rows, i, 1 - i)
        (text, spans), (other, other_spans) = (
            original.tell(instruction),
            counterfactual.tell(instruction),
        )
        group = "-".join(sorted(word for row in rows[:2] for word in row))
        asked = next(n for n, row in enumerate(rows, 1) if row[1] == original.what)
        cases.append(
            Case(
                text,
                other,
                original.inputs,
                counterfactual.inputs,
                spans,
                other_spans,
                group=group,
                meta={"row": asked},
            )
        )
    return cases
