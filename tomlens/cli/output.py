"""Where a command's results go: a folder, and the terminal."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import pandas as pd

from tomlens import disk
from tomlens.cli.lookup import is_first_process, say
from tomlens.reporting.page import Section, render_page
from tomlens.results import storage

PAGE = "index.html"
_KINDS: dict[str, disk.Kind] = {".tomlens": "result", ".csv": "table", ".html": "page"}


def name_run(command: str, arguments: Any) -> str:
    """A name that is the same whenever the command is repeated, such as "patch-3fa9c1d2"."""
    described = json.dumps(arguments, sort_keys=True, default=str)
    return f"{command}-{hashlib.sha256(described.encode()).hexdigest()[:8]}"


@dataclass
class Output:
    """The folder of one run: `out` itself, or a subfolder if `out` holds another run."""

    out: Path
    run: str
    overwrite: bool = False
    _names: tuple[str, ...] = ()
    _continues: bool = False

    def reserve(self, *names: str, builds_on: Path | None = None) -> Self:
        """Check that results of these names, and the page, may be written. It writes nothing.

        A name has no suffix, and may be a glob pattern. A run that `builds_on` a result in `out`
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
                disk.check_writable(path, **self._writing(path, writer))
        return self

    @cached_property
    def folder(self) -> Path:
        """Chosen at the first write, since another run may have begun while the model loaded."""
        if (folder := self._choose_folder()) != self.out:
            say(f"{self.out} holds the results of another run, so these go to {folder}.")
        return folder

    def checkpoint(self, name: str) -> Path:
        """A folder to resume from. The receipt keeps this run in place while it has no result."""
        if is_first_process():
            disk.add_receipt(self.folder, disk.Receipt(name, "checkpoint", "", self.run))
        return self.folder / name

    def keep(self, name: str, result: storage.Storable, show: bool = True) -> None:
        """Save a result and its table at once, so that an interrupt loses only one step."""
        if is_first_process():
            self.write(f"{name}.tomlens", storage.encode(result))
            self.table(name, result.to_frame())
        if show:
            say(f"\n{result!r}")

    def table(self, name: str, frame: pd.DataFrame) -> None:
        self.write(f"{name}.csv", storage.encode_csv([frame]))

    def page(self, title: str, introduction: Sequence[str], sections: Sequence[Section]) -> None:
        say(f"\nFigures: {self.write(PAGE, render_page(title, introduction, sections).encode())}")

    def write(self, name: str, content: bytes | Iterable[bytes]) -> Path:
        path = self.folder / name
        assert self._is_reserved(path), f"{name} was not reserved"
        if name == PAGE and is_first_process() and not self.overwrite:
            self._set_aside(path)
        return disk.write(path, content, **self._writing(path)) if is_first_process() else path

    def _set_aside(self, page: Path) -> None:
        """In a shared folder, the other run's page is kept under that run's name."""
        if (writer := _writers(page.parent).get(PAGE, self.run)) != self.run:
            disk.check_writable(page, "page", run=writer)
            page.replace(kept := disk.check_writable(page.with_stem(writer), "page"))
            say(f"The page of the earlier run is now {kept}.")

    def _writing(self, path: Path, run: str | None = None) -> dict[str, Any]:
        kind = _KINDS[path.suffix.lower()]
        return {"kind": kind, "overwrite": self.overwrite, "run": run or self.run}

    def _is_reserved(self, path: Path) -> bool:
        if path.suffix not in (".tomlens", ".csv"):
            return path.name == PAGE
        return any(fnmatchcase(path.stem, name) for name in self._names)

    def _choose_folder(self) -> Path:
        writers = _writers(self.out)
        if self.overwrite or self.run in writers.values():
            return self.out
        if self._continues:
            writers = {n: r for n, r in writers.items() if n != PAGE and self._is_reserved(Path(n))}
        return self.out / self.run if writers or (self.out / self.run).is_dir() else self.out


def _writers(folder: Path) -> dict[str, str]:
    """For each file in a folder that a command wrote, the name of that run."""
    latest = {one.name: one.run for one in disk.receipts(folder)}
    return {name: run for name, run in latest.items() if run and (folder / name).exists()}
