"""Running on several processes, which share the work and all get the whole result.

Every process runs the same script, with its own copy of the model. Inside a `distributed` block,
the scoring loop (`loop.py`), through which tomlens's analyses run the model, takes this process's
part of the work with `Processes.share`, and pools the finished parts with `Processes.gather`.
"""

import atexit
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from functools import cache
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import torch
from torch import distributed as dist

from tomlens.engine.run.launchers import this_process
from tomlens.errors import RunError

T = TypeVar("T")


class Processes(NamedTuple):
    """This process's place among those of a run. By default it is the only one."""

    rank: int = 0
    size: int = 1
    group: Any = None

    def share(self, work: Iterable[T]) -> list[T]:
        """This process's part of the work, which is dealt out in turn."""
        return list(islice(work, self.rank, None, self.size))

    def gather(self, own: T) -> list[T]:
        """The value of every process, in the order of their ranks. All must call it together."""
        if self.size == 1:
            return [own]
        everyone: list[Any] = [None] * self.size
        try:
            dist.all_gather_object(everyone, own, self.group)
        except RuntimeError as error:
            raise RunError(
                "Another process of this run has stopped. Start them all again; with a checkpoint "
                f"they resume. ({str(error).splitlines()[0][-200:]})"
            ) from None
        return everyone

    def check_same(self, digest: str) -> None:
        """Refuse to go on if the processes have different digests of their input."""
        if len(set(self.gather(digest))) > 1:
            raise RunError(
                "The processes were given different texts, or the same in another order. Seed "
                "whatever draws or shuffles them."
            )


_PROCESSES: ContextVar[Processes | None] = ContextVar("processes", default=None)


def current_processes() -> Processes:
    """The processes of the enclosing `distributed` block. A call reads this once, as it begins."""
    return _PROCESSES.get() or Processes()


@contextmanager
def distributed() -> Iterator[int]:
    """Share the work of every call in the block among the processes of a launcher.

    The launcher is torchrun, accelerate launch or mpirun. Each process must make the same calls,
    and each gets the whole result. In a single process the block does nothing.

    Yields:
        The rank of this process. Save results on rank 0 only.

    Examples:
        >>> with tomlens.distributed() as rank:
        ...     sweep = tomlens.patch(model, pairs, "head")
        >>> rank
        0
    """
    process = this_process()
    if not (process.size > 1 or (dist.is_available() and dist.is_initialized())):
        yield 0
        return
    group = _group()
    if torch.cuda.is_available():
        torch.cuda.set_device(process.local_rank % torch.cuda.device_count())
    before = _PROCESSES.set(Processes(dist.get_rank(), dist.get_world_size(), group))
    try:
        yield dist.get_rank()
    finally:
        _PROCESSES.reset(before)


@cache
def _group() -> Any:
    """The process group. It is made once, since under torchrun a second finds stale addresses."""
    # Only arrays travel, so torch's CPU backend, Gloo, serves on GPUs too. The timeout is long
    # because one process may wait hours for another.
    options: dict[str, Any] = {"backend": "gloo", "timeout": timedelta(days=7)}
    if dist.is_initialized():
        return dist.new_group(**options)
    # The address at which the processes meet. MPI sets none. accelerate launch sets one for several
    # machines, and otherwise uses this default too.
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    os.environ.setdefault("MASTER_PORT", "29500")
    process = this_process()
    dist.init_process_group(rank=process.rank, world_size=process.size, **options)
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return None
