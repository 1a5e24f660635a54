"""The `tomlens` command. Heavy imports wait until the arguments are known to be good."""

import sys
import tempfile
import warnings
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tomlens.app.lookup import check_models, find_model, find_model_and_sets
from tomlens.app.options import (
    Chat,
    Column,
    Conditions,
    Data,
    Device,
    Encoding,
    ModelName,
    ModelNames,
    OptionalStorySet,
    Out,
    Scenarios,
    Seed,
    Sheet,
    StorySet,
    TaskName,
    TestSets,
    option,
)
from tomlens.app.stimuli import FileOptions, Stimuli, choose_target, find_others
from tomlens.errors import TomlensError, check_choice, check_count, check_number

if TYPE_CHECKING:
    from tomlens.app.output import Output


app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def overview() -> None:
    """Find where a language model represents beliefs, and change them."""


@app.command()
def evaluate(
    *,
    model: ModelNames,
    stories: OptionalStorySet = None,
    test: Annotated[list[str] | None, option("A behavioural test, or all; repeat it.")] = None,
    out: Out,
    data: Data = None,
    task: TaskName = None,
    n: Scenarios = None,
    method: Annotated[str, option("For questions: likelihood, generation or text.")] = "likelihood",
    by: Annotated[
        list[str] | None, option("A column to break the result down by; repeat it.")
    ] = None,
    robustness: Annotated[bool, option("Also vary names, places, order and wording.")] = False,
    reasoning: Annotated[
        int | None, option("For tests: a budget of tokens to reason with.")
    ] = None,
    column: Column = None,
    conditions: Conditions = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
    seed: Seed = 0,
    chat: Chat = False,
    device: Device = "cpu",
) -> None:
    """Score models on stories, a benchmark or the behavioural tests, and compare them."""
    check_choice("method", method, ("likelihood", "generation", "text"))
    if test and not stories and (by or robustness or data or task or method != "likelihood"):
        raise TomlensError("--by, --robustness, --method, --data and --task need --stories.")
    if reasoning is not None and not test:
        raise TomlensError("--reasoning belongs to --test.")
    file = FileOptions(column, conditions, sheet, encoding)
    source = Stimuli(stories or "false_belief", n, 32, seed, data, task, file)
    items = source.items() if stories or not test else []

    from tomlens.app.evaluate_command import Plan

    plan = Plan(source.name, items, test or [], n, method, by or [], robustness, reasoning)
    plan.run(model, lambda name: find_model(name, None, device, typer.echo), chat, seed, _open(out))


@app.command()
def patch(
    *,
    model: ModelName,
    stories: StorySet = "false_belief",
    out: Out,
    data: Data = None,
    task: TaskName = None,
    n: Scenarios = None,
    wording: Annotated[str | None, option("One wording; by default all.")] = None,
    order: Annotated[str | None, option("Of mention: plain or swapped; by default both.")] = None,
    column: Column = None,
    conditions: Conditions = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
    seed: Seed = 0,
    chat: Chat = False,
    device: Device = "cpu",
    fallback: Annotated[str | None, option("A smaller model, for when memory is short.")] = None,
) -> None:
    """Test a model on belief stories, patch its heads and residual stream, and draw heatmaps."""
    file = FileOptions(column, conditions, sheet, encoding)
    pairs = Stimuli(stories, n, 8, seed, data, task, file, wording, order).pairs()
    output = _open(out)

    from tomlens.app.patch_command import run
    from tomlens.engine.prompt_format import Format

    run(
        find_model(model, fallback, device, typer.echo),
        stories,
        pairs,
        Format(chat=chat),
        seed,
        output,
    )


@app.command()
def probe(
    *,
    model: ModelName,
    stories: StorySet = "false_belief",
    out: Out,
    data: Data = None,
    task: TaskName = None,
    n: Scenarios = None,
    target: Annotated[str | None, option("A label; by default protagonist, or the first.")] = None,
    site: Annotated[str, option("Such as head or resid.")] = "head",
    method: Annotated[str, option("logistic or mean_difference.")] = "logistic",
    tests: Annotated[bool, option("Also test on controls and other tasks.")] = True,
    column: Column = None,
    conditions: Conditions = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
    seed: Seed = 0,
    chat: Chat = False,
    device: Device = "cpu",
) -> None:
    """Probe every head for what is true and what a character believes."""
    check_choice("method", method, ("logistic", "mean_difference"))
    file = FileOptions(column, conditions, sheet, encoding)
    material = Stimuli(stories, n, 100, seed, data, task, file).material()
    target, output = choose_target(material, target, "protagonist"), _open(out)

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
    probes: Annotated[Path | None, option("probes.tomlens of the same stories, to reuse.")] = None,
    k: Annotated[list[int] | None, option("Heads to steer; repeat it. Default: 4, 16.")] = None,
    alpha: Annotated[list[float] | None, option("Repeat it. Default: 2, 5, 10, 20.")] = None,
    n_random: Annotated[int, option("Draws of random directions.")] = 5,
    generation: Annotated[bool, option("Also test by generated replies.")] = False,
    transfer: Annotated[bool, option("Also test on other tasks.")] = True,
    also: Annotated[
        list[str] | None,
        option("A file, or BENCHMARK[=PATH], for transfer or side effects; repeat it."),
    ] = None,
    also_n: Annotated[int, option("At most so many scenarios of each of those.")] = 100,
    column: Column = None,
    conditions: Conditions = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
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
    file = FileOptions(column, conditions, sheet, encoding)
    source = Stimuli(stories, n, 100, seed, data, task, file)
    source.items()
    material, others = source.material(), find_others(also or (), also_n, seed)
    output = _open(out)

    from tomlens.app import probe_command, steer_command
    from tomlens.engine.prompt_format import Format

    fitted = steer_command.reuse(probes, material, chat) if probes else None
    loaded = find_model(model, None, device, typer.echo)
    if fitted is None:
        steer_command.check_heads(loaded, k or ())
        options = {
            "target": choose_target(material, None, "joint"),
            "format": Format(chat=chat),
            "seed": seed,
        }
        fitted = probe_command.fit(loaded, material, output, **options)
    grid = {name: values for name, values in {"k": k, "alpha": alpha}.items() if values}
    steer_command.run(
        loaded,
        fitted,
        material,
        output,
        transfer,
        others,
        n_random=n_random,
        generation=generation,
        **grid,
    )


