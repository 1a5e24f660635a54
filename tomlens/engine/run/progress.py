"""Progress bars, and reporting progress to a caller that draws its own.

The user's `progress=` is True, False or a callback. The scoring loop (`loop.py`) makes a bar from
it for each stage of a call. The explorer, tomlens's Jupyter widget, passes a callback.
"""

from collections.abc import Callable
from typing import Any

from tqdm.auto import tqdm

# Is told the label of the current stage, and the share of it that is done. It may raise to stop.
ProgressCallback = Callable[[str, float], None]
# Seconds before a progress bar appears, so that short runs leave none.
BAR_DELAY = 1


def progress_bar(progress: bool | ProgressCallback, label: str, total: int, unit: str) -> tqdm:
    """A bar of `total` steps, which is shown, hidden or passed on, as `progress` says."""
    if callable(progress):
        return _CallbackBar(progress, label, total)
    # disable=False would overrule the user's TQDM_DISABLE.
    hidden: dict[str, Any] = {} if progress else {"disable": True}
    return tqdm(desc=label, total=total, unit=f" {unit}", delay=BAR_DELAY, leave=False, **hidden)


class _CallbackBar(tqdm):
    """A bar that draws nothing, and reports each update to a callback."""

    def __init__(self, callback: ProgressCallback, label: str, total: int) -> None:
        super().__init__(total=total, disable=True)
        self._callback, self._label = callback, label
        self.update(0)

    def update(self, n: float | None = 1) -> None:
        self.n += n or 0
        self._callback(self._label, self.n / (self.total or 1))
