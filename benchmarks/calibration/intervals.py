"""Each kind of interval. A simulation gives the truth, the bounds, and the value of no effect."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import xarray as xr
from scipy.special import expit, logit

import tomlens
from benchmarks.calibration import designs, edges, made_up
from benchmarks.calibration.made_up import Rng, noise
from tomlens.results.statistics import t_quantile
from tomlens.studies.behaviour.result import Behaviour
from tomlens.studies.behaviour.tasks.catalogue import TESTS
from tomlens.studies.localizers.results.across_models import AcrossModels

SIZES = (4, 8, 16, 32)
# The cells of a sweep are so many trials at once.
_CELLS = 20


class Found(NamedTuple):
    truth: float
    low: Any
    high: Any
    nothing: float = 0.0


class Interval(NamedTuple):
    name: str
    # From a generator, the number of groups, and whether there is an effect.
    simulate: Callable[[Rng, int, bool], Found]
    # The coverage that it must reach.
    least: float = 0.93
    sizes: Sequence[int] = SIZES


def _sweep(
    rng: Rng, n: int, share: float, is_skewed: bool = False, is_unequal: bool = False
) -> Any:
    groups = np.repeat(np.arange(n), rng.integers(1, 9, n) if is_unequal else 1)
    gaps = 4 + noise(rng, n, is_skewed)[groups]
    changes = share * gaps[:, None] + noise(rng, (n, _CELLS), is_skewed)[groups]
    return made_up.sweep(changes, gaps, groups)


def share_of_gap(rng: Rng, n: int, is_planted: bool, **kind: bool) -> Found:
    return Found(0.25 * is_planted, *_sweep(rng, n, 0.25 * is_planted, **kind).interval[0].T.values)


def raw_effect(rng: Rng, n: int, is_planted: bool, **kind: bool) -> Found:
    return Found(
        1.0 * is_planted, *_sweep(rng, n, 0.25 * is_planted, **kind).raw_interval[0].T.values
    )


def difference(rng: Rng, n: int, is_planted: bool) -> Found:
    found = _sweep(rng, n, 0.25 + 0.35 * is_planted) - _sweep(rng, n, 0.25)
    return Found(0.35 * is_planted, *found.interval[0].T.values)


def agreement(rng: Rng, n: int, is_planted: bool) -> Found:
    """Both sweeps have 4 strong heads of 40, and share 3 of them, or none."""
    strong = np.array([np.arange(4), np.arange(4) + (1 if is_planted else 4)])
    means = 3.0 * (np.arange(40)[:, None] == strong[:, None]).any(-1)
    one, other = (
        made_up.sweep(m + rng.normal(size=(n, 40)), rng.normal(9, 1, n), range(n)) for m in means
    )
    return Found(0.75 * is_planted, *one.agreement(other, 4).overlap[1:], 0.1)


def accuracy(rng: Rng, n: int, is_planted: bool) -> Found:
    chance = 0.8 if is_planted else 0.25
    gaps = np.where(rng.random(n) < chance, 1.0, -1.0)
    return Found(chance, *made_up.sweep(gaps[:, None], gaps, range(n)).accuracy["both"][1:], 0.25)


def unequal_accuracy(rng: Rng, n: int, is_planted: bool) -> Found:
    """One group in four has ten pairs, and the pairs of a group agree."""
    chance, groups = 0.8 if is_planted else 0.25, np.repeat(range(n), np.resize([1, 1, 1, 10], n))
    gaps = np.where(rng.random(n) < chance, 1.0, -1.0)[groups]
    return Found(chance, *made_up.sweep(gaps[:, None], gaps, groups).accuracy["both"][1:], 0.25)


def rate(rng: Rng, n: int, is_planted: bool) -> Found:
    chance = 0.85 if is_planted else 0.5
    return Found(chance, *made_up.answers(rng.random((n, 2)) < chance).rates["accuracy"][1:], 0.5)


def change_of_share(rng: Rng, n: int, is_planted: bool) -> Found:
    """Under the null one item in 8 changes, so that none does in a third of the runs at 8."""
    up, down = (0.5, 0.02) if is_planted else (1 / 16, 1 / 16)
    moves = rng.choice([1, -1, 0], n, p=[up, down, 1 - up - down])
    table = made_up.robustness(moves <= 0, moves >= 0).to_frame()
    return Found(up - down, table["change_low"][1], table["change_high"][1])


class _Sitter(NamedTuple):
    """Right so often, and otherwise it guesses."""

    rng: Rng
    skill: float

    def think(self, questions: Sequence[Any]) -> list[str]:
        return [""] * len(questions)

    def score(self, questions: Sequence[Any], _: Any) -> list[list[float]]:
        def pick(question: Any) -> list[float]:
            knows = self.rng.random() < self.skill
            return [
                self.rng.normal() + 9 * knows * (o == question.answer) for o in question.options
            ]

        return list(map(pick, questions))


def behaviour(rng: Rng, n: int, is_planted: bool) -> Found:
    trials = TESTS["scaffold"].run(_Sitter(rng, 0.7 * is_planted), n, 0)
    found = Behaviour.from_trials(trials, made_up.record(test="scaffold", reasoning=0)).measures
    return Found(0.5 + 0.35 * is_planted, *found["alone, false belief"][1:], 0.5)


def contrast(rng: Rng, n: int, is_planted: bool) -> Found:
    study = made_up.ablation_study(rng, n, {"tom": 0.3} if is_planted else {})
    return Found((logit(0.8) - logit(0.3)) * is_planted, *study.contrasts["P1.1"][1:])


def auc(rng: Rng, n: int, is_planted: bool) -> Found:
    """The effect is so large that the true area is 1 to within 0.001."""
    *sides, groups = made_up.situations(rng, n, 3.0 * is_planted)
    found = tomlens.localizers.cross_validate(*sides, 4, groups=groups, alpha=None, share=0.05)
    return Found(0.999 if is_planted else 0.5, found["auc_low"], found["auc_high"], 0.5)


def correlation(rng: Rng, n: int, is_planted: bool, name: str = "correlation") -> Found:
    found = getattr(made_up.across_models(rng, n, 2.0 * is_planted), name)
    return Found(0.8 * is_planted, *found.r[1:])


def domain_effect(rng: Rng, n: int, is_planted: bool) -> Found:
    found = made_up.across_models(rng, n, 0, -0.6 * is_planted).domain_effect
    return Found(0.6 * is_planted, *found[1:])


def predictors(rng: Rng, n: int, is_planted: bool) -> Found:
    """The truth is the difference of two regressions' expected errors on a new model."""
    gain, error = made_up.across_models(rng, n, 2.0 * is_planted).comparison
    half, excess = t_quantile(n - 1) * error, (n + 1) * (n - 2) / (n * (n - 3))
    return Found((0.05 - 0.05 * (1 - 0.8**2)) * excess * is_planted, gain - half, gain + half)


