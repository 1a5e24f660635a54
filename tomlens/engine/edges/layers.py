"""A block's norms and projections, in the form that edges need.

Every head reads its own copy of the residual stream, so that one edge can change what one head sees
and no other. With grouped queries, each head so has its own copy of its group's key and value. The
queries, keys and values of a layer are its *inputs*: three for each head, in that order.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor, nn

from tomlens.engine.fast.parts import Function, Parts, plain_linear
from tomlens.errors import TomlensError
from tomlens.private_names import forward_hooks

Stream = Float[Tensor, "*row d_model"]
Inputs = Float[Tensor, "*row input d_head"]


class Norm(NamedTuple):
    """A norm as a formula: `gain * centred(x) * scale(x)`, plus a constant.

    Attributes:
        is_centred: Whether it subtracts the mean, as a layer norm does.
        eps: What it adds to the mean square. None if it does not divide at all, as the identity.
    """

    gain: Float[Tensor, " d_model"]
    is_centred: bool
    eps: float | None

    def centred(self, x: Stream) -> Stream:
        return x - x.mean(-1, keepdim=True) if self.is_centred else x

    def scale(self, mean_square: Tensor) -> Tensor:
        """The factor on a centred vector with this mean square."""
        if self.eps is None:
            return torch.ones_like(mean_square)
        return (mean_square + self.eps).rsqrt()

    def __call__(self, x: Stream) -> Stream:
        """The norm's output, less its constant."""
        x = self.centred(x)
        return x * self.scale(x.square().mean(-1, keepdim=True)) * self.gain


def read_norm(function: Function, signs: Float[Tensor, " d_model"], tolerance: float) -> Norm:
    """Find a norm's formula from its outputs, so that no list of norms is needed.

    `signs` alternates between 1 and -1, and so has a mean of 0 and a mean square of 1.
    """
    other = torch.arange(len(signs)).to(signs).sin() + 0.5
    probes = torch.stack([0 * signs, 256 * signs, 512 * signs, signs / 1024, other])
    large, twice, small, real = (found := function(probes))[1:] - found[0]
    if (twice - large).norm() >= 0.5 * large.norm():
        gain, eps = large * signs / 256, None
    else:
        gain, shrunk = large * signs, float(small.norm() / large.norm())
        eps = max(0, 1 / shrunk**2 - 1) / 1024**2
    for is_centred in (False, True):
        norm = Norm(gain, is_centred, eps)
        if (norm(other) - real).norm() <= tolerance * real.norm():
            return norm
    raise TomlensError(
        "This model has a norm that is neither a layer norm nor an RMS norm, so its edges cannot "
        "be told apart. Use tomlens.path_patch."
    )


class Layer:
    """One block. Its functions take and give tensors with any leading axes, on the first device.

    Attributes:
        read_norm: The norm before the heads.
        write_norm: The norm on the sum of the heads' outputs, as in OLMo-2 and Gemma.
    """

    def __init__(self, parts: Parts, number: int) -> None:
        self.block, self._view, self._number = parts.blocks[number], parts.view, number
        view, block = self._view, self.block
        self._dtype = torch.promote_types(view.activation_dtype, torch.float32)
        self._width = view.width("head", number)
        signs = 1 - 2 * (torch.arange(view.cfg.d_model, device=view.device) % 2).to(self._dtype)
        self.read_norm, self.write_norm = (
            read_norm(partial(self.apply, norm), signs, view.tolerance)
            for norm in (block.attn_norm, block.attn_out_norm)
        )
        self._no_inputs = 0 * signs

    def apply(self, function: Function, x: Tensor, axes: int = 1) -> Tensor:
        """Apply one of the block's functions of rows. `axes` is how many axes a row has."""
        rows = x.reshape(-1, *x.shape[-axes:]).to(self.block.device, self._view.activation_dtype)
        return function(rows).to(x).unflatten(0, x.shape[:-axes])

    def inputs(self, x: Stream) -> Inputs:
        """The heads' queries, keys and values for a residual stream, before any rotation."""
        return self.apply(self._project, x)

    def _project(self, x: Float[Tensor, "row d_model"]) -> Inputs:
        block, normed = self.block, self.block.attn_norm(x)
        found = (p(normed).reshape(len(x), -1, self._width) for p in (block.q, block.k, block.v))
        return torch.cat([self.for_each_head(one) for one in found], dim=1)

    def for_each_head(self, x: Tensor) -> Tensor:
        """Repeat shared keys or values for each head of their group."""
        group = self._view.n_heads // x.shape[-2]
        return x if group == 1 else x.repeat_interleave(group, -2)

    @cached_property
    def constant_inputs(self) -> Inputs:
        """The part of the inputs that biases give."""
        return self.inputs(self._no_inputs[None])[0]

    def attention_output(self, z: Float[Tensor, "*row head d_head"]) -> Stream:
        """What the heads add to the residual stream together."""
        return self.apply(lambda rows: self.block.attn_out_norm(self.block.o(rows)), z.flatten(-2))

    def mlp(self, x: Stream) -> Stream:
        """What the MLP adds to this residual stream."""
        block, linear = self.block, partial(plain_linear, layer=self._number)
        return self.apply(
            lambda r: block.mlp_out_norm(block.bare_mlp(block.mlp_norm(r), linear)), x
        )

    def reading(self, inputs: Sequence[int]) -> Float[Tensor, "input d_head d_model"]:
        """The matrices by which these inputs are read from the normed stream."""
        heads = self._view.n_heads
        by_kind = [matrix.unflatten(0, (-1, self._width)) for matrix in self._matrices[:3]]
        found = self._no_inputs.new_empty(len(inputs), *by_kind[0].shape[1:])
        for row, (kind, head) in enumerate(divmod(place, heads) for place in inputs):
            found[row] = by_kind[kind][head * len(by_kind[kind]) // heads]
        return found

    def writing(self, heads: list[int] | slice) -> Float[Tensor, "head d_head d_model"]:
        """The matrices by which these heads' outputs are written to the stream."""
        return self._matrices[3].T.unflatten(0, (-1, self._width))[heads].to(self._no_inputs)

    @cached_property
    def _matrices(self) -> list[Float[Tensor, "out in"]]:
        d_model, all_heads = len(self._no_inputs), self._view.n_heads * self._width
        return [self._matrix(name, all_heads if name == "o" else d_model) for name in "qkvo"]

    def _matrix(self, name: str, width: int) -> Float[Tensor, "out in"]:
        """A projection's own weight or, if it has an adapter or no plain weight, a measured one."""
        if self._view.is_bridge:
            module = getattr(self._view.model.blocks[self._number].attn, name).original_component
            is_plain = not forward_hooks(module) and "forward" not in vars(module)
            if is_plain and type(module) is nn.Linear:
                return module.weight.detach()
            if is_plain and type(module).__name__ == "Conv1D":
                return module.weight.detach().T
        project: Callable[[Tensor], Tensor] = getattr(self.block, name)
        unit_vectors = torch.eye(width + 1, width).to(self._no_inputs)  # and a last row of zeros
        found = self.apply(project, unit_vectors).flatten(1)
        return (found[:-1] - found[-1]).T
