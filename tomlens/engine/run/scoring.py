"""Scoring passes of the model through the scoring loop: for pairs, for options, or any jobs."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from tomlens.engine.fast.runner import FastRunner
from tomlens.engine.model.quantized import check_gradients
from tomlens.engine.run.experiment import Experiment
from tomlens.engine.run.loop import Done, Finished, Piece
from tomlens.engine.runners.jobs import Item, Job, Pass, Progress, Scores
from tomlens.engine.runners.metrics import (
    Metric,
    Readout,
    answer_mass,
    margin,
    option_logprob,
    option_score,
)
from tomlens.engine.runners.reference import ReferenceRunner
from tomlens.engine.text.tokens import TokenPair, check_answers_differ
from tomlens.stories.items import group_labels
from tomlens.stories.pair import Pair

# The columns of a pair's scores: the chosen metric, the logit difference that decides right and
# wrong, and if asked for, the probability of beginning either answer.
METRIC, MARGIN, MASS = 0, 1, 2
# The rows of a pair's scores: its two unedited runs, then the method's passes.
CLEAN, CORRUPT, EDITED = 0, 1, slice(2, None)
PairScores = Float[np.ndarray, "pair row column"]


def score_jobs(
    experiment: Experiment,
    label: str,
    pieces: Sequence[Piece],
    job_of: Callable[[int], Job],
    metrics: Sequence[Metric],
    *,
    main_score: Callable[[Job, Scores], Float[np.ndarray, " passes"]] | None = None,
    finished: Finished | None = None,
) -> list[Scores]:
    """Score one job for each piece, by each metric.

    Args:
        label: The name on the progress bar.
        job_of: Makes the job of a piece from its index. It is not asked for finished pieces.
        main_score: Reads the experiment's own metric from a job's scores. Where it is given, the
            rounding noise of half precision is measured on the first job.
        finished: As in `Loop.run`.
    """
    runner, loop = experiment.runner, experiment.loop
    is_noise_known = loop.is_running and loop.noise is not None

    def compute(todo: list[int], progress: Progress, done: Done) -> None:
        waiting, first = iter(todo), list[Job]()

        def jobs() -> Iterator[Job]:
            for index in todo:
                job = job_of(index)
                if index == 0:
                    first.append(job)
                yield job

        def receive(scores: list[Scores]) -> None:
            found = {next(waiting): one for one in scores}
            if 0 in found and main_score and not is_noise_known:
                _measure_noise(experiment, first[0], main_score(first[0], found[0]))
            done(found)

        runner.score(jobs(), metrics, progress, receive)

    return loop.run(label, pieces, compute, finished=finished)


def _measure_noise(experiment: Experiment, job: Job, scores: Float[np.ndarray, " passes"]) -> None:
    """Measure the rounding error that is left in half precision, on a sample of a job's passes.

    They run again with float32's arithmetic. A quantized model has no such arithmetic, so there
    this shows only what a batch of another shape changes.
    """
    view, passes = experiment.view, job.passes
    if view.dtype.itemsize >= 4 or not np.isfinite(scores).all():
        return
    # A patch's effect is a difference from the unpatched pass, so that difference is compared.
    unpatched = {run.item: index for index, run in enumerate(passes) if run.is_unedited}
    patched = [n for n, run in enumerate(passes) if not run.is_unedited and run.item in unpatched]
    among = np.array(patched or range(len(passes)))
    sample = np.unique(among[np.linspace(0, len(among) - 1, 6).astype(int)]).tolist()
    bases = [unpatched[passes[index].item] for index in sample if patched]
    chosen = list(dict.fromkeys(sample + bases))
    is_fast, again = isinstance(experiment.runner, FastRunner), [passes[n] for n in chosen]
    with view.widened():
        runner = FastRunner(view) if is_fast else ReferenceRunner(view, copies=2)
        (exact,) = runner.score([Job(job.clean, again)], [experiment.metric], lambda _: None)
    errors = np.zeros(len(passes))
    errors[chosen] = scores[chosen] - exact[:, 0]
    left = errors[sample] - errors[bases] if patched else errors[sample]
    experiment.loop.note_noise(float(np.abs(left).max()))


def pair_piece(pair: TokenPair, steps: int = 1) -> Piece:
    """The piece of work on one pair, or on one text."""
    return Piece(pair.name, [prompt.item for prompt in pair.prompts], steps)


def pair_job(pair: TokenPair, edited: Sequence[Pass]) -> Job:
    """The job that runs both prompts of a pair unedited, and then the edited passes."""
    return Job(pair.clean.item, [Pass(pair.clean.item), Pass(pair.corrupt.item), *edited])


def score_pairs(
    experiment: Experiment,
    label: str,
    pairs: Sequence[TokenPair],
    passes_of: Callable[[int], Sequence[Pass]] = lambda _: (),
    n_passes: int = 0,
    *,
    with_mass: bool = False,
    finished: Finished | None = None,
) -> PairScores:
    """Score both prompts of each pair unedited, and then the pair's edited passes.

    Args:
        passes_of: Makes the `n_passes` edited passes of a pair, from the pair's index.
        with_mass: Add the column MASS. It needs the whole vocabulary, which would slow a sweep.
    """
    counts = [n_passes] * len(pairs)
    scores = np.stack(
        score_each_pair(
            experiment, label, pairs, passes_of, counts, with_mass=with_mass, finished=finished
        )
    )
    if with_mass:
        scores[:, [CLEAN, CORRUPT], MASS] *= _chance_of_shared_words(experiment, pairs)
    return scores


def score_each_pair(
    experiment: Experiment,
    label: str,
    pairs: Sequence[TokenPair],
    passes_of: Callable[[int], Sequence[Pass]],
    counts: Sequence[int],
    *,
    with_mass: bool = False,
    finished: Finished | None = None,
) -> list[Scores]:
    """As `score_pairs`, where each pair has its own number of edited passes, given by `counts`."""
    for pair in pairs:
        check_answers_differ(pair)
    return score_jobs(
        experiment,
        label,
        [pair_piece(pair, 2 + count) for pair, count in zip(pairs, counts, strict=True)],
        lambda index: pair_job(pairs[index], passes_of(index)),
        [experiment.metric, margin, *([answer_mass] if with_mass else [])],
        main_score=lambda _, scores: scores[:, METRIC],
        finished=finished,
    )


def _chance_of_shared_words(
    experiment: Experiment, pairs: Sequence[TokenPair]
) -> Float[np.ndarray, "pair side"]:
    """Words that begin both answers are moved into the prompt. This is how likely they are."""
    chances, pieces = np.ones((len(pairs), 2)), {}
    for index, pair in enumerate(pairs):
        for side, prompt in enumerate((pair.clean, pair.corrupt)):
            if 0 < prompt.shared < len(prompt):
                *before, token = prompt.item.prompt[: len(prompt) - prompt.shared + 1]
                pieces[index, side] = Piece(pair.name, [Item(tuple(before), ((token,), (token,)))])
    if listed := list(pieces.values()):
        found = score_jobs(
            experiment, "", listed, lambda n: plain_job(listed[n].items), [answer_mass]
        )
        chances[*np.transpose(list(pieces))] = [one.item() for one in found]
    return chances


def plain_job(items: Sequence[Item]) -> Job:
    """The job that runs each of these items with no patch."""
    return Job(items[0], [Pass(item) for item in items])


def score_options(
    experiment: Experiment,
    label: str,
    pieces: Sequence[Piece],
    items_of: Callable[[int], Sequence[Item]] | None = None,
    *,
    normalised: bool = False,
    with_mass: bool = False,
) -> list[Float[np.ndarray, "item option"]]:
    """The summed log-probability of each option of each item, and -inf beyond its last option.

    Args:
        items_of: Makes the items of a piece from its index. By default they are the piece's own.
            Each of its own may stand for several in a row, such as a prompt under several edits.
        normalised: If False, an item's options share an unknown offset. That is faster.
        with_mass: Add a last column: the probability of beginning any of the options.
    """
    most = max(len(item.answers) for piece in pieces for item in piece.items)
    score = option_logprob if normalised else option_score

    def option(number: int, out: Readout) -> Tensor:
        """The loop stops at -inf, so an option that an item lacks scores 0 until it is over."""
        return score(number, out) if number < len(out.answers) else torch.zeros_like(score(0, out))

    @np.errstate(invalid="ignore")  # the loop reports a score that is not finite
    def first_over_rest(job: Job, scores: Scores) -> Float[np.ndarray, " passes"]:
        counted = zip(scores, (len(run.item.answers) for run in job.passes), strict=True)
        return np.array(
            [row[0] - np.logaddexp.reduce(row[min(1, n - 1) : n]) for row, n in counted]
        )

    found = score_jobs(
        experiment,
        label,
        pieces,
        lambda index: plain_job(items_of(index) if items_of else pieces[index].items),
        [
            *(partial(option, number) for number in range(most)),
            *([answer_mass] if with_mass else []),
        ],
        main_score=first_over_rest,
    )
    found = [scores.copy() for scores in found]
    for piece, scores in zip(pieces, found, strict=True):
        for item, rows in zip(piece.items, np.split(scores, len(piece.items)), strict=True):
            rows[:, len(item.answers) : most] = -np.inf
    return found


def estimate_jobs(
    experiment: Experiment, pairs: Sequence[TokenPair], job_of: Callable[[int], Job], steps: int
) -> list[Float[np.ndarray, "passes head"]]:
    """Attribution patching: the change in the metric that its gradient predicts for each pass."""
    runner = experiment.runner
    check_gradients(experiment.view)

    def compute(todo: list[int], progress: Progress, done: Done) -> None:
        waiting = iter(todo)

        def receive(estimates: list[Scores]) -> None:
            done({next(waiting): one for one in estimates})

        runner.estimate(map(job_of, todo), experiment.metric, steps, progress, receive)

    pieces = [pair_piece(pair, steps) for pair in pairs]
    return experiment.loop.run("screen", pieces, compute)


def unedited_data(pairs: Sequence[Pair], scores: PairScores) -> xr.Dataset:
    """The scores of the unedited runs, labelled as every result on pairs holds them."""
    data = xr.Dataset(
        {
            "clean": ("pair", scores[:, CLEAN, METRIC]),
            "corrupt": ("pair", scores[:, CORRUPT, METRIC]),
            "clean_margin": ("pair", scores[:, CLEAN, MARGIN]),
            "corrupt_margin": ("pair", scores[:, CORRUPT, MARGIN]),
        },
        coords={"pair": np.arange(len(pairs)), "group": ("pair", group_labels(pairs))},
    )
    if scores.shape[-1] > MASS:
        data["answer_mass"] = "pair", scores[:, [CLEAN, CORRUPT], MASS].mean(1)
    return data
