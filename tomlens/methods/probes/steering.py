"""From probes to a steering, by the rule of inference-time intervention."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from tomlens.edits.base import Scope, resolve_scope
from tomlens.edits.steering import Push, Steering, unit_length
from tomlens.errors import TomlensError, check_choice, check_count, check_number
from tomlens.stories.statement import Label

if TYPE_CHECKING:
    from tomlens.methods.probes.result import Index, Probes

# The probe that ranks the heads and gives the direction (that of its class 1), and the sign.
VARIANTS = {
    "joint": ("joint", 1),
    "protagonist": ("protagonist", 1),
    "minus_oracle": ("oracle", -1),
}
RANDOM = "random"


def build(
    probes: "Probes",
    k: int | None,
    alpha: float,
    variant: str | None,
    heads: Any = None,
    toward: Label | None = None,
    at: Any = "reply",
    seed: int = 0,
) -> Steering:
    check_choice("variant", variant, [*VARIANTS, RANDOM, None])
    check_number("alpha", alpha)
    check_count("seed", seed, least=0)
    if (variant and toward is not None) or (k is not None and heads is not None):
        raise TomlensError("Give either variant or toward, and either k or heads.")
    fitted = probes.record["classes"]
    source = ranked_by(probes, "joint" if variant == RANDOM and "joint" in fitted else variant)
    cells = source.ranking(k, 16) if heads is None else source.cell_indices(heads)
    if variant == RANDOM:
        return at_random(source, cells, alpha, seed, resolve_scope(at))
    number, sign = source.class_number(toward), VARIANTS[variant][1] if variant else 1
    directions = [source._own["weights"].values[cell][number] for cell in cells]
    how = {"variant": variant, "toward": source.classes[number]}
    return _steering(source, cells, directions, sign * alpha, resolve_scope(at), how)


def ranked_by(probes: "Probes", variant: str | None) -> "Probes":
    target = VARIANTS[variant][0] if variant in VARIANTS else probes.target
    if target not in probes.record["classes"]:
        raise TomlensError(
            f"The variant {variant!r} needs the {target} probe. Probe statements that have both "
            "'oracle' and 'protagonist' labels, or leave the variant out."
        )
    return probes if target == probes.target else probes.view(target)


def at_random(
    probes: "Probes", cells: Sequence["Index"], alpha: float, seed: int, scope: Scope
) -> Steering:
    """A head's draw depends on the seed alone, so it is the same for every k."""
    size, layers = probes.data.sizes["unit"], probes.data["layer"].values
    directions = [
        np.random.default_rng([seed, layers[layer], head]).standard_normal(size)
        for layer, head in cells
    ]
    return _steering(
        probes, cells, directions, alpha, scope, {"variant": RANDOM, "seed": int(seed)}
    )


def _steering(
    probes: "Probes",
    cells: Sequence["Index"],
    directions: Sequence[np.ndarray],
    alpha: float,
    scope: Scope,
    how: dict[str, Any],
) -> Steering:
    outside_test = probes.splits != "test"
    if outside_test.sum() < 2:
        raise TomlensError(
            "Sigma must not come from test statements, and there are no others here. Include "
            "statements of the scenarios that the probes were fitted on."
        )
    site, pushes = probes.record["arguments"]["site"], []
    for (layer, head), direction in zip(cells, directions, strict=True):
        theta = unit_length(direction)
        values = probes.data["activations"].values[outside_test, layer, head]
        sigma = float((values.astype(float) @ theta).std())
        place = site, int(probes.data["layer"].values[layer]), head if probes._has_heads else None
        if site == "slices":
            theta = np.pad(theta, (head * len(theta), (probes._shape[1] - 1 - head) * len(theta)))
            place = "attn", place[1], None
        pushes.append(Push(*place, scope, theta, sigma, float(alpha)))
    left_out = ("fitted_on", "classes", "notes")
    record = {name: value for name, value in probes.record.items() if name not in left_out}
    how |= {"k": len(cells), "alpha": float(alpha)}
    return Steering(
        pushes, [probes.record["fitted_on"]], record | {"method": "probes", "steering": how}
    )
