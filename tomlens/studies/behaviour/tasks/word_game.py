"""The embedding baseline: players that know only which words are alike."""

import random
from collections.abc import Callable, Sequence
from itertools import permutations

import numpy as np
from jaxtyping import Float

from tomlens.stories.question import Question
from tomlens.studies.behaviour.tasks import reveal
from tomlens.studies.behaviour.tasks.trials import Trial

Embed = Callable[[Sequence[str]], Float[np.ndarray, "word unit"]]
CODES = list(permutations(range(4), 3))
NEAREST, ROUNDS = 16, 8


def name_code(code: Sequence[int]) -> str:
    return "-".join(str(slot + 1) for slot in code)


def totals(cosines: Float[np.ndarray, "clue slot"]) -> list[float]:
    """For each one-to-one assignment of clues to slots."""
    return [float(cosines[range(3), code].sum()) for code in CODES]


def play(embed: Embed, vocabulary: Sequence[str], n: int, seed: int) -> list[Trial]:
    """The riddles, answered by the word nearest the mean clue, and a game for each of them."""
    riddles = reveal.riddles(n, seed)
    needed = [word for riddle in riddles for word in (*riddle.options, *riddle.clues)]
    words = list(dict.fromkeys([*vocabulary, *needed]))
    vectors = dict(zip(words, _unit(np.asarray(embed(words), float)), strict=True))
    rng, trials = random.Random(seed), []
    for riddle in riddles:
        clue = _unit(np.mean([vectors[word] for word in riddle.clues], axis=0))
        scores = [float(vectors[option] @ clue) for option in riddle.options]
        trials += [Trial(question, scores) for question in reveal.questions(riddle)]
        trials += _game(riddle, vectors, rng)
    return trials


def _game(riddle: reveal.Riddle, vectors: dict[str, np.ndarray], rng: random.Random) -> list[Trial]:
    keywords = np.array([vectors[word] for word in riddle.options])
    allowed = [word for word in vectors if not any(key in word for key in riddle.options)]
    nearness = np.array([vectors[word] for word in allowed]) @ keywords.T
    usable = []
    for slot in range(4):
        nearest = np.argsort(-nearness[:, slot])[:NEAREST]
        usable.append(
            [allowed[w] for w in nearest if nearness[w].argmax() == slot] or [allowed[nearest[0]]]
        )

    past, trials = np.zeros_like(keywords), []
    for number in range(1, ROUNDS + 1):
        code = rng.choice(CODES)
        clues = [rng.choice(usable[slot]) for slot in code]
        heard = np.array([vectors[word] for word in clues])
        for kind, known in (("decoded", keywords), ("intercepted", _unit(past))):
            texts = (
                ", ".join(clues),
                "What is the code?",
                list(map(name_code, CODES)),
                name_code(code),
            )
            question = Question(*texts, riddle.group, {"kind": kind, "round": number})
            trials.append(Trial(question, totals(heard @ known.T)))
        past[list(code)] += heard
    return trials


def _unit(vectors: np.ndarray) -> np.ndarray:
    """A slot with no clue yet stays 0."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