def pooled_contrast(rng: Rng, n: int, is_planted: bool) -> Found:
    """n models, whose masks differ in the harm that they do."""
    studies = [
        made_up.ablation_study(rng, 64, {"tom": expit(logit(0.8) - harm)})
        for harm in rng.normal(1.0 * is_planted, 0.4, n)
    ]
    pooled = AcrossModels(
        xr.Dataset(coords={"score": []}), [], made_up.record(), dict(enumerate(studies))
    ).contrasts()
    return Found(1.0 * is_planted, pooled["low"][0], pooled["high"][0])


def gain(rng: Rng, n: int, is_planted: bool) -> Found:
    return Found(0.25 * is_planted, *made_up.trace(rng, n, 0.25 * is_planted).interval[1].values)


def training(rng: Rng, n: int, is_planted: bool, measure: str) -> Found:
    found = made_up.controls(rng, n, 0.3 * is_planted).difference("CoSToM", measure=measure)
    return Found(0.3 * is_planted, *found[1:])


def of_design(simulate: Callable[..., designs.Bounds], **kind: Any) -> Callable[..., Found]:
    return lambda *arguments: Found(*simulate(*arguments, **kind))


def edge(rng: Rng, n: int, has_effect: bool, prefix: str) -> Found:
    rows = edges.strong_rows(rng, n, share := 0.1 * has_effect)
    return Found(share, rows[f"{prefix}low"].to_numpy(), rows[f"{prefix}high"].to_numpy())


