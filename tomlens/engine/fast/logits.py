"""The readouts of a batch, which unembed only what a metric asks for."""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial

import torch
from jaxtyping import Float
from torch import Tensor

from tomlens.engine.fast.parts import Parts
from tomlens.engine.runners.jobs import Item
from tomlens.engine.runners.metrics import Readout

Stack = Float[Tensor, "cell place d_model"]


class Logits:
    """Each stack holds the final normed residuals of one item's cells."""

    def __init__(self, parts: Parts, stacks: Sequence[Stack], numbers: int) -> None:
        self._parts, self._stacks = parts, stacks
        # A metric may hold a few tensors as large as the logits.
        self._most_rows = numbers // (4 * parts.vocab)
        self._rows = [stack.shape[0] * stack.shape[1] for stack in stacks]

    def readouts(
        self, index: int, item: Item, clean_logits: Callable[[], Float[Tensor, " vocab"]]
    ) -> Iterator[tuple[Readout, int]]:
        """With the number of cells in each."""
        stack = self._stacks[index]
        if len(self._rows) > 1 and sum(self._rows) <= self._most_rows:
            logits = partial(self._shared, index)
            yield Readout(item.answers, logits, clean_logits, item.compared), len(stack)
            return
        for rows in stack.split(max(1, self._most_rows // stack.shape[1])):
            logits = partial(self._parts.logits_at, rows)
            yield Readout(item.answers, logits, clean_logits, item.compared), len(rows)

    def _shared(
        self, index: int, places: slice, tokens: list[int] | None
    ) -> Float[Tensor, "cell places token"]:
        stack = self._stacks[index]
        if tokens is not None:
            return self._parts.logits_at(stack, places, tokens)
        return self._whole[index].unflatten(0, stack.shape[:2])[:, places]

    @cached_property
    def _whole(self) -> Sequence[Float[Tensor, "row vocab"]]:
        """For a few rows, the time goes into reading the unembedding, so it is read once."""
        rows = torch.cat([stack.flatten(0, 1) for stack in self._stacks])
        return self._parts.logits(rows, None).split(self._rows)
