"""The commands that make a page to read: report and show."""

import shlex
import sys
import tempfile
import webbrowser
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tomlens import disk
from tomlens.cli.lookup import find_model, say
from tomlens.cli.options import (
    Data,
    Device,
    Dtype,
    Fallback,
    ModelName,
    Order,
    Scenarios,
    Seed,
    StorySet,
    TaskName,
    Wording,
    option,
)
from tomlens.cli.stimuli import FileOptions, Stimuli
from tomlens.engine.text.prompt_format import Format
from tomlens.errors import TomlensError, check_count
from tomlens.stories.splitting import split

if TYPE_CHECKING:
    from tomlens.cli.output import Output


def report(
    *,
    model: ModelName,
    stories: StorySet = "false_belief",
    out: Annotated[
        Path | None, option("A folder, or an .html file. Default: a new folder, report-1.")
    ] = None,
    data: Data = None,
    task: TaskName = None,
    n: Scenarios = None,
    k: Annotated[int, option("Heads to ablate and steer.")] = 5,
    wording: Wording = None,
    order: Order = None,
    file: FileOptions,
    seed: Seed = 0,
    format: Format,
    device: Device = "cpu",
    dtype: Dtype = "float32",
    fallback: Fallback = None,
    output: "Output",
) -> None:
    """Evaluate, patch, probe, ablate and steer, and say on one page what that shows."""
    pairs = Stimuli(stories, n, 32, seed, data, task, file, wording, order).pairs()
    split(pairs, seed=seed)  # its errors, before any download
    check_count("k", k)

    from tomlens.engine.run.distributed import current_processes
    from tomlens.reporting.report import Destination, Study

    unused = next(path for i in count(1) if not (path := Path(f"report-{i}")).exists())
    destination = Destination(
        out or current_processes().gather(unused)[0], output.run, output.overwrite
    )
    options = {"format": format, "engine": "auto", "progress": True}
    study = Study(find_model(model, fallback, device, dtype), pairs, None, k, seed, options)
    made = study.run(destination, shlex.join(["tomlens", *sys.argv[1:]]))
    say(f"\n{made!r}\n\nThe report: {made.page}")


def show(
    result: Annotated[Path, typer.Argument(help="A .tomlens file.")],
    out: Annotated[Path | None, option("The .html file. Default: a temporary one.")] = None,
    overwrite: Annotated[
        bool, option("Replace an --out that tomlens did not write.", "--overwrite")
    ] = False,
) -> None:
    """Print a saved result, and open its figure in a browser. It needs no model."""
    result = result.expanduser()
    if result.is_dir():
        found = ", ".join(sorted(path.name for path in result.glob("*.tomlens"))) or "it has none"
        raise TomlensError(f"{str(result)!r} is a folder. Name one of its results: {found}.")
    if out and out.suffix.lower() not in (".html", ".htm"):
        raise TomlensError(f"--out is {str(out)!r}. Give a name that ends in .html.")

    from tomlens.reporting.page import Section, render_page
    from tomlens.results.loading import load_result

    loaded = load_result(result)
    say(repr(loaded))
    page = render_page(result.name, [], [Section(loaded.kind, "", [loaded.plot()], loaded)])
    path = out or Path(tempfile.mkdtemp(prefix="tomlens-")) / f"{result.stem}.html"
    say(f"\nThe figure: {disk.write(path, page.encode(), 'page', overwrite=overwrite)}")
    if out is None and sys.stdout.isatty():
        webbrowser.open(path.as_uri())
