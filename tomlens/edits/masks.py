"""`Mask`, an edit that ablates a set of units, and `Selection`, the mask that a localizer chose."""

import hashlib
from collections.abc import Iterable, Mapping
from copy import deepcopy
from functools import cached_property, partial
from typing import Any, Self

import numpy as np
import pandas as pd
import xarray as xr
from plotly.graph_objects import Figure

from tomlens.edits.base import Edit, Edits, Scope
from tomlens.errors import TomlensError, check_choice, check_count, counted, warn
from tomlens.plots.theme import Title
from tomlens.plots.units import units_by_layer
from tomlens.results import storage
from tomlens.results.display import as_text, html_table

# The sites whose units can be masked.
SITES = ("resid_post", "neuron", "head")
_EVERYWHERE = Scope("everywhere")


class Mask(storage.Storable, Edits):
    """An edit that sets some units to zero at every token, or after `to_mean` to their mean.

    Attributes:
        data: The boolean `mask` over `layer` and `unit`, with any statistics of the units.
        record: Its `name` and `site`, the model that it was `fitted_on`, the localizer's
            `arguments`, and for mean ablation the `reference` texts.
    """

    kind = "mask"

    def __init__(self, data: xr.Dataset, record: Mapping[str, Any]) -> None:
        self.data, self.record = data, deepcopy(dict(record))
        site, units, texts = record["site"], data["mask"].values, record.get("reference")
        edit = partial(Edit, "mean" if texts else "zero", site, scope=_EVERYWHERE, value=texts)
        steps = []
        for layer, row in enumerate(units):
            if site == "head":
                steps += [edit(layer, head) for head in np.flatnonzero(row).tolist()]
            elif row.any():
                count, digest = counted(row.sum(), "unit"), hashlib.sha256(row.tobytes())
                detail = f"{count}, {digest.hexdigest()[:8]}"
                steps.append(edit(layer, None, detail=detail, units=row.copy()))
        identity = record.get("fitted_on") or {}
        super().__init__(steps, [identity | {"units": [site, *units.shape]}])

    @classmethod
    def from_array(cls, mask: xr.DataArray) -> "Mask":
        """Make a mask of a boolean array, such as several `.mask`s combined with & and |."""
        if mask.dtype != bool or mask.dims != ("layer", "unit"):
            raise TomlensError("An array is an edit only if it is boolean, over layer and unit.")
        if mask["layer"].values.tolist() != list(range(len(mask))):
            raise TomlensError("A mask needs every layer. Set those to be spared to False.")
        record = {"name": "mask", "site": "resid_post"} | mask.attrs
        check_choice("site", record["site"], SITES)
        return Mask(xr.Dataset({"mask": mask.drop_attrs()}), record)

    @property
    def mask(self) -> xr.DataArray:
        """Which units are masked, as a boolean array over `layer` and `unit`."""
        attrs = {name: self.record[name] for name in ("site", "fitted_on") if name in self.record}
        return self.data["mask"].copy().assign_attrs(attrs)

    def to_mean(self, reference: Iterable[str]) -> "Mask":
        """Set the same units to their mean in place of zero.

        Args:
            reference: The texts over whose tokens the mean is taken.

        Returns:
            A new mask.
        """
        # A tuple stays itself, so the engine reads it once for all the masks that share it.
        texts = (reference,) if isinstance(reference, str) else tuple(reference)
        if not texts or not all(isinstance(text, str) for text in texts):
            raise TomlensError("reference must be a list of texts.")
        return Mask(self.data[["mask"]], self.record | {"reference": texts})

    def to_frame(self) -> pd.DataFrame:
        """A table with a row for each masked unit, and its statistics if it has any."""
        shown = [name for name in ("t", "p", "q", "massive") if name in self.data]
        layers, units = np.nonzero(self.data["mask"].values)
        found = {name: self.data[name].values[layers, units] for name in shown}
        return pd.DataFrame({"layer": layers, "unit": units} | found)

    def plot(self) -> Figure:
        """Draw the number of masked units in each layer."""
        counts = {self.record["name"]: self.data["mask"].sum("unit").values}
        return units_by_layer(counts, Title("Masked units by layer", [self.headline()]))

    def serialize(self, arrays: storage.Arrays) -> dict[str, Any]:
        return super().serialize(arrays) | {"data": storage.pack(self.data, arrays)}

    @classmethod
    def deserialize(cls, described: dict[str, Any], arrays: storage.Arrays) -> Self:
        return cls(storage.unpack(described["data"], arrays), described["record"])

    def headline(self) -> str:
        """One line on the mask: its name, its size and its model."""
        mask, model = self.data["mask"], (self.record.get("fitted_on") or {}).get("model")
        count = f"{int(mask.sum()) or 'no'} units of {mask.size:,} in {self.record['site']}"
        return f"{self.record['name']}: {count}{f' of {model}' if model else ''}"

    def __repr__(self) -> str:
        return self.headline()

    def _repr_html_(self) -> str:
        return as_text(html_table(self.to_frame().head(10), self.headline()))


