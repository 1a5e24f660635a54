"""A folder in which a long run keeps its progress, and which only that run may use."""

import json
from pathlib import Path
from typing import Any

from tomlens.disk import FilePath, replace_atomically
from tomlens.errors import TomlensError, warn
from tomlens.results import storage
from tomlens.stories.items import plain


class Checkpoint:
    """`run` is whatever decides the numbers, as JSON."""

    def __init__(self, folder: FilePath, run: dict[str, Any]) -> None:
        self.folder = Path(folder).expanduser()
        note, ours = self.folder / "run.json", json.loads(json.dumps(run, default=plain))
        # In this order, since another process may be writing both.
        if self.names() and not note.exists():
            raise TomlensError(f"{str(note)!r} is missing. Give checkpoint a new folder.")
        try:
            if not note.exists():
                replace_atomically(note, [json.dumps(ours, indent=1).encode()])
            theirs = dict(json.loads(note.read_bytes()))
        except OSError as error:
            raise self._unwritable(error) from None
        except (TypeError, ValueError):
            raise TomlensError(f"{str(note)!r} is damaged. Give checkpoint a new folder.") from None
        if differing := [key for key in ours | theirs if ours.get(key) != theirs.get(key)]:
            raise TomlensError(
                f"The checkpoint {str(self.folder)!r} is of another run, which differs in "
                f"{', '.join(differing)}. Repeat that run's arguments, or give a new folder."
            )

    def names(self) -> list[str]:
        return sorted(path.stem for path in self.folder.glob("*.checkpoint"))

    def read(self, name: str) -> tuple[dict[str, Any], storage.Arrays] | None:
        path = self._path(name)
        return storage.read(path) if path.exists() else None

    def read_if_whole(self, name: str) -> tuple[dict[str, Any], storage.Arrays] | None:
        try:
            return self.read(name)
        except TomlensError:
            warn(f"Part {name!r} of the checkpoint is damaged, so it runs again.")
            return None

    def write(self, name: str, description: dict[str, Any], arrays: storage.Arrays) -> None:
        content = storage.encode_described({"kind": "checkpoint", **description}, arrays)
        try:
            replace_atomically(self._path(name), [content])
        except OSError as error:
            raise self._unwritable(error) from None

    def _path(self, name: str) -> Path:
        return self.folder / f"{name}.checkpoint"

    def _unwritable(self, error: OSError) -> TomlensError:
        return TomlensError(
            f"Cannot write to the checkpoint {str(self.folder)!r} ({error.strerror or error}). "
            "What it holds is kept: make room or mend the folder, and run again to resume."
        )
