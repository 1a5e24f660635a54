"""The verdicts of probes at several positions, on drawn activations.

There are 8 heads at 12 positions. A scenario has two statements of each class, which share some of
their noise.
"""

from typing import Any
from unittest.mock import patch

import numpy as np
import xarray as xr

import tomlens
from benchmarks.calibration.made_up import Rng
from tomlens.methods.probes import probe as fitting

POSITIONS, ONSET = 12, 9


def _probes(model: Any, rng: Rng, n: int, onset: int) -> Any:
    """Probes of a label that one head holds from the position `onset` on."""
    numbers = np.arange(4 * n)
    statements = [tomlens.Statement(f"Item {i}.", {"x": i % 2}, i // 4) for i in numbers.tolist()]
    values = rng.normal(size=(4 * n, 1, 8, POSITIONS, 4))
    values += values[rng.permutation(2 * n)][numbers // 4 * 2 + numbers % 2] / 2
    values[1::2, 0, 3, onset:] += 2
    array = xr.DataArray(
        np.float32(values), dims=("statement", "layer", "head", "position", "unit")
    )
    array = array.assign_coords({dim: range(array.sizes[dim]) for dim in array.dims[:-1]})
    array.coords["seen"] = ("statement", "position"), np.full((4 * n, POSITIONS), len("Item"))
    with patch.object(fitting, "collect", return_value=array):
        return tomlens.probe(model, statements, method="mean_difference", progress=False)


def decodable_somewhere(model: Any, rng: Rng, n: int, is_planted: bool) -> bool:
    return _probes(model, rng, n, ONSET if is_planted else POSITIONS).is_decodable


def decodable_early(model: Any, rng: Rng, n: int, is_planted: bool) -> bool:
    """The label is always there from `ONSET` on. If planted, it also is one position earlier."""
    return _probes(model, rng, n, ONSET - is_planted).by_position["decodable"][:ONSET].any()
