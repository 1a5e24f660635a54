"""Sampling for generation: how the next token is chosen, and when a continuation ends.

`engine/run/generation.py` makes one `Continuations` for its prompts. A runner (the code that runs
the model) then calls `extend` with each step's logits. Both runners thus pick tokens by the same
rule and the same random numbers.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from copy import copy

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from tomlens.errors import TomlensError


class Continuations:
    """The tokens generated so far for some prompts, and the rule that picks the next ones.

    At temperature 0 it picks the most likely token. Otherwise each prompt has a random stream of
    its own, so its text does not depend on the batch that it is in.

    Attributes:
        tokens: The new tokens of each prompt, without the token that stopped it.
        names: What an error calls each prompt.
    """

    def __init__(
        self,
        prompts: Sequence[tuple[int, ...]],
        max_new_tokens: int,
        stops: Collection[int],
        temperature: float = 0.0,
        seed: int = 0,
    ) -> None:
        self.tokens: list[list[int]] = [[] for _ in prompts]
        self.names = [f"prompt {index}" for index in range(len(prompts))]
        self.max_new_tokens = max_new_tokens
        self._stops, self._temperature = stops, temperature
        # One seed for each prompt. A prompt that is given twice gets two different ones.
        self.seeds = []
        copies: Counter[tuple[int, ...]] = Counter()
        for prompt in prompts if temperature else ():
            self.seeds.append([seed, copies[prompt], *prompt])
            copies[prompt] += 1
        self.streams = list(map(np.random.default_rng, self.seeds))

    def restart(self, indices: Sequence[int]) -> None:
        """Discard these prompts' tokens and rewind their random streams, for a batch's retry."""
        for index in indices:
            self.tokens[index] = []
            if self._temperature:
                self.streams[index] = np.random.default_rng(self.seeds[index])

    def subset(self, indices: Sequence[int]) -> "Continuations":
        """Return empty continuations for these prompts alone, with the same seeds as here."""
        part = copy(self)
        part.tokens = [[] for _ in indices]
        part.names = [self.names[index] for index in indices]
        part.seeds = [self.seeds[index] for index in indices if self._temperature]
        part.streams = list(map(np.random.default_rng, part.seeds))
        return part

    def extend(self, indices: Sequence[int], logits: Float[Tensor, "row vocab"]) -> list[bool]:
        """Choose the next token for each of these prompts, and return whether each goes on."""
        best, chosen = logits.max(-1)
        if not best.isfinite().all():
            name = self.names[indices[best.isfinite().tolist().index(False)]]
            raise TomlensError(
                f"In {name}: the logits are not finite. Weaken the edits or, in float16, load the "
                "model in bfloat16 or float32."
            )
        if self._temperature:
            totals = (logits.cpu().double() / self._temperature).softmax(-1).cumsum(-1)
            draws = totals.new_tensor([[self.streams[index].random()] for index in indices])
            chosen = torch.searchsorted(totals, draws * totals[:, -1:])[:, 0]
        going = []
        for index, token in zip(indices, chosen.tolist(), strict=True):
            if token not in self._stops:
                self.tokens[index].append(token)
            going.append(token not in self._stops and len(self.tokens[index]) < self.max_new_tokens)
        return going
