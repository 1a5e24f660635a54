"""How the next token is chosen, and when a continuation ends."""

from collections import Counter
from collections.abc import Collection, Sequence
from copy import copy

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from tomlens.errors import TomlensError


class Continuations:
    """The new tokens of each prompt. Each has its own random stream, whatever batch it is in."""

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
        self._seeds = []
        copies: Counter[tuple[int, ...]] = Counter()
        for prompt in prompts if temperature else ():
            self._seeds.append([seed, copies[prompt], *prompt])
            copies[prompt] += 1
        self._streams = list(map(np.random.default_rng, self._seeds))

    def restart(self, indices: Sequence[int]) -> None:
        for index in indices:
            self.tokens[index] = []
            if self._temperature:
                self._streams[index] = np.random.default_rng(self._seeds[index])

    def of(self, indices: Sequence[int]) -> "Continuations":
        """These prompts alone, each with the stream that it has here."""
        part = copy(self)
        part.tokens = [[] for _ in indices]
        part.names = [self.names[index] for index in indices]
        part._seeds = [self._seeds[index] for index in indices if self._temperature]
        part._streams = list(map(np.random.default_rng, part._seeds))
        return part

    def extend(self, indices: Sequence[int], logits: Float[Tensor, "row vocab"]) -> list[bool]:
        """Add a token to each of these, and say which go on."""
        best, chosen = logits.max(-1)
        if not best.isfinite().all():
            name = self.names[indices[best.isfinite().tolist().index(False)]]
            raise TomlensError(
                f"In {name}: the logits are not finite. Weaken the edits or, in float16, load the "
                "model in bfloat16 or float32."
            )
        if self._temperature:
            totals = (logits.cpu().double() / self._temperature).softmax(-1).cumsum(-1)
            draws = totals.new_tensor([[self._streams[index].random()] for index in indices])
            chosen = torch.searchsorted(totals, draws * totals[:, -1:])[:, 0]
        going = []
        for index, token in zip(indices, chosen.tolist(), strict=True):
            if token not in self._stops:
                self.tokens[index].append(token)
            going.append(token not in self._stops and len(self.tokens[index]) < self.max_new_tokens)
        return going
