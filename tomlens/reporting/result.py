"""`Report`, which `tomlens.report` returns, and the folder or file that it is written to.

`report.py` runs the steps (evaluation, patching, probes, ablation and steering), and makes one
`Section` of the page for each question that they answer. It hands each result to the `Destination`
as soon as that is ready, and the page at the end.
"""

import html
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tomlens import disk
from tomlens.disk import FilePath
from tomlens.reporting.output import PAGE, Output, is_first_process
from tomlens.reporting.page import Section, is_page, render_page
from tomlens.reporting.pairs import quote_first_pair
from tomlens.results.display import as_text
from tomlens.stories.generate.generators import MINDLESS

# The results that a report keeps and saves. Its other steps only lead up to these. "resid" and
# "heads" are patching sweeps, and `MINDLESS` names the control stories with no mind in them, whose
# heads are swept too. "steering" holds vectors, and "steered" and "ablated" are held-out tests.
RESULT_NAMES = (
    *("evaluation", "resid", "heads", *MINDLESS, *(f"heads_minus_{name}" for name in MINDLESS)),
    *("probes", "steering", "steered", "ablated"),
)


@dataclass(repr=False)
class Report:
    """Seven questions about a model's beliefs, with their answers and the results behind them.

    Attributes:
        results: The results by name, such as "evaluation", "heads" and "probes".
        page: The path of the page that `out=` wrote, or None.
    """

    results: dict[str, Any]
    _title: str
    _questions: list[Section]
    _appendix: list[Section]
    page: Path | None = None

    @property
    def findings(self) -> dict[str, str]:
        """The answer to each question, in a few sentences."""
        return {section.heading: section.text for section in self._questions}

    def write_html(self, path: FilePath, *, overwrite: bool = False) -> Path:
        """Write the report as one file with all its figures, which opens offline.

        Args:
            path: The .html file. A page that tomlens wrote, and nobody has changed, is replaced.
            overwrite: Replace any other file too.

        Returns:
            The path of the file.
        """
        return disk.write(path, self.render(), "page", overwrite=overwrite)

    def render(self) -> bytes:
        """The content of the page."""
        sections = [Section("In short", "", [], self), *self._questions, *self._appendix]
        example = quote_first_pair(self.results["evaluation"].pairs)
        return render_page(self._title, example, sections)

    def __repr__(self) -> str:
        return "\n\n".join([self._title, *(f"{q}\n{a}" for q, a in self.findings.items())])

    def _repr_html_(self) -> str:
        answers = (map(html.escape, both) for both in self.findings.items())
        return as_text("".join(f"<p><b>{q}</b><br>{a}</p>" for q, a in answers))


class Destination:
    """Where a report goes: a folder for the page and the results, or an .html file for the page.

    Creating it checks that the files may be written.

    Attributes:
        output: The folder. For an .html file it is the one around it, and gets only a checkpoint.
    """

    def __init__(self, out: FilePath, run: str, overwrite: bool) -> None:
        self._path, self._overwrite = Path(out).expanduser(), overwrite
        if is_page(self._path):
            disk.check_writable(self._path, "page", overwrite=overwrite)
            self.output = Output(self._path.parent, run, overwrite=True)
        else:
            self.output = Output(self._path, run, overwrite).reserve(*RESULT_NAMES)

    def keep(self, name: str, result: Any) -> None:
        """Save one result, unless only a page is wanted."""
        if not is_page(self._path):
            self.output.keep(name, result, show=False)

    def write(self, report: Report) -> Path:
        """Write the page, and return its path."""
        if not is_page(self._path):
            return self.output.write(PAGE, report.render())
        if is_first_process():
            report.write_html(self._path, overwrite=self._overwrite)
        return self._path
