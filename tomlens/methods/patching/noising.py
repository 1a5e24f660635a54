"""A corrupt run made of the clean prompt, with noise on some embeddings."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tomlens.engine.run.experiment import Experiment
from tomlens.engine.runners.jobs import Item, Placed, TokenEdit
from tomlens.engine.text.alignment import align
from tomlens.engine.text.tokens import TokenPair
from tomlens.errors import TomlensError, check_number


def noised(
    experiment: Experiment, pairs: Sequence[TokenPair], size: float, rival: object
) -> list[TokenPair]:
    """`size` is in standard deviations of the prompt's own embeddings, less the first."""
    check_number("noise", size)
    if size <= 0 or rival:
        raise TomlensError("noise must be above 0, and goes with neither ablation nor only.")
    view, made = experiment.view, []

    def add(item: Item, spread: float, position: int, values: Tensor) -> Tensor:
        rng = np.random.default_rng([experiment.seed, position, *item.prompt])
        drawn = rng.standard_normal(values.shape[-1]) * size * spread
        return values + torch.from_numpy(drawn).to(values)

    for pair in pairs:
        item, other = pair.clean.item, pair.corrupt.item.prompt
        same = {at for at, to in align(pair).links if item.prompt[at] == other[to]}
        with view.inference():
            embedded = view.embed([item.prompt])
        spread = embedded[0, 1:].std().item()
        changes = tuple(
            Placed(
                (TokenEdit("resid", 0, None, partial(add, item, spread, at)),),
                frozenset([at]),
                False,
            )
            for at in range(len(item.prompt))
            if at not in same
        )
        if not changes:
            raise TomlensError(
                f"In {pair.name}: every clean token is in the corrupt prompt too, so none would "
                "get noise. Change a word."
            )
        noisy = replace(item, changes=(*changes, *item.changes))
        made.append(TokenPair(pair.clean, replace(pair.clean, item=noisy), pair.name))
    return made
