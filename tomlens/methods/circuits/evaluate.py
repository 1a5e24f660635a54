"""`evaluate_circuit`: test whether a set of heads is enough for the task, and needed for it.

Each pair has a clean and a corrupt prompt (its *sides*) with different right answers. The *gap* is
the metric, by default the logit difference between those answers, on the clean prompt minus that on
the corrupt one. *Faithfulness* is the share of the gap that is left when all heads outside the set
are ablated, and *necessity* is the share that is lost when the set itself is. Random sets from the
same layers are the control.
"""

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
from tomlens.methods.circuits.result import MEASURES, Circuit, CircuitArguments
from tomlens.methods.patching import heads as head_sets
from tomlens.methods.patching.heads import list_heads, query_head, random_sets
from tomlens.methods.patching.replacement import SIDES, Replacement
from tomlens.results.cells import Cell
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
    """Measure how much of the gap is left with only the first k heads, and is lost without them.

    Heads are ablated to their mean over both prompts of all pairs.

    Args:
        model: A model from `tomlens.load_model`, or any TransformerLens model.
        heads: The heads, best first: `.top(k)`, or a list of `(layer, head)`.
        pairs: Pairs that the heads were not chosen on.
        at: Where heads are ablated: "last", "all" or a span's name. Elsewhere all of them run.
        sizes: The values of k. By default 1, 2, 4 and so on, and all heads.
        n_random: How many random sets from the same layers to compare with.
        **options: The common arguments: see `tomlens.RunOptions`.

    Returns:
        The faithfulness and necessity of each size of set, beside those of the random sets.

    Examples:
        >>> heads = tomlens.patch(model, pairs[:6], "head").top(2)
        >>> circuit = tomlens.evaluate_circuit(model, heads, pairs[6:], n_random=2)
        >>> figure = circuit.plot()
    """
    pairs = check_pairs(pairs)
    check_count("n_random", n_random)
    experiment = Experiment(model, **options)
    view = experiment.view
    if not isinstance(at, str):
        raise TomlensError(f"at is {at!r}. Use 'last', 'all' or a span's name.")
    given = list_heads(heads)
    chosen = list(dict.fromkeys(query_head(cell, at, view) for cell in given))
    ks = _sizes(sizes, len(chosen))
    encoded = experiment.encode(pairs)
    columns = choose_columns(encoded, at, linked=False)
    replacement = Replacement(experiment, encoded, group_labels(pairs), columns, "head", "mean")
    sets = [chosen, *random_sets(chosen, view, n_random, experiment.seed)]
    notes = head_sets.leak_warning(given, pairs) + head_sets.few_sets_warning(sets, n_random)

    layers = experiment.layers(None, "head")
    every = list(product(layers, range(view.n_heads)))
    # The heads to ablate in each run: first all of them, and then for each set and size those
    # outside it (faithfulness) and those inside it (necessity). Equal runs are made once.
    ablated = [tuple(every)]
    for members, k, measure in product(sets, ks, MEASURES):
        inside = {(head.layer, head.head) for head in members[:k]}
        ablated.append(tuple(h for h in every if (h in inside) == (measure == "necessity")))
    distinct = {members: number for number, members in enumerate(dict.fromkeys(ablated))}

    def passes(index: int) -> list[Pass]:
        """The runs of one pair: its clean and its corrupt prompt under each distinct ablation."""
        means = {
            (side, layer): replacement.patches(index, side, 0, layer, range(view.n_heads))
            for side, layer in product(SIDES, layers)
        }
        return [
            Pass(replacement.item(index, side), tuple(means[side, n][h] for n, h in members))
            for members, side in product(distinct, SIDES)
        ]

    replacement.prepare(layers)
    scores = score_pairs(experiment, "circuit", encoded, passes, 2 * len(distinct))
    # Clean minus corrupt, for each pair and ablation.
    gaps = -np.diff(scores[:, EDITED, METRIC].reshape(len(pairs), -1, 2))[..., 0]
    gaps = gaps[:, [distinct[members] for members in ablated]]
    data = unedited_data(pairs, scores)
    data["gap_with_none"] = "pair", gaps[:, 0]
    by_set = gaps[:, 1:].reshape(len(pairs), len(sets), len(ks), len(MEASURES))
    data["gaps"] = ("pair", "set", "size", "measure"), by_set
    coords = head_sets.set_coords(head_sets.set_names(sets))
    data = data.assign_coords(set=coords["set"], size=ks, measure=list(MEASURES))
    data.coords["heads"] = coords["heads"]
    stored = [[head.layer, head.head] for head in chosen]
    arguments = CircuitArguments(heads=stored, at=at, n_random=int(n_random))
    return Circuit(data, pairs, experiment.record(pairs, arguments, notes)).issue_warnings()


def _sizes(given: Iterable[int] | None, count: int) -> list[int]:
    """Check the sizes of set that a user asks for, or choose them for `count` heads."""
    if given is None:
        return sorted({count, *(2**n for n in range(count.bit_length()))})
    sizes = list(given) if isinstance(given, Iterable) else [given]
    for size in sizes:
        check_count("A size", size)
    if not sizes or max(sizes) > count:
        raise TomlensError(
            f"sizes is {sizes}. Give numbers from 1 to {count}, the number of heads."
        )
    return sorted(set(map(int, sizes)))
