"""Processes that run the same program, share out its items, and all get the whole result."""

import atexit
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from functools import cache
from itertools import islice
from typing import Any, NamedTuple, TypeVar

import torch
from jaxtyping import Float
from torch import Tensor
from torch import distributed as dist

from tomlens.engine.run.launchers import this_process
from tomlens.engine.runners.jobs import Item, Job, Positions, Progress, Runner, Scores
from tomlens.engine.runners.metrics import Metric
from tomlens.engine.runners.sampling import Continuations
from tomlens.errors import TomlensError

T = TypeVar("T")
# Texts that each process reads before all exchange their values, which bounds memory.
_READ_AT_ONCE = 16


class Ranks(NamedTuple):
    rank: int = 0
    size: int = 1
    group: Any = None

    def share(self, work: Iterable[T]) -> Iterator[T]:
        return islice(work, self.rank, None, self.size)

    def gather(self, own: T) -> list[T]:
        if self.size == 1:
            return [own]
        everyone: list[Any] = [None] * self.size
        try:
            dist.all_gather_object(everyone, own, self.group)
        except RuntimeError as error:
            raise TomlensError(
                "Another process of this run has stopped. Start them all again; with a checkpoint "
                f"they resume. ({str(error).splitlines()[0][-200:]})"
            ) from None
        return everyone

    def check_same(self, items: Iterable[Item]) -> None:
        if self.size > 1 and len(set(self.gather(hash(tuple(i.prompt for i in items))))) > 1:
            raise TomlensError(
                "The processes were given different texts, or the same in another order. Seed "
                "whatever draws or shuffles them."
            )

    def merge(self, own: list[T]) -> list[T]:
        """The results of `share`, from all processes, in the order of the work."""
        parts = self.gather(own)
        return [parts[n % self.size][n // self.size] for n in range(sum(map(len, parts)))]


RANKS: ContextVar[Ranks] = ContextVar("ranks", default=Ranks())  # noqa: B039 (it is immutable)


@contextmanager
def distributed() -> Iterator[int]:
    """Under torchrun, accelerate launch or mpirun, share every call's items among the processes.

    Each must make the same calls, and gets the whole result. The block yields this process's rank:
    save on rank 0 only. In a single process it does nothing.
    """
    process = this_process()
    if not (process.size > 1 or (dist.is_available() and dist.is_initialized())):
        yield 0
        return
    group = _group()
    if torch.cuda.is_available():
        torch.cuda.set_device(process.local_rank % torch.cuda.device_count())
    before = RANKS.set(Ranks(dist.get_rank(), dist.get_world_size(), group))
    try:
        yield dist.get_rank()
    finally:
        RANKS.reset(before)


@cache
def _group() -> Any:
    """One for the life of the process: under torchrun, a second would find stale addresses."""
    # Only scores travel, so Gloo serves on GPUs too. One process may wait hours for another.
    options: dict[str, Any] = {"backend": "gloo", "timeout": timedelta(days=7)}
    if dist.is_initialized():
        return dist.new_group(**options)
    # MPI names no place to meet. accelerate launch does for several machines, and else takes this.
    os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
    os.environ.setdefault("MASTER_PORT", "29500")
    process = this_process()
    dist.init_process_group(rank=process.rank, world_size=process.size, **options)
    atexit.register(lambda: dist.is_initialized() and dist.destroy_process_group())
    return None


class SharedOut:
    """A runner that does this process's share. What has no items to share, every process does."""

    def __init__(self, runner: Runner, ranks: Ranks) -> None:
        self._runner, self._ranks = runner, ranks

    def __getattr__(self, name: str) -> Any:
        return getattr(self._runner, name)

    def score(
        self, jobs: Iterable[Job], metrics: Sequence[Metric], progress: Progress
    ) -> list[Scores]:
        ranks, items = self._ranks, []

        def noted(job: Job) -> Job:
            items.append(job.clean)
            return job

        share = ranks.share(map(noted, jobs))
        own = self._runner.score(share, metrics, lambda n: progress(n * ranks.size))
        ranks.check_same(items)
        return ranks.merge(own)

    def read(
        self,
        items: Sequence[Item],
        site: str,
        layers: Sequence[int],
        receive: Callable[[int, Float[Tensor, "layer pos *site"]], object],
        positions: Sequence[Positions] | None = None,
    ) -> None:
        rank, size, _ = self._ranks
        self._ranks.check_same(items)
        # Sorted, so that texts that begin alike stay with one process.
        order = sorted(range(len(items)), key=lambda index: items[index].prompt)
        step = min(_READ_AT_ONCE, -(-len(items) // size))
        for start in range(0, len(items), step * size):
            own = order[start + rank * step : start + (rank + 1) * step]
            read: dict[int, Tensor] = {}
            if own:
                places = [positions[index] for index in own] if positions else None
                self._runner.read([items[i] for i in own], site, layers, read.__setitem__, places)
            for part in self._ranks.gather({own[n]: values.cpu() for n, values in read.items()}):
                for index, values in part.items():
                    receive(index, values.to(self.view.device))

    def generate(
        self, items: Sequence[Item], continuations: Continuations, progress: Progress
    ) -> None:
        ranks = self._ranks
        ranks.check_same(items)
        own = continuations.of(list(ranks.share(range(len(items)))))
        if own.tokens:
            self._runner.generate(list(ranks.share(items)), own, lambda n: progress(n * ranks.size))
        continuations.tokens = ranks.merge(own.tokens)
