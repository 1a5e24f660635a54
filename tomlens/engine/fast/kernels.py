"""Runs the model's linear layers on whichever matrix kernel is measured fastest on this CPU.

The kernels are torch's default, oneDNN's, and oneDNN's on weights that were first packed into its
own layout. (oneDNN is a library of CPU kernels that comes with torch.) The environment variable
TOMLENS_KERNEL forces one. `parts.py` wraps the fast engine's linear layers with `Kernels.wrap`.
"""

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
from tomlens.private_names import forward_hooks, onednn_linear, onednn_pack

KERNELS = ("default", "onednn", "packed")
Rows = Float[Tensor, "row unit"]
Weight = Float[Tensor, "out in"]
# Below these sizes a call is mostly overhead or memory traffic, so its kernel does not matter.
_MIN_ROWS, _MIN_WEIGHTS, _MIN_ROWS_FOR_COPY = 8, 2**16, 96
# Packing copies the weights, so it is kept to this many bytes.
MAX_PACKED_BYTES = 2**29
# The factor by which a kernel must beat the default to be chosen. oneDNN compiles anew for each
# number of rows, which the timing leaves out: on a Xeon where it measured a third faster, a sweep
# on it took a third longer.
_MIN_SPEEDUP = {"default": 1, "onednn": 1.4, "packed": 1.55}


def bind(kernel: str, weight: Weight, bias: Tensor | None) -> Callable[[Rows], Rows]:
    """Return the linear layer with this weight and bias as a function that uses this kernel."""
    if kernel == "default":
        return partial(functional.linear, weight=weight, bias=bias)
    if kernel == "packed":
        weight = onednn_pack(torch.ops, weight)
    elif not (weight.is_contiguous() or weight.T.is_contiguous()):
        # On a slice, such as GPT-2's queries, oneDNN is a thousand times slower than on a copy.
        return lambda rows: (
            onednn_linear(torch.ops, weight.T.contiguous().T, bias, rows)
            if len(rows) >= _MIN_ROWS_FOR_COPY
            else functional.linear(rows, weight, bias)
        )
    return partial(onednn_linear, torch.ops, weight, bias)


def rate(run: Callable[[], object], flops: float, repeats: int = 5) -> float:
    """Return the FLOP/s of `run` at its best, since other work on the machine can only slow it."""
    times = []
    for _ in range(repeats + 1):
        start = perf_counter()
        run()
        times.append(perf_counter() - start)
    return flops / min(times[1:])


@cache
@torch.no_grad()
def cpu_rates(is_transposed: bool, threads: int) -> dict[str, float]:
    """Measure the FLOP/s of each kernel that works on this machine, once for each case.

    Args:
        is_transposed: Whether the weights are stored transposed, as GPT-2's are.
        threads: torch's number of threads. It is only a key of the cache.
    """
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
            runs[kernel] = partial(_run_layers, layers, rows)
    # The kernels are timed in alternation, since a shared machine's speed drifts.
    flops = 2 * len(rows) * weights.numel()
    rounds = [{kernel: rate(run, flops, 1) for kernel, run in runs.items()} for _ in range(4)]
    return {kernel: max(one[kernel] for one in rounds) for kernel in runs}


def _run_layers(layers: list[Callable[[Rows], Rows]], rows: Rows) -> None:
    for layer in layers:
        layer(rows)


def forced_kernel() -> str | None:
    """Return the kernel that TOMLENS_KERNEL names, if it is set. An unknown name is an error."""
    forced = os.environ.get("TOMLENS_KERNEL") or None
    check_choice("TOMLENS_KERNEL", forced, (*KERNELS, None))
    return forced


def choose_kernel(is_transposed: bool, may_pack: bool) -> str:
    """Return the name of the kernel to use: the forced one if it works, or else the fastest."""
    forced = forced_kernel()
    if forced == "default" or not torch.backends.mkldnn.enabled:
        return "default"
    measured = cpu_rates(is_transposed, torch.get_num_threads())
    rates = {k: v / _MIN_SPEEDUP[k] for k, v in measured.items() if may_pack or k != "packed"}
    forced = "onednn" if forced == "packed" and not may_pack else forced
    return forced if forced in rates else max(rates, key=rates.__getitem__)


class Kernels:
    """Puts linear layers on the fastest kernel, and counts the memory that packed weights take.

    It lives for one call of an analysis such as `patch`, so a packed copy never outlasts a change
    of the weights.

    Attributes:
        may_pack: Whether weights may be packed. The runner sets it once there is enough work to
            repay that.
    """

    def __init__(self) -> None:
        self.may_pack, self.packed_bytes = False, 0

    def wrap(self, module: Any) -> Callable[[Rows], Rows]:
        """Return a faster form of a large float32 linear layer on the CPU, or else `module`."""
        is_transposed = type(module).__name__ == "Conv1D"
        if not (type(module) is nn.Linear or is_transposed) or "forward" in vars(module):
            return module
        weight = module.weight.T if is_transposed else module.weight
        is_plain = weight.is_cpu and weight.dtype == torch.float32
        if not is_plain or weight.numel() < _MIN_WEIGHTS:
            return module
        hooks = forward_hooks(module)
        bound: dict[bool, Callable[[Rows], Rows]] = {}

        def run(rows: Rows) -> Rows:
            # A LoRA adapter is a hook on the module, and oneDNN's operator has no gradient.
            is_special = hooks or rows.requires_grad or torch.is_autocast_enabled("cpu")
            if is_special or len(rows) < _MIN_ROWS:
                return module(rows)
            if self.may_pack not in bound:
                has_room = self.packed_bytes + weight.nbytes <= MAX_PACKED_BYTES
                kernel = choose_kernel(not weight.is_contiguous(), self.may_pack and has_room)
                self.packed_bytes += weight.nbytes if kernel == "packed" else 0
                bound[self.may_pack] = bind(kernel, weight, module.bias)
            return bound[self.may_pack](rows)

        return run
