"""The `tomlens` command. Heavy imports wait until the arguments are known to be good."""

import sys
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tomlens.app.lookup import BIGTOM, GENERATORS, PLANTED, find_material, find_model
from tomlens.errors import TomlensError, check_choice, check_count, check_number

if TYPE_CHECKING:
    from tomlens.app.output import Output


def _option(text: str, *names: str) -> typer.models.OptionInfo:
    return typer.Option(*names, help=text)


ModelName = Annotated[str, _option(f"A name on huggingface.co, a folder, or {PLANTED}.")]
Out = Annotated[Path, _option("The folder for the results and index.html.")]
Seed = Annotated[int, _option("For the stories and the statistics.")]
Chat = Annotated[bool, _option("Use the model's chat template.", "--chat")]
Device = Annotated[str, _option("Such as cpu or cuda.")]
StorySet = Annotated[str, _option(f"One of: {', '.join([*GENERATORS, BIGTOM])}.")]
Data = Annotated[Path | None, _option("The path of bigtom.csv; by default it is downloaded.")]
TaskName = Annotated[
    str | None, _option("Of BigToM: forward_belief (default), forward_action or backward_belief.")
]
Scenarios = Annotated[int | None, _option("How many scenarios; by default 100, or all of BigToM.")]

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def overview() -> None:
    """Find where a language model represents beliefs, and change them."""


@app.command()
def patch(
    *,
    model: ModelName,
    stories: Annotated[str, _option(f"One of: {', '.join(GENERATORS)}.")] = "false_belief",
    out: Out,
    n: Annotated[int, _option("How many pairs.")] = 8,
    wording: Annotated[str | None, _option("One wording; by default all.")] = None,
    order: Annotated[str | None, _option("Of mention: plain or swapped; by default both.")] = None,
    seed: Seed = 0,
    chat: Chat = False,
    device: Device = "cpu",
    fallback: Annotated[str | None, _option("A smaller model, for when memory is short.")] = None,
) -> None:
    """Test a model on belief stories, patch its heads and residual stream, and draw heatmaps."""
    check_choice("story set", stories, GENERATORS)
    pairs = GENERATORS[stories](n, seed, wording=wording, order=order)
    output = _open(out)

    from tomlens.app.patch_command import run
    from tomlens.engine.prompt_format import Format

    run(find_model(model, fallback, device, typer.echo), pairs, Format(chat=chat), seed, output)


@app.command()
def probe(
    *,
    model: ModelName,
    stories: StorySet = "false_belief",
    out: Out,
    data: Data = None,
    task: TaskName = None,
    n: Scenarios = None,
    target: Annotated[str, _option("To lead with: oracle, protagonist or joint.")] = "protagonist",
    site: Annotated[str, _option("Such as head or resid.")] = "head",
    method: Annotated[str, _option("logistic or mean_difference.")] = "logistic",
    tests: Annotated[bool, _option("Also test on controls and other tasks.")] = True,
    seed: Seed = 0,
    chat: Chat = False,
    device: Device = "cpu",
) -> None:
    """Probe every head for what is true and what a character believes."""
    check_choice("target", target, ("oracle", "protagonist", "joint"))
    check_choice("method", method, ("logistic", "mean_difference"))
    material, output = find_material(stories, data, task, n, seed), _open(out)

    from tomlens.app.probe_command import run
    from tomlens.engine.prompt_format import Format
    from tomlens.probes.features import check_place

    check_place(site, "last")
    loaded = find_model(model, None, device, typer.echo)
    options = {"target": target, "site": site, "method": method, "format": Format(chat=chat)}
    run(loaded, material, output, tests, seed=seed, **options)


@app.command()
def steer(
    *,
    model: ModelName,
    stories: StorySet = "false_belief",
    out: Out,
    data: Data = None,
    task: TaskName = None,
    n: Scenarios = None,
    probes: Annotated[Path | None, _option("probes.tomlens of the same stories, to reuse.")] = None,
    k: Annotated[list[int] | None, _option("Heads to steer; repeat it. Default: 4, 16.")] = None,
    alpha: Annotated[list[float] | None, _option("Repeat it. Default: 2, 5, 10, 20.")] = None,
    n_random: Annotated[int, _option("Draws of random directions.")] = 5,
    generation: Annotated[bool, _option("Also test by generated replies.")] = False,
    transfer: Annotated[bool, _option("Also test on other tasks.")] = True,
    seed: Seed = 0,
    chat: Chat = False,
    device: Device = "cpu",
) -> None:
    """Steer with belief probes, and test whether answers change more than by chance."""
    for count in k or ():
        check_count("k", count)
    for strength in alpha or ():
        check_number("alpha", strength)
    check_count("n_random", n_random)
    material, output = find_material(stories, data, task, n, seed), _open(out)

    from tomlens.app import probe_command, steer_command
    from tomlens.engine.prompt_format import Format

    fitted = steer_command.reuse(probes, material, chat) if probes else None
    loaded = find_model(model, None, device, typer.echo)
    if fitted is None:
        steer_command.check_heads(loaded, k or ())
        options = {"target": "joint", "format": Format(chat=chat), "seed": seed}
        fitted = probe_command.fit(loaded, material, output, **options)
    grid = {name: values for name, values in {"k": k, "alpha": alpha}.items() if values}
    steer_command.run(
        loaded, fitted, material, output, transfer, n_random=n_random, generation=generation, **grid
    )


@app.command()
def lookbacks(
    *,
    model: ModelName,
    out: Out,
    experiment: Annotated[
        list[str] | None, _option("Such as answer_pointer; repeat it. Default: all.")
    ] = None,
    n: Annotated[int, _option("Cases for each experiment, after the filter.")] = 20,
    step: Annotated[int, _option("Sweep only every so many layers, and the last.")] = 1,
    candidates: Annotated[
        bool, _option("Score by the best state word, not by the top token.")
    ] = False,
    traces: Annotated[bool, _option("Also trace each entity by layer and token.")] = False,
    knockout: Annotated[
        bool, _option("Also knock out the visibility statement's attention.")
    ] = False,
    seed: Seed = 0,
    device: Device = "cpu",
) -> None:
    """Test whether a model tracks beliefs by lookbacks, with interchange interventions."""
    check_count("n", n)
    check_count("step", step)
    output = _open(out)

    from tomlens.app.lookbacks_command import run
    from tomlens.lookbacks import EXPERIMENTS

    for name in experiment or ():
        check_choice("experiment", name, EXPERIMENTS)
    loaded = find_model(model, None, device, typer.echo, planted_for="lookbacks")
    options = {"layers": range(loaded.cfg.n_layers - 1, -1, -step), "candidates": candidates}
    run(loaded, experiment or None, output, traces, knockout, n=n, seed=seed, **options)


def _open(out: Path) -> "Output":
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise TomlensError(
            f"Cannot write to {str(out)!r} ({error.strerror}). Give --out another folder."
        ) from None

    from tomlens.app.output import Output

    return Output(out, typer.echo)


def main() -> None:
    try:
        app()
    except (TomlensError, OSError) as error:
        sys.exit(f"Error: {error}")
