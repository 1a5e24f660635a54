"""The interface between methods and runners: the work as plain data, and the `Runner` protocol.

A *method* is an analysis, such as `patch`, and a *runner* runs the model for it. Methods work on
*pairs*: a clean and a corrupt prompt, with an answer and the *foil* that it is compared with. A
*site* is a kind of activation, such as "resid" or "head", and a *hook point* is a site in one
layer.

An `Item` is a tokenized prompt with its answers. A `Pass` runs one item under some `Patch`es, and a
`Job` is the passes of one pair. A user's `edits=` are `TokenEdit`s on the item itself, so they hold
in every pass. A pass may bring token edits of its own, as when a sweep tries an edit cell by cell.
"Unedited" always means without a pass's patches and edits, but with the item's.
"""

from collections.abc import Callable, Collection, Container, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple, Protocol, Self

import numpy as np
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from tomlens.engine.model.view import SiteLayer
from tomlens.engine.runners.metrics import Metric
from tomlens.engine.runners.sampling import Continuations
from tomlens.errors import TomlensError

Tokens = tuple[int, ...]
Positions = tuple[int, ...]
# The values of a site by token. One token's are [d_model], [head, d_head] or, for an attention
# pattern, [head, key].
Values = Float[Tensor, "pos *site"]


@dataclass(frozen=True, eq=False)
class TokenEdit:
    """A user's edit, bound to a model: a function that is applied to single tokens' values.

    Attributes:
        head: The head that it edits, a slice of the neurons, or None for the whole site.
        rule: Takes the values of some tokens, a row for each, and returns their new values.
    """

    site: str
    layer: int
    head: int | slice | None
    rule: Callable[[Float[Tensor, "row unit"]], Tensor]

    def apply(self, values: Float[Tensor, "row *site"]) -> None:
        """Edit these tokens' values in place."""
        part = values if self.head is None else values[:, self.head]
        # A copy, so that a gradient can still pass through the rule.
        part.copy_(self.rule(part.clone()))


TokenEdits = tuple[TokenEdit, ...]


class PlacedEdits(NamedTuple):
    """Token edits, with the tokens of one prompt that they act on.

    Attributes:
        positions: Their positions in the prompt.
        onward: Whether they also act on every token after the prompt: answers and generated text.
    """

    token_edits: TokenEdits
    positions: frozenset[int]
    onward: bool


def edits_at(placed: Iterable[PlacedEdits], position: int, length: int) -> TokenEdits:
    """Return the token edits that act at a position, in or after a prompt of this length."""
    found: TokenEdits = ()
    for edits, positions, onward in placed:
        if position in positions or (onward and position >= length):
            found += edits
    return found


@dataclass(frozen=True)
class Item:
    """A tokenized prompt, with the answers to score after it.

    Attributes:
        answers: The tokens of each answer. A pair has two: its answer, and then its foil.
        token_edits: From the user's `edits=`. They hold in every run of this item, even
            the unedited one.
        compared: For each answer, how many of its tokens decide right and wrong: those of as many
            words as the shortest answer has. If it is empty, all tokens do.
        accepted: How many of the first answers of a pair are acceptable ones. The rest are foils.
    """

    prompt: Tokens
    answers: tuple[Tokens, ...] = ()
    token_edits: tuple[PlacedEdits, ...] = ()
    compared: tuple[int, ...] = ()
    accepted: int = 1

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        """The hash is computed once, since a sweep looks an item up for every pass."""
        return hash((self.prompt, self.answers, self.token_edits))

    def token_edits_at(self, position: int) -> TokenEdits:
        """Return the token edits that act at a position, which may lie after the prompt."""
        return edits_at(self.token_edits, position, len(self.prompt))

    @property
    def last(self) -> int:
        """The position of the prompt's last token."""
        return len(self.prompt) - 1


@dataclass(frozen=True)
class Copy:
    """A patch's new value: what the unedited run of `item` has at `positions`."""

    item: Item
    positions: Positions


@dataclass(frozen=True)
class Hide:
    """A patch's new value for attention scores: the prompt positions `keys` are masked out."""

    keys: Positions


@dataclass(frozen=True, eq=False)
class Patch:
    """One overwrite in a pass: of a site's values, in one layer, at some prompt positions.

    Attributes:
        head: The head or the neuron that is overwritten, or None for the whole site.
        new: The new values. A tensor holds the whole site, with all heads, for each position. A
            number fills the site.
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
        """Return the part of this patch that falls on these positions."""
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
    """One run of the model on an item, under any number of patches, which must not overlap.

    Attributes:
        edits: Token edits for this pass alone. They apply after the item's, and before the patches.
            As with a patch, the tokens and layers before them need not be computed again.
    """

    item: Item
    patches: tuple[Patch, ...] = ()
    edits: tuple[PlacedEdits, ...] = ()

    @property
    def is_unedited(self) -> bool:
        """Whether it has no patches, and no edits of its own."""
        return not (self.patches or self.edits)

    @property
    def edited_item(self) -> Item:
        """The item with this pass's edits after its own, for a runner that shares no work."""
        item = self.item
        return replace(item, token_edits=item.token_edits + self.edits) if self.edits else item

    def edited_places(self) -> Iterator[tuple[SiteLayer, Collection[int]]]:
        """Yield the hook point and the prompt positions of each of its own edits.

        An edit that goes on after the prompt counts as one that acts at its last token.
        """
        for edits, positions, onward in self.edits:
            covered = positions | {self.item.last} if onward else positions
            yield from (((edit.site, edit.layer), covered) for edit in edits)

    def places(self) -> Iterator[tuple[SiteLayer, Collection[int]]]:
        """As `edited_places`, for its patches and its edits."""
        yield from (((patch.site, patch.layer), patch.positions) for patch in self.patches)
        yield from self.edited_places()

    def __post_init__(self) -> None:
        if len(self.patches) == 1 and (positions := self.patches[0].positions):
            is_inside = min(positions) >= 0 and max(positions) <= self.item.last
            if is_inside and len(set(positions)) == len(positions):
                return  # a shortcut for the usual case: one patch, at distinct valid positions
        written: dict[tuple[str, int, int], list[int | None]] = {}
        for patch in self.patches:
            for position in patch.positions:
                if not 0 <= position <= self.item.last:
                    raise TomlensError(f"An edit at position {position} lies outside the prompt.")
                heads = written.setdefault((patch.site, patch.layer, position), [])
                if heads and (patch.head is None or None in heads or patch.head in heads):
                    raise TomlensError(
                        f"Two edits write to {patch.site!r} in layer {patch.layer} at position "
                        f"{position}. Remove one of them."
                    )
                heads.append(patch.head)


