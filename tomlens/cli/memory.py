"""Estimates the memory that a model needs before it is loaded, and falls back to a smaller one.

Commands call `choose_model` (through `models.py`) before they load a model on the CPU.
"""

import re
from collections.abc import Callable
from pathlib import Path

import psutil

from tomlens.engine.model.loading import footprint

GB = 1e9
# The memory for Python, torch and the work of a sweep.
OVERHEAD = 1.0 * GB
_CGROUP = Path("/sys/fs/cgroup")


def free_memory() -> float:
    """The free bytes of memory, within a container's limit. psutil alone sees only the host."""
    free = psutil.virtual_memory().available
    for limit in (_CGROUP / "memory.max", _CGROUP / "memory" / "memory.limit_in_bytes"):
        if limit.is_file() and (allowed := limit.read_text().strip()).isdigit():
            # The total use would count the file cache, which the system frees when it must.
            usage = limit.with_name("memory.stat").read_text()
            held = re.findall(r"^(?:anon|total_rss) (\d+)$", usage, re.MULTILINE)
            free = min(free, int(allowed) - sum(map(int, held)))
    return free


def choose_model(
    name: str, fallback: str | None, say: Callable[[str], None], dtype: str | None = None
) -> str:
    """Tell the user, through `say`, how much memory a model needs on the CPU.

    `dtype` is "float32", or None for the type that the model was saved in.

    Return the name of the model to load: `fallback` if there is one and memory is short, and
    otherwise `name`. A model whose size cannot be read from its config is returned unchecked.
    """
    cost, free = footprint(name), free_memory()
    if not cost.parameters:
        return name
    # While a model is widened, its file is in memory beside the float32 weights.
    is_widened = dtype == "float32" and cost.stored_bytes < 4 * cost.parameters
    needed = 4 * cost.parameters * is_widened + cost.stored_bytes + OVERHEAD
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
    return choose_model(fallback, None, say, dtype)
