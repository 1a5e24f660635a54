"""What is chosen on the screen, as the edit that it means and as Python that repeats it."""

from dataclasses import dataclass
from typing import Any

from tomlens.app.scripts import Call, keywords
from tomlens.engine.sites import PER_HEAD
from tomlens.steering.contrast import contrast_steering
from tomlens.steering.interventions import scale

Head = tuple[int, int]
REPLY_TOKENS = 12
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

    def python(self, options: dict[str, Any], seed: int, probing: str | None) -> str:
        common, pair = keywords(**options), f"pairs[{self.pair}]"
        seeded = common + keywords(seed=seed or None)
        lines = [
            f"sweep = tomlens.patch(model, pairs, {self.site!r}, at={self.at!r}{seeded})",
            "sweep.plot().show()",
        ]
        if self.cell:
            lines += ["", f"patched = sweep.scores[:, {', '.join(map(str, self.cell))}]"]
            lines += ["print((patched - sweep.corrupt).values)  # the change in each pair"]
        if self.head and self.site in ATTENDING:
            lines += [f"tomlens.show_attention(model, {pair}, {self.head}{common}).show()"]
        if self.head and probing:
            lines += [
                probing,
                f"print(probes.accuracy.sel(layer={self.head[0]}, head={self.head[1]}))",
            ]
        if self.heads:
            edit = self.edit.python("heads")
            if self.action == "steer":
                edit = (
                    f"{self.strength:g} * {self.edit.python('model', 'pairs', 'heads', **options)}"
                )
            spans = ", pairs=pairs" * self.is_at_span
            lines += [
                "",
                f"heads = {list(self.heads)}",
                f"edits = {edit}",
                "edited = tomlens.evaluate(model, pairs, edits=edits, metric='probability', "
                f"controls=False{seeded})",
                f"replies = tomlens.generate(model, [{pair}.clean, {pair}.corrupt], edits=edits, "
                f"max_new_tokens={REPLY_TOKENS}{spans}{common})",
                "print(edited.clean.mean().item(), edited.corrupt.mean().item(), replies)",
            ]
        return "\n".join(lines)
