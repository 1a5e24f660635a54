"""What a runner is asked to do, as plain data: items, the edits of a pass, and jobs."""

from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Protocol, Self

import numpy as np
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from tomlens.engine.model.view import ModelView
from tomlens.engine.runners.metrics import Metric
from tomlens.engine.runners.sampling import Continuations
from tomlens.errors import TomlensError

Tokens = tuple[int, ...]
Positions = tuple[int, ...]
# One token's value at a site: [d_model], or [head, d_head], or [head, key] for a pattern.
Values = Float[Tensor, "pos *site"]


@dataclass(frozen=True, eq=False)
class TokenEdit:
    """A rule from the values of a head, or of a site with no heads, to new ones, token by token."""

    site: str
    layer: int
    head: int | None
    rule: Callable[[Float[Tensor, "row unit"]], Tensor]

    def apply(self, values: Float[Tensor, "row *site"]) -> None:
        part = values if self.head is None else values[:, self.head]
        # A copy, so that a gradient can still pass through the rule.
        part.copy_(self.rule(part.clone()))


TokenEdits = tuple[TokenEdit, ...]


class Placed(NamedTuple):
    """Changes at prompt positions and, if `onward`, at every token after the prompt."""

    changes: TokenEdits
    positions: frozenset[int]
    onward: bool


@dataclass(frozen=True)
class Item:
    """A prompt, and the continuations to score after it: the answer, then the foil.

    Its changes are the user's `edits=`. They belong to every run of it, even the unedited one.
    """

    prompt: Tokens
    answers: tuple[Tokens, ...] = ()
    changes: tuple[Placed, ...] = ()
    # For each answer, the tokens that decide right and wrong: those of as many words as the
    # shortest answer has. Empty for all tokens.
    compared: tuple[int, ...] = ()

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """Once, since a sweep looks an item up for every cell."""
        return hash((self.prompt, self.answers, self.changes))

    def changes_at(self, position: int) -> TokenEdits:
        found: TokenEdits = ()
        for changes, positions, onward in self.changes:
            if position in positions or (onward and position >= len(self.prompt)):
                found += changes
        return found

    @property
    def last(self) -> int:
        return len(self.prompt) - 1


@dataclass(frozen=True)
class Copy:
    """The values that an unedited run of `item` has at `positions`."""

    item: Item
    positions: Positions


@dataclass(frozen=True)
class Hide:
    """For attention scores: these prompt positions cannot be attended to."""

    keys: Positions


@dataclass(frozen=True, eq=False)
class Patch:
    """Overwrite a site at prompt positions, in one head or (with None) in all of it.

    A tensor holds the whole site, all heads, at each position; a number fills it.
    """

    site: str
    layer: int
    head: int | None
    positions: Positions
    new: Copy | Hide | Values | float

    def __post_init__(self) -> None:
        if not isinstance(self.new, Copy):
            return
        if len(self.new.positions) != len(self.positions):
            raise TomlensError(
                f"An edit copies {len(self.new.positions)} tokens into {len(self.positions)}. "
                "Align the two spans first."
            )
        if self.site == "pattern" and self.new.positions != self.positions:
            raise TomlensError("An attention pattern can only be copied to the same positions.")

    def within(self, positions: Container[int]) -> Self:
        """The part of this edit that falls on these positions."""
        kept = [index for index, position in enumerate(self.positions) if position in positions]
        if len(kept) == len(self.positions):
            return self
        new = self.new
        if isinstance(new, Copy):
            new = Copy(new.item, tuple(new.positions[index] for index in kept))
        elif isinstance(new, Tensor):
            new = new[kept]
        return replace(self, positions=tuple(self.positions[index] for index in kept), new=new)


