"""Where a call keeps the work that it has finished: in a folder, or in memory.

Finished work is stored as parts. A part has a name, a description in JSON, and some arrays.
"""

import json
from collections import Counter
from collections.abc import Callable, Collection
from copy import deepcopy
from functools import cached_property
from pathlib import Path
from typing import Any

from tomlens.disk import FilePath, replace_atomically
from tomlens.errors import RunError, TomlensError, warn
from tomlens.results import storage

Part = tuple[dict[str, Any], storage.Arrays]
# With no folder, work beyond this size is not kept, so that memory does not grow with a run.
MAX_BYTES_IN_MEMORY = 2**28


class MemoryStore:
    """Parts held in memory, from which an interrupted call resumes in the same process.

    It does not copy the arrays that it is given, so they must not change afterwards.
    """

    def __init__(self, max_bytes: int = MAX_BYTES_IN_MEMORY) -> None:
        self.parts: dict[str, Part] = {}
        self._room = max_bytes

    def names(self) -> Collection[str]:
        return self.parts.keys()

    def read(self, name: str) -> Part | None:
        return deepcopy(self.parts.get(name))

    def write(self, name: str, part: Part) -> None:
        growth = _size(part) - _size(self.parts.get(name, ({}, {})))
        if growth < self._room:
            self.parts[name], self._room = (deepcopy(part[0]), part[1]), self._room - growth


def _size(part: Part) -> int:
    return sum(array.nbytes for array in part[1].values())


class FolderStore:
    """Parts held in a folder, one file each. A file is always written whole or not at all."""

    def __init__(self, folder: FilePath) -> None:
        self.folder = Path(folder).expanduser()
        # Listed once, since a study has hundreds of stages, and each looks for its own parts.
        self._names = {path.stem for path in self.folder.glob("*.checkpoint")}

    def names(self) -> Collection[str]:
        return self._names

    def read(self, name: str) -> Part | None:
        path = self.folder / f"{name}.checkpoint"
        return storage.read(path) if path.exists() else None

    def write(self, name: str, part: Part) -> None:
        content = storage.encode_described({"kind": "checkpoint", **part[0]}, part[1])
        self._write(f"{name}.checkpoint", content)
        self._names.add(name)

    def claim(self, run: dict[str, str]) -> dict[str, str]:
        """Note in `run.json` which run a new folder is for. Return what the folder's note says."""
        note = self.folder / "run.json"
        # In this order, since another process may be writing both.
        if self.names() and not note.exists():
            raise TomlensError(f"{str(note)!r} is missing. Give checkpoint a new folder.")
        if not note.exists():
            self._write(note.name, json.dumps(run, indent=1).encode())
        try:
            return dict(json.loads(note.read_bytes()))
        except (OSError, TypeError, ValueError):
            raise TomlensError(f"{str(note)!r} is damaged. Give checkpoint a new folder.") from None

    def _write(self, name: str, content: bytes) -> None:
        try:
            replace_atomically(self.folder / name, [content])
        except OSError as error:
            raise RunError(
                f"Cannot write to the checkpoint {str(self.folder)!r} ({error.strerror or error}). "
                "What it holds is kept: make room or mend the folder, and run again to resume."
            ) from None


Store = MemoryStore | FolderStore


class Checkpoint:
    """One call's access to a store. A method that it calls gets a section of the same store.

    Args:
        open_store: Is called on first use, so that bad input is refused before a folder is made.
            By default nothing is kept.
        prefix: What the names of this section's parts begin with.
        is_shared: Whether it serves all calls of a command, so that nothing yet tells their
            arguments apart.
    """

    def __init__(
        self,
        open_store: Callable[[], Store] = lambda: MemoryStore(0),
        prefix: str = "",
        is_shared: bool = False,
    ) -> None:
        self._open_store, self._prefix, self._stages = open_store, prefix, Counter[str]()
        self.is_shared = is_shared

    @cached_property
    def store(self) -> Store:
        return self._open_store()

    @property
    def has_folder(self) -> bool:
        return isinstance(self.store, FolderStore)

    def section(self, name: str) -> "Checkpoint":
        """A part of the same store, with stages and names of its own."""
        return Checkpoint(lambda: self.store, f"{self._prefix}{name}.")

    def next_stage(self, label: str) -> "Checkpoint":
        """The section of the next loop or inner call. A resumed call makes them in one order."""
        word = "".join(c if c.isascii() and c.isalnum() else "_" for c in label[:30])
        self._stages[word] += 1
        return self.section(f"{word}-{self._stages[word]}")

    def read(self, name: str) -> Part | None:
        """The part of this name, if there is one. A damaged part is an error."""
        return self.store.read(self._prefix + name)

    def read_all(self) -> list[Part]:
        """Every part of this section. A damaged part is left out, so that its work runs again."""
        parts = []
        for name in sorted(name for name in self.store.names() if name.startswith(self._prefix)):
            try:
                parts.append(self.store.read(name))
            except TomlensError:
                warn(f"Part {name!r} of the checkpoint is damaged, so it runs again.", always=True)
        return [part for part in parts if part]

    def write(self, name: str, description: dict[str, Any], arrays: storage.Arrays) -> None:
        self.store.write(self._prefix + name, (description, arrays))


def check_tokens(part: Part, tokens: str) -> None:
    """Refuse a part that was computed on other tokens than those with this digest."""
    if part[0]["tokens"] != tokens:
        raise RunError(
            "The checkpoint is of another run, which differs in its tokens. Restore that run's "
            "tokenizer and libraries, or give a new folder."
        )
