"""The scoring loop, through which every method scores its model.

A method cuts its work into pieces, such as the passes of one pair. The loop shows progress, shares
the pieces among processes, keeps each finished one in the checkpoint, and stops at the first
number that is not finite.
"""

import hashlib
import uuid
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from tqdm.auto import tqdm

from tomlens.engine.run.checkpoint import Checkpoint, check_tokens
from tomlens.engine.run.distributed import Processes
from tomlens.engine.run.progress import ProgressCallback, progress_bar
from tomlens.engine.runners.jobs import Item, Progress
from tomlens.engine.runners.metrics import check_finite

# The arrays of finished pieces, by the pieces' indices.
Finished = dict[int, np.ndarray]
Done = Callable[[Finished], None]
# Computes the pieces with these indices. It reports steps, and finished pieces in any order.
Compute = Callable[[list[int], Progress, Done], object]


class Piece(NamedTuple):
    """A unit of work, whose outcome is one array.

    Attributes:
        name: What an error calls it, such as "pair 3". A list names each row of the array.
        items: The prompts that it reads, by which a checkpoint and other processes recognise it.
        steps: How far it moves the progress bar.
    """

    name: str | Sequence[str]
    items: Sequence[Item]
    steps: int = 1


class Loop:
    """Runs the stages of one call, one after the other.

    Attributes:
        noise: In half precision, the most that rounding alone was seen to move a score. It is
            kept with the finished work, so that a resumed call reports the same.
    """

    def __init__(
        self, progress: bool | ProgressCallback, checkpoint: Checkpoint, processes: Processes
    ) -> None:
        self.checkpoint, self.processes = checkpoint, processes
        self.noise: float | None = None
        self.is_running = False
        self._progress = progress if processes.rank == 0 else False

    def bar(self, label: str, total: int, unit: str) -> tqdm:
        """A progress bar, for a method that counts its own steps. With no label it is hidden."""
        return progress_bar(self._progress if label else False, label, total, unit)

    def note_noise(self, noise: float | None) -> None:
        if noise is not None:
            self.noise = max(self.noise or 0, noise)

    def map(
        self,
        label: str,
        pieces: Sequence[Piece],
        compute: Callable[[int], np.ndarray],
        *,
        unit: str,
        what: str = "a score",
    ) -> list[np.ndarray]:
        """As `run`, for pieces that are computed one at a time, each from its index."""

        def each(todo: list[int], progress: Progress, done: Done) -> None:
            for index in todo:
                done({index: compute(index)})
                progress(pieces[index].steps)

        return self.run(label, pieces, each, unit=unit, what=what)

    def run(
        self,
        label: str,
        pieces: Sequence[Piece],
        compute: Compute,
        *,
        unit: str = "passes",
        what: str = "a score",
        finished: Finished | None = None,
    ) -> list[np.ndarray]:
        """Compute the pieces that are not done yet, and return the arrays of all, in order.

        A run inside `compute` belongs to the outer piece, so it is neither shared out nor kept.

        Args:
            label: The stage's name on the progress bar. With none, no bar is shown.
            unit: What the bar's steps are.
            what: What the numbers are, for the error if one is not finite.
            finished: A dict to collect the pieces in, for a caller that wants them after an error.
        """
        is_inner, arrays = self.is_running, {} if finished is None else finished
        processes = Processes() if is_inner else self.processes
        stage = Checkpoint() if is_inner else self.checkpoint.next_stage(label)
        tokens = _digest_tokens(pieces)
        processes.check_same(tokens)

        def pool() -> None:
            """Give every process all finished pieces. The first that has one sends it."""
            held = processes.gather(set(arrays))
            lacking = set(arrays) - set.intersection(*held)
            own = {index: arrays[index] for index in lacking.difference(*held[: processes.rank])}
            for theirs, noise in processes.gather((own, self.noise)):
                arrays.update(theirs)
                self.note_noise(noise)

        def done(found: Finished) -> None:
            sound = {index: one for index, one in found.items() if np.isfinite(one).all()}
            arrays.update(sound)
            for one in sound.values():
                one.flags.writeable = False  # the checkpoint may hold this very array
            if sound:
                stored = {str(index): np.ascontiguousarray(one) for index, one in sound.items()}
                stage.write(uuid.uuid4().hex, {"tokens": tokens, "noise": self.noise}, stored)
            for index in sorted(found.keys() - sound.keys()):
                name = pieces[index].name
                for row, values in enumerate(found[index]):
                    check_finite(name if isinstance(name, str) else name[row], values, what)

        # Pooled first, so that the processes agree even where each has a disk of its own.
        arrays.update(self._restore(stage, tokens))
        pool()
        todo = processes.share(index for index in range(len(pieces)) if index not in arrays)
        with self.bar("" if is_inner else label, sum(one.steps for one in pieces), unit) as bar:
            bar.update(sum(pieces[index].steps for index in arrays))
            self.is_running = True
            try:
                if todo:
                    compute(todo, lambda steps: bar.update(steps * processes.size), done)
            finally:
                self.is_running = is_inner
        pool()
        return [arrays[index] for index in range(len(pieces))]

    def _restore(self, stage: Checkpoint, tokens: str) -> Finished:
        restored: Finished = {}
        for part in stage.read_all():
            check_tokens(part, tokens)
            description, arrays = part
            restored |= {int(index): array for index, array in arrays.items()}
            self.note_noise(description["noise"])
        return restored


def _digest_tokens(pieces: Sequence[Piece]) -> str:
    """A digest of every prompt and answer, and of the positions that users' edits fall on."""
    found = hashlib.sha256()
    for piece in pieces:
        described: list[Any] = [
            (item.prompt, item.answers, [sorted(placed.positions) for placed in item.token_edits])
            for item in piece.items
        ]
        found.update(repr((piece.steps, described)).encode())
    return found.hexdigest()