@dataclass(frozen=True, eq=False)
class Job:
    """The passes of one pair, which a runner takes together so that they can share work.

    Attributes:
        clean: The item whose unedited logits a divergence is measured from.
        path: For integrated gradients, the patch that turns the passes' item into the other prompt.
    """

    clean: Item
    passes: Sequence[Pass]
    path: Patch | None = None

    def patched_sites(self) -> list[SiteLayer]:
        """Return the hook points of the passes' patches and edits."""
        return list(dict.fromkeys(key for run in self.passes for key, _ in run.places()))

    def items(self) -> Iterator[Item]:
        """Return every item that the job runs or copies from, without repeats of one object."""
        patches = [self.path, *(patch for run in self.passes for patch in run.patches)]
        sources = (patch.new.item for patch in patches if patch and isinstance(patch.new, Copy))
        found = (self.clean, *(run.item for run in self.passes), *sources)
        return iter({id(item): item for item in found}.values())


Scores = Float[np.ndarray, "passes metric"]
# The callbacks that a runner takes.
# Is given the number of steps that were just finished.
Progress = Callable[[int], object]
# Is given the scores of the next jobs, in the order of the jobs.
Done = Callable[[list[Scores]], object]
# Is given the indices of the prompts whose generation has just ended.
Ended = Callable[[Sequence[int]], object]
# Is given an item's index and its values.
ReceiveValues = Callable[[int, Float[Tensor, "layer pos *site"]], object]
# Is given a layer, some query positions, and their rows of its attention pattern.
ReceiveAttention = Callable[[int, Positions, Float[Tensor, "query head key"]], object]


class Runner(Protocol):
    """What runs the model for the methods: `ReferenceRunner`, `BatchedRunner` or `FastRunner`.

    All give the same numbers, up to rounding noise.
    """

    name: str

    def score(
        self,
        jobs: Iterable[Job],
        metrics: Sequence[Metric],
        progress: Progress,
        done: Done | None = None,
    ) -> list[Scores]:
        """Score each pass of each job by each metric.

        Jobs are taken lazily, and `progress` is told of finished passes. The scores are returned,
        or with `done`, they are handed to it as they come and the returned list is empty.
        """

    def estimate(
        self, jobs: Iterable[Job], metric: Metric, steps: int, progress: Progress, done: Done
    ) -> None:
        """Estimate from gradients how each pass would change the metric.

        A pass has either one patch, which is estimated by head or by neuron, or edits.

        This is attribution patching. With `steps` above 1, the gradient is averaged along the
        job's `path`.
        """

    def read(
        self,
        items: Sequence[Item],
        site: str,
        layers: Sequence[int],
        receive: ReceiveValues,
        positions: Sequence[Positions] | None = None,
    ) -> None:
        """Hand each item's index and unedited values to `receive`, at its `positions` or at all."""

    def attention(
        self, item: Item, layers: Sequence[int], queries: Positions, receive: ReceiveAttention
    ) -> None:
        """Hand an item's attention patterns to `receive` in parts, since all may not fit memory."""

    def record(
        self, passes: Sequence[Pass], keys: Sequence[SiteLayer], positions: Positions
    ) -> list[dict[SiteLayer, Values]]:
        """Return each pass's values at these hook points and prompt positions.

        After the last block's attention, a patched pass has valid values for its last token only.
        """

    def generate(
        self, items: Sequence[Item], continuations: Continuations, progress: Progress, ended: Ended
    ) -> None:
        """Extend each item's continuation to its end."""

    def values(self, item: Item, site: str, layer: int) -> Values:
        """Return an item's unedited values at every token.

        Inside `ModelView.differentiable`, gradients can pass through this and `logprobs`.
        """

    def logprobs(self, items: Sequence[Item]) -> Float[Tensor, " token"]:
        """Return the log-probabilities of the tokens of each item's one answer, joined."""


def fit_keys(pattern: Float[Tensor, "*query key"], keys: int) -> Float[Tensor, "*query keys"]:
    """Pad or cut rows of an attention pattern to a number of keys.

    Nothing is lost, since the keys after a query hold only zeros.
    """
    return functional.pad(pattern, (0, keys - pattern.shape[-1]))


def shared_length(a: Sequence[object], b: Sequence[object]) -> int:
    """Return the length of the beginning that two sequences share."""
    shorter = min(len(a), len(b))
    return next((index for index in range(shorter) if a[index] != b[index]), shorter)
