"""Makes steering vectors from probes, for `Probes.steering` and the belief-steering study.

The rule is that of inference-time intervention: each chosen head gets alpha × sigma × theta added
to it. Theta is a unit direction, sigma the standard deviation of the head's activations along it,
and alpha the strength. A *cell* is a probe's index in the grid, a `Push` is one vector with its
place, and a *scope* is the tokens that it is added to. With none, they are those its probe
read.

The probes read a story and then a claim. An "oracle" probe predicts whether the claim is true, a
"protagonist" probe whether the character believes it, and a "joint" probe both at once.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from tomlens.edits.base import Scope, resolve_scope
from tomlens.edits.steering import Push, Steering, unit_length
from tomlens.errors import TomlensError
from tomlens.methods.probes.cells import SLICES, Index
from tomlens.methods.probes.fitted import FittedProbes
from tomlens.stories.statement import Label

# For each variant: the label whose probes rank the heads and give the direction, and the sign of
# the push. The direction is that of class 1, which for "joint" is "false, but believed".
VARIANTS = {
    "joint": ("joint", 1),
    "protagonist": ("protagonist", 1),
    "minus_oracle": ("oracle", -1),
}
RANDOM = "random"


def probe_steering(
    probes: FittedProbes,
    cells: Sequence[Index],
    alpha: float,
    variant: str | None,
    toward: Label | None,
    scope: Scope | None,
) -> Steering:
    """Steer these heads along their probes' weights for the class `toward`."""
    number, sign = probes.class_number(toward), VARIANTS[variant][1] if variant else 1
    directions = [probes.target_data["weights"].values[cell][number] for cell in cells]
    how = {"variant": variant, "toward": probes.classes[number]}
    return _steering(probes, cells, directions, sign * alpha, scope, how)


def probes_for(probes: FittedProbes, variant: str | None) -> FittedProbes:
    """The probes that a variant takes its heads from. With no such variant, the given ones."""
    target = VARIANTS[variant][0] if variant in VARIANTS else probes.target
    if target not in probes.record["classes"]:
        raise TomlensError(
            f"The variant {variant!r} needs the {target} probe. Probe statements that have both "
            "'oracle' and 'protagonist' labels, or leave the variant out."
        )
    return probes if target == probes.target else probes.view(target)


def random_steering(
    probes: FittedProbes, cells: Sequence[Index], alpha: float, seed: int, scope: Scope | None
) -> Steering:
    """Steer these heads in random directions. Each depends only on the seed and on its head."""
    size, layers = probes.data.sizes["unit"], probes.data["layer"].values
    generators = (np.random.default_rng([seed, layers[layer], head]) for layer, head, *_ in cells)
    directions = [rng.standard_normal(size) for rng in generators]
    how = {"variant": RANDOM, "seed": int(seed)}
    return _steering(probes, cells, directions, alpha, scope, how)


def _steering(
    probes: FittedProbes,
    cells: Sequence[Index],
    directions: Sequence[np.ndarray],
    alpha: float,
    scope: Scope | None,
    how: dict[str, Any],
) -> Steering:
    """Scale each direction by alpha and by the activations' spread. `how` goes into the record."""
    outside_test = probes.splits != "test"
    if outside_test.sum() < 2:
        raise TomlensError(
            "Sigma must not come from test statements, and there are no others here. Include "
            "statements of the scenarios that the probes were fitted on."
        )
    site, pushes = probes.record["arguments"]["site"], []
    for cell, direction in zip(cells, directions, strict=True):
        (layer, head, *_), theta = cell, unit_length(direction)
        values = probes.data["activations"].values[outside_test, *cell]
        sigma = float((values.astype(float) @ theta).std())
        place = site, int(probes.data["layer"].values[layer]), head if probes.has_heads else None
        if site == SLICES:
            # A slice is no site of the model, so the whole output is pushed, with zeros elsewhere.
            theta = np.pad(theta, (head * len(theta), (probes.shape[1] - 1 - head) * len(theta)))
            place = "attn", place[1], None
        pushes.append(Push(*place, scope or _own_scope(probes, cell), theta, sigma, float(alpha)))
    left_out = ("fitted_on", "classes", "notes")
    record = {name: value for name, value in probes.record.items() if name not in left_out}
    record |= {"method": "probes", "steering": how | {"k": len(cells), "alpha": float(alpha)}}
    return Steering(pushes, [probes.record["fitted_on"]], record)


def _own_scope(probes: FittedProbes, cell: Index) -> Scope:
    """The tokens that a probe read. The last token stands for the reply, as in other steerings."""
    at = probes.positions[cell[2]] if probes.has_positions else probes.record["arguments"]["at"]
    return resolve_scope("reply" if at == "last" else at)
