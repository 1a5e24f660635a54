"""`evaluate_circuit`: whether a set of heads is enough, and whether it is needed."""

from collections.abc import Iterable
from itertools import product
from typing import Unpack

import numpy as np

from tomlens.engine.model.view import Model
from tomlens.engine.run.experiment import Experiment
from tomlens.engine.run.options import RunOptions, public_method
from tomlens.engine.run.scoring import EDITED, METRIC, score_pairs, unedited_data
from tomlens.engine.runners.jobs import Pass
from tomlens.engine.text.columns import choose_columns
from tomlens.errors import TomlensError, check_count
from tomlens.methods.circuits.result import MEASURES, Circuit
from tomlens.methods.patching.heads import (
    few_sets,
    leaks,
    list_heads,
    query_head,
    random_sets,
    set_labels,
)
from tomlens.methods.patching.replacement import SIDES, Replacement
from tomlens.results.cells import Cell, label
from tomlens.stories.items import group_labels
from tomlens.stories.pair import Pair, check_pairs


@public_method()
def evaluate_circuit(
    model: Model,
    heads: Iterable[Cell | tuple[int, int]],
    pairs: Iterable[Pair],
    *,
    at: str = "last",
    sizes: Iterable[int] | None = None,
    n_random: int = 10,
    **options: Unpack[RunOptions],
) -> Circuit:
    """The gap that is left with only the first k heads, and that is lost without them.

    Heads are ablated to their mean over both prompts of the pairs, which should be held out.

    Args:
        heads: The best first: `.top(k)`, or a list of `(layer, head)`.
        at: Where heads are ablated: "last", "all" or a span's name. Elsewhere all of them run.
        sizes: The values of k; by default 1, 2, 4 and so on, and all.
        n_random: Random sets from the same layers. The other arguments are those of `patch`.
    """
    pairs = check_pairs(pairs)
    check_count("n_random", n_random)
    experiment = Experiment(model, **options)
    view = experiment.view
    if not isinstance(at, str):
        raise TomlensError(f"at is {at!r}. Use 'last', 'all' or a span's name.")
    if not (given := list_heads(heads)):
        raise TomlensError("There are no heads. Give sweep.top(k), or a list of (layer, head).")
    chosen = list(dict.fromkeys(query_head(cell, at, view) for cell in given))
    ks = _sizes(sizes, len(chosen))
    encoded = experiment.encode(pairs)
    columns = choose_columns(encoded, at, linked=False)
    replacement = Replacement(experiment, encoded, group_labels(pairs), columns, "head", "mean")
    sets = [chosen, *random_sets(chosen, view, n_random, experiment.seed)]
    notes = leaks(given, pairs) + few_sets(sets, n_random)

    layers = experiment.layers(None, "head")
    every = list(product(layers, range(view.n_heads)))
    ablated = [tuple(every)]
    for members, k, measure in product(sets, ks, MEASURES):
        inside = {(head.layer, head.head) for head in members[:k]}
        ablated.append(tuple(h for h in every if (h in inside) == (measure == "necessity")))
    distinct = {members: number for number, members in enumerate(dict.fromkeys(ablated))}

    def passes(index: int) -> list[Pass]:
        means = {
            (s, *h): replacement.edits(index, s, 0, h[0], [h[1]])[0] for s in SIDES for h in every
        }
        return [
            Pass(replacement.item(index, side), tuple(means[side, *head] for head in members))
            for members, side in product(distinct, SIDES)
        ]

    replacement.prepare(layers)
    scores = score_pairs(experiment, "circuit", encoded, passes, 2 * len(distinct))
    gaps = -np.diff(scores[:, EDITED, METRIC].reshape(len(pairs), -1, 2))[..., 0]
    gaps = gaps[:, [distinct[members] for members in ablated]]
    data = unedited_data(pairs, scores).assign(
        gap_with_none=("pair", gaps[:, 0]),
        gaps=(
            ("pair", "set", "size", "measure"),
            gaps[:, 1:].reshape(len(pairs), len(sets), len(ks), 2),
        ),
    )
    data = data.assign_coords(
        set=set_labels(len(sets)),
        size=ks,
        measure=list(MEASURES),
        heads=(
            "set",
            [", ".join(label(h.layer, h.head, None) for h in members) for members in sets],
        ),
    )
    record = experiment.record(
        pairs, {"heads": [[h.layer, h.head] for h in chosen], "at": at, "n_random": int(n_random)}
    )
    return Circuit(data, pairs, record | {"notes": notes}).issue_warnings()


def _sizes(given: Iterable[int] | None, most: int) -> list[int]:
    if given is None:
        return sorted({most, *(2**n for n in range(most.bit_length()))})
    sizes = list(given) if isinstance(given, Iterable) else [given]
    for size in sizes:
        check_count("A size", size)
    if not sizes or max(sizes) > most:
        raise TomlensError(f"sizes is {sizes}. Give numbers from 1 to {most}, the number of heads.")
    return sorted(set(map(int, sizes)))
