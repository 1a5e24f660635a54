"""Collects the activations that probes read, for `probe`, `apply_probes` and `show_probe`.

A *site* is a kind of activation, such as "head" or "resid". Probes have one site of their own,
"slices": the attention output cut into as many equal parts as there are heads. A *statement* is one
labelled text, and a *unit* is one dimension of its activation vector.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from tomlens.edits.sites import HOOKS
from tomlens.engine.run.activations import read_values
from tomlens.engine.run.experiment import Experiment
from tomlens.errors import TomlensError, check_choice
from tomlens.methods.probes.fitted import SLICES

SITES = (*(site for site in HOOKS if site != "pattern"), SLICES)


def check_place(site: str, at: str) -> None:
    """Refuse a site, or a choice of tokens, that does not give one vector for each statement."""
    check_choice("site", site, SITES)
    if not isinstance(at, str) or at in ("each", "spans"):
        raise TomlensError(f"A probe reads one column, not at={at!r}. Use 'last', 'all' or a span.")


def collect(
    experiment: Experiment, items: Sequence[Any], site: str, at: str, layers: list[int]
) -> xr.DataArray:
    """Run the items, and return their activations over statement, layer, head and unit.

    A site with no heads gets a head axis of size 1. With `at="each"`, there must be one text, and
    its tokens lie along the statement axis.
    """
    view, encoded = experiment.view, experiment.encode(items)
    heads = view.n_heads if site == SLICES else view.heads(site) or 1
    if site == SLICES and view.cfg.d_model % heads:
        raise TomlensError("This model's width does not divide into slices. Use site='head'.")
    read = read_values(experiment, encoded, "attn" if site == SLICES else site, at, layers)
    ordered = read.transpose("position", ...) if at == "each" else read
    count = ordered.size // (len(layers) * read.sizes.get("head", 1) * read.sizes["unit"])
    values = ordered.values.reshape(count, len(layers), heads, -1)
    if faulty := [n for n, one in enumerate(values) if not np.isfinite(one).all()]:
        raise TomlensError(
            f"In {encoded[faulty[0] * len(encoded) // count].name}: there are no finite values at "
            f"{at!r}. Choose a span that it has or, in float16, use bfloat16 or float32."
        )
    coords = {"statement": np.arange(count), "layer": read["layer"], "head": np.arange(heads)}
    return xr.DataArray(values, coords, ("statement", "layer", "head", "unit"))
