"""What is chosen on the screen, and the edit that it means."""

from dataclasses import dataclass

from tomlens.edits.interventions import scale
from tomlens.edits.sites import PER_HEAD
from tomlens.methods.steering.contrast import contrast_steering
from tomlens.reporting.calls import Call

Head = tuple[int, int]
# An edit at these places goes on through the reply.
_SCOPES = {"last": "reply", "all": "everywhere"}
# Keys and values may have fewer heads than attend.
ATTENDING = ("head", "q", "pattern")


@dataclass(frozen=True)
class Choice:
    site: str
    at: str
    cell: tuple[int, ...]
    pair: int
    heads: tuple[Head, ...]
    action: str
    strength: float

    @property
    def head(self) -> Head | None:
        return (self.cell[0], self.cell[1]) if self.cell and self.site in PER_HEAD else None

    @property
    def is_at_span(self) -> bool:
        return self.at not in _SCOPES

    @property
    def edit(self) -> Call:
        """With its first arguments left out. A steering is then multiplied by the strength."""
        place = {"site": self.site, "at": _SCOPES.get(self.at, self.at)}
        if self.action == "ablate":
            return Call(scale, {"factor": round(1 - self.strength, 6), **place})
        return Call(contrast_steering, {**place, "read_at": self.at})
