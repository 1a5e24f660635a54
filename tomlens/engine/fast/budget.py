"""How much work goes into one batch, and what happens when that is too much."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import torch

from tomlens.engine.fast.cells import Cell
from tomlens.engine.fast.tree import TokenTree
from tomlens.engine.model.view import ModelView
from tomlens.engine.runners.jobs import Item, Progress
from tomlens.errors import TomlensError, warn

T = TypeVar("T")
R = TypeVar("R")


class NoRoomError(TomlensError):
    """Not even the smallest batch fits."""


def is_out_of_memory(error: BaseException) -> bool:
    """Only CUDA has a class of error for it."""
    said = any(words in str(error) for words in ("out of memory", "can't allocate memory"))
    return said or isinstance(error, MemoryError | torch.OutOfMemoryError | NoRoomError)


class Budget:
    def __init__(self, view: ModelView, has_prefix_cache: bool = False) -> None:
        self._cfg = view.cfg
        # A CPU's kernels are full at a few hundred rows, and larger batches leave its cache.
        on_cpu = view.device.type == "cpu"
        self.max_nodes, self.max_rows = (192, 1024) if on_cpu else (4096, 16384)
        # With their prefixes cached, few of a tree's nodes are computed.
        self.max_nodes *= 4 if has_prefix_cache else 1
        # Numbers that each of the unedited run, a batch and the logits may hold.
        self.numbers = 2**26 if on_cpu else 2**28

    @property
    def per_node(self) -> int:
        return 5 * self._cfg.n_layers * self._cfg.d_model

    def per_row(self, keys: int, with_graph: bool = False) -> int:
        cfg = self._cfg
        numbers = 8 * cfg.d_model + 4 * (cfg.d_mlp or 4 * cfg.d_model) + 3 * cfg.n_heads * keys
        return numbers * max(1, cfg.n_layers // 4) if with_graph else numbers

    def chunks(
        self,
        work: Iterable[T],
        items_of: Callable[[T], Iterable[Item]],
        passes_of: Callable[[T], int] | None = None,
    ) -> Iterator[tuple[list[T], TokenTree]]:
        chunk, tree = [], TokenTree()
        for piece in work:
            chunk.append(piece)
            for item in items_of(piece):
                tree.add(item)
            # Few passes would leave the kernels of the edited run empty.
            is_thin = passes_of is not None and sum(map(passes_of, chunk)) < 4 * self.max_nodes
            full = min(self.max_nodes * (1 + is_thin), self.numbers // self.per_node)
            if len(tree) - len(tree.trunk) >= full:
                yield chunk, tree
                chunk, tree = [], TokenTree()
        if chunk:
            yield chunk, tree

    def batches(
        self, cells: Sequence[Cell], tree: TokenTree, with_graph: bool = False
    ) -> Iterator[list[Cell]]:
        """Cells that share a prefix stay together, so that a batch has few attention groups."""
        longest = max(map(len, tree.slots.values()))
        full = min(self.max_rows, self.numbers // self.per_row(longest, with_graph))
        by_item = defaultdict[Item, list[Cell]](list, {item: [] for item in tree.slots})
        for cell in cells:
            by_item[cell.item].append(cell)
        batch: list[Cell] = []
        rows = 0
        for item, members in by_item.items():
            length = len(tree.slots[item])
            for cell in sorted(members, key=lambda cell: (cell.start, cell.entry)):
                if batch and rows + length - cell.start > full:
                    yield batch
                    batch, rows = [], 0
                batch.append(cell)
                rows += length - cell.start
        yield batch

    def run(
        self,
        work: Iterable[T],
        cut: Callable[[Iterable[T]], Iterable[tuple[list[T], TokenTree]]],
        compute: Callable[[list[T], TokenTree, Progress], R],
        progress: Progress = lambda _: None,
    ) -> Iterator[R]:
        """The result of each chunk. One that runs out of memory is cut again, at half the size."""
        reported = [0]

        def count(amount: int) -> None:
            reported[0] += amount
            progress(amount)

        for chunk, tree in cut(work):
            reported[0], results = 0, []
            try:
                results.append(compute(chunk, tree, count))
            except (MemoryError, RuntimeError) as error:
                if not is_out_of_memory(error):
                    raise
            if results:
                yield results.pop()
                continue
            # Outside the handler, whose traceback still held the failed batch.
            progress(-reported[0])
            self._halve()
            yield from self.run(chunk, cut, compute, progress)

    def _halve(self) -> None:
        if self.max_rows == self.max_nodes == 1:
            raise NoRoomError(
                "Out of memory, even for one cell of one text. Shorten the texts, load the model "
                "in bfloat16, or spread it with device_map='auto'."
            )
        self.max_nodes, self.max_rows = max(1, self.max_nodes // 2), max(1, self.max_rows // 2)
        self.numbers //= 2
        torch.cuda.empty_cache()
        warn("Out of memory, so the batch was halved. The numbers are the same.", always=True)
