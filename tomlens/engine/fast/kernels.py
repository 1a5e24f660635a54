"""The model's linear layers on whichever matrix kernel is fastest on this CPU, by measurement."""

import os
from collections.abc import Callable
from functools import cache, partial
from time import perf_counter
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn
from torch.nn import functional

from tomlens.errors import check_choice

KERNELS = ("default", "onednn", "packed")
Rows = Float[Tensor, "row unit"]
Weight = Float[Tensor, "out in"]
# Below these, a call is mostly overhead or memory traffic, whatever its kernel.
_FEWEST_ROWS, _FEWEST_WEIGHTS, _WORTH_A_COPY = 8, 2**16, 96
# Packing copies the weights, so it is kept to this many bytes.
MOST_PACKED = 2**29
# oneDNN compiles anew for each number of rows, which the measurement leaves out. On a Xeon where it
# measured a third faster, a sweep on it took a third longer. So it must clearly win.
_MUST_GAIN = {"default": 1, "onednn": 1.4, "packed": 1.55}


def bind(kernel: str, weight: Weight, bias: Tensor | None) -> Callable[[Rows], Rows]:
    if kernel == "default":
        return partial(functional.linear, weight=weight, bias=bias)
    if kernel == "packed":
        weight = torch.ops.mkldnn._reorder_linear_weight(weight.detach(), 256)
    elif not (weight.is_contiguous() or weight.T.is_contiguous()):
        # On a slice, such as GPT-2's queries, oneDNN is a thousand times slower than on a copy.
        return lambda rows: (
            _onednn(weight.T.contiguous().T, bias, rows)
            if len(rows) >= _WORTH_A_COPY
            else functional.linear(rows, weight, bias)
        )
    return partial(_onednn, weight, bias)


def _onednn(weight: Weight, bias: Tensor | None, rows: Rows) -> Rows:
    return torch.ops.mkldnn._linear_pointwise(rows, weight, bias, "none", [], "")


def rate(run: Callable[[], object], flops: float, repeats: int = 5) -> float:
    """The best of several runs, since other work on the machine only ever slows one."""
    times = []
    for _ in range(repeats + 1):
        start = perf_counter()
        run()
        times.append(perf_counter() - start)
    return flops / min(times[1:])


@cache
@torch.no_grad()
def cpu_rates(is_transposed: bool, threads: int) -> dict[str, float]:
    """FLOP/s of each kernel that works here. GPT-2 stores its weights transposed."""
    options: dict[str, Any] = {"generator": torch.Generator().manual_seed(0), "device": "cpu"}
    rows = torch.randn(192, 768, dtype=torch.float32, **options)
    # Several weights in turn, since a model's do not stay in the cache either.
    weights = torch.randn(3, 1536, 768, dtype=torch.float32, **options)
    weights = weights.mT.contiguous().mT if is_transposed else weights
    runs = {}
    for kernel in KERNELS:
        try:
            layers = [bind(kernel, weight, None) for weight in weights]
            is_right = torch.allclose(layers[0](rows), rows @ weights[0].T, atol=1e-3)
        except (AttributeError, NotImplementedError, RuntimeError):
            continue  # these operators are private, and not every build has them
        if is_right or kernel == "default":
            runs[kernel] = partial(_through, layers, rows)
    # In turns, since a shared machine's speed drifts.
    flops = 2 * len(rows) * weights.numel()
    turns = [{kernel: rate(run, flops, 1) for kernel, run in runs.items()} for _ in range(4)]
    return {kernel: max(turn[kernel] for turn in turns) for kernel in runs}


def _through(layers: list[Callable[[Rows], Rows]], rows: Rows) -> None:
    for layer in layers:
        layer(rows)


def forced_kernel() -> str | None:
    forced = os.environ.get("TOMLENS_KERNEL") or None
    check_choice("TOMLENS_KERNEL", forced, (*KERNELS, None))
    return forced


def choose_kernel(is_transposed: bool, may_pack: bool) -> str:
    forced = forced_kernel()
    if forced == "default" or not torch.backends.mkldnn.enabled:
        return "default"
    measured = cpu_rates(is_transposed, torch.get_num_threads())
    rates = {k: v / _MUST_GAIN[k] for k, v in measured.items() if may_pack or k != "packed"}
    forced = "onednn" if forced == "packed" and not may_pack else forced
    return forced if forced in rates else max(rates, key=rates.__getitem__)


class Kernels:
    """Packed weights last for one call of tomlens, so they are never stale."""

    def __init__(self) -> None:
        # Set once a run is long enough to repay packing.
        self.may_pack = False
        self.packed_bytes = 0

    def wrap(self, module: Any) -> Callable[[Rows], Rows]:
        is_transposed = type(module).__name__ == "Conv1D"
        if not (type(module) is nn.Linear or is_transposed) or "forward" in vars(module):
            return module
        weight = module.weight.T if is_transposed else module.weight
        is_plain = weight.is_cpu and weight.dtype == torch.float32
        if not is_plain or weight.numel() < _FEWEST_WEIGHTS:
            return module
        bound: dict[bool, Callable[[Rows], Rows]] = {}

        def run(rows: Rows) -> Rows:
            # An adapter is a hook on the module, and oneDNN's operator has no gradient.
            is_special = (
                module._forward_hooks or rows.requires_grad or torch.is_autocast_enabled("cpu")
            )
            if is_special or len(rows) < _FEWEST_ROWS:
                return module(rows)
            if self.may_pack not in bound:
                has_room = self.packed_bytes + weight.nbytes <= MOST_PACKED
                kernel = choose_kernel(not weight.is_contiguous(), self.may_pack and has_room)
                self.packed_bytes += weight.nbytes * (kernel == "packed")
                bound[self.may_pack] = bind(kernel, weight, module.bias)
            return bound[self.may_pack](rows)

        return run
