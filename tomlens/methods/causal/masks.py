"""Learns sparse masks over the directions of a basis, by gradient descent, for `find_subspace`.

That method looks for the few directions through which a patch has its effect. A *mask* has a weight
from 0 to 1 for each direction, and `project` uses it to keep only part of the patch's change. A
*case* is one training example. The caller supplies the function that runs the model on it.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import TypeVar

import torch
from jaxtyping import Float
from torch import Tensor

# Whatever the caller names its masks by.
K = TypeVar("K", bound=Hashable)
LEARNING_RATE = 0.1


def project(
    basis: Float[Tensor, "direction unit"],
    mask: Float[Tensor, " direction"],
    rows: Float[Tensor, "row unit"],
) -> Float[Tensor, "row unit"]:
    """Keep of each row its components along an orthonormal basis, each times its mask squared."""
    basis = basis.to(rows.device)
    return (rows @ basis.T * mask.to(rows.device).square()) @ basis


def learn_masks(
    target_logit: Callable[[int, Mapping[K, Tensor]], Tensor],
    sizes: Mapping[K, int],
    n_cases: int,
    sparsity: float,
    epochs: int,
) -> dict[K, Tensor]:
    """Learn masks that raise a logit with few directions, and round them to zeros and ones.

    They start as all ones, and Adam takes a step for each case.

    Args:
        target_logit: The logit to raise, from the number of a case and the masks.
        sizes: The number of directions of each mask.
        n_cases: The number of training cases.
        sparsity: The weight of the L1 penalty on the masks.
        epochs: How often the cases are gone through.
    """
    masks = {key: torch.ones(size, requires_grad=True) for key, size in sizes.items()}
    trained = list(masks.values())
    optimiser = torch.optim.Adam(trained, LEARNING_RATE)
    for case in [*range(n_cases)] * epochs:
        with torch.enable_grad():
            loss = sparsity * torch.cat(trained).abs().sum() - target_logit(case, masks).cpu()
            optimiser.zero_grad()
            # Only the masks get a gradient, and not the model's weights.
            loss.backward(inputs=trained)
        optimiser.step()
        with torch.no_grad():
            for mask in trained:
                mask.clamp_(0, 1)
    return {key: mask.detach().round() for key, mask in masks.items()}
