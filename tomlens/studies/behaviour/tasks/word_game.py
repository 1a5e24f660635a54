"""The embedding baseline of the test "reveal": players that go by word similarity alone.

In that test (`reveal.py`), a player guesses a hidden word from three clues and is then shown it.
`behaviour.embedding_baseline` calls `play`, whose player reads only the clues, and so shows what
ignoring the reveal scores. It also plays the code game of Decrypto, on which the test is based.
There four keywords stand in numbered *places*, and a code of three places is passed on by giving a
clue to each.
"""

import random
from collections.abc import Callable, Sequence
from itertools import permutations

import numpy as np
from jaxtyping import Float

from tomlens.stories.question import Question
from tomlens.studies.behaviour.tasks import reveal
from tomlens.studies.behaviour.tasks.trials import Trial

Embed = Callable[[Sequence[str]], Float[np.ndarray, "word unit"]]
# A code picks three of the four keywords, in order.
CODES = list(permutations(range(4), 3))
# A keyword's clues are drawn from its `NEAREST` most similar words. A game has `ROUNDS` rounds.
NEAREST, ROUNDS = 16, 8


def name_code(code: Sequence[int]) -> str:
    """A code as players write it, such as "2-1-4"."""
    return "-".join(str(place + 1) for place in code)


def totals(cosines: Float[np.ndarray, "clue place"]) -> list[float]:
    """For each code, the summed similarity of the three clues to the keywords that it picks."""
    return [float(cosines[range(3), code].sum()) for code in CODES]


def play(embed: Embed, vocabulary: Sequence[str], n: int, seed: int) -> list[Trial]:
    """Answer each riddle with the option nearest its mean clue, and play a code game on it."""
    riddles = reveal.riddles(n, seed)
    needed = [word for riddle in riddles for word in (*riddle.options, *riddle.clues)]
    words = list(dict.fromkeys([*vocabulary, *needed]))
    vectors = dict(zip(words, _normalised(np.asarray(embed(words), float)), strict=True))
    rng, trials = random.Random(seed), []
    for riddle in riddles:
        clue = _normalised(np.mean([vectors[word] for word in riddle.clues], axis=0))
        scores = [float(vectors[option] @ clue) for option in riddle.options]
        trials += [Trial(question, scores) for question in reveal.questions(riddle)]
        trials += _code_game(riddle, vectors, rng)
    return trials


def _code_game(
    riddle: reveal.Riddle, vectors: dict[str, np.ndarray], rng: random.Random
) -> list[Trial]:
    """Play Decrypto with a riddle's four options as the keywords.

    In each round a code is given as three clues. The decoder compares them with the keywords. The
    interceptor does not know those, and compares them with each place's past clues.
    """
    keywords = np.array([vectors[word] for word in riddle.options])
    allowed = [word for word in vectors if not any(key in word for key in riddle.options)]
    nearness = np.array([vectors[word] for word in allowed]) @ keywords.T
    usable = []
    for place in range(4):
        nearest = np.argsort(-nearness[:, place])[:NEAREST]
        usable.append(
            [allowed[w] for w in nearest if nearness[w].argmax() == place] or [allowed[nearest[0]]]
        )

    past, options, trials = np.zeros_like(keywords), list(map(name_code, CODES)), []
    for number in range(1, ROUNDS + 1):
        code = rng.choice(CODES)
        clues = [rng.choice(usable[place]) for place in code]
        heard = np.array([vectors[word] for word in clues])
        for kind, known in (("decoded", keywords), ("intercepted", _normalised(past))):
            texts = ", ".join(clues), "What is the code?", options, name_code(code)
            question = Question(*texts, riddle.group, {"kind": kind, "round": number})
            trials.append(Trial(question, totals(heard @ known.T)))
        past[list(code)] += heard
    return trials


def _normalised(vectors: np.ndarray) -> np.ndarray:
    """Scale vectors to length 1. A zero vector, as of a place with no clue yet, stays 0."""
    return vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-12)
