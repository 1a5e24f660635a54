"""Results of tomlens's own classes whose scores are drawn, so that the truth is known."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
import xarray as xr
from scipy.special import expit

import tomlens
from tomlens import Evaluation, Pair, Question, Sweep
from tomlens.methods.evaluation.results.answers import Answers
from tomlens.methods.robustness.result import Robustness
from tomlens.results.record import new_record
from tomlens.studies.costom.results.controls import Controls
from tomlens.studies.costom.results.trace import CONDITIONS, Trace, traced
from tomlens.studies.localizers.results.ablation_study import AblationStudy
from tomlens.studies.localizers.results.contrasts import DOMAINS, KINDS

Rng = np.random.Generator


@cache
def _blank_record() -> dict[str, Any]:
    return new_record([], 0, {}) | {"model": "made up", "metric": "logit_diff", "engine": "fast"}


def record(**arguments: Any) -> dict[str, Any]:
    return _blank_record() | {"arguments": arguments}


def noise(rng: Rng, shape: Any, is_skewed: bool) -> np.ndarray:
    """With mean 0 and deviation 1. The skewed one is log-normal, with a skewness of 3.3."""
    normal = rng.normal(size=shape)
    return (np.exp(0.75 * normal) - 1.3248) / 1.1512 if is_skewed else normal


def sweep(changes: np.ndarray, gaps: np.ndarray, groups: Sequence[int] | np.ndarray) -> Sweep:
    """`changes` is over pair and head."""
    pairs = [Pair(f"a {n}", f"b {n}", "x", "y", group=int(g)) for n, g in enumerate(groups)]
    sides = {"clean": gaps, "clean_margin": gaps, "corrupt": 0 * gaps, "corrupt_margin": -gaps}
    data = xr.Dataset(
        {name: ("pair", values) for name, values in sides.items()}
        | {"scores": (("pair", "layer", "head"), changes[:, None])},
        {"pair": range(len(pairs)), "layer": [0], "head": range(changes.shape[1])},
    ).assign_coords(group=("pair", [str(pair.group) for pair in pairs]))
    return Sweep(data, pairs, record(site="head", at="last", direction="denoise", ablation=None))


def designed(
    scores: np.ndarray, groups: Sequence[int] | np.ndarray, **factors: Any
) -> Evaluation | Sweep:
    """Each factor has a level for each pair. `scores` are gaps, or a sweep's changes by head.

    A pair with a positive gap is right on both sides.
    """
    metas = [{key: levels[n] for key, levels in factors.items()} for n in range(len(scores))]
    if scores.ndim > 1:
        made = sweep(scores, 4 + np.cos(np.arange(len(scores))), groups)
    else:
        made = sweep(scores[:, None], scores, groups)
    pairs = [replace(pair, meta=meta) for pair, meta in zip(made.pairs, metas, strict=True)]
    if scores.ndim > 1:
        return Sweep(made.data, pairs, made.record)
    return Evaluation(made.data.drop_dims(["layer", "head"]), pairs, record())


def answers(right: np.ndarray) -> Answers:
    """`right` is over question and order. Each question is a scenario, with two options."""
    asked = [Question("", f"{n}?", ["x", "y"], "x", n) for n in range(len(right))]
    choice = np.where(right, [0, 1], [1, 0])[:, None]
    data = xr.Dataset(
        {"choice": (("question", "setting", "order"), choice)},
        {"group": ("question", [str(question.group) for question in asked])},
    )
    return Answers(data, asked, record(method="likelihood"))


def robustness(before: np.ndarray, after: np.ndarray) -> Robustness:
    asked = answers(np.ones((len(before), 2), bool))
    data = xr.Dataset(
        {"right": (("item", "variation"), np.column_stack([before, after]).astype(float))},
        {"variation": ["original", "names"], "group": ("item", asked.groups)},
    )
    return Robustness(data, asked.questions, record(k=None), {"original": asked})


def ablation_study(rng: Rng, n: int, selected: dict[str, float]) -> AblationStudy:
    """Items are right 80% of the time, or as `selected` says under that mask in a domain."""
    domains = np.repeat(DOMAINS, n)
    chances = np.full((len(domains), len(KINDS)), 0.8)
    chances[:, KINDS.index("selected")] = [selected.get(domain, 0.8) for domain in domains]
    # An item that is hard under one mask is mostly hard under the others.
    luck = np.where(
        rng.random(chances.shape) < 0.7, rng.random((len(domains), 1)), rng.random(chances.shape)
    )
    data = xr.Dataset(
        {"right": (("item", "setting"), (luck < chances).astype(float))},
        {"domain": ("item", domains), "set": ("item", domains)}
        | {"group": ("item", list(map(str, range(len(domains)))))}
        | {"kind": ("setting", list(KINDS)), "localizer": ("setting", ["", "own", "own", "own"])},
    )
    items = answers(np.ones((len(domains), 2), bool)).questions
    return AblationStudy(data, items, record(margin=0.1) | {"units": {"own": 1}})


def across_models(rng: Rng, n: int, shared: float, lower: float = 0.0) -> Any:
    """n models on 4 sets of ToM and of pragmatics. `shared` weighs a skill that both use."""
    sets = [f"{domain} {k}" for domain in DOMAINS[:2] for k in range(4)] + ["language 0"]
    hardness, rows = rng.normal(0, 0.2, len(sets)), []
    for model in range(n):
        skill, own = rng.normal(0, 0.1), dict(zip(DOMAINS, rng.normal(0, 0.1, 3), strict=True))
        for name, hard in zip(sets, hardness, strict=True):
            domain = name.split()[0]
            logit = own[domain] + shared * skill * (domain != "language") + hard
            logit -= lower * (domain == "pragmatics")
            rows.append((f"m{model}", name, domain, expit(logit), 500, rng.uniform(1e9, 2e9)))
    columns = ["model", "set", "domain", "accuracy", "items", "parameters"]
    table = pd.DataFrame(rows, columns=columns)
    table["parameters"] = table.groupby("model")["parameters"].transform("first")
    return tomlens.localizers.across_models(table)


@cache
def _dialogues(n: int) -> list[Any]:
    return [one for one in tomlens.stories.negotiations(3 * n) if len(traced(one)) == 16][:n]


def trace(rng: Rng, n: int, gain: float) -> Trace:
    """Questions are right 30% of the time, and so much more through the bridge at layer 1."""
    dialogues = _dialogues(n)
    keys = np.array([[ask.options.index(ask.answer) for ask in traced(d)] for d in dialogues])
    chances = 0.3 + rng.uniform(-0.1, 0.1, (n, 4, len(CONDITIONS), 1))
    chances[:, 1, 0] += gain
    is_right = rng.random((n, 4, len(CONDITIONS), 16)) < chances
    choice = np.where(is_right, keys[:, None, None], keys[:, None, None] == 0)
    lengths = "dialogue", [9] * n
    data = xr.Dataset(
        {"choice": (("dialogue", "layer", "condition", "ask"), choice)},
        {"layer": range(4), "condition": list(CONDITIONS), "tokens": lengths}
        | {"donor_tokens": lengths, "group": ("dialogue", [one.group for one in dialogues])},
    )
    return Trace(data, dialogues, record())


def controls(rng: Rng, n: int, gain: float) -> Controls:
    """Three trainings that differ in luck, against zero-shot, on n conversations."""
    arms, dialogues = ["zero-shot", *["CoSToM"] * 3], _dialogues(n)
    chances = 0.35 + rng.uniform(-0.1, 0.1, (1, n, 1)) + np.zeros((4, 1, 2))
    chances[1:] += gain + rng.normal(0, 0.03, (3, 1, 1))
    asked = np.tile([14.0, 2.0], (n, 1))
    data = xr.Dataset(
        {
            "hits": (
                ("run", "dialogue", "measure"),
                1.0 * rng.binomial(asked.astype(int), chances),
            ),
            "asked": (("dialogue", "measure"), asked),
            "loss": (("run", "text"), rng.uniform(5, 6, (4, 3))),
            "tokens": ("text", [2] * 3),
        },
        {"arm": ("run", arms), "measure": ["mental states", "offers"]}
        | {"set": ("dialogue", ["test"] * n), "group": ("dialogue", [d.group for d in dialogues])},
    )
    return Controls(data, dialogues, record())


def situations(rng: Rng, n: int, effect: float) -> tuple[np.ndarray, np.ndarray, Any]:
    """Target, control and groups: 4 items of each of n situations. 10 of 200 units respond."""
    groups = np.repeat(np.arange(n), 4)
    sides = 8 + rng.normal(size=(2, n, 2, 100))[:, groups] + rng.normal(0, 0.3, (2, 4 * n, 2, 100))
    sides[0, :, 0, :10] += effect
    return sides[0], sides[1], (groups, groups + n)
