"""What a model will cost to load, said before it is loaded."""

from collections.abc import Callable
from pathlib import Path

import psutil

from tomlens.engine.loading import footprint

GB = 1e9
# Python, torch and a sweep's working memory.
OVERHEAD = 2.0 * GB
_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


def free_memory() -> float:
    """A container's limit counts too: psutil sees only the host."""
    texts = [Path(path).read_text().strip() for path in _LIMITS if Path(path).is_file()]
    return min([psutil.virtual_memory().available, *(int(t) for t in texts if t.isdigit())])


def choose_model(name: str, fallback: str | None, say: Callable[[str], None]) -> str:
    """For float32 on the CPU."""
    cost, free = footprint(name), free_memory()
    needed = 4 * cost.parameters + OVERHEAD
    download = f"will download about {cost.download / GB:.1f} GB" if cost.download else "is on disk"
    say(
        f"{name} {download}, and needs about {needed / GB:.1f} GB of memory; "
        f"{free / GB:.1f} GB is free."
    )
    if needed <= free:
        return name
    if fallback is None:
        say("That may not be enough. If the run is killed, choose a smaller model.")
        return name
    say(f"Memory is short, so falling back to {fallback}, which may fail the task.")
    return choose_model(fallback, None, say)
