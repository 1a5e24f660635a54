"""The values of a site, as a labelled array that holds only the tokens asked for."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from tomlens.edits.sites import layer_axis
from tomlens.engine.run.experiment import Experiment
from tomlens.engine.runners.jobs import Item, Positions, fit_keys
from tomlens.engine.runners.metrics import check_finite
from tomlens.engine.text.columns import choose_columns
from tomlens.engine.text.tokens import Prompt, TokenPair
from tomlens.errors import TomlensError


def read_values(
    experiment: Experiment, pairs: Sequence[TokenPair], site: str, at: str, layers: list[int]
) -> xr.DataArray:
    """Laid out as `tomlens.activations` describes."""
    sides = ("clean", "corrupt")[: len(pairs[0].prompts)]
    prompts: list[Prompt] = [getattr(pair, side) for pair in pairs for side in sides]
    longest = max(map(len, prompts))

    names: list[Any] = list(range(longest))
    tokens: list[list[Positions]] = [[(p,) for p in range(len(prompt))] for prompt in prompts]
    if at != "each":
        columns = choose_columns(pairs, at or "last")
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
    values = np.full((len(prompts), len(layers), heads or 1, len(names), unit), np.nan, np.float32)

    needed = [tuple(sorted(set().union(*of_prompt))) for of_prompt in tokens]

    def keep(index: int, read: Float[Tensor, "layer pos *site"]) -> None:
        check_finite(pairs[index // len(sides)].name, read, "an activation")
        read = fit_keys(read, longest) if site == "pattern" else read
        for column, positions in enumerate(tokens[index]):
            rows = [needed[index].index(position) for position in positions]
            mean = read[:, rows].float().mean(1).reshape(len(layers), -1, unit)
            values[index, :, :, column] = mean.cpu().numpy()
        bar.update()

    with experiment.bar(f"read {site}", len(prompts), " prompts") as bar:
        if site == "pattern" and at != "each":
            for index, prompt in enumerate(prompts):
                for column, queries in enumerate(tokens[index]):
                    if queries:
                        mean = mean_attention(experiment, prompt.item, layers, queries)
                        check_finite(pairs[index // len(sides)].name, mean, "an activation")
                        values[index, :, :, column] = fit_keys(mean, longest)
                bar.update()
        else:
            experiment.runner.read([prompt.item for prompt in prompts], site, layers, keep, needed)

    last = "key" if site == "pattern" else "unit"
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
    """Attention from these tokens, averaged, on the CPU. No whole pattern is ever kept."""
    total = torch.zeros(len(layers), experiment.view.n_heads, len(item.prompt), device="cpu")

    def add(layer: int, _: Positions, pattern: Float[Tensor, "query head key"]) -> None:
        total[layers.index(layer)] += pattern.float().sum(0).cpu()

    experiment.runner.attention(item, layers, queries, add)
    return total / len(queries)
