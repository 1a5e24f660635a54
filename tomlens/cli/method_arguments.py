"""The arguments of the commands that run one method: evaluate, patch, probe and steer."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from tomlens.cli.lookup import find_model
from tomlens.cli.options import (
    Data,
    Device,
    Dtype,
    Fallback,
    ModelName,
    ModelNames,
    OptionalStorySet,
    Order,
    Scenarios,
    Seed,
    SetSize,
    StorySet,
    TaskName,
    Wording,
    option,
)
from tomlens.cli.stimuli import FileOptions, Stimuli, choose_target, find_others
from tomlens.engine.text.prompt_format import Format
from tomlens.errors import TomlensError, check_choice, check_count, check_number

if TYPE_CHECKING:
    from tomlens.cli.output import Output


def evaluate(
    *,
    model: ModelNames,
    stories: OptionalStorySet = None,
    test: Annotated[list[str] | None, option("A behavioural test, or all; repeat it.")] = None,
    output: "Output",
    data: Data = None,
    task: TaskName = None,
    n: Scenarios = None,
    wording: Wording = None,
    order: Order = None,
    method: Annotated[str, option("For questions: likelihood, generation or text.")] = "likelihood",
    by: Annotated[
        list[str] | None, option("A column to break the result down by; repeat it.")
    ] = None,
    robustness: Annotated[bool, option("Also vary names, places, order and wording.")] = False,
    reasoning: Annotated[
        int | None, option("For tests: a budget of tokens to reason with.")
    ] = None,
    file: FileOptions,
    seed: Seed = 0,
    format: Format,
    device: Device = "cpu",
    dtype: Dtype = "float32",
) -> None:
    """Score models on stories, a benchmark or the behavioural tests, and compare them."""
    check_choice("method", method, ("likelihood", "generation", "text"))
    on_stories = by or robustness or data or task or wording or order or method != "likelihood"
    if test and not stories and on_stories:
        raise TomlensError(
            "--wording, --order, --by, --robustness, --method, --data and --task need --stories."
        )
    if reasoning is not None and not test:
        raise TomlensError("--reasoning belongs to --test.")
    source = Stimuli(stories or "false_belief", n, 32, seed, data, task, file, wording, order)
    items = source.items() if stories or not test else []

    from tomlens.methods.evaluation.command import Plan

    plan = Plan(source.name, items, test or [], n, method, by or [], robustness, reasoning)
    plan.run(model, lambda name: find_model(name, None, device, dtype), format, seed, output)


def patch(
    *,
    model: ModelName,
    stories: StorySet = "false_belief",
    output: "Output",
    data: Data = None,
    task: TaskName = None,
    n: Scenarios = None,
    wording: Wording = None,
    order: Order = None,
    file: FileOptions,
    seed: Seed = 0,
    format: Format,
    device: Device = "cpu",
    dtype: Dtype = "float32",
    fallback: Fallback = None,
    checkpoint: Annotated[
        Path | None, option("A folder to keep progress in, and resume from.")
    ] = None,
    screen: Annotated[
        int | None, option("Estimate all cells, and verify so many in each sweep.")
    ] = None,
    cost: Annotated[
        bool, option("Only say the time and memory that it would take.", "--cost")
    ] = False,
) -> None:
    """Test a model on belief stories, patch its heads and residual stream, and draw heatmaps."""
    check_count("screen", screen or 0, least=0)
    pairs = Stimuli(stories, n, 8, seed, data, task, file, wording, order).pairs()
    if not cost:
        output.reserve(
            "evaluation", "heads", "heads_minus_non_mental", "heads_minus_photograph", "resid"
        )

    from tomlens.methods.patching.command import run, say_cost

    loaded = find_model(model, fallback, device, dtype)
    if cost:
        say_cost(loaded, pairs, format=format, screen=screen)
    else:
        run(loaded, stories, pairs, output, checkpoint, screen, format=format, seed=seed)


def probe(
    *,
    model: ModelName,
    stories: StorySet = "false_belief",
    output: "Output",
    data: Data = None,
    task: TaskName = None,
    n: Scenarios = None,
    wording: Wording = None,
    order: Order = None,
    target: Annotated[str | None, option("A label; by default protagonist, or the first.")] = None,
    site: Annotated[str, option("Such as head or resid.")] = "head",
    method: Annotated[str, option("logistic or mean_difference.")] = "logistic",
    tests: Annotated[bool, option("Also test on controls and other tasks.")] = True,
    file: FileOptions,
    seed: Seed = 0,
    format: Format,
    device: Device = "cpu",
    dtype: Dtype = "float32",
    fallback: Fallback = None,
) -> None:
    """Probe every head for what is true and what a character believes."""
    check_choice("method", method, ("logistic", "mean_difference"))
    material = Stimuli(stories, n, 100, seed, data, task, file, wording, order).material()
    target = choose_target(material, target, "protagonist")
    output.reserve("probes", "probes_on_*", "summary")

    from tomlens.methods.probes.command import run
    from tomlens.methods.probes.features import check_place

    check_place(site, "last")
    loaded = find_model(model, fallback, device, dtype)
    options = {"target": target, "site": site, "method": method, "format": format}
    run(loaded, material, output, tests, seed=seed, **options)


def steer(
    *,
    model: ModelName,
    stories: StorySet = "false_belief",
    output: "Output",
    data: Data = None,
    task: TaskName = None,
    n: Scenarios = None,
    wording: Wording = None,
    order: Order = None,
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
    also_n: SetSize = 100,
    file: FileOptions,
    seed: Seed = 0,
    format: Format,
    device: Device = "cpu",
    dtype: Dtype = "float32",
    fallback: Fallback = None,
) -> None:
    """Steer with belief probes, and test whether answers change more than by chance."""
    for count in k or ():
        check_count("k", count)
    for strength in alpha or ():
        check_number("alpha", strength)
    check_count("n_random", n_random)
    check_count("also_n", also_n)
    source = Stimuli(stories, n, 100, seed, data, task, file, wording, order)
    source.items()
    material, others = source.material(), find_others(also or (), also_n, seed)
    output.reserve(
        "study", "dose_response", "steering", *(() if probes else ["probes"]), builds_on=probes
    )

    from tomlens.engine.model.view import ModelView
    from tomlens.methods.patching.heads import check_k
    from tomlens.methods.probes import command as probe_command
    from tomlens.studies.belief_steering import command as steer_command

    fitted = steer_command.reuse(probes, material, format) if probes else None
    loaded = find_model(model, fallback, device, dtype)
    if fitted is None:
        check_k(max(k or [1]), ModelView(loaded))  # before the probes, which take minutes
        options = {
            "target": choose_target(material, None, "joint"),
            "format": format,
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