@dataclass(frozen=True, eq=False)
class Pass:
    """One run of an item under any number of edits, which must not overlap."""

    item: Item
    edits: tuple[Patch, ...] = ()

    def __post_init__(self) -> None:
        if len(self.edits) == 1 and (positions := self.edits[0].positions):
            is_inside = min(positions) >= 0 and max(positions) <= self.item.last
            if is_inside and len(set(positions)) == len(positions):
                return  # as in every cell of a sweep
        written: dict[tuple[str, int, int], list[int | None]] = {}
        for edit in self.edits:
            for position in edit.positions:
                if not 0 <= position <= self.item.last:
                    raise TomlensError(f"An edit at position {position} lies outside the prompt.")
                heads = written.setdefault((edit.site, edit.layer, position), [])
                if heads and (edit.head is None or None in heads or edit.head in heads):
                    raise TomlensError(
                        f"Two edits write to {edit.site!r} in layer {edit.layer} at position "
                        f"{position}. Remove one of them."
                    )
                heads.append(edit.head)


@dataclass(frozen=True, eq=False)
class Job:
    """The passes of one pair. `clean` is the run that a divergence is measured from."""

    clean: Item
    passes: Sequence[Pass]
    # For integrated gradients: the edit that turns the passes' item into the other prompt.
    path: Patch | None = None

    def items(self) -> Iterator[Item]:
        """Every text that it runs or copies from. Most passes repeat the same few."""
        edits = [self.path, *(edit for run in self.passes for edit in run.edits)]
        sources = (edit.new.item for edit in edits if edit and isinstance(edit.new, Copy))
        found = (self.clean, *(run.item for run in self.passes), *sources)
        return iter({id(item): item for item in found}.values())


Scores = Float[np.ndarray, "passes metric"]
Progress = Callable[[int], object]
Done = Callable[[list[Scores]], object]
# Is given a layer, some query positions, and their rows of its attention pattern.
ReceiveAttention = Callable[[int, Positions, Float[Tensor, "query head key"]], object]


class Runner(Protocol):
    name: str

    def __init__(self, view: ModelView) -> None: ...

    def score(
        self,
        jobs: Iterable[Job],
        metrics: Sequence[Metric],
        progress: Progress,
        done: Done | None = None,
    ) -> list[Scores]:
        """The scores of each job. Jobs are taken lazily, and `progress` is told of passes done.

        With `done`, scores are handed to it as they come, in order, and none are returned.
        """

    def estimate(
        self, jobs: Iterable[Job], metric: Metric, steps: int, progress: Progress, done: Done
    ) -> None:
        """To first order, how each pass's one edit would change the metric, head by head."""

    def read(
        self,
        items: Sequence[Item],
        site: str,
        layers: Sequence[int],
        receive: Callable[[int, Float[Tensor, "layer pos *site"]], object],
        positions: Sequence[Positions] | None = None,
    ) -> None:
        """Hand each item's index and unedited values to `receive`: at its `positions`, or all."""

    def attention(
        self, item: Item, layers: Sequence[int], queries: Positions, receive: ReceiveAttention
    ) -> None:
        """Hand the item's attention to `receive` in pieces, since all of it can outgrow memory."""

    def record(
        self, passes: Sequence[Pass], keys: Sequence[tuple[str, int]], positions: Positions
    ) -> list[dict[tuple[str, int], Values]]:
        """Each pass's values of these (site, layer) at prompt positions.

        After the last block's attention, an edited pass has values for its last token only.
        """

    def generate(
        self,
        items: Sequence[Item],
        continuations: Continuations,
        progress: Progress,
        ended: Callable[[Sequence[int]], object],
    ) -> None:
        """Extend each item's continuation to its end. `ended` is told the finished indices."""

    def values(self, item: Item, site: str, layer: int) -> Values:
        """At every token. Inside `ModelView.differentiable`, this and `logprobs` keep a graph."""

    def logprobs(self, items: Sequence[Item]) -> Float[Tensor, " token"]:
        """Of the tokens of each item's one answer."""


def fit_keys(pattern: Float[Tensor, "*query key"], keys: int) -> Float[Tensor, "*query keys"]:
    """Pad or cut pattern rows to a number of keys. Keys after the query hold only zeros."""
    return functional.pad(pattern, (0, keys - pattern.shape[-1]))


def shared_length(a: Sequence[object], b: Sequence[object]) -> int:
    shorter = min(len(a), len(b))
    return next((index for index in range(shorter) if a[index] != b[index]), shorter)
