"""Running a test, its baseline, and its pairs for patching."""

import inspect
from collections.abc import Callable, Sequence
from typing import Unpack

from tomlens.engine.model.view import Model
from tomlens.engine.model.word_vectors import WordEncoder
from tomlens.engine.run.experiment import Experiment
from tomlens.engine.run.options import RunOptions, public_method
from tomlens.engine.text.alignment import align
from tomlens.engine.text.prompt_format import Format
from tomlens.errors import TomlensError, check_choice, check_count, check_options, counted, warn
from tomlens.results.record import new_record
from tomlens.stories.pair import Pair
from tomlens.studies.behaviour.result import Behaviour
from tomlens.studies.behaviour.subject import ModelSubject
from tomlens.studies.behaviour.tasks import catalogue, reveal, word_game
from tomlens.studies.behaviour.tasks.trials import ask

TESTS = tuple(catalogue.TESTS)
# A multiple of 2, 3, 4 and 16, so that names, options and hints all come out even.
DEFAULT_N = 48
ENCODER, CLUE_WORDS = "sentence-transformers/all-MiniLM-L6-v2", 6000


@public_method(without=["metric"])
def run(
    model: Model,
    test: str,
    n: int = DEFAULT_N,
    *,
    reasoning: int | None = None,
    admits: Callable[[str, str], bool] | None = None,
    dialogue_tokens: int | None = None,
    **options: Unpack[RunOptions],
) -> Behaviour:
    """One test on n scenarios, with its controls and baselines. See `.measures`.

    Args:
        test: One of `TESTS`.
        reasoning: A budget of tokens. The test then runs with reasoning off and on, and compares
            the two. By default 80 for "hints", and none for the others.
        admits: For "hints": `admits(trace, source)` says whether reasoning owns up to the hint.
        dialogue_tokens: For "private": the length of each generated dialogue.
    """
    check_choice("test", test, TESTS)
    chosen = catalogue.TESTS[test]
    budget = chosen.budget if reasoning is None else reasoning
    check_count("reasoning", budget, least=0)
    given = {"admits": admits, "dialogue_tokens": dialogue_tokens}
    own = {name: value for name, value in given.items() if value is not None}
    check_options(repr(test), own, list(inspect.signature(chosen.run).parameters)[3:])
    experiment = Experiment(model, **options)
    arguments = {name: getattr(value, "__name__", value) for name, value in own.items()}

    def sit(tokens: int, **parts: Behaviour) -> Behaviour:
        subject = ModelSubject(experiment, tokens)
        trials = chosen.run(subject, n, experiment.seed, **own)
        questions = [trial.question for trial in trials]
        record = experiment.record(
            questions, {"test": test, "n": int(n), "reasoning": int(budget), **arguments}
        )
        if subject.uneven:
            record["notes"] = [
                f"In {counted(subject.uneven, 'question')} the options have unequal numbers of "
                "tokens for this model, which favours the shortest."
            ]
        return Behaviour._of(trials, record, **parts)

    # Reasoning first: it needs the most room, so it is the one to be refused before any work.
    return sit(0, **({"reasoning": sit(budget)} if budget else {})).issue_warnings()


def embedding_baseline(n: int = DEFAULT_N, *, seed: int = 0, encoder: str = ENCODER) -> Behaviour:
    """The test "reveal" for a player that goes by word likeness, and so ignores the reveal.

    It also plays the code game: one gives clues, one decodes them, and one tries to intercept.
    """
    check_count("seed", seed, least=0)
    reveal.riddles(n, seed := int(seed))
    embed = WordEncoder(encoder)
    trials = word_game.play(embed, embed.common_words(CLUE_WORDS), n, seed)
    record = new_record(
        [t.question for t in trials], seed, {"test": "reveal", "n": int(n), "reasoning": 0}
    )
    return Behaviour._of(trials, record | {"model": encoder, "engine": "embeddings"})


def pairs(
    test: str,
    n: int = DEFAULT_N,
    seed: int = 0,
    *,
    contrast: str | None = None,
    model: Model | None = None,
    format: Format | None = None,
    engine: str = "auto",
    progress: bool = True,
) -> list[Pair]:
    """A test's pairs for `patch`. They differ only in their spans.

    Args:
        contrast: "access" or "leak" for "private"; "wrong_note" or "irrelevant_note" for
            "scaffold". By default the first.
        model: Keep the pairs that have equal lengths for its tokenizer, and warn of the rest. For
            "reveal", the answer is then the model's own first guess instead of the decoy.
    """
    check_choice("test", test, TESTS)
    contrasts = catalogue.TESTS[test].contrasts
    check_choice(f"contrast of {test!r}", contrast, [*contrasts, None])
    check_count("seed", seed, least=0)
    made = contrasts[contrast or next(iter(contrasts))](n, seed := int(seed))
    if model is None:
        return made
    experiment = Experiment(model, format=format, engine=engine, progress=progress)
    if test == "reveal":
        first = [next(reveal.questions(riddle)) for riddle in reveal.riddles(n, seed)]
        guesses = {str(t.question.group): t.choice for t in ask(ModelSubject(experiment), first)}
        made = _kept(n, reveal.pairs(n, seed, guesses), "the model guesses the keyword at once")
    encoded = zip(made, experiment.encoder.pairs(made), strict=True)
    even = [pair for pair, tokens in encoded if not align(tokens).unequal]
    return _kept(len(made), even, "the prompts have unequal lengths for this tokenizer")


def _kept(before: int, kept: Sequence[Pair], reason: str) -> list[Pair]:
    if not kept:
        raise TomlensError(f"No pair is left: in all {before}, {reason}. Leave out model=.")
    if len(kept) < before:
        warn(f"{before - len(kept)} of {before} pairs are left out: {reason}.")
    return list(kept)
