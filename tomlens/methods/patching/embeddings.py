"""Makes prompts whose embeddings are altered: by noise, or by moving tokens to other positions.

`noised` serves `patch(noise=...)`, and `at_positions` serves `replacement.py` when a pair's clean
and corrupt prompts differ in length. An `Item` is a tokenized prompt as the engine runs it. It can
carry *token edits*, functions of one token's activation that apply in every run of it. Both
alterations are such edits, on the residual stream before the first block.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from tomlens.engine.model.view import ModelView
from tomlens.engine.run.experiment import Experiment
from tomlens.engine.runners.jobs import Item, PlacedEdits, TokenEdit
from tomlens.engine.text.alignment import align
from tomlens.engine.text.tokens import TokenPair
from tomlens.errors import TomlensError


def noised(experiment: Experiment, pairs: Sequence[TokenPair], size: float) -> list[TokenPair]:
    """Replace each corrupt prompt by the clean one with Gaussian noise on the tokens that differ.

    `size` is in standard deviations of the prompt's own embeddings, leaving out its first token.
    """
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
        differing = [at for at in range(len(item.prompt)) if at not in same]
        if not differing:
            raise TomlensError(
                f"In {pair.name}: every clean token is in the corrupt prompt too, so none would "
                "get noise. Change a word."
            )
        noisy = _with_rules(item, {at: partial(add, item, spread, at) for at in differing})
        made.append(TokenPair(pair.clean, replace(pair.clean, item=noisy), pair.name))
    return made


def at_positions(view: ModelView, item: Item, places: Mapping[int, int]) -> Item:
    """Return the item with some tokens embedded as if they stood at other positions.

    `places` maps a token's own position to the other one. In prompts of unequal length, the same
    word stands at two positions. If the model adds a position embedding, patching its residual
    stream would show an effect where no word differs.
    """
    moved = {own: other for own, other in places.items() if own != other}
    if not moved:
        return item
    with view.inference():
        # One token throughout, so that two rows differ by their positions alone.
        (rows,) = view.embed([item.prompt[-1:] * (max(*moved, *moved.values()) + 1)])

    def add(shift: Tensor, values: Tensor) -> Tensor:
        return values + shift.to(values)

    return _with_rules(item, {own: partial(add, rows[to] - rows[own]) for own, to in moved.items()})


def _with_rules(item: Item, rules: Mapping[int, Callable[[Tensor], Tensor]]) -> Item:
    """The item with a rule applied to the embedding at each position, before any user's edit."""
    placed = (
        PlacedEdits((TokenEdit("resid", 0, None, rule),), frozenset([position]), False)
        for position, rule in rules.items()
    )
    return replace(item, token_edits=(*placed, *item.token_edits))
