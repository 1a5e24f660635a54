"""Writing a file so that an interrupt cannot damage it."""

import os
import uuid
from pathlib import Path

FilePath = str | os.PathLike[str]


def write_atomically(path: FilePath, content: bytes) -> Path:
    """Whatever interrupts it, the path holds the old file or the whole new one."""
    target = Path(path).expanduser()
    partial = target.parent / f".{uuid.uuid4().hex}.part"
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)
    return target
