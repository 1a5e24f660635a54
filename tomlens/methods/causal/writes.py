"""What an interchange overwrites, and the edits that it comes to for each case and layer."""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from tomlens.engine.runners.jobs import Copy, Patch, Positions
from tomlens.engine.text.alignment import match_ends
from tomlens.engine.text.tokens import Prompt, TokenPair
from tomlens.errors import TomlensError, as_list, check_choice, is_whole_number

LAYERS = ("swept", "up_to", "from", "all")


@dataclass(frozen=True)
class Write:
    """Overwrite spans of the original run. "last" and "all" are spans of every prompt.

    Args:
        source: The counterfactual's spans to take the values from; by default the same.
        crossed: Each of two spans takes the values of the other.
        frozen: Take the values from the unpatched original, so that nothing else changes them.
        layers: With L the swept layer: "swept" is L alone, "up_to" 0 to L, "from" L to the last;
            or "all", or a list. By default "swept", and "all" if frozen.
        each: Sweep the span's tokens too, one at a time.
    """

    spans: str | Sequence[str]
    source: str | Sequence[str] | None = None
    _: KW_ONLY
    crossed: bool = False
    frozen: bool = False
    layers: str | Sequence[int] | None = None
    each: bool = False

    def __post_init__(self) -> None:
        for field in ("spans", "source")[: 1 + (self.source is not None)]:
            object.__setattr__(self, field, tuple(names(field, getattr(self, field))))
        for flag in ("crossed", "frozen", "each"):
            check_choice(flag, getattr(self, flag), (False, True))
        if isinstance(self.layers, str):
            check_choice("value of layers", self.layers, LAYERS)
        elif self.layers is not None:
            listed = list(self.layers) if isinstance(self.layers, Iterable) else [self.layers]
            if not listed or not all(map(is_whole_number, listed)):
                raise TomlensError(f"layers is {self.layers!r}. Give a list, or one of {LAYERS}.")
            object.__setattr__(self, "layers", sorted(set(map(int, listed))))
        targets, sources = zip(*self._links(), strict=True)
        if self.crossed and (len(targets) != 2 or self.source is not None):
            raise TomlensError("crossed=True takes exactly two spans, and no source.")
        if self.each and len(sources) != 1:
            raise TomlensError("each=True takes one span.")

    def _links(self) -> list[tuple[str, str]]:
        targets = names("spans", self.spans)
        sources = targets if self.source is None else names("source", self.source)
        if len(sources) != len(targets):
            raise TomlensError("Give one source for each span.")
        return list(zip(targets, sources[::-1] if self.crossed else sources, strict=True))

    def _layers(self, swept: int, count: int) -> Sequence[int]:
        rule = self.layers or ("all" if self.frozen else "swept")
        ranges = (range(swept, swept + 1), range(swept + 1), range(swept, count), range(count))
        return ranges[LAYERS.index(rule)] if isinstance(rule, str) else rule

    def __str__(self) -> str:
        links = ", ".join(t if t == s else f"{t} ← {s}" for t, s in self._links())
        rule = self.layers or ("all" if self.frozen else "swept")
        where = {"swept": "L", "up_to": "0..L", "from": "L..end", "all": "all layers"}.get(
            str(rule), rule
        )
        return f"{'freeze ' * self.frozen}{'each token of ' * self.each}{links} at {where}"


def names(what: str, given: Any) -> list[str]:
    listed = as_list(given)
    if not listed or not all(isinstance(name, str) for name in listed):
        raise TomlensError(f"{what} is {given!r}. Give a name, or a list of names.")
    return listed


def check_writes(given: Write | Iterable[Write]) -> list[Write]:
    writes: list[Any] = list(given) if isinstance(given, Iterable) else [given]
    if not writes or not all(isinstance(write, Write) for write in writes):
        raise TomlensError("Give the writes as tomlens.Write(span), or a list of them.")
    if all(write.frozen for write in writes) or sum(write.each for write in writes) > 1:
        raise TomlensError(
            "At least one write must not be frozen, and at most one may have each=True."
        )
    if all(write.frozen or write.layers not in (None, *LAYERS[:3]) for write in writes):
        raise TomlensError(
            "No write depends on the swept layer. To choose which layers are swept, give layers= "
            "to the experiment and not to its writes."
        )
    return writes


def span(prompt: Prompt, name: str, side: str) -> Positions:
    spans = {**prompt.spans, "last": (prompt.item.last,), "all": tuple(range(len(prompt)))}
    if name not in spans:
        listed = ", ".join(map(repr, spans))
        raise TomlensError(f"the {side} has no span {name!r}. Add it, or use one of: {listed}.")
    return spans[name]


def locate(write: Write, case: TokenPair, align: str) -> tuple[Positions, Copy, bool]:
    """The positions written, their source, and whether any token was left without a partner."""
    source, side = (case.clean, "original") if write.frozen else (case.corrupt, "counterfactual")
    links, is_unequal = [], False
    for target, origin in write._links():
        to, of = span(case.clean, target, "original"), span(source, origin, side)
        if len(to) != len(of) and align == "strict":
            raise TomlensError(
                f"span {target!r} has {len(to)} tokens, and its source {origin!r} has {len(of)}. "
                "Reword them to equal lengths, or use align='end'."
            )
        links += match_ends(to, of)
        is_unequal |= len(to) != len(of)
    positions, origins = zip(*sorted(links), strict=True)
    return positions, Copy(source.item, origins), is_unequal


def edits_at(
    write: Write, positions: Positions, source: Copy, site: str, layer: int, n_layers: int
) -> list[Patch]:
    return [Patch(site, n, None, positions, source) for n in write._layers(layer, n_layers)]
