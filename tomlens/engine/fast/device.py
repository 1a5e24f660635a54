"""The one switch between the fast engine's two forms: one for a CPU, and one for a GPU.

A CPU is limited by arithmetic and by its cache, so there the engine takes small batches, and the
cheapest attention for each part of one. A GPU is limited by how fast Python issues operations, so
there it takes batches as large as free memory allows, attends in one call for each layer
(`tiles.py`), and never waits for a result between layers. Both forms give the same numbers.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import torch

from tomlens.engine.model.view import ModelView

_PRETENDED: ContextVar[float | None] = ContextVar("pretended_free_bytes", default=None)
# The free memory that is assumed of an accelerator other than CUDA's, which does not report it.
_ASSUMED_BYTES = 2**32


def is_gpu(view: ModelView) -> bool:
    """Whether the engine takes its GPU form for this model."""
    return view.device.type != "cpu" or _PRETENDED.get() is not None


def free_bytes(view: ModelView) -> float:
    """Return the free memory of the fullest GPU that holds a part of this model."""
    # What torch has reserved and does not use is free for us, though not for the driver.
    free = (
        torch.cuda.mem_get_info(gpu)[0]
        + torch.cuda.memory_reserved(gpu)
        - torch.cuda.memory_allocated(gpu)
        for gpu in view.devices
        if gpu.type == "cuda"
    )
    return _PRETENDED.get() or min(free, default=_ASSUMED_BYTES)


@contextmanager
def pretend_gpu(free: float) -> Iterator[None]:
    """Take the GPU form on any device, as if so many bytes were free. For tests and benchmarks."""
    before = _PRETENDED.set(free)
    try:
        yield
    finally:
        _PRETENDED.reset(before)
