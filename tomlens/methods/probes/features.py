"""Collects the activations that probes read, for `probe`, `apply_probes` and `show_probe`.

A *site* is a kind of activation, such as "head" or "resid". Probes have one site of their own,
"slices": the attention output cut into as many equal parts as there are heads. A *statement* is one
labelled text, and a *unit* is one dimension of its activation vector.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import xarray as xr
from jaxtyping import Float
from torch import Tensor

from tomlens.edits import sites
from tomlens.engine.run.activations import prompt_pieces, read_prompts
from tomlens.engine.run.experiment import Experiment
from tomlens.errors import TomlensError, check_choice
from tomlens.methods.probes import positions
from tomlens.methods.probes.cells import SLICES
from tomlens.methods.probes.positions import At, Name
from tomlens.stories.pair import Pair

SITES = (*(site for site in sites.SITES if site != "pattern"), SLICES)


def check_place(site: str, at: At) -> str | int | list[str]:
    """Refuse a site with no vector of a fixed size, or a malformed `at`. Returns a plain `at`."""
    check_choice("site", site, SITES)
    return positions.checked(at)


def count_heads(experiment: Experiment, site: str) -> int:
    """The number of probes in a layer, which is 1 for a site with no heads."""
    return experiment.view.n_heads if site == SLICES else experiment.view.heads(site) or 1


def collect(
    experiment: Experiment,
    items: Sequence[Any],
    site: str,
    at: At,
    layers: list[int],
    names: Sequence[Name] | None = None,
) -> xr.DataArray:
    """Run each text once, and return its activations over statement, layer, head and unit.

    A site with no heads gets a head axis of size 1. If `at` asks for several positions, there is an
    axis of them before the units. The coordinate `seen` is the number of characters of each text
    that the model has read at each position. Along sentences or tokens, `length` counts those.

    Args:
        names: The positions of probes that were fitted before, which take the place of those that
            `at` would find in these items.
    """
    view, heads = experiment.view, count_heads(experiment, site)
    if site == SLICES and view.cfg.d_model % heads:
        raise TomlensError("This model's width does not divide into slices. Use site='head'.")
    site = "attn" if site == SLICES else site
    view.common_width(site, layers)
    encoded = experiment.encode(items)
    prompts = [prompt for pair in encoded for prompt in pair.prompts]
    series = names or positions.series(encoded, at)
    wanted: Sequence[Any] = series or [at]
    located = (positions.locate(encoded, name, bool(series)) for name in wanted)
    tokens = list(zip(*located, strict=True))
    needed = [tuple(sorted(set().union(*of_prompt))) for of_prompt in tokens]

    def average(index: int, read: Float[Tensor, "layer pos *site"]) -> Tensor:
        read = read.float().reshape(*read.shape[:2], heads, -1)
        rows = (np.searchsorted(needed[index], some).tolist() for some in tokens[index])
        return torch.stack([read[:, some].mean(1) for some in rows], dim=2)

    pieces = prompt_pieces(encoded)
    found = read_prompts(experiment, f"read {site}", pieces, site, layers, average, needed)
    values = np.empty((len(found), *found[0].shape), np.float32)
    for index in reversed(range(len(found))):  # one at a time, so that each is freed once copied
        values[index] = found.pop()

    texts = [text for item in items for text in _texts(item)]
    seen = list(map(positions.characters_seen, texts, prompts, tokens))
    coords: dict[str, Any] = {
        "statement": range(len(values)),
        "layer": sites.layer_axis(site, layers),
    }
    coords |= {"head": range(heads), "seen": (("statement", "position"), seen)}
    array = xr.DataArray(values, coords, ("statement", "layer", "head", "position", "unit"))
    if series is None:
        return array.squeeze("position")
    if lengths := positions.lengths(prompts, series):
        array.coords["length"] = "statement", lengths
    if at == "each" and names is None:
        array.coords["token"] = "position", experiment.encoder.words(max(prompts, key=len))
    return array.assign_coords(position=list(series))


def _texts(item: Any) -> list[Any]:
    return [item.clean, item.corrupt] if isinstance(item, Pair) else [getattr(item, "text", item)]
