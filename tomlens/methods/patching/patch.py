"""`patch`: one edit for each cell of a grid."""

from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple, Unpack

import numpy as np

from tomlens.edits.sites import HOOKS, PER_HEAD
from tomlens.engine.model.view import Model
from tomlens.engine.run.experiment import Experiment
from tomlens.engine.run.loop import Finished
from tomlens.engine.run.options import RunOptions, public_method
from tomlens.engine.run.scoring import CLEAN, CORRUPT, MARGIN, estimate_jobs, score_pairs
from tomlens.engine.runners.jobs import Scores
from tomlens.engine.text.columns import (
    check_strict,
    choose_columns,
)
from tomlens.engine.text.tokens import TokenPair, check_answers_differ
from tomlens.errors import TomlensError, check_choice, check_count
from tomlens.methods.patching.noising import noised
from tomlens.methods.patching.plan import Chosen, Plan
from tomlens.methods.patching.replacement import Replacement, Side
from tomlens.methods.patching.result import Sweep
from tomlens.results.pair_result import right_sides
from tomlens.stories.items import group_labels
from tomlens.stories.pair import Pair, check_pairs

_INTERRUPTED: list[Sweep] = []


@public_method()
def patch(
    model: Model,
    pairs: Iterable[Pair],
    site: str,
    *,
    at: str | None = None,
    layers: int | Iterable[int] | None = None,
    direction: str = "denoise",
    align: str = "end",
    only: str | None = None,
    ablation: str | None = None,
    noise: float | None = None,
    screen: int | None = None,
    gradient_steps: int = 1,
    **options: Unpack[RunOptions],
) -> Sweep:
    """Patch one cell at a time, and score every pair in every cell.

    Args:
        site: "resid", "resid_post", "attn", "mlp", or per head: "head", "q", "k", "v", "pattern".
        at: "each" token, each of the "spans", the "last" token, "all" at once, or a span's name.
            By default "last" for per-head sites; else "each" where all pairs align to the same
            columns; else "spans".
        layers: By default all.
        direction: "denoise" runs corrupt and writes in clean values; "noise" is the reverse.
        align: "end" matches stretches of unequal length end to end; "strict" refuses them.
        only: "correct" keeps the pairs that the model gets right on both sides.
        ablation: "zero", "mean" or "resample": run clean and write that in, whatever `direction`.
        noise: In place of the corrupt prompt, run the clean one with Gaussian noise on the
            embeddings of the tokens that differ, of so many of their standard deviations.
        screen: Estimate every cell from gradients, and patch exactly only so many of the strongest.
        gradient_steps: Above 1, screen with integrated gradients between the prompts' embeddings.
    """
    design = Design(at, layers, direction, align, only, ablation, noise, screen, gradient_steps)
    plan, arguments = prepare(model, pairs, site, design, options)
    replacement, experiment = plan.replacement, plan.replacement.experiment
    _INTERRUPTED.clear()
    more: dict[str, Any] = {"notes": replacement.columns.notes}
    if only:
        plan.kept, more["both_wrong"] = _correct(experiment, plan.pairs, list(replacement.pairs))
        more["kept"] = {"pairs": len(plan.kept), "of": len(plan.pairs)}
        more["groups_given"] = len(set(group_labels(plan.pairs)))
    replacement.prepare(plan.layers)

    chosen, changes = np.ones(plan.shape, bool), None
    if screen is not None:
        found = estimate_jobs(experiment, plan.tokens, plan.estimate_job, gradient_steps)
        changes = found.reshape(-1, *plan.shape)
        chosen = _strongest(changes.mean(0), screen)

    def sweep(done: Sequence[int], scores: Scores, **extra: Any) -> Sweep:
        swept = [plan.pairs[plan.kept[n]] for n in done]
        record = experiment.record(swept, arguments) | more | extra
        return Sweep(plan.data(done, scores, chosen, changes), swept, record)

    label, finished = f"patch {site}", Finished()
    try:
        passes_of, count = partial(plan.passes, chosen), plan.count(chosen)
        scores = score_pairs(experiment, label, plan.tokens, passes_of, count, finished=finished)
    except (KeyboardInterrupt, TomlensError) as interrupt:
        if done := sorted(finished):
            note = f"Interrupted: these are {len(done)} of {len(plan.kept)} pairs."
            scores = np.stack([finished[n] for n in done])
            _INTERRUPTED.append(sweep(done, scores, notes=[note, *more["notes"]]))
            interrupt.add_note(f"tomlens.interrupted_sweep() has the {len(done)} pairs done.")
        raise
    return sweep(range(len(scores)), scores).issue_warnings()


