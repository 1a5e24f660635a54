"""Where a command's results go: a folder, and the terminal."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from tomlens.app.page import Section, render_page
from tomlens.disk import write_atomically
from tomlens.results.lora import Lora
from tomlens.results.result import Result
from tomlens.results.steering import Steering
from tomlens.results.storage import write_csv


@dataclass(frozen=True)
class Output:
    folder: Path
    say: Callable[[str], None]
    writes: bool = True

    def keep(self, name: str, result: Result | Lora | Steering, show: bool = True) -> None:
        """At once, so that an interrupt loses only the step under way."""
        if not self.writes:
            return
        result.save(self.folder / f"{name}.tomlens")
        result.to_csv(self.folder / f"{name}.csv")
        if show:
            self.say(f"\n{result!r}")

    def table(self, name: str, frame: pd.DataFrame) -> None:
        if self.writes:
            write_csv(self.folder / f"{name}.csv", frame)

    def page(self, title: str, introduction: Sequence[str], sections: Sequence[Section]) -> None:
        if not self.writes:
            return
        page = render_page(title, introduction, sections)
        self.say(f"\nFigures: {write_atomically(self.folder / 'index.html', page.encode())}")
