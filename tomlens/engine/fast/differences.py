"""Half-precision products whose rounding scales with a patch's effect, not with the activation.

The fast engine runs each prompt once with no patches (the *unedited run*), and then computes again
what each patch changes (a *rerun*). A patch changes a linear layer's input only a little: from x0
to x. So where products run in half precision, a rerun takes the layer's output as
y0 + W (x − x0), with y0 from the unedited run. Only the small difference is rounded, and the
unedited run's own rounding mostly cancels in the effect. A copied value keeps its source's.
"""

from collections.abc import Callable, Collection

import torch
from jaxtyping import Int
from torch import Tensor

from tomlens.engine.fast.parts import Function, LinearHook


class Baselines:
    """The inputs and outputs of the linear layers in the unedited run, for some of its tokens.

    Args:
        nodes: The tokens that reruns compute, as nodes of the unedited run's prefix tree.
    """

    def __init__(self, nodes: Collection[int]) -> None:
        self.nodes = sorted(nodes)
        self._kept: dict[tuple[str, int], tuple[Tensor, Tensor]] = {}

    def keep(self, rows: Int[Tensor, " node"]) -> LinearHook:
        """The hook for the unedited run, in which `nodes` are these rows."""
        inputs = _once(lambda x: x[rows])

        def linear(name: str, layer: int, function: Function, x: Tensor) -> Tensor:
            y = function(x)
            y0 = y[rows]
            if getattr(function, "bias", True) is not None:
                y0 -= function(torch.zeros_like(x[:1]))  # a difference's product adds it again
            self._kept[name, layer] = inputs(x), y0
            return y

        return linear

    def subtract(self, nodes: Int[Tensor, " row"]) -> LinearHook:
        """The hook for a batch of reruns, whose first rows compute these nodes."""
        places = torch.searchsorted(nodes.new_tensor(self.nodes), nodes)
        difference = _once(lambda x, x0: x - x0[places[: len(x)]])

        def linear(name: str, layer: int, function: Function, x: Tensor) -> Tensor:
            if (name, layer) not in self._kept:  # the unedited run reached this MLP's neurons
                return function(x)
            x0, y0 = self._kept[name, layer]
            return function(difference(x, x0)).add_(y0[places[: len(x)]])

        return linear


def _once(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Reuse the last result while the input is the same tensor, as for queries, keys and values."""
    last: list[Tensor] = []

    def cached(x: Tensor, *more: Tensor) -> Tensor:
        if not last or last[0] is not x:
            last[:] = x, function(x, *more)
        return last[1]

    return cached
