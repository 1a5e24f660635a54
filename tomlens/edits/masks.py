"""Masks of units: edits that zero them, as plain data that saves."""

import hashlib
from collections.abc import Iterable
from copy import deepcopy
from functools import cached_property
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
from tomlens.results.schema import read_record, write_record

SITES = ("resid_post", "neuron", "head")


class Mask(storage.Storable, Edits):
    """Zeroes its units at every token, or with `reference` texts sets them to their mean."""

    kind = "mask"

    def __init__(self, data: xr.Dataset, record: dict[str, Any]) -> None:
        self.data, self.record = data, deepcopy(record)
        site, units = record["site"], data["mask"].values
        texts = record.get("reference")
        kind: Any = "mean" if texts else "zero"
        everywhere, steps = Scope("everywhere"), []
        for layer, row in enumerate(units):
            if site == "head":
                steps += [
                    Edit(kind, site, layer, int(h), everywhere, texts) for h in np.flatnonzero(row)
                ]
            elif row.any():
                detail = (
                    f"{counted(row.sum(), 'unit')}, {hashlib.sha256(row.tobytes()).hexdigest()[:8]}"
                )
                steps.append(Edit(kind, site, layer, None, everywhere, texts, detail, row.copy()))
        identity = record.get("fitted_on") or {}
        super().__init__(steps, [identity | {"units": [site, *units.shape]}])

    @classmethod
    def _of(cls, mask: xr.DataArray) -> "Mask":
        """A selection's `.mask`, or what was made of several with & and |."""
        if mask.dtype != bool or mask.dims != ("layer", "unit"):
            raise TomlensError("An array is an edit only if it is boolean, over layer and unit.")
        if mask["layer"].values.tolist() != list(range(len(mask))):
            raise TomlensError("A mask needs every layer. Set those to be spared to False.")
        record = {"name": "mask", "site": "resid_post"} | mask.attrs
        check_choice("site", record["site"], SITES)
        return Mask(xr.Dataset({"mask": mask.drop_attrs()}), record)

    @property
    def mask(self) -> xr.DataArray:
        """Boolean, over `layer` and `unit`."""
        attrs = {name: self.record[name] for name in ("site", "fitted_on") if name in self.record}
        return self.data["mask"].copy().assign_attrs(attrs)

    def to_mean(self, reference: Iterable[str]) -> "Mask":
        """The same units, set to their mean over the tokens of these texts."""
        # A tuple stays itself, so the engine reads it once for all the masks that share it.
        texts = (reference,) if isinstance(reference, str) else tuple(reference)
        if not texts or not all(isinstance(text, str) for text in texts):
            raise TomlensError("reference must be a list of texts.")
        return Mask(self.data[["mask"]], self.record | {"reference": texts})

    def to_frame(self) -> pd.DataFrame:
        """A row for each masked unit."""
        shown = [name for name in ("t", "p", "q", "massive") if name in self.data]
        layers, units = np.nonzero(self.data["mask"].values)
        found = {name: self.data[name].values[layers, units] for name in shown}
        return pd.DataFrame({"layer": layers, "unit": units} | found)

    def plot(self) -> Figure:
        counts = {self.record["name"]: self.data["mask"].sum("unit").values}
        return units_by_layer(counts, Title("Masked units by layer", [self.headline()]))

    def serialize(self, arrays: storage.Arrays) -> dict[str, Any]:
        return {
            "kind": self.kind,
            "record": write_record(self.record),
            "data": storage.pack(self.data, arrays),
        }

    @classmethod
    def deserialize(cls, described: dict[str, Any], arrays: storage.Arrays) -> Self:
        return cls(
            storage.unpack(described["data"], arrays), read_record(described["record"], fill=False)
        )

    def headline(self) -> str:
        mask, model = self.data["mask"], (self.record.get("fitted_on") or {}).get("model")
        count = f"{int(mask.sum()) or 'no'} units of {mask.size:,} in {self.record['site']}"
        return f"{self.record['name']}: {count}{f' of {model}' * bool(model)}"

    def __repr__(self) -> str:
        return self.headline()

    def _repr_html_(self) -> str:
        return as_text(html_table(self.to_frame().head(10), self.headline()))


class Selection(Mask):
    """A localizer's mask, with the statistics of every unit: `t`, `p` and `q`."""

    kind = "selection"

    @property
    def t(self) -> xr.DataArray:
        return self.data["t"]

    @property
    def p(self) -> xr.DataArray:
        return self.data["p"]

    @property
    def q(self) -> xr.DataArray:
        return self.data["q"]

    @property
    def share_positive(self) -> float:
        """Of the selected units, those that respond more to the target."""
        selected = self.t.values[self.data["mask"].values]
        return float((selected > 0).mean()) if len(selected) else np.nan

    def least_selective(self) -> Mask:
        """As many units, of the smallest |t| among those that are significant in no test."""
        for note in self.control_warning:
            warn(note)
        return self._control("least selective", self.least_selective_units)

    def random(self, seed: int = 0) -> Mask:
        """As many units in each layer, drawn from those that were not selected."""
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
        dullness, is_quiet = (self.data[name].values.ravel() for name in ("dullness", "quiet"))
        order = np.lexsort((dullness, ~is_quiet))
        return order[self._others.ravel()[order]][: int(self.data["mask"].sum())]

    @property
    def control_warning(self) -> list[str]:
        note = f"{self.record['name']} has too few insignificant units, so its control has others."
        return [] if self.data["quiet"].values.ravel()[self.least_selective_units].all() else [note]

    @property
    def _texts(self) -> list[str]:
        return self.data["text"].values.tolist() if "text" in self.data.coords else []

    @property
    def _others(self) -> np.ndarray:
        return ~self.data["mask"].values & np.isfinite(self.data["dullness"].values)

    def _control(self, kind: str, units: np.ndarray) -> Mask:
        mask = np.zeros(self.data["mask"].size, bool)
        mask[units] = True
        data = self.data[[name for name in ("t", "q", "massive") if name in self.data]]
        data = data.assign(mask=(("layer", "unit"), mask.reshape(self.t.shape)))
        return Mask(data, self.record | {"name": f"{self.record['name']}, {kind}"})
