"""Progress for a caller that draws its own bar, and may stop a run by raising from it."""

from collections.abc import Callable
from contextvars import ContextVar

from tqdm.auto import tqdm

# Is told the stage, and the share of it that is done.
Watcher = Callable[[str, float], None]
WATCHER: ContextVar[Watcher | None] = ContextVar("watcher", default=None)


class Watched(tqdm):
    def __init__(self, watcher: Watcher, stage: str, total: int) -> None:
        super().__init__(total=total, disable=True)
        self._watcher, self._stage = watcher, stage
        self.update(0)

    def update(self, n: float | None = 1) -> None:
        self.n += n or 0
        self._watcher(self._stage, self.n / (self.total or 1))
