"""`validate`: chosen heads or a steering, on held-out stories, against random ones."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Unpack

import numpy as np

from tomlens.edits.steering import Steering, fitted_scenarios
from tomlens.engine.model.view import Model
from tomlens.engine.run.experiment import Experiment
from tomlens.engine.run.options import RunOptions, public_method
from tomlens.engine.run.scoring import EDITED, MARGIN, METRIC, score_pairs, unedited_data
from tomlens.engine.runners.jobs import Pass, Patch
from tomlens.engine.text.columns import check_strict, choose_columns, count_unpatched
from tomlens.engine.text.tokens import TokenPair
from tomlens.errors import TomlensError, check_choice, check_count
from tomlens.methods.patching.heads import (
    Head,
    few_sets,
    leaks,
    list_heads,
    random_sets,
    resolve_head,
    set_labels,
    shared_scenarios,
)
from tomlens.methods.patching.replacement import SIDES, Replacement
from tomlens.methods.validation.result import Validation
from tomlens.results.cells import Cell, label
from tomlens.stories.items import group_labels
from tomlens.stories.pair import Pair, check_pairs


@public_method()
def validate(
    model: Model,
    heads: Iterable[Cell | tuple[int, int]] | Steering,
    pairs: Iterable[Pair],
    *,
    at: str | None = None,
    ablation: str | None = None,
    n_random: int = 20,
    align: str = "end",
    **options: Unpack[RunOptions],
) -> Validation:
    """Do these heads matter on new stories, more than random heads of the same layers?

    Args:
        heads: `sweep.top(k)` of a per-head sweep, or a list of `(layer, head)`. Or a steering,
            which is added on the corrupt prompt and taken from the clean one, against contrasts
            with flipped labels, or if it is no contrast, random directions of the same lengths.
        at: "last", "all" or a span's name. By default a sweep's cells keep their own positions,
            and plain heads are edited at the last token.
        ablation: "zero", "mean" or "resample"; by default each prompt gets the other's values.
        n_random: How many random sets to compare with. The other arguments are those of `patch`.
    """
    pairs = check_pairs(pairs)
    check_count("n_random", n_random)
    check_choice("align", align, ("end", "strict"))
    experiment = Experiment(model, **options)
    if isinstance(heads, Steering):
        if at or ablation:
            raise TomlensError("A steering has its own places and vectors. Leave out at, ablation.")
        return _validate_steering(experiment, heads, pairs, n_random)
    if not (given := list_heads(heads)):
        raise TomlensError("There are no heads. Give sweep.top(k), or a list of (layer, head).")
    chosen = list(dict.fromkeys(resolve_head(cell, at, experiment.view) for cell in given))
    encoded, groups = experiment.encode(pairs), group_labels(pairs)

    replacements, notes = {}, leaks(given, pairs)
    linked = all(cell.linked for cell in given if isinstance(cell, Cell))
    for site, place in dict.fromkeys((head.site, head.at) for head in chosen):
        columns = choose_columns(encoded, place, linked=linked if place == "each" else not ablation)
        if ablation is None and (align == "strict" or site == "pattern"):
            check_strict(encoded, columns, same_positions=site == "pattern")
        if ablation is None and count_unpatched(encoded, columns):
            notes.append("Prompts differ in length, so some tokens are left unpatched.")
        notes += columns.notes
        replacements[site, place] = Replacement(
            experiment, encoded, groups, columns, site, ablation
        )
    for cell in given:
        if isinstance(cell, Cell) and at is None:
            _check_column(cell, replacements[cell.site, cell.at].columns.names)

    sets = [chosen, *random_sets(chosen, experiment.view, n_random, experiment.seed)]
    notes += few_sets(sets, n_random)

    def passes(sets: Sequence[Sequence[Head]], index: int) -> list[Pass]:
        runs = []
        for members in sets:
            for side in SIDES:
                edits = []
                for site, layer, head, place, position in members:
                    replacement = replacements[site, place]
                    column = 0 if position is None else replacement.columns.names.index(position)
                    edits += replacement.edits(index, side, column, layer, [head])
                runs.append(Pass(replacement.item(index, side), _without_overlap(edits)))
        return runs

    for replacement in replacements.values():
        replacement.prepare(
            sorted({head.layer for head in chosen if head.site == replacement.site})
        )
    names = [", ".join(label(h.layer, h.head, h.position) for h in members) for members in sets]
    arguments = {"heads": [head._asdict() for head in chosen], "ablation": ablation}
    arguments |= {"n_random": int(n_random), "align": align}  # type: ignore[dict-item]
    runs = partial(passes, sets)
    found = _compare(experiment, pairs, encoded, runs, names, notes, arguments)
    data = found.data.assign(gap_alone=(("pair", "set"), np.full((len(pairs), len(sets)), np.nan)))
    if len(tied := found._tied) > 1:
        # Where several sets have the same effect, what their heads do alone tells them apart.
        singles = list(dict.fromkeys(head for number in tied for head in sets[number]))
        runs = partial(passes, [[head] for head in singles])
        scores = score_pairs(experiment, "single heads", encoded, runs, 2 * len(singles))[
            :, EDITED, METRIC
        ]
        gaps = scores[:, ::2] - scores[:, 1::2]
        for number in tied:
            data["gap_alone"][:, number] = gaps[:, list(map(singles.index, sets[number]))].mean(1)
    return Validation(data, pairs, found.record).issue_warnings()


def _validate_steering(
    experiment: Experiment, steering: Steering, pairs: list[Pair], n_random: int
) -> Validation:
    encoded, rng = experiment.encode(pairs), np.random.default_rng(experiment.seed)
    flipped = steering.with_flipped_labels(n_random, rng)
    if flipped == []:
        raise TomlensError("A contrast of one scenario has none to compare with. Fit it on five.")
    steerings = [steering, *(flipped or (steering.at_random(rng) for _ in range(n_random)))]
    columns = [
        [Pass(getattr(pair, side).item) for pair in experiment.binder.place(encoded, signed)]
        for one in steerings
        for side, signed in zip(SIDES, (-one, one), strict=True)
    ]
    places = ", ".join(dict.fromkeys(step.place for step in steering.steps))
    notes = shared_scenarios(fitted_scenarios(steering.record), pairs)
    arguments = {"steering": steering.descriptions, "ablation": None, "n_random": int(n_random)} | {
        "against": "flipped labels" if flipped else "random directions"
    }
    runs, names = list(zip(*columns, strict=True)).__getitem__, [places] * len(steerings)
    return _compare(experiment, pairs, encoded, runs, names, notes, arguments).issue_warnings()


def _compare(
    experiment: Experiment,
    pairs: list[Pair],
    encoded: list[TokenPair],
    runs: Callable[[int], Sequence[Pass]],
    names: list[str],
    notes: list[str],
    arguments: dict[str, Any],
) -> Validation:
    """For each pair, `runs` has both sides under each set. The chosen set is first."""
    scores = score_pairs(experiment, "validate", encoded, runs, 2 * len(names), with_mass=True)
    data = unedited_data(pairs, scores)
    edited = scores[:, EDITED].reshape(len(pairs), len(names), len(SIDES), -1)
    for index, side in enumerate(SIDES):
        data[f"edited_{side}"] = ("pair", "set"), edited[:, :, index, METRIC]
        data[f"edited_{side}_margin"] = ("pair", "set"), edited[:, :, index, MARGIN]
    data.coords["set"] = set_labels(len(names))
    data.coords["heads"] = "set", names
    record = experiment.record(pairs, arguments)
    return Validation(data, pairs, record | {"notes": list(dict.fromkeys(notes))})


def _check_column(cell: Cell, names: Sequence[int | str]) -> None:
    is_moved = cell.at == "each" and cell._columns != len(names)
    if is_moved or (cell.position is not None and cell.position not in names):
        raise TomlensError(
            f"These pairs do not have the column of {cell!r}. Use pairs of the same layout, or "
            "name a place with at=."
        )


def _without_overlap(edits: list[Patch]) -> tuple[Patch, ...]:
    """One head may be chosen in two spans that share tokens."""
    written: dict[tuple[str, int, int | None], set[int]] = defaultdict(set)
    trimmed = []
    for edit in edits:
        done = written[edit.site, edit.layer, edit.head]
        trimmed.append(edit.within(set(edit.positions) - done))
        done.update(edit.positions)
    return tuple(trimmed)
