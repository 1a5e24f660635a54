"""The result of `find_subspace`."""

from collections.abc import Mapping
from typing import Self

import pandas as pd
import xarray as xr

from tomlens.methods.causal.results.interchange import Interchange, spell_layers

# How far a mask may beat the full vector before its effect counts as manufactured.
SUSPECT_GAIN = 0.2


class Subspace(Interchange):
    """On the held-out cases. `iia` is that of the full vectors."""

    kind = "subspace"

    @property
    def masked_iia(self) -> xr.DataArray:
        return self._masked_hits.mean("case").rename("masked_iia")

    @property
    def rank(self) -> xr.DataArray:
        """How many directions are kept, over all of a layer's masks."""
        return self.data["rank"]

    @property
    def manufactured(self) -> xr.DataArray:
        """Where the mask beats the full vector by over 0.2: it makes states the model never has."""
        return (self.masked_iia - self.iia > SUSPECT_GAIN + 1e-9).rename("manufactured")

    @property
    def _masked_hits(self) -> xr.DataArray:
        return self.data["masked_top"] == self.data["predicted"]

    def _other_lines(self) -> dict[str, xr.Dataset]:
        flags = zip(self.rank.values.tolist(), self.manufactured.values.tolist(), strict=True)
        labels = [f"rank {rank}{', manufactured' * flag}" for rank, flag in flags]
        return {
            "predicted answer, with the mask": self.panel(self._masked_hits).assign(
                label=("layer", labels)
            )
        }

    @classmethod
    def _beside(cls, results: Mapping[str, Self]) -> dict[str, xr.Dataset]:
        return {
            f"{n}, with the mask": line
            for n, r in results.items()
            for line in r._other_lines().values()
        }

    def headline(self) -> list[str]:
        best = int(self.masked_iia.values.argmax())
        masked = (
            f"With a mask it peaks at {self.masked_iia.values[best]:.2f}, in layer "
            f"{self._layers[best]} with rank {self.rank.values[best]}."
        )
        name, full = super().headline()
        return [name, f"{full} {masked}"]

    def _table(self) -> pd.DataFrame:
        masked = self.panel(self._masked_hits).rename(
            value="masked_iia", low="masked_low", high="masked_high"
        )
        more = (
            masked.assign(rank=self.rank, manufactured=self.manufactured)
            .to_dataframe()
            .reset_index()
        )
        return super()._table()[["layer", "iia", "low", "high"]].merge(more)

    def _shown(self) -> pd.DataFrame:
        return self._table()

    def warnings(self) -> list[str]:
        layers = self.rank["layer"].values[self.manufactured.values].tolist()
        note = (
            f"In layers {spell_layers(layers, self._layers)} the mask beats the full vector by "
            f"over {SUSPECT_GAIN}, so it manufactures the effect. Held-out cases are no protection."
        )
        return super().warnings() + [note] * bool(layers)