@app.command()
def lookbacks(
    *,
    model: ModelName,
    stories: OptionalStorySet = None,
    out: Out,
    data: Data = None,
    experiment: Annotated[
        list[str] | None, option("Such as answer_pointer; repeat it. Default: all.")
    ] = None,
    n: Annotated[int, option("Cases for each experiment, after the filter.")] = 20,
    step: Annotated[int, option("Sweep only every so many layers, and the last.")] = 1,
    candidates: Annotated[
        bool, option("Score by the best state word, not by the top token.")
    ] = False,
    traces: Annotated[bool, option("Also trace each entity by layer and token.")] = False,
    knockout: Annotated[
        bool, option("Also knock out the visibility statement's attention.")
    ] = False,
    column: Column = None,
    conditions: Conditions = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
    seed: Seed = 0,
    device: Device = "cpu",
) -> None:
    """Test whether a model tracks beliefs by lookbacks, with interchange interventions."""
    check_count("n", n)
    check_count("step", step)
    if stories and (experiment or traces or knockout or candidates):
        raise TomlensError(
            "The experiments need their own stories. Leave out --stories to run them."
        )
    file = FileOptions(column, conditions, sheet, encoding)
    pairs = Stimuli(stories, None, n, seed, data, file=file).up_to(n).pairs() if stories else []
    output = _open(out)

    from tomlens.app.lookbacks_command import run, run_on_pairs
    from tomlens.lookbacks import EXPERIMENTS

    for name in experiment or ():
        check_choice("experiment", name, EXPERIMENTS)
    loaded = find_model(
        model, None, device, typer.echo, planted_for="belief" if pairs else "lookbacks"
    )
    options = {"layers": range(loaded.cfg.n_layers - 1, -1, -step), "candidates": candidates}
    if pairs:
        run_on_pairs(loaded, pairs, output, layers=options["layers"], seed=seed)
    else:
        run(loaded, experiment or None, output, traces, knockout, n=n, seed=seed, **options)


@app.command()
def localize(
    *,
    model: ModelNames,
    stories: OptionalStorySet = None,
    out: Out,
    localizer: Annotated[
        list[str] | None, option("Such as 'LB simple'; repeat it. Default: all 8.")
    ] = None,
    n: Annotated[int | None, option("Stimuli in each condition. Default: 100, or all.")] = None,
    site: Annotated[str, option("resid_post, neuron or head.")] = "resid_post",
    share: Annotated[float, option("The most units to select, as a share of all.")] = 0.01,
    folds: Annotated[int | None, option("Also cross-validate, in so many folds.")] = None,
    exclude_massive: Annotated[bool, option("Keep massive activations out of masks.")] = False,
    masks: Annotated[bool, option("Without them, models are only scored and compared.")] = True,
    n_random: Annotated[int, option("Random masks for each localizer.")] = 10,
    tom: TestSets = None,
    pragmatics: TestSets = None,
    language: TestSets = None,
    set_n: Annotated[int, option("At most so many scenarios of each of those sets.")] = 100,
    column: Column = None,
    conditions: Conditions = None,
    sheet: Sheet = None,
    encoding: Encoding = None,
    seed: Seed = 0,
    chat: Chat = False,
    device: Device = "cpu",
) -> None:
    """Find the units that respond to mental states, remove them, and see what suffers."""
    check_count("n_random", n_random, least=0)
    given = {"tom": tom, "pragmatics": pragmatics, "language": language}
    sets = {
        domain: find_others(names, set_n, seed, twins=False)
        for domain, names in given.items()
        if names
    }
    file = FileOptions(column, conditions, sheet, encoding)
    items = Stimuli(stories, n, 100, seed, file=file).contrasted() if stories else []
    output, models = _open(out), list(dict.fromkeys(model))

    from tomlens.app.localize_command import own_texts, run
    from tomlens.engine.prompt_format import Format

    check_models(models)
    localizing = {
        "localizers": localizer or None,
        "n": 100 if n is None else n,
        "site": site,
        "share": share,
        "folds": folds,
    }
    localizing |= {"exclude_massive": exclude_massive} | (own_texts(items) if items else {})
    load = partial(find_model_and_sets, device=device, say=typer.echo)
    common = {"format": Format(chat=chat), "seed": seed}
    run(
        models, load, output, localizing if masks else None, sets | {"n_random": n_random}, **common
    )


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
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        app()
    except (TomlensError, OSError) as error:
        sys.exit(f"Error: {error}")