INTERVALS = [
    Interval("Raw effect or gap, normal scores", raw_effect),
    Interval("Raw effect or gap, skewed scores", partial(raw_effect, is_skewed=True), 0.9),
    Interval("Share of the gap, normal scores", share_of_gap),
    Interval("Share of the gap, skewed scores", partial(share_of_gap, is_skewed=True), 0.9),
    Interval(
        "Share of the gap, groups of 1 to 8 pairs", partial(share_of_gap, is_unequal=True), 0.9
    ),
    Interval(
        "Share of the gap, skewed and unequal",
        partial(share_of_gap, is_skewed=True, is_unequal=True),
        0.9,
    ),
    Interval("`sweep - control`", difference),
    Interval("An edge's score", partial(edge, prefix="")),
    Interval("An edge's score, less a control's", partial(edge, prefix="specific_")),
    Interval("Agreement of two sweeps' top heads", agreement),
    Interval("Accuracy on pairs", accuracy, 0.9),
    Interval("Accuracy on pairs, groups of 1 or 10", unequal_accuracy, 0.9),
    Interval("Rate on questions", rate, 0.9),
    Interval("Paired change of a share", change_of_share),
    Interval("A behavioural measure", behaviour, 0.9),
    Interval("Localizers: a contrast in logits", contrast, sizes=SIZES[1:]),
    Interval("Localizers: held-out AUC", auc, sizes=SIZES[1:]),
    Interval("Across models: correlation", correlation, sizes=SIZES[1:]),
    Interval(
        "Across models: partial correlation",
        partial(correlation, name="partial_correlation"),
        sizes=SIZES[1:],
    ),
    Interval("Across models: pragmatics − ToM", domain_effect, sizes=SIZES[1:]),
    Interval("Across models: ToM's gain as a predictor", predictors, sizes=(*SIZES[1:], 64)),
    Interval("Across models: a pooled contrast", pooled_contrast, sizes=SIZES[:3]),
    Interval("Dialogue: a layer's gain", gain),
    Interval("Dialogue: training, on mental states", partial(training, measure="mental states")),
    Interval("Dialogue: training, on offers", partial(training, measure="offers")),
    Interval("`.effects`: an interaction, unbalanced", of_design(designs.interaction), 0.9),
    Interval(
        "`.effects`: the same, skewed scores", of_design(designs.interaction, is_skewed=True), 0.9
    ),
    Interval("`.effects`: on accuracy", of_design(designs.on_accuracy), 0.9),
    Interval("`evaluation - other`: the gap", of_design(designs.subtraction, measure="gap")),
    Interval("`evaluation - other`: accuracy", of_design(designs.subtraction, measure="accuracy")),
]


def measure(interval: Interval, n: int, runs: int) -> tuple[float, float, float]:
    """The coverage, the power, and the least width. Half of the runs have the effect."""
    rng, covered, excluded, widths = np.random.default_rng([n, runs]), [], [], []
    for run in range(runs):
        found = interval.simulate(rng, n, bool(run % 2))
        covered.append(np.mean((found.low <= found.truth) & (found.truth <= found.high)))
        excluded += [np.mean(found.low > found.nothing)] * (run % 2)
        widths.append(np.min(found.high - found.low))
    return float(np.mean(covered)), float(np.mean(excluded)), float(np.min(widths))
