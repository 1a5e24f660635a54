"""Which pairs of a long run are done: in this process, in the others, and in a checkpoint."""

import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import TypeVar

import numpy as np

from tomlens.engine.run.checkpoint import Checkpoint
from tomlens.engine.run.distributed import RANKS
from tomlens.engine.runners.jobs import Done, Progress, Scores
from tomlens.engine.runners.metrics import check_finite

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
        names: Sequence[str],
        compute: Callable[[Iterator[T], Progress, Done], object],
        progress: Progress,
        passes: int,
    ) -> Scores:
        """`compute` reports pieces in their order. Each is `passes` for the progress bar.

        The first piece whose scores are not finite stops the run, under its name in `names`.
        """
        ranks, count = RANKS.get(), len(names)
        # Pooled first, so the processes agree even where each has a disk of its own.
        for saved in ranks.gather(self._saved()):
            self.finished |= saved
        progress(passes * len(self.finished))
        own = list(ranks.share(index for index in range(count) if index not in self.finished))
        waiting, chosen = iter(own), set(own)

        def done(scores: list[Scores]) -> None:
            found = {next(waiting): one for one in scores}
            sound = {index: one for index, one in found.items() if np.isfinite(one).all()}
            self.finished |= sound
            if self._checkpoint and sound:
                name = f"{self._prefix}{min(sound)}.{uuid.uuid4().hex[:8]}"
                stacked = np.stack(list(sound.values()))
                self._checkpoint.write(name, {"pairs": list(sound)}, {"scores": stacked})
            for index, one in found.items():
                check_finite(names[index], one)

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
