"""Edits as users hold them: plain data that names no model object, and combines with `+`."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

import numpy as np
import xarray as xr

from tomlens.errors import TomlensError, is_whole_number
from tomlens.results.cells import label

Kind = Literal["zero", "mean", "scale", "add", "project out", "transplant", "function"]
# Scopes that go on through answer and generated tokens.
ONWARD = ("reply", "everywhere")


class Scope(NamedTuple):
    """Where in a text an edit acts: a value of `at`, or token positions.

    A cell of a sweep also brings its column, and how that sweep counted columns.
    """

    at: str | tuple[int, ...]
    column: int | str | None = None
    columns: int = 1
    linked: bool = True

    def __str__(self) -> str:
        if self.column is not None:
            return f"at {'token column' if self.at == 'each' else 'span'} {self.column!r}"
        return f"at {self.at!r}" if isinstance(self.at, str) else f"at positions {list(self.at)}"


def resolve_scope(at: Any) -> Scope:
    if isinstance(at, str) and at in ("each", "spans"):
        raise TomlensError(f"at={at!r} names many columns. Use 'all', or one span's name.")
    if isinstance(at, str):
        return Scope(at)
    at = at.tolist() if hasattr(at, "tolist") else at
    positions = list(at) if isinstance(at, Iterable) else [at]
    if not positions or not all(map(is_whole_number, positions)):
        raise TomlensError(
            f"Unknown at {at!r}. Use 'last', 'all', 'reply', 'everywhere', a span's name, or "
            "token positions."
        )
    return Scope(tuple(dict.fromkeys(map(int, positions))))


@dataclass(frozen=True, eq=False)
class Edit:
    """One rule on one head, or on one layer's site. `value` is what its kind needs."""

    kind: Kind
    site: str
    layer: int
    head: int | None
    scope: Scope
    value: Any = None
    # What sets this step's value apart, for the record.
    detail: str = ""
    # Which numbers of the site's vector it changes, as booleans; None for all.
    units: Any = None

    @property
    def place(self) -> str:
        return f"{self.site} {label(self.layer, self.head, None)}"

    def __str__(self) -> str:
        return f"{self.kind}{f' ({self.detail})' if self.detail else ''}: {self.place} {self.scope}"


@dataclass(frozen=True, eq=False)
class LowRank:
    """Adds `up @ down` to the weights of projections, by layer and name, such as (0, "attn.q")."""

    factors: Mapping[tuple[int, str], tuple[np.ndarray, np.ndarray]]  # down, up
    detail: str

    def __str__(self) -> str:
        return f"adapter ({self.detail})"


class Edits:
    """Steps that apply in order. `fitted_on` describes the models that they are tied to."""

    def __init__(
        self,
        steps: Iterable[Edit] = (),
        fitted_on: Iterable[dict[str, Any]] = (),
        low_rank: Iterable[LowRank] = (),
    ) -> None:
        self.low_rank = tuple(low_rank)
        self.steps = tuple(steps)
        self.fitted_on = tuple(fitted_on)

    def __add__(self, other: "Edits") -> "Edits":
        if not isinstance(other, Edits):
            return NotImplemented
        return Edits(
            self.steps + other.steps,
            self.fitted_on + other.fitted_on,
            self.low_rank + other.low_rank,
        )

    def __radd__(self, other: Literal[0]) -> "Edits":
        """For `sum`."""
        return self if isinstance(other, int) and other == 0 else NotImplemented

    def save(self, path: Any, *, overwrite: bool = False) -> Any:
        raise TomlensError(
            "Only a steering, a mask or an adapter saves. Save it before you combine it with "
            "other edits."
        )

    @property
    def descriptions(self) -> list[str]:
        return [*map(str, self.low_rank), *map(str, self.steps)]

    def __repr__(self) -> str:
        return "\n".join(self.descriptions) or "no edits"


GivenEdits: TypeAlias = "Edits | xr.DataArray | Iterable[GivenEdits] | None"


def combine(edits: GivenEdits) -> Edits:
    return sum(_flatten(edits), Edits())


def _flatten(edits: Any) -> Iterator[Edits]:
    if isinstance(edits, Edits):
        yield edits
    elif isinstance(edits, list | tuple | Iterator):
        for member in edits:
            yield from _flatten(member)
    elif isinstance(edits, xr.DataArray):
        from tomlens.edits.masks import Mask  # which builds on this module

        yield Mask._of(edits)
    elif edits is not None:
        raise TomlensError(
            f"Expected edits, not a {type(edits).__name__}. Make them with tomlens.ablate and its "
            "kin, or with probes.steering."
        )