def interrupted_sweep() -> Sweep:
    """The pairs that the latest `patch` had done when an interrupt or a full disk stopped it."""
    if not _INTERRUPTED:
        raise TomlensError("The latest sweep was not interrupted, or had no pair done yet.")
    return _INTERRUPTED[0]


class Design(NamedTuple):
    """The arguments of `patch` that say what is swept, and how."""

    at: str | None
    layers: int | Iterable[int] | None
    direction: str
    align: str
    only: str | None
    ablation: str | None
    noise: float | None
    screen: int | None
    gradient_steps: int


def prepare(
    model: Model, pairs: Iterable[Pair], site: str, design: Design, options: RunOptions
) -> tuple[Plan, dict[str, Any]]:
    """Check the arguments of `patch`. Return its plan, and the arguments for its record."""
    pairs = check_pairs(pairs)
    at, align, ablation, noise = design.at, design.align, design.ablation, design.noise
    check_choice("site", site, HOOKS)
    check_choice("direction", design.direction, ("denoise", "noise"))
    check_choice("align", align, ("end", "strict"))
    check_choice("value of only", design.only, ("correct", None))
    experiment = Experiment(model, **options)
    layers = experiment.layers(design.layers, site)
    encoded, groups = experiment.encode(pairs), group_labels(pairs)
    for pair in encoded:
        check_answers_differ(pair)
    if noise is not None:
        encoded = noised(experiment, encoded, noise, ablation or design.only)
    if at is None and site in PER_HEAD:
        at = "last"
    columns = choose_columns(encoded, at, linked=ablation is None)
    if ablation is None and (align == "strict" or site == "pattern"):
        check_strict(encoded, columns, same_positions=site == "pattern")
    replacement = Replacement(experiment, encoded, groups, columns, site, ablation)
    direction = "noise" if ablation else design.direction
    side: Side = "corrupt" if direction == "denoise" else "clean"

    arguments = {"site": site, "at": columns.at, "layers": layers, "direction": direction}
    arguments |= {"align": align, "only": design.only, "ablation": ablation}
    more = _screening(design.screen, design.gradient_steps, replacement, side)
    more |= {} if noise is None else {"noise": float(noise)}
    return Plan(replacement, pairs, groups, list(range(len(pairs))), layers, side), arguments | more


def _screening(
    screen: int | None, steps: int, replacement: Replacement, side: Side
) -> dict[str, Any]:
    check_count("gradient_steps", steps)
    if screen is None:
        if steps > 1:
            raise TomlensError("gradient_steps belongs to screening. Add screen=, such as 30.")
        return {}
    check_count("screen", screen, least=0)
    if steps > 1 and replacement.ablation:
        raise TomlensError("An ablation has no other prompt to integrate to. Use gradient_steps=1.")
    if steps == 1 and side == "clean" and replacement.experiment.metric_name == "kl":
        raise TomlensError(
            "The KL divergence has no gradient at the clean prompt. Denoise, raise gradient_steps, "
            "or use another metric."
        )
    return {"screen": int(screen), "gradient_steps": int(steps)}


def _strongest(changes: np.ndarray, count: int) -> Chosen:
    chosen = np.zeros(changes.shape, bool)
    chosen.flat[np.argsort(-abs(changes).ravel(), kind="stable")[:count]] = True
    return chosen


def _correct(
    experiment: Experiment, pairs: list[Pair], encoded: list[TokenPair]
) -> tuple[list[int], int]:
    """The places of the pairs that are right on both sides, and how many are wrong on both."""
    margins = score_pairs(experiment, "keep correct pairs", encoded)[..., MARGIN]
    sides = right_sides(pairs, margins[:, CLEAN], margins[:, CORRUPT])
    right = sides["both"]
    if not right.any():
        raise TomlensError(
            f"The model gets none of the {len(pairs)} pairs right on both sides, so only='correct' "
            "keeps nothing. Leave it out, or see tomlens.evaluate for a wording that works."
        )
    return np.flatnonzero(right).tolist(), int((~sides["clean"] & ~sides["corrupt"]).sum())
