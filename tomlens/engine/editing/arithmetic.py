"""The arithmetic of the edits that need no pass of their own."""

from collections.abc import Callable
from functools import partial

import torch
from jaxtyping import Bool, Float
from torch import Tensor

from tomlens.edits.base import Edit
from tomlens.engine.model.view import ModelView
from tomlens.errors import TomlensError

Rows = Float[Tensor, "row unit"]
EditFunction = Callable[[Rows], Tensor]


def make_rule(step: Edit, view: ModelView) -> EditFunction:
    size = view.width(step.site, step.layer)
    if step.kind == "zero":
        return torch.zeros_like
    if step.kind == "scale":
        return lambda values: values * step.value
    if step.kind == "function":
        _try_out(step, size, view)
        return partial(_call, step)

    if step.value.shape[-1] != size:
        raise TomlensError(
            f"The vector for {step.place} has {step.value.shape[-1]} numbers, but that site has "
            f"{size} in this model. Give a vector of that size."
        )
    vectors = torch.tensor(step.value, device=view.device)
    return partial(_add if step.kind == "add" else _project_out, vectors)


def only_units(units: Bool[Tensor, " unit"], rule: EditFunction) -> EditFunction:
    return lambda values: torch.where(units.to(values.device), rule(values), values)


def _add(vector: Float[Tensor, " unit"], values: Rows) -> Rows:
    return values + vector.to(values.device)


def _project_out(basis: Float[Tensor, "direction unit"], values: Rows) -> Rows:
    basis = basis.to(values.device, torch.promote_types(basis.dtype, values.dtype))
    return values - values.to(basis) @ basis.T @ basis


def _call(step: Edit, values: Rows) -> Rows:
    new = step.value(values)
    if not isinstance(new, Tensor) or new.shape != values.shape:
        got = tuple(new.shape) if isinstance(new, Tensor) else type(new).__name__
        raise TomlensError(
            f"The function on {step.place} got a tensor of shape {tuple(values.shape)}, and "
            f"returned {got}. Return the new values, in the same shape."
        )
    return new


@torch.no_grad()
def _try_out(step: Edit, size: int, view: ModelView) -> None:
    """Rows come from any texts in any order, so a function that mixes them has no meaning."""
    if step.site == "pattern":
        return  # it gets one row at a time
    generator = torch.Generator("cpu").manual_seed(0)
    rows = torch.randn(3, size, generator=generator, device="cpu").to(view.device, view.dtype)
    together, again = (_call(step, rows.clone()).float() for _ in range(2))
    alone = torch.cat([_call(step, row[None].clone()).float() for row in rows])
    tolerance = 0.05 * float(together.nan_to_num(0, 0, 0).abs().max())
    is_random = not torch.allclose(together, again, equal_nan=True)
    if not is_random and not torch.allclose(together, alone, atol=tolerance, equal_nan=True):
        raise TomlensError(
            f"The function on {step.place} mixes its rows or depends on their order. Each row is "
            "one token of any text: work along the last axis, and choose tokens with at=."
        )
