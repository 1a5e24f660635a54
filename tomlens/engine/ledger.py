"""Which pairs of a long run are done: in this process, in the others, and in a checkpoint."""

import uuid
from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

import numpy as np

from tomlens.engine.edits import Done, Progress, Scores
from tomlens.engine.ranks import RANKS
from tomlens.results.checkpoints import Checkpoint

T = TypeVar("T")


class Ledger:
    """One stage of a run. `finished` keeps what was done, whatever ends it."""

    def __init__(self, stage: str, checkpoint: Checkpoint | None) -> None:
        self.stage, self._checkpoint = stage, checkpoint
        self._prefix = stage.replace(" ", "_") + "."
        self.finished: dict[int, Scores] = {}

    def run(
        self,
        work: Iterable[T],
        count: int,
        compute: Callable[[Iterator[T], Progress, Done], object],
        progress: Progress,
        passes: int,
    ) -> Scores:
        """`compute` reports pieces in their order. Each is `passes` for the progress bar."""
        ranks = RANKS.get()
        # Pooled first, so the processes agree even where each has a disk of its own.
        for saved in ranks.gather(self._saved()):
            self.finished |= saved
        progress(passes * len(self.finished))
        own = list(ranks.share(index for index in range(count) if index not in self.finished))
        waiting, chosen = iter(own), set(own)

        def done(scores: list[Scores]) -> None:
            indices = [next(waiting) for _ in scores]
            self.finished |= zip(indices, scores, strict=True)
            # What is not finite is an error in the end, and must not outlive the fix.
            if self._checkpoint and np.isfinite(stacked := np.stack(scores)).all():
                name = f"{self._prefix}{indices[0]}.{uuid.uuid4().hex[:8]}"
                self._checkpoint.write(name, {"pairs": indices}, {"scores": stacked})

        if own:
            pieces = (piece for index, piece in enumerate(work) if index in chosen)
            compute(pieces, lambda n: progress(n * ranks.size), done)
        for part in ranks.gather({index: self.finished[index] for index in own}):
            self.finished |= part
        return np.stack([self.finished[index] for index in range(count)])

    def _saved(self) -> dict[int, Scores]:
        found: dict[int, Scores] = {}
        if self._checkpoint is None:
            return found
        for name in self._checkpoint.names():
            if name.startswith(self._prefix) and (saved := self._checkpoint.read_if_whole(name)):
                found |= zip(saved[0]["pairs"], saved[1]["scores"], strict=True)
        return found
