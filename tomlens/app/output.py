"""Where a command's results go: a folder, and the terminal."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tomlens.app.page import Section, render_page
from tomlens.errors import TomlensWarning
from tomlens.results.result import Result
from tomlens.disk import write_atomically


@dataclass(frozen=True)
class Output:
    folder: Path
    say: Callable[[str], None]

    def keep(self, name: str, result: Result, show: bool = True) -> None:
        """At once, so that an interrupt loses only the step under way."""
        result.save(self.folder / f"{name}.tomlens")
        result.to_csv(self.folder / f"{name}.csv")
        if show:
            self.say(f"\n{result!r}")

    def page(self, title: str, introduction: Sequence[str], sections: Sequence[Section]) -> None:
        page = render_page(title, introduction, sections)
        self.say(f"\nFigures: {write_atomically(self.folder / 'index.html', page.encode())}")


@contextmanager
def quietly() -> Iterator[None]:
    """A result prints its warnings as its notes. That of a slower engine is not among them."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?!Using the slower)", TomlensWarning)
        yield
