"""`path_patch`: each head's effect along its direct path to chosen heads, or to the logits.

A pair has a clean and a corrupt prompt, and one of them is run twice for each *sender* head. The
first run takes the sender's output from the other prompt, holds the heads in between at their
unpatched values, and records the input of the *receivers*. The second run patches in only that
input, and is scored. The result is a `Sweep`, as from `patch`, with a score for each pair and
sender.
"""

from collections.abc import Iterable
from typing import Any, Unpack

import xarray as xr

from tomlens.edits.sites import layer_axis
from tomlens.engine.model.view import Model, ModelView
from tomlens.engine.run.experiment import Experiment
from tomlens.engine.run.options import RunOptions, public_method
from tomlens.engine.run.scoring import EDITED, METRIC, score_pairs, unedited_data
from tomlens.engine.runners.jobs import Copy, Pass, Patch
from tomlens.engine.text.columns import check_strict, choose_columns, count_unpatched
from tomlens.errors import TomlensError, check_choice
from tomlens.methods.patching.heads import list_heads, query_head
from tomlens.methods.patching.replacement import UNPATCHED, Side, swap
from tomlens.methods.patching.result import Sweep, SweepArguments
from tomlens.results.cells import Cell
from tomlens.stories.pair import Pair, check_pairs

LOGITS = "logits"


@public_method()
def path_patch(
    model: Model,
    pairs: Iterable[Pair],
    receivers: str | tuple[int, int] | Iterable[Cell | tuple[int, int]] = LOGITS,
    into: str | None = None,
    *,
    at: str = "last",
    layers: int | Iterable[int] | None = None,
    hold_mlps: bool = False,
    direction: str = "denoise",
    align: str = "end",
    **options: Unpack[RunOptions],
) -> Sweep:
    """Patch each sender head with all other heads held fixed, and let only the receivers see it.

    Args:
        model: A model from `tomlens.load_model`, or any TransformerLens model.
        pairs: The pairs of a clean and a corrupt prompt.
        receivers: "logits", or heads: `.top(k)` or a list of `(layer, head)`.
        into: Which input of the receiving heads: "q", "k" or "v".
        at: The tokens at which senders write and receivers read: "last", "all" or a span's name.
        layers: The layers of the senders. By default all below the highest receiver.
        hold_mlps: Hold the MLPs on the path fixed too.
        direction: As in `patch`.
        align: As in `patch`.
        **options: The common arguments: see `tomlens.RunOptions`.

    Returns:
        A sweep over the sender heads.

    Examples:
        >>> to_logits = tomlens.path_patch(model, pairs[:6])
        >>> to_values = tomlens.path_patch(model, pairs[:6], to_logits.top(1), "v")
    """
    pairs = check_pairs(pairs)
    check_choice("direction", direction, ("denoise", "noise"))
    check_choice("align", align, ("end", "strict"))
    check_choice("hold_mlps", hold_mlps, (False, True))
    experiment = Experiment(model, **options)
    view = experiment.view
    heads = _receivers(receivers, into, view)
    if at in ("each", "spans", None) or (not heads and at != "last"):
        raise TomlensError(
            f"at is {at!r}. Only 'last' has a direct path to the logits; for heads it may also be "
            "'all' or a span's name."
        )
    top = max((layer for layer, _ in heads), default=view.n_layers)
    with_heads = experiment.layers(None, "head")
    below = [layer for layer in with_heads if layer < top] or with_heads[:1]
    senders = experiment.layers(below if layers is None else layers, "head")
    if senders[-1] >= top:
        raise TomlensError(
            f"The highest receiver is in layer {top}, which cannot read a sender in layer "
            f"{senders[-1]}. Choose receivers above their senders."
        )
    if unreached := [head for head in heads if head[0] <= senders[0]]:
        raise TomlensError(
            f"The receiver {unreached[0]} is not above any sender. Choose receivers above "
            "their senders."
        )
    encoded = experiment.encode(pairs)
    columns = choose_columns(encoded, at)
    if align == "strict":
        check_strict(encoded, columns, same_positions=False)
    if count_unpatched(encoded, columns):
        columns.notes.append(UNPATCHED)

    side: Side = "corrupt" if direction == "denoise" else "clean"
    # A head is named by its queries; with grouped queries it shares its keys and values.
    group = view.n_heads // (view.heads(str(into)) or 1)
    inputs = dict.fromkeys((str(into), layer, head // group) for layer, head in heads)
    # Where the second run writes, as (site, layer, head). For the logits it is the final stream.
    targets: list[tuple[str, int, int | None]] = [*inputs] or [("resid_post", top - 1, None)]
    keys = list(dict.fromkeys(target[:2] for target in targets))
    cells = [(layer, head) for layer in senders for head in range(view.n_heads)]

    def passes(index: int) -> list[Pass]:
        """Make one pair's first runs, and return the second runs, one for each sender."""
        item = getattr(encoded[index], side).item
        positions, other = swap(encoded[index], columns.by_pair[index][0], side)
        own, held = Copy(item, positions), {}
        for layer in senders:
            held[layer] = [Patch("head", n, None, positions, own) for n in below if n > layer]
            if hold_mlps:
                held[layer] += [Patch("mlp", n, None, positions, own) for n in range(layer, top)]
        first = [Pass(item, (Patch("head", n, h, positions, other), *held[n])) for n, h in cells]
        recorded, runs = experiment.runner.record(first, keys, positions), []
        for (sender, _), read in zip(cells, recorded, strict=True):
            above = [t for t in targets if t[1] > sender or not heads]
            runs.append(Pass(item, tuple(Patch(*t, positions, read[t[:2]]) for t in above)))
        return runs

    for site in dict.fromkeys(["head", targets[0][0]]):
        experiment.check_writable(encoded[0], site, senders if site == "head" else [keys[0][1]])
    scores = score_pairs(experiment, "path patch", encoded, passes, len(cells))
    grid = xr.DataArray(
        scores[:, EDITED, METRIC].reshape(len(pairs), len(senders), -1).copy(),
        {"layer": layer_axis("head", senders), "head": range(view.n_heads)},
        ("pair", "layer", "head"),
    )
    arguments = SweepArguments(
        site="head",
        at=at,
        layers=senders,
        ablation=None,
        receivers=list(map(list, heads)),
        into=into,
        hold_mlps=hold_mlps,
        direction=direction,
        align=align,
    )
    data = unedited_data(pairs, scores).assign(scores=grid)
    return Sweep(data, pairs, experiment.record(pairs, arguments, columns.notes)).issue_warnings()


def _receivers(given: Any, into: str | None, view: ModelView) -> list[tuple[int, int]]:
    """Check the receivers, and return them as `(layer, head)`. For the logits the list is empty."""
    if isinstance(given, str):
        check_choice("receiver", given, [LOGITS])
        if into is not None:
            raise TomlensError("into names an input of heads. Leave it out for the logits.")
        return []
    check_choice("value of into", into, ("q", "k", "v"))
    listed = list_heads(given, "There are no receivers. Give .top(k), or a list of (layer, head).")
    heads = (query_head(one, "last", view) for one in listed)
    return list(dict.fromkeys((head.layer, head.head) for head in heads))
