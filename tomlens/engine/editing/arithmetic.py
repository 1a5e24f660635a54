"""The functions by which edits compute new activations from old ones.

An `Edit` is one change that a user asks for, such as zeroing a head or adding a vector. `Binder`
(`binding.py`) calls `make_function` for it. The function takes a tensor with a row for each token.
Its *units* are the numbers of that token's activation, or of one head's.

Two kinds of edit are in `binding.py` instead, because their values come from passes of the model:
mean ablations, and *transplants*, which write the activations of another prompt.
"""

from collections.abc import Callable
from functools import partial

import numpy as np
import torch
from jaxtyping import Bool, Float
from torch import Tensor

from tomlens.edits.base import Edit, Features
from tomlens.edits.sites import NEURON, PER_HEAD
from tomlens.engine.model.precision import HALF, Float32Activations
from tomlens.engine.model.view import ModelView
from tomlens.errors import TomlensError

Rows = Float[Tensor, "row unit"]
EditFunction = Callable[[Rows], Tensor]


def make_function(edit: Edit, view: ModelView, tried: set[object]) -> EditFunction:
    """Check an edit against the model, and return its function on rows of activations.

    For a neuron or for features, a row holds only those. A sweep has thousands of them, so a user's
    function is tried out on only one in each layer. `tried` notes which have been.
    """
    size, holder = view.width(edit.site, edit.layer % view.n_layers), "that site has"
    if isinstance(edit.head, Features):
        size, holder = len(edit.head.numbers), "those features have"
    elif edit.site == NEURON and edit.head is not None:
        size, holder = 1, "a neuron has"
    if edit.kind == "zero":
        return torch.zeros_like
    if edit.kind == "scale":
        return lambda values: values * edit.value
    if edit.kind == "function":
        is_unit = edit.head is not None and edit.site not in PER_HEAD
        key = (getattr(edit.value, "__code__", id(edit.value)), edit.site, edit.layer, size)
        if not (is_unit and key in tried):
            _try_out(edit, size, view)
            tried.add(key)
        return partial(_call, edit)

    if edit.value.shape[-1] != size:
        raise TomlensError(
            f"The vector for {edit.place} has {edit.value.shape[-1]} numbers, but {holder} "
            f"{size} in this model. Give a vector of that size."
        )
    vectors = torch.tensor(edit.value, device=view.device)
    return partial(_add if edit.kind == "add" else _project_out, vectors)


def only_units(units: Bool[Tensor, " unit"], rule: EditFunction) -> EditFunction:
    """Restrict an edit's function to the units that are True, and leave the others as they are."""
    return lambda values: torch.where(units.to(values.device), rule(values), values)


def scrambled(seed: int, rule: EditFunction) -> EditFunction:
    """Turn the change that a function makes in a random direction, and keep its length."""

    def turned(values: Rows) -> Rows:
        rng, size = np.random.default_rng(seed), values.shape[-1]
        order, signs = rng.permutation(size).tolist(), rng.choice([-1.0, 1.0], size)
        return values + (rule(values.clone()) - values)[..., order] * values.new_tensor(signs)

    return turned


def _add(vector: Float[Tensor, " unit"], values: Rows) -> Rows:
    return values + vector.to(values.device)


def _project_out(basis: Float[Tensor, "direction unit"], values: Rows) -> Rows:
    basis = basis.to(values.device, torch.promote_types(basis.dtype, values.dtype))
    return values - values.to(basis) @ basis.T @ basis


def _call(edit: Edit, values: Rows) -> Rows:
    """Call a user's function, and check that it returns a tensor of the same shape."""
    if (
        values.dtype in HALF
    ):  # as in a user's own call of the model; the function still gets float32
        with Float32Activations(lambda _: False):
            changed = _call(edit, values.float())
        return changed.to(values.dtype)
    new = edit.value(values)
    if not isinstance(new, Tensor) or new.shape != values.shape:
        got = tuple(new.shape) if isinstance(new, Tensor) else type(new).__name__
        raise TomlensError(
            f"The function on {edit.place} got a tensor of shape {tuple(values.shape)}, and "
            f"returned {got}. Return the new values, in the same shape."
        )
    return new


@torch.no_grad()
def _try_out(edit: Edit, size: int, view: ModelView) -> None:
    """Try a user's function on random rows, and refuse it if one row's result depends on others.

    In a real pass the rows come from any texts in any order, so mixing them has no meaning.
    """
    if edit.site == "pattern":
        return  # it gets one row at a time
    generator = torch.Generator("cpu").manual_seed(0)
    rows = torch.randn(3, size, generator=generator, device="cpu")
    rows = rows.to(view.device, view.activation_dtype)
    with view.inference():  # in which the function may use a half-precision weight on float32 rows
        together, again = (_call(edit, rows.clone()).float() for _ in range(2))
        alone = torch.cat([_call(edit, row[None].clone()).float() for row in rows])
    tolerance = 0.05 * float(together.nan_to_num(0, 0, 0).abs().max())
    is_random = not torch.allclose(together, again, equal_nan=True)
    if not is_random and not torch.allclose(together, alone, atol=tolerance, equal_nan=True):
        raise TomlensError(
            f"The function on {edit.place} mixes its rows or depends on their order. Each row is "
            "one token of any text: work along the last axis, and choose tokens with at=."
        )
