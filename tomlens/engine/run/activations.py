"""Functions that run prompts with no patches, and collect their activations at one site.

A site is a kind of activation, such as "resid" or "head". Each prompt is one `Piece` of work for
the scoring loop (`loop.py`), which shows progress, shares the pieces among processes and saves
finished ones to the checkpoint. The user's `edits=` do apply.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from tomlens.edits.places import check_dictionary
from tomlens.edits.sites import layer_axis
from tomlens.engine.editing.dictionary import Dictionary
from tomlens.engine.run.experiment import Experiment
from tomlens.engine.run.loop import Done, Finished, Piece
from tomlens.engine.runners.jobs import Item, Positions, Progress, fit_keys
from tomlens.engine.text.columns import choose_columns
from tomlens.engine.text.tokens import Prompt, TokenPair
from tomlens.errors import TomlensError, warn

# Finished prompts go to the loop in batches of this size, since it may write a file each time.
_PROMPTS_AT_ONCE = 16


def read_prompts(
    experiment: Experiment,
    label: str,
    pieces: Sequence[Piece],
    site: str,
    layers: Sequence[int],
    reduce: Callable[[int, Float[Tensor, "layer pos *site"]], Tensor],
    positions: Sequence[Positions] | None = None,
) -> list[np.ndarray]:
    """Return an array for each prompt, made from its activations at a site in these layers.

    Args:
        label: The name of this work on the progress bar and in the checkpoint.
        pieces: One piece for each prompt, with that prompt as its only item.
        reduce: A function that takes a piece's index and its activations, and returns what to keep.
        positions: For each piece, the tokens to read. By default all are read.
    """
    runner = experiment.runner

    def compute(todo: list[int], progress: Progress, done: Done) -> None:
        waiting: Finished = {}

        def receive(number: int, values: Tensor) -> None:
            waiting[todo[number]] = reduce(todo[number], values).float().cpu().numpy().copy()
            if len(waiting) == _PROMPTS_AT_ONCE:
                done(waiting)
                waiting.clear()
            progress(1)

        items = [pieces[index].items[0] for index in todo]
        runner.read(items, site, layers, receive, positions and [positions[n] for n in todo])
        done(waiting)

    return experiment.loop.run(label, pieces, compute, unit="prompts", what="an activation")


def prompt_pieces(pairs: Sequence[TokenPair]) -> list[Piece]:
    """A piece for each prompt of each pair: the clean one, and then the corrupt one."""
    return [Piece(pair.name, [prompt.item]) for pair in pairs for prompt in pair.prompts]


def choose_dictionary(
    experiment: Experiment, features: Any, site: str, layers: Sequence[int]
) -> Dictionary:
    """Check the argument `features`, a sparse autoencoder, against a call's site and layers."""
    check_dictionary(features, site)
    if len(layers) > 1:
        raise TomlensError("A dictionary is for one layer. Name it, as in layers=8.")
    return experiment.binder.dictionary(features, site, layers[0])


