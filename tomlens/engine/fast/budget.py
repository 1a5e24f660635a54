"""The fast engine's memory budget: it cuts work to size, and retries if memory still runs out.

`FastRunner` is given *jobs*, each a list of *passes*: runs of a tokenized prompt (an `Item`) under
patches. It merges the prompts of a few jobs into a prefix tree, whose *nodes* are tokens, and runs
that tree once with no patches: the *unedited run*. For each pass it then computes only what the
patches can change, which is a *rerun*. `Budget` decides how many jobs share a tree, and how many
reruns share a batch.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch

from tomlens.engine.fast.device import free_bytes, is_gpu
from tomlens.engine.fast.reruns import Rerun
from tomlens.engine.fast.tree import TokenTree
from tomlens.engine.model.view import ModelView
from tomlens.engine.runners.batching import is_out_of_memory
from tomlens.engine.runners.jobs import Item, Job, Progress
from tomlens.errors import TomlensError, warn

T = TypeVar("T")
R = TypeVar("R")


class NoRoomError(TomlensError):
    """Raised when not even the smallest batch fits in memory."""


class Budget:
    """Limits on how much the fast engine computes at once.

    Work is cut twice. A chunk is a few jobs, whose texts share one tree and one unedited run. A
    batch is those reruns of a chunk that run together.

    Attributes:
        max_nodes: The size of tree at which a chunk is full.
        max_rows: The most rows, that is tokens, in a batch.
        max_numbers: The most numbers that the unedited run, a batch and the logits may each hold.
    """

    def __init__(self, view: ModelView, has_prefix_cache: bool = False) -> None:
        self._cfg, self._keeps_baselines = view.cfg, view.multiplies_in_half
        # A CPU reaches full speed at a few hundred rows, and larger batches overflow its cache.
        self._on_cpu = on_cpu = not is_gpu(view)
        self.max_nodes, self.max_rows = (192, 1024) if on_cpu else (4096, 65536)
        # With their prefixes cached, few of a tree's nodes are computed.
        self.max_nodes *= 4 if has_prefix_cache else 1
        # On a GPU each of the three gets a quarter of the free memory, at four bytes a number.
        self.max_numbers = 2**26 if on_cpu else int(free_bytes(view)) // 16

    @property
    def max_held(self) -> int:
        """The most numbers in a KV cache or a graph for gradients, which only a CPU has spare."""
        return self.max_numbers * (4 if self._on_cpu else 1)

    @property
    def per_node(self) -> int:
        """About how many numbers the unedited run keeps for each node of its tree."""
        return 5 * self._cfg.n_layers * self._cfg.d_model

    def baseline_numbers(self, job: Job) -> int:
        """About how many more it keeps if this job's reruns run on differences."""
        if not self._keeps_baselines:
            return 0
        starts = (min(at) for run in job.passes for _, at in run.places() if at)
        cfg, longest = self._cfg, max(len(item.prompt) for item in job.items())
        tokens = 2 * (longest - min(starts, default=longest))  # of both prompts of a pair
        return tokens * cfg.n_layers * (11 * cfg.d_model + 3 * (cfg.d_mlp or 0))

    def per_row(self, keys: int, with_graph: bool = False) -> int:
        """About how many numbers a row of a batch needs, if it attends to this many keys.

        `with_graph` says that activations are also kept for a backward pass.
        """
        cfg = self._cfg
        numbers = 8 * cfg.d_model + 4 * (cfg.d_mlp or 4 * cfg.d_model) + 3 * cfg.n_heads * keys
        return numbers * max(1, cfg.n_layers // 4) if with_graph else numbers

    def chunks(
        self,
        work: Iterable[T],
        items_of: Callable[[T], Iterable[Item]],
        passes_of: Callable[[T], int] | None = None,
        more_of: Callable[[T], int] = lambda _: 0,
    ) -> Iterator[tuple[list[T], TokenTree]]:
        """Cut work into chunks, lazily, and yield each with the tree of its texts.

        `more_of` says how many numbers a piece of work keeps beyond those of its nodes.
        """
        chunk, tree, room = [], TokenTree(), self.max_numbers
        for piece in work:
            chunk.append(piece)
            room -= more_of(piece)
            for item in items_of(piece):
                tree.add(item)
            # A chunk with few passes may grow larger, or its batch of reruns would be too small.
            is_thin = passes_of is not None and sum(map(passes_of, chunk)) < 4 * self.max_nodes
            full = min(self.max_nodes * (2 if is_thin else 1), room // self.per_node)
            if len(tree) - len(tree.common_prefix) >= full:
                yield chunk, tree
                chunk, tree, room = [], TokenTree(), self.max_numbers
        if chunk:
            yield chunk, tree

    def job_chunks(self, jobs: Iterable[Job]) -> Iterator[tuple[list[Job], TokenTree]]:
        """As `chunks`, for jobs."""
        return self.chunks(jobs, Job.items, lambda job: len(job.passes), self.baseline_numbers)

    def batches(
        self, reruns: Sequence[Rerun], tree: TokenTree, with_graph: bool = False
    ) -> Iterator[list[Rerun]]:
        """Cut reruns into batches.

        The reruns of one text stay together, since those with the same start attend in one call.
        """
        longest = max(map(len, tree.nodes_of.values()))
        room = self.max_held // 4 if with_graph else self.max_numbers
        full = min(self.max_rows, room // self.per_row(longest, with_graph))
        by_item = defaultdict[Item, list[Rerun]](list, {item: [] for item in tree.nodes_of})
        for rerun in reruns:
            by_item[rerun.item].append(rerun)
        batch: list[Rerun] = []
        rows = 0
        for item, members in by_item.items():
            length = len(tree.nodes_of[item])
            for rerun in sorted(members, key=lambda rerun: (rerun.start, rerun.entry)):
                if batch and rows + length - rerun.start > full:
                    yield batch
                    batch, rows = [], 0
                batch.append(rerun)
                rows += length - rerun.start
        yield batch

    def run(
        self,
        work: Iterable[T],
        cut: Callable[[Iterable[T]], Iterable[tuple[list[T], TokenTree]]],
        compute: Callable[[list[T], TokenTree, Progress], R],
        progress: Progress = lambda _: None,
    ) -> Iterator[R]:
        """Cut the work into chunks with `cut`, and yield what `compute` returns for each.

        If a chunk runs out of memory, its progress is taken back, all limits are halved, and it is
        cut again.
        """
        reported = 0

        def count(amount: int) -> None:
            nonlocal reported
            reported += amount
            progress(amount)

        for chunk, tree in cut(work):
            reported, results = 0, []
            try:
                results.append(compute(chunk, tree, count))
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
            if results:
                yield results.pop()
                continue
            # The retry is outside the handler, whose traceback kept the failed batch in memory.
            progress(-reported)
            self._halve()
            yield from self.run(chunk, cut, compute, progress)

    def _halve(self) -> None:
        if self.max_rows == self.max_nodes == 1:
            raise NoRoomError(
                "Out of memory, even for one cell of one text. Shorten the texts, load the model "
                "in bfloat16, or spread it with device_map='auto'."
            )
        self.max_nodes, self.max_rows = max(1, self.max_nodes // 2), max(1, self.max_rows // 2)
        self.max_numbers //= 2
        torch.cuda.empty_cache()
        warn("Out of memory, so the batch was halved. The numbers are the same.", always=True)
