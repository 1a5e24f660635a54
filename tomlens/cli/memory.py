"""What a model will cost to load, said before it is loaded."""

import re
from collections.abc import Callable
from pathlib import Path

import psutil

from tomlens.engine.model.loading import footprint

GB = 1e9
# Python, torch and a sweep's working memory.
OVERHEAD = 1.0 * GB
_CGROUP = Path("/sys/fs/cgroup")


def free_memory() -> float:
    """A container's limit counts too: psutil sees only the host."""
    free = psutil.virtual_memory().available
    for limit in (_CGROUP / "memory.max", _CGROUP / "memory" / "memory.limit_in_bytes"):
        if limit.is_file() and (allowed := limit.read_text().strip()).isdigit():
            # Its total use would count the file cache, which gives way.
            usage = limit.with_name("memory.stat").read_text()
            held = re.findall(r"^(?:anon|total_rss) (\d+)$", usage, re.MULTILINE)
            free = min(free, int(allowed) - sum(map(int, held)))
    return free


def choose_model(name: str, fallback: str | None, say: Callable[[str], None]) -> str:
    """For float32 on the CPU."""
    cost, free = footprint(name), free_memory()
    if not cost.parameters:
        return name
    # While a model loads, its file is in memory beside the float32 weights.
    needed = 4 * cost.parameters + cost.stored_bytes + OVERHEAD
    size = f"{cost.stored_bytes / GB:.1f} GB"
    download = f"({size}) is on disk" if cost.is_local else f"is a download of about {size}"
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
