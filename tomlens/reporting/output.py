"""Where a command or a report puts its results: a folder, and the terminal.

A run is one command with one set of arguments. Each file is written under its run's name, so that
repeating a run replaces its own files and never those of another run or of the user.
"""

import hashlib
import json
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import typer

from tomlens import disk
from tomlens.engine.run.launchers import this_process
from tomlens.reporting.page import Section, render_page

# `tomlens --help` imports this module, so it imports pandas and torch only where they are used.
if TYPE_CHECKING:
    import pandas as pd

    from tomlens.engine.model.view import Model
    from tomlens.engine.run.checkpoint import Checkpoint
    from tomlens.results.storage import Storable

PAGE = "index.html"
# This and the name of a run make the name of its default checkpoint folder.
CHECKPOINT_PREFIX = "checkpoint-of-"
_KINDS: dict[str, disk.Kind] = {
    ".tomlens": "result",
    ".csv": "table",
    ".json": "circuit",
    ".html": "page",
}


def is_first_process() -> bool:
    """Whether this is the one process of a run that prints, and that writes the results."""
    return this_process().rank == 0


def say(text: str) -> None:
    """Print a line, once for all processes."""
    if is_first_process():
        typer.echo(text)


def name_run(command: str, arguments: Any) -> str:
    """A name that is the same whenever the command is repeated, such as "patch-3fa9c1d2"."""
    described = json.dumps(arguments, sort_keys=True, default=str)
    return f"{command}-{hashlib.sha256(described.encode()).hexdigest()[:8]}"


@dataclass
class Output:
    """The folder of one run: `out` itself, or a subfolder if `out` holds another run.

    Attributes:
        run: The run's name, from `name_run`.
        overwrite: Write into `out` itself, and replace whatever files are there.
    """

    out: Path
    run: str
    overwrite: bool = False
    _names: tuple[str, ...] = ()
    _continues: bool = False
    _has_checkpoint: bool = False

    def reserve(self, *names: str, builds_on: Path | None = None) -> Self:
        """Check that results of these names, and the page, may be written. It writes nothing.

        A result's name has no suffix, and may be a glob pattern. Any other file's has its suffix.
        A run that `builds_on` a result in `out`
        continues that result's run, and shares its folder.
        """
        self._names = names
        self._continues = bool(
            builds_on and builds_on.expanduser().resolve().parent == self.out.resolve()
        )
        folder = self._choose_folder()
        for path in [folder / PAGE, *sorted(folder.glob("*"))]:
            if self._is_reserved(path):
                writer = _writers(folder).get(PAGE) if path.name == PAGE else None
                disk.check_writable(path, **self._write_options(path, writer))
        return self

    @cached_property
    def folder(self) -> Path:
        """The run's folder. It is chosen late, as another run may begin while the model loads."""
        if (folder := self._choose_folder()) != self.out:
            say(f"{self.out} holds the results of another run, so these go to {folder}.")
        return folder

    def checkpoint(self, model: "Model", folder: Path | None = None) -> "Checkpoint":
        """The `checkpoint` for all calls on this model, by default inside the run's folder.

        No folder is chosen or made until the model first runs, so bad input leaves none behind.
        """
        from tomlens.engine.run.resuming import command_checkpoint

        self._has_checkpoint = True
        return command_checkpoint(model, lambda: folder or self._progress_folder)

    def remove_checkpoint(self) -> None:
        """Delete the default checkpoint. Any other file in its folder stays, with the folder."""
        if not self._has_checkpoint:
            return
        from tomlens.engine.run.distributed import current_processes

        # Wait until no process needs it. Then all delete it, since each may have a disk of its own.
        current_processes().gather(None)
        for of_model in self._progress_folder.glob("[0-9a-f]" * 16):
            with suppress(OSError):
                # run.json goes last, since a folder with parts and without it is refused.
                for pattern in ("*.checkpoint", ".*.part", "run.json"):
                    for path in of_model.glob(pattern):
                        path.unlink(missing_ok=True)
                of_model.rmdir()
        with suppress(OSError):
            self._progress_folder.rmdir()

    @property
    def _progress_folder(self) -> Path:
        return self.folder / f"{CHECKPOINT_PREFIX}{self.run}"

    def keep(
        self, name: str, result: "Storable", show: bool = True, table: "pd.DataFrame | None" = None
    ) -> None:
        """Save a result as .tomlens, and it or `table` as .csv. Print it if `show` is set."""
        from tomlens.results.storage import encode

        if is_first_process():
            self.write(f"{name}.tomlens", encode(result))
            self.table(name, result.to_frame() if table is None else table)
        if show:
            say(f"\n{result!r}")

    def table(self, name: str, frame: "pd.DataFrame") -> None:
        """Save a table as .csv."""
        from tomlens.results.storage import encode_csv

        self.write(f"{name}.csv", encode_csv([frame]))

    def page(self, title: str, introduction: Sequence[str], sections: Sequence[Section]) -> None:
        """Write index.html, and say where it is."""
        say(f"\nFigures: {self.write(PAGE, render_page(title, introduction, sections))}")

    def write(self, name: str, content: bytes | Iterable[bytes]) -> Path:
        """Write a file whose name was reserved, and return its path."""
        path = self.folder / name
        assert self._is_reserved(path), f"{name} was not reserved"
        if not is_first_process():
            return path
        if name == PAGE and not self.overwrite:
            self._set_aside(path)
        return disk.write(path, content, **self._write_options(path))

    def _set_aside(self, page: Path) -> None:
        """If another run that shares the folder wrote this page, rename it after that run."""
        if (writer := _writers(page.parent).get(PAGE, self.run)) != self.run:
            disk.check_writable(page, "page", run=writer)
            page.replace(kept := disk.check_writable(page.with_stem(writer), "page"))
            say(f"The page of the earlier run is now {kept}.")

    def _write_options(self, path: Path, run: str | None = None) -> dict[str, Any]:
        """The arguments that `disk.write` and `disk.check_writable` take for this path."""
        kind = _KINDS[path.suffix.lower()]
        return {"kind": kind, "overwrite": self.overwrite, "run": run or self.run}

    def _is_reserved(self, path: Path) -> bool:
        if path.suffix not in (".tomlens", ".csv"):
            return path.name in (PAGE, *self._names)
        return any(fnmatchcase(path.stem, name) for name in self._names)

    def _choose_folder(self) -> Path:
        writers = _writers(self.out)
        if self.overwrite or self.run in writers.values():
            return self.out
        if self._continues:  # then only another run's files under our own names are in the way
            writers = {n: r for n, r in writers.items() if n != PAGE and self._is_reserved(Path(n))}
        return self.out / self.run if writers or (self.out / self.run).is_dir() else self.out


def _writers(folder: Path) -> dict[str, str]:
    """For each file or default checkpoint that a run has left in a folder, that run's name."""
    latest = {one.name: one.run for one in disk.receipts(folder)}
    for checkpoint in folder.glob(f"{CHECKPOINT_PREFIX}*"):
        latest[checkpoint.name] = checkpoint.name.removeprefix(CHECKPOINT_PREFIX)
    return {name: run for name, run in latest.items() if run and (folder / name).exists()}