class Selection(Mask):
    """The mask that a localizer chose, with the statistics `t`, `p` and `q` of every unit."""

    kind = "selection"

    @property
    def t(self) -> xr.DataArray:
        """The t statistic of each unit, positive where it responds more to the target."""
        return self.data["t"]

    @property
    def p(self) -> xr.DataArray:
        """The uncorrected p-value of each unit."""
        return self.data["p"]

    @property
    def q(self) -> xr.DataArray:
        """The p-value of each unit, corrected for the false discovery rate."""
        return self.data["q"]

    @property
    def share_positive(self) -> float:
        """The share of the selected units that respond more to the target than to the control."""
        selected = self.t.values[self.data["mask"].values]
        return float((selected > 0).mean()) if len(selected) else np.nan

    def least_selective(self) -> Mask:
        """An equally large control: the units of smallest |t| that are significant in no test."""
        for note in self.control_warning:
            warn(note)
        return self._control("least selective", self.least_selective_units)

    def random(self, seed: int = 0) -> Mask:
        """A control mask with as many units in each layer, drawn from those not selected.

        Args:
            seed: The seed of the draw.

        Returns:
            A new mask.
        """
        check_count("seed", seed, least=0)
        rng, others, units = np.random.default_rng(seed), self._others, []
        for layer, count in enumerate(self.data["mask"].values.sum(1)):
            if count > others[layer].sum():
                raise TomlensError(
                    f"{self.record['name']} has over half of layer {layer}, so no random mask can "
                    "match it. Lower share, or use n_random=0."
                )
            drawn = rng.choice(np.flatnonzero(others[layer]), count, replace=False)
            units += (drawn + layer * others.shape[1]).tolist()
        return self._control(f"random {seed}", np.array(units, int))

    @cached_property
    def least_selective_units(self) -> np.ndarray:
        """The flat indices of the units of `least_selective`."""
        dullness, is_quiet = (self.data[name].values.ravel() for name in ("dullness", "quiet"))
        order = np.lexsort((dullness, ~is_quiet))
        return order[self._others.ravel()[order]][: int(self.data["mask"].sum())]

    @property
    def control_warning(self) -> list[str]:
        """A warning if `least_selective` has to include significant units, or else nothing."""
        note = f"{self.record['name']} has too few insignificant units, so its control has others."
        return [] if self.data["quiet"].values.ravel()[self.least_selective_units].all() else [note]

    @property
    def _texts(self) -> list[str]:
        """The stimuli that the units were selected on."""
        return self.data["text"].values.tolist() if "text" in self.data.coords else []

    @property
    def _others(self) -> np.ndarray:
        """Which units a control mask may use: those that were tested and not selected."""
        return ~self.data["mask"].values & np.isfinite(self.data["dullness"].values)

    def _control(self, kind: str, units: np.ndarray) -> Mask:
        """The control mask of the units with these flat indices."""
        mask = np.zeros(self.data["mask"].size, bool)
        mask[units] = True
        data = self.data[[name for name in ("t", "q", "massive") if name in self.data]]
        data = data.assign(mask=(("layer", "unit"), mask.reshape(self.t.shape)))
        return Mask(data, self.record | {"name": f"{self.record['name']}, {kind}"})