def read_values(
    experiment: Experiment,
    pairs: Sequence[TokenPair],
    site: str,
    at: Any,
    layers: list[int],
    dictionary: Dictionary | None = None,
) -> xr.DataArray:
    """The activations of a site, averaged over the tokens of each column that `at` names.

    A column is a place in the text that is read as a unit, such as one token, a named span or the
    last token. The array's axes are pair, side (clean or corrupt), layer, head, position (the
    column) and unit. Axes that do not apply are dropped, as `tomlens.activations` describes. With a
    `dictionary`, its features take the place of the units.
    """
    sides = ("clean", "corrupt")[: len(pairs[0].prompts)]
    prompts: list[Prompt] = [getattr(pair, side) for pair in pairs for side in sides]
    longest = max(map(len, prompts))

    names: list[Any] = list(range(longest))
    tokens: list[list[Positions]] = [[(p,) for p in range(len(prompt))] for prompt in prompts]
    at = at.tolist() if isinstance(at, np.ndarray) else at
    if at != "each":
        columns = choose_columns(pairs, "last" if at is None else at)
        names = list(columns.names)
        if len(sides) == 1 and "change" in names:
            raise TomlensError(
                "The texts differ in their number of sentences, so their spans do not "
                "correspond. Use at='each', or pairs with named spans."
            )
        tokens = [
            [getattr(c, side) for c in of_pair] for of_pair in columns.by_pair for side in sides
        ]

    view = experiment.view
    heads = view.heads(site)
    unit = longest if site == "pattern" else view.common_width(site, layers)
    unit = dictionary.size if dictionary else unit
    values = np.empty((len(prompts), len(layers), heads or 1, len(names), unit), np.float32)

    needed = [tuple(sorted(set().union(*of_prompt))) for of_prompt in tokens]
    if dictionary:
        used = [(prompt.item, positions) for prompt, positions in zip(prompts, needed, strict=True)]
        for warning in dictionary.check_fit(experiment.runner, used)[1]:
            warn(warning)

    # For each prompt, the columns that have tokens in it. The others stay NaN.
    filled = [[n for n, positions in enumerate(of_prompt) if positions] for of_prompt in tokens]

    def by_column(means: list[Tensor]) -> Float[Tensor, "layer head column unit"]:
        shape = len(layers), heads or 1, unit
        return (
            torch.stack([one.reshape(shape) for one in means], 2)
            if means
            else torch.zeros(*shape[:2], 0, unit)
        )

    def average(index: int, read: Float[Tensor, "layer pos *site"]) -> Tensor:
        read = fit_keys(read, longest) if site == "pattern" else read
        read = dictionary.encode(read) if dictionary else read
        rows = ([needed[index].index(p) for p in tokens[index][n]] for n in filled[index])
        return by_column([read[:, some].float().mean(1) for some in rows])

    def average_attention(index: int) -> np.ndarray:
        item, queries = prompts[index].item, (tokens[index][n] for n in filled[index])
        means = [fit_keys(mean_attention(experiment, item, layers, q), longest) for q in queries]
        return by_column(means).cpu().numpy()

    label, pieces = f"read {site}", prompt_pieces(pairs)
    if site == "pattern" and at != "each":
        found = experiment.loop.map(
            label, pieces, average_attention, unit="prompts", what="an activation"
        )
    else:
        found = read_prompts(experiment, label, pieces, site, layers, average, needed)
    while found:  # one at a time, so that each is freed once it is copied
        index = len(found) - 1
        values[index] = np.nan
        values[index][:, :, filled[index]] = found.pop()
    last = "key" if site == "pattern" else "feature" if dictionary else "unit"
    array = xr.DataArray(
        values.reshape(len(pairs), len(sides), *values.shape[1:]),
        dims=("pair", "side", "layer", "head", "position", last),
        coords={
            "pair": np.arange(len(pairs)),
            "side": list(sides),
            "layer": layer_axis(site, layers),
            "head": np.arange(heads or 1),
            "position": names,
        },
        name=site,
        attrs=view.describe() | {"at": at},
    )
    if at == "each":
        words = [experiment.encoder.words(p) + [""] * (longest - len(p)) for p in prompts]
        by_pair = np.reshape(words, (len(pairs), len(sides), longest))
        array.coords["token"] = ("pair", "side", "position"), by_pair
    unused = {"side": len(sides) == 1, "head": not heads, "position": at not in ("each", "spans")}
    array = array.squeeze([dim for dim, drop in unused.items() if drop], drop=True)
    return array.rename(pair="item") if len(sides) == 1 else array


def mean_attention(
    experiment: Experiment, item: Item, layers: Sequence[int], queries: Positions
) -> Float[Tensor, "layer head key"]:
    """The mean attention from these tokens to each key. No whole pattern is ever kept."""
    total = torch.zeros(len(layers), experiment.view.n_heads, len(item.prompt), device="cpu")

    def add(layer: int, _: Positions, pattern: Float[Tensor, "query head key"]) -> None:
        total[layers.index(layer)] += pattern.float().sum(0).cpu()

    experiment.runner.attention(item, layers, queries, add)
    return total / len(queries)
