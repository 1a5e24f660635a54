"""Fits many linear classifiers, one for each head, as one batched problem.

`fitter.py` calls `logistic` or `mean_difference`. All the classifiers (*probes*) share their
labels, and each has its own features. In the shapes, an *item* is one training example and a *unit*
is one feature. `logistic` minimises the same objective as scikit-learn, which would fit the probes
one at a time.
"""

from typing import NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

Features = Float[Tensor, "probe item unit"]
Labels = Int[Tensor, " item"]
MAX_STEPS = 1000
# A fit has converged once a step gains less than this share of the objective.
TOLERANCE = 1e-6
# Probes are solved in blocks of about this many feature values, which stay in the CPU's cache.
_BLOCK_SIZE = 2**21


class Linear(NamedTuple):
    """A batch of linear classifiers, and how many of them did not converge.

    Each has a row of weights for each class. The rows sum to zero, so each points to its own class.
    """

    weights: Float[Tensor, "probe n_classes unit"]
    bias: Float[Tensor, "probe n_classes"]
    unconverged: int = 0


def mean_difference(features: Features, labels: Labels, n_classes: int) -> Linear:
    """Fit classifiers that choose the class with the nearest mean."""
    members = functional.one_hot(labels, n_classes).T.to(features)
    means = (members / members.sum(1, keepdim=True)) @ features
    centre = means.mean(1, keepdim=True)
    weights = means - centre
    return Linear(weights, -(weights * (means + centre)).sum(-1) / 2)


def logistic(features: Features, labels: Labels, n_classes: int, c: float) -> Linear:
    """Fit scikit-learn's `LogisticRegression(C=c)`: softmax, an L2 penalty and a free intercept."""
    # The optimum's rows sum to zero, so one row fewer is solved for, in an orthonormal basis.
    basis = torch.linalg.qr(torch.eye(n_classes) - 1 / n_classes).Q[:, :-1]
    # scikit-learn gives two classes one weight vector. Here each has half, so the penalty doubles.
    penalty = (2 if n_classes == 2 else 1) / c
    blocks = features.split(max(1, _BLOCK_SIZE // features[0].numel()))
    fitted = [_fit_block(block, labels, basis, penalty) for block in blocks]
    weights, biases, unconverged = zip(*fitted, strict=True)
    return Linear(torch.cat(weights), torch.cat(biases), sum(unconverged))


def _fit_block(features: Features, labels: Labels, basis: Tensor, penalty: float) -> Linear:
    """Fit one block of probes on centred features, and return weights for the features as given."""
    _, items, units = features.shape
    # A residual stream has some huge units, so wide features need float64. They have few probes.
    features = features.double() if units > 256 else features
    basis, centre = basis.to(features), features.mean(1, keepdim=True)
    centred, span = features - centre, None
    if units > items:
        # The weights lie in the span of the items.
        span, triangle = torch.linalg.qr(centred.mT)
        centred = triangle.mT
    # The design matrix: the features, and a column of ones for the intercept.
    design = functional.pad(centred, (0, 1), value=1.0)
    solution, unconverged = _minimise(design, labels.to(design.device), basis, penalty)
    full = basis @ solution
    weights = full[..., :-1] if span is None else full[..., :-1] @ span.mT
    bias = full[..., -1] - (weights * centre).sum(-1)
    return Linear(weights.float(), bias.float(), unconverged)


def _minimise(
    design: Features, labels: Labels, basis: Float[Tensor, "n_classes row"], penalty: float
) -> tuple[Float[Tensor, "probe row unit"], int]:
    """Minimise the penalised cross-entropy. Returns the weights, and how many did not converge.

    It uses conjugate gradients, restarted every few steps with the curvature as preconditioner. For
    two classes that is Newton's method with the costly Hessian reused. For more, all rows share one
    curvature, so that the matrix stays as small.
    """
    n_probes, items, units = design.shape
    rows = basis.shape[1]
    targets = functional.one_hot(labels, len(basis)).T.to(design)
    # The L2 penalty of each weight. The last is the intercept, which has none.
    decay = functional.pad(design.new_full((units - 1,), penalty), (0, 1))
    solution = design.new_zeros(n_probes, rows, units)
    active = torch.arange(n_probes, device=design.device)
    weights, logits = solution.clone(), design.new_zeros(n_probes, len(basis), items)

    cycle = 3 if rows == 1 else 6
    for _ in range(MAX_STEPS // cycle):
        factor = _curvature(design, logits.softmax(1), decay)
        direction = last_gradient = torch.zeros_like(weights)
        last_gain = torch.full_like(weights[:, :1, :1], torch.inf)
        for _ in range(cycle):
            gradient = basis.T @ (logits.softmax(1) - targets) @ design + decay * weights
            descent = -torch.cholesky_solve(gradient.mT, factor).mT
            gain = -_dot(gradient, descent)
            # The Polak-Ribière coefficient: how much of the last direction is carried over.
            carried = (_dot(last_gradient - gradient, descent) / last_gain).clamp(min=0)
            direction = descent + carried.nan_to_num(0, 0, 0) * direction
            last_gradient, last_gain = gradient, gain
            change = basis @ (direction @ design.mT)
            step = _line_search(logits, change, targets, decay * direction, weights, direction)
            weights, logits = weights + step * direction, logits + step * change

        solution[active] = weights
        objective = _dot(decay * weights, weights) / 2 - _dot(targets, logits.log_softmax(1))
        # Probes that have converged leave the batch.
        going = (gain > TOLERANCE * objective).flatten()
        if not going.all():
            active, design, weights, logits = (x[going] for x in (active, design, weights, logits))
        if not len(active):
            break
    return solution, len(active)


def _curvature(
    design: Features, chances: Float[Tensor, "probe n_classes item"], decay: Float[Tensor, " unit"]
) -> Float[Tensor, "probe unit unit"]:
    """The Cholesky factor of the Hessian, averaged over rows."""
    spread = (chances * (1 - chances)).sum(1) / (chances.shape[1] - 1)
    hessian = design.mT @ (design * spread.clamp(min=1e-12)[..., None])
    # Slightly more on the diagonal keeps it positive under rounding, and moves no optimum.
    hessian.diagonal(dim1=1, dim2=2).mul_(1 + 200 * torch.finfo(design.dtype).eps).add_(decay)
    return torch.linalg.cholesky(hessian)


def _line_search(
    logits: Tensor, change: Tensor, targets: Tensor, decayed: Tensor, at: Tensor, direction: Tensor
) -> Float[Tensor, "probe 1 1"]:
    """The step length that minimises the objective along a direction, by Newton's method.

    `at` is the current weights, `change` is what a step of length 1 adds to the logits, and
    `decayed` is the direction times the L2 penalty.
    """
    start, bend = _dot(decayed, at) - _dot(targets, change), _dot(decayed, direction)
    step, low, high = torch.zeros_like(bend), torch.zeros_like(bend), torch.full_like(bend, 1e30)
    for _ in range(3):
        chances = (logits + step * change).softmax(1)
        expected = (chances * change).sum(1, keepdim=True)
        slope = start + step * bend + expected.sum(2, keepdim=True)
        newton = step - slope / (bend + _dot(chances, (change - expected).square()))
        low, high = torch.where(slope < 0, step, low), torch.where(slope < 0, high, step)
        step = torch.where((low <= newton) & (newton <= high), newton, (low + high) / 2)
    return step


def _dot(a: Tensor, b: Tensor) -> Float[Tensor, "probe 1 1"]:
    return (a * b).sum((-2, -1), keepdim=True)
