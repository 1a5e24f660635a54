"""Turns the final states of a batch into readouts, and unembeds only what a metric asks for.

This is the last step of `FastRunner.score`. A batch holds *reruns*, the recomputed parts of patched
forward passes. Each ends with a state at each *scored place*, a token that predicts a token of an
answer. The states of reruns of one `Item` (a prompt with its answers) form a *stack*. A `Readout`
is what a metric is given: it computes logits on demand, often for two tokens only.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial

import torch
from jaxtyping import Float
from torch import Tensor

from tomlens.engine.fast.parts import Parts
from tomlens.engine.runners.jobs import Item
from tomlens.engine.runners.metrics import Readout

Stack = Float[Tensor, "rerun place d_model"]


class Logits:
    """The logits of one batch of reruns, which are computed only when a metric reads them.

    Args:
        parts: The model.
        stacks: For each item, the normed final states of its reruns at their scored tokens.
        max_numbers: How many numbers the logits, and what a metric makes of them, may take.
    """

    def __init__(self, parts: Parts, stacks: Sequence[Stack], max_numbers: int) -> None:
        self._parts, self._stacks = parts, stacks
        # A metric may hold a few tensors as large as the logits.
        self._max_rows = max_numbers // (4 * parts.vocab)
        self._rows = [stack.shape[0] * stack.shape[1] for stack in stacks]

    def readouts(
        self, index: int, item: Item, clean_logits: Callable[[], Float[Tensor, " vocab"]]
    ) -> Iterator[tuple[Readout, int]]:
        """Yield the readouts of the stack at `index`, each with its number of reruns.

        There are several if the stack's logits would not fit in memory at once.
        """
        stack = self._stacks[index]
        if len(self._rows) > 1 and sum(self._rows) <= self._max_rows:
            logits = partial(self._shared, index)
            yield Readout(item, logits, clean_logits), len(stack)
            return
        for rows in stack.split(max(1, self._max_rows // stack.shape[1])):
            logits = partial(self._parts.logits_at, rows)
            yield Readout(item, logits, clean_logits), len(rows)

    def _shared(
        self, index: int, places: slice, tokens: list[int] | None
    ) -> Float[Tensor, "rerun places token"]:
        """Return a stack's logits. Those of the whole vocabulary are computed for all stacks."""
        stack = self._stacks[index]
        if tokens is not None:
            return self._parts.logits_at(stack, places, tokens)
        return self._whole[index].unflatten(0, stack.shape[:2])[:, places]

    @cached_property
    def _whole(self) -> Sequence[Float[Tensor, "row vocab"]]:
        """All stacks' logits, from one product: for few rows, reading the weight is the cost."""
        rows = torch.cat([stack.flatten(0, 1) for stack in self._stacks])
        return self._parts.logits(rows, None).split(self._rows)
