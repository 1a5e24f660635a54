"""`attribute` (direct logit attribution) and `logit_lens`, which read the residual stream.

Both run the two prompts of each pair, *clean* and *corrupt*, with no patches. They measure the
logit of the pair's *answer* minus that of its *foil*, the competing word, which is normally right
after the corrupt prompt. `attribute` splits that difference among the heads and MLPs that write it,
and `logit_lens` reads it after each block. `reader.py` has the steps that they share.
"""

from collections.abc import Iterable
from typing import Unpack

import einops
import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from tomlens.engine.model.view import Model
from tomlens.engine.run.activations import read_prompts
from tomlens.engine.run.options import RunOptions, public_method
from tomlens.engine.run.unembedding import NO_ATTENTION, SPREAD, Unembedding
from tomlens.engine.runners.jobs import Pass
from tomlens.engine.text.columns import choose_columns
from tomlens.errors import TomlensError, check_choice
from tomlens.methods.attribution.reader import Reader
from tomlens.methods.attribution.result import Attribution, Reading, Readings
from tomlens.stories.pair import Pair

# For each value of `site`, the terms of `Unembedding.decompose` that add up to it. All other terms
# go into the result's `rest`.
_SITES = {
    "head": ["head"],
    "attn": ["head", "attention biases"],
    "mlp": ["mlp"],
    "layer": ["head", "attention biases", NO_ATTENTION, "mlp"],
}


@public_method(without=["metric"])
def attribute(
    model: Model, pairs: Iterable[Pair], site: str = "head", **options: Unpack[RunOptions]
) -> Attribution:
    """Direct logit attribution: split the logit difference into what each part writes to it.

    The difference is that between the first tokens of the answer and the foil. In a set of
    answers, each counts by its share of the set's probability.

    Args:
        model: A model from `tomlens.load_model`, or any TransformerLens model.
        pairs: The pairs, of which both prompts are read.
        site: The parts to split it into: each "head", "attn", "mlp" or whole "layer".
        **options: The common arguments: see `tomlens.RunOptions`.

    Returns:
        What each part adds on each prompt, and the `rest`.

    Examples:
        >>> tomlens.attribute(model, pairs).values.dims
        ('pair', 'side', 'layer', 'head')
    """
    check_choice("site", site, _SITES)
    reader = Reader(model, pairs, options)
    reader.check_first_tokens()
    if reader.experiment.edits.low_rank:
        raise TomlensError("attribute reads the model's own weights. Call it with no adapter.")
    experiment, unembedding = reader.experiment, Unembedding(reader.experiment.view)
    axis = "resid_post" if site == "layer" else site
    layers = experiment.layers(None, axis)
    data = reader.unedited()

    def decompose(index: int) -> dict[str, Tensor]:
        item = reader.prompts[index].item
        (read,) = experiment.runner.record([Pass(item)], unembedding.keys(), (item.last,))
        with experiment.view.inference(), experiment.view.widened():
            return unembedding.decompose(item, read)

    def flattened(index: int) -> np.ndarray:
        return torch.cat([part.flatten().cpu() for part in decompose(index).values()]).numpy()

    rows = np.stack(experiment.loop.map("attribute", reader.pieces, flattened, unit="prompts"))
    shapes = {name: part.shape for name, part in decompose(0).items()}
    found = dict(zip(shapes, einops.unpack(rows, list(shapes.values()), "prompt *"), strict=True))
    totals = {name: part.reshape(len(rows), -1).sum(1) for name, part in found.items()}
    _check_sum(np.sum(list(totals.values()), axis=0), data, experiment.view.tolerance)

    by_layer = {name: part.sum(2) if name == "head" else part for name, part in found.items()}
    summed = np.sum([by_layer[name] for name in _SITES[site] if name in by_layer], axis=0)
    values = found["head"] if site == "head" else summed
    rest = {name: total for name, total in totals.items() if name not in _SITES[site]}
    if all(len(prompt.item.answers) == 2 for prompt in reader.prompts):
        del rest[SPREAD]
    data["rest"] = ("pair", "side", "source"), reader.by_side(np.stack(list(rest.values()), 1))
    data = data.assign_coords(source=list(rest))
    direct = Reading(reading="direct", part=site, site=axis, at="last")
    return reader.result(Attribution, data, values[:, layers], axis, layers, **direct)


@public_method(without=["metric"])
def logit_lens(
    model: Model,
    pairs: Iterable[Pair],
    *,
    at: str = "last",
    layers: int | Iterable[int] | None = None,
    **options: Unpack[RunOptions],
) -> Readings:
    """Read the logit difference after each block, through the model's own unembedding.

    The difference is that between the first tokens of the answer and the foil.

    Args:
        model: A model from `tomlens.load_model`, or any TransformerLens model.
        pairs: The pairs, of which both prompts are read.
        at: Which tokens, as in `patch`. A span of several tokens is read at its last.
        layers: By default all.
        **options: The common arguments: see `tomlens.RunOptions`.

    Returns:
        The logit difference on each prompt, by layer and, where several are read, by position.

    Examples:
        >>> figure = tomlens.logit_lens(model, pairs).plot(side="clean")
    """
    reader = Reader(model, pairs, options)
    reader.check_first_tokens()
    view, columns = reader.experiment.view, choose_columns(reader.encoded, at)
    layers, unembedding = view.resolve_layers(layers), Unembedding(view)
    tokens = reader.tokens(columns, allow_empty=False)

    def read(index: int, resid: Float[Tensor, "layer pos d_model"]) -> Tensor:
        ends = [column[-1] for column in tokens[index]]
        lens = unembedding.lens(reader.prompts[index].item, resid[:, ends])
        return lens if columns.swept else lens[:, 0]

    data, site = reader.unedited(), "resid_post"
    values = read_prompts(reader.experiment, f"read {site}", reader.pieces, site, layers, read)
    lens = Reading(reading="lens", site=site, at=columns.at)
    return reader.result(Readings, data, np.stack(values), site, layers, columns, **lens)


def _check_sum(total: np.ndarray, data: xr.Dataset, tolerance: float) -> None:
    """Refuse an attribution whose parts do not add up to the measured logit difference."""
    measured = np.stack([data["clean"], data["corrupt"]], axis=1).ravel()
    error = np.abs(total - measured).max()
    if not error <= tolerance * (1 + np.abs(measured).max()):
        raise TomlensError(
            f"The parts miss the logit difference by {error:.3g}: this model's stream is not a "
            "plain sum of its heads and MLPs, or edits write to it. Use path_patch instead."
        )
