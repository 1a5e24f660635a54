"""`Write` says which activations an interchange intervention overwrites, and with what.

An interchange copies activations from the run on a counterfactual prompt into the run on the
original prompt. It is repeated for each layer in turn, and the current one is the *swept layer*.
A *span* is a named part of a prompt. In a `TokenPair`, the original is `clean` and the
counterfactual is `corrupt`.
"""

from collections.abc import Iterable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from tomlens.engine.runners.jobs import Copy, Positions
from tomlens.engine.text.alignment import match_ends
from tomlens.engine.text.tokens import Prompt, TokenPair
from tomlens.errors import TomlensError, as_list, check_choice, is_whole_number

# The words that a write's `layers` may be. All but the last depend on the swept layer.
_RULES = ("swept", "up_to", "from", "all")


@dataclass(frozen=True)
class Write:
    """An instruction to overwrite spans of the original run, usually from the counterfactual run.

    Args:
        spans: The spans of the original to overwrite. Every prompt also has "last" and "all".
        source: The spans to take the values from, one for each; by default the same.
        crossed: Each of two spans takes the values of the other.
        frozen: Take the values from the unpatched original, so that nothing else changes them.
        layers: The layers to overwrite. An experiment is repeated for each layer L in turn. "swept"
            is L alone, "up_to" is 0 to L, and "from" is L to the last. "all" or a list of layers is
            the same for every L. The default is "swept", or "all" for a frozen write.
        each: Overwrite the span's tokens one at a time, each in a run of its own.

    Examples:
        >>> print(tomlens.Write(("state_1", "state_2"), crossed=True, layers="up_to"))
        state_1 ← state_2, state_2 ← state_1 at 0..L
    """

    spans: str | Sequence[str]
    source: str | Sequence[str] | None = None
    _: KW_ONLY
    crossed: bool = False
    frozen: bool = False
    layers: str | Sequence[int] | None = None
    each: bool = False

    def __post_init__(self) -> None:
        for field in ["spans"] if self.source is None else ["spans", "source"]:
            object.__setattr__(self, field, tuple(check_names(field, getattr(self, field))))
        for flag in ("crossed", "frozen", "each"):
            check_choice(flag, getattr(self, flag), (False, True))
        if isinstance(self.layers, str):
            check_choice("value of layers", self.layers, _RULES)
        elif self.layers is not None:
            listed = list(self.layers) if isinstance(self.layers, Iterable) else [self.layers]
            if not listed or not all(map(is_whole_number, listed)):
                raise TomlensError(f"layers is {self.layers!r}. Give a list, or one of {_RULES}.")
            object.__setattr__(self, "layers", sorted(set(map(int, listed))))
        n_spans = len(self.links())
        if self.crossed and (n_spans != 2 or self.source is not None):
            raise TomlensError("crossed=True takes exactly two spans, and no source.")
        if self.each and n_spans != 1:
            raise TomlensError("each=True takes one span.")

    def links(self) -> list[tuple[str, str]]:
        """Each span that is overwritten, with the span that its values come from."""
        targets = check_names("spans", self.spans)
        sources = targets if self.source is None else check_names("source", self.source)
        if len(sources) != len(targets):
            raise TomlensError("Give one source for each span.")
        return list(zip(targets, sources[::-1] if self.crossed else sources, strict=True))

    def layers_for(self, swept: int, n_layers: int) -> Sequence[int]:
        """The layers that are overwritten while the sweep is at this layer."""
        ranges = [swept], range(swept + 1), range(swept, n_layers), range(n_layers)
        if isinstance(self._rule, str):
            return ranges[_RULES.index(self._rule)]
        return sorted({layer % n_layers for layer in self._rule})

    @property
    def _rule(self) -> str | Sequence[int]:
        return self.layers or ("all" if self.frozen else "swept")

    def __str__(self) -> str:
        links = ", ".join(t if t == s else f"{t} ← {s}" for t, s in self.links())
        spelt = {"swept": "L", "up_to": "0..L", "from": "L..end", "all": "all layers"}
        freeze, each = "freeze " if self.frozen else "", "each token of " if self.each else ""
        return f"{freeze}{each}{links} at {spelt.get(str(self._rule), self._rule)}"


def check_names(what: str, given: Any) -> list[str]:
    """One name or several, as a list that is not empty. `what` is the argument, for the error."""
    listed = as_list(given)
    if not listed or not all(isinstance(name, str) for name in listed):
        raise TomlensError(f"{what} is {given!r}. Give a name, or a list of names.")
    return listed


def check_writes(given: Write | Iterable[Write]) -> list[Write]:
    """Return one write or several as a list. Refuse writes that leave nothing to sweep."""
    writes: list[Any] = list(given) if isinstance(given, Iterable) else [given]
    if not writes or not all(isinstance(write, Write) for write in writes):
        raise TomlensError("Give the writes as tomlens.Write(span), or a list of them.")
    if all(write.frozen for write in writes) or sum(write.each for write in writes) > 1:
        raise TomlensError(
            "At least one write must not be frozen, and at most one may have each=True."
        )
    if all(write.frozen or write.layers not in (None, *_RULES[:3]) for write in writes):
        raise TomlensError(
            "No write depends on the swept layer. To choose which layers are swept, give layers= "
            "to the experiment and not to its writes."
        )
    return writes


def span_positions(prompt: Prompt, name: str, side: str) -> Positions:
    """The token positions of a named span. `side` names the prompt in an error."""
    spans = {**prompt.spans, "last": (prompt.item.last,), "all": tuple(range(len(prompt)))}
    if name not in spans:
        listed = ", ".join(map(repr, spans))
        raise TomlensError(f"the {side} has no span {name!r}. Add it, or use one of: {listed}.")
    return spans[name]


def locate(write: Write, case: TokenPair, align: str) -> tuple[Positions, Copy, bool]:
    """Find the tokens that a write overwrites in one pair of prompts.

    Returns:
        Their positions in the original, where their new values are copied from, and whether any
        span differs in length from its source. Such spans are lined up at their ends.
    """
    source, side = (case.clean, "original") if write.frozen else (case.corrupt, "counterfactual")
    links, is_unequal = [], False
    for target, origin in write.links():
        to, of = (
            span_positions(case.clean, target, "original"),
            span_positions(source, origin, side),
        )
        if len(to) != len(of) and align == "strict":
            raise TomlensError(
                f"span {target!r} has {len(to)} tokens, and its source {origin!r} has {len(of)}. "
                "Reword them to equal lengths, or use align='end'."
            )
        links += match_ends(to, of)
        is_unequal |= len(to) != len(of)
    positions, origins = zip(*sorted(links), strict=True)
    return positions, Copy(source.item, origins), is_unequal
