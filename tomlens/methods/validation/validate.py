"""`validate`: test chosen heads, or a steering, on held-out stories against random ones.

Each pair has two prompts, or *sides*, clean and corrupt. Both are run with a whole *set* of heads
patched or ablated at once, to see how far that narrows the *gap* between their scores. The chosen
set is compared with random sets from the same layers. A *steering* is a set of vectors to add, and
a *contrast* is one made by `contrast_steering`. A *cell* is an entry of a result's `.top(k)`, and a
*column* is the tokens that are patched as a unit, such as a named span.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Unpack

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
from tomlens.methods.patching import heads as head_sets
from tomlens.methods.patching.heads import Head, list_heads, random_sets, resolve_head
from tomlens.methods.patching.replacement import SIDES, UNPATCHED, Replacement
from tomlens.methods.validation.result import Validation, ValidationArguments
from tomlens.results.cells import Cell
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
    """Test whether heads matter on new stories, more than random heads of the same layers.

    Args:
        model: A model from `tomlens.load_model`, or any TransformerLens model.
        heads: `sweep.top(k)` of a per-head sweep, or a list of `(layer, head)`. It may also be a
            steering, which is added on the corrupt prompt and subtracted on the clean one. A
            contrast steering is compared with contrasts whose labels were flipped, and any other
            with random directions of the same lengths.
        pairs: Pairs that the heads were not chosen on.
        at: "last", "all" or a span's name. By default a sweep's cells keep their own positions, and
            plain heads are edited at the last token.
        ablation: "zero", "mean" or "resample". By default each prompt gets the other's values.
        n_random: How many random sets to compare with. It takes 19 to reach p ≤ 0.05.
        align: As in `patch`.
        **options: The common arguments: see `tomlens.RunOptions`.

    Returns:
        The effect of the chosen heads and of each random set, with a p-value and a verdict.

    Examples:
        >>> heads = tomlens.patch(model, pairs[:6], "head").top(2)
        >>> print(tomlens.validate(model, heads, pairs[6:], n_random=3).verdict)
        Not tested: p ≤ 0.05 takes n_random=19; effect ...
    """
    pairs = check_pairs(pairs)
    check_count("n_random", n_random)
    check_choice("align", align, ("end", "strict"))
    experiment = Experiment(model, **options)
    if isinstance(heads, Steering):
        if at or ablation:
            raise TomlensError("A steering has its own places and vectors. Leave out at, ablation.")
        return _validate_steering(experiment, heads, pairs, n_random)
    given = list_heads(heads)
    chosen = list(dict.fromkeys(resolve_head(cell, at, experiment.view) for cell in given))
    encoded, groups = experiment.encode(pairs), group_labels(pairs)

    replacements, notes = {}, head_sets.leak_warning(given, pairs)
    linked = all(cell.linked for cell in given if isinstance(cell, Cell))
    for site, place in dict.fromkeys((head.site, head.at) for head in chosen):
        columns = choose_columns(encoded, place, linked=linked if place == "each" else not ablation)
        if ablation is None and (align == "strict" or site == "pattern"):
            check_strict(encoded, columns, same_positions=site == "pattern")
        if ablation is None and count_unpatched(encoded, columns):
            notes.append(UNPATCHED)
        notes += columns.notes
        replacement = Replacement(experiment, encoded, groups, columns, site, ablation)
        replacements[site, place] = replacement
    for cell in given:
        if isinstance(cell, Cell) and at is None:
            _check_column(cell, replacements[cell.site, cell.at].columns.names)

    sets = [chosen, *random_sets(chosen, experiment.view, n_random, experiment.seed)]
    notes += head_sets.few_sets_warning(sets, n_random)

    def passes(sets: Sequence[Sequence[Head]], index: int) -> list[Pass]:
        """The runs of one pair: for each set, its clean and then its corrupt prompt, edited."""
        runs = []
        for members in sets:
            for side in SIDES:
                patches = []
                for site, layer, head, place, position in members:
                    replacement = replacements[site, place]
                    column = 0 if position is None else replacement.columns.names.index(position)
                    patches += replacement.patches(index, side, column, layer, [head])
                runs.append(Pass(replacement.item(index, side), _without_overlap(patches)))
        return runs

    for (site, _), replacement in replacements.items():
        replacement.prepare(sorted({head.layer for head in chosen if head.site == site}))
    arguments = ValidationArguments(
        heads=[head._asdict() for head in chosen],
        ablation=ablation,
        n_random=int(n_random),
        align=align,
    )
    runs, names = partial(passes, sets), head_sets.set_names(sets)
    found = _compare(experiment, pairs, encoded, runs, names, notes, arguments)
    data = found.data.assign(gap_alone=(("pair", "set"), np.full((len(pairs), len(sets)), np.nan)))
    if len(tied := found.tied_sets) > 1:
        # Where several sets have the same effect, what their heads do alone tells them apart.
        singles = list(dict.fromkeys(head for number in tied for head in sets[number]))
        runs = partial(passes, [[head] for head in singles])
        scores = score_pairs(experiment, "single heads", encoded, runs, 2 * len(singles))
        gaps = scores[:, EDITED, METRIC][:, ::2] - scores[:, EDITED, METRIC][:, 1::2]
        for number in tied:
            data["gap_alone"][:, number] = gaps[:, list(map(singles.index, sets[number]))].mean(1)
    return Validation(data, pairs, found.record).issue_warnings()


def _validate_steering(
    experiment: Experiment, steering: Steering, pairs: list[Pair], n_random: int
) -> Validation:
    """Compare a steering with its controls. Each is subtracted on clean and added on corrupt."""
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
    notes = head_sets.overlap_warning(fitted_scenarios(steering.record), pairs)
    against = "flipped labels" if flipped else "random directions"
    arguments = ValidationArguments(
        steering=steering.descriptions, ablation=None, n_random=int(n_random), against=against
    )
    runs, names = list(zip(*columns, strict=True)).__getitem__, [places] * len(steerings)
    return _compare(experiment, pairs, encoded, runs, names, notes, arguments).issue_warnings()


def _compare(
    experiment: Experiment,
    pairs: list[Pair],
    encoded: list[TokenPair],
    runs: Callable[[int], Sequence[Pass]],
    names: list[str],
    notes: list[str],
    arguments: ValidationArguments,
) -> Validation:
    """Score both prompts of each pair under each named set, of which the chosen one is first.

    `runs` makes those passes for a pair's index, set by set.
    """
    scores = score_pairs(experiment, "validate", encoded, runs, 2 * len(names), with_mass=True)
    data = unedited_data(pairs, scores)
    edited = scores[:, EDITED].reshape(len(pairs), len(names), len(SIDES), -1)
    for index, side in enumerate(SIDES):
        data[f"edited_{side}"] = ("pair", "set"), edited[:, :, index, METRIC]
        data[f"edited_{side}_margin"] = ("pair", "set"), edited[:, :, index, MARGIN]
    record = experiment.record(pairs, arguments, dict.fromkeys(notes))
    return Validation(data.assign_coords(head_sets.set_coords(names)), pairs, record)


def _check_column(cell: Cell, names: Sequence[int | str]) -> None:
    """Refuse a cell whose token column or span these pairs do not have."""
    is_moved = cell.at == "each" and cell.columns != len(names)
    if is_moved or (cell.position is not None and cell.position not in names):
        raise TomlensError(
            f"These pairs do not have the column of {cell!r}. Use pairs of the same layout, or "
            "name a place with at=."
        )


def _without_overlap(patches: list[Patch]) -> tuple[Patch, ...]:
    """Trim patches so that none overlap, since a head may be chosen in spans that share tokens."""
    written: dict[tuple[str, int, int | None], set[int]] = defaultdict(set)
    trimmed = []
    for patch in patches:
        done = written[patch.site, patch.layer, patch.head]
        trimmed.append(patch.within(set(patch.positions) - done))
        done.update(patch.positions)
    return tuple(trimmed)
