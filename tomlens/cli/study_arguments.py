"""The arguments of the commands that run a published study: lookbacks and localize."""

from functools import partial
from typing import TYPE_CHECKING, Annotated

from tomlens.cli.lookup import check_models, find_model, find_model_and_sets
from tomlens.cli.options import (
    Data,
    Device,
    Dtype,
    ModelName,
    ModelNames,
    OptionalStorySet,
    Seed,
    SetSize,
    TaskName,
    TestSets,
    option,
)
from tomlens.cli.stimuli import FileOptions, Stimuli, find_others
from tomlens.engine.text.prompt_format import Format
from tomlens.errors import TomlensError, check_choice, check_count

if TYPE_CHECKING:
    from tomlens.cli.output import Output


def lookbacks(
    *,
    model: ModelName,
    stories: OptionalStorySet = None,
    output: "Output",
    data: Data = None,
    task: TaskName = None,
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
    file: FileOptions,
    seed: Seed = 0,
    format: Format,
    device: Device = "cpu",
    dtype: Dtype = "float32",
) -> None:
    """Test whether a model tracks beliefs by lookbacks, with interchange interventions."""
    check_count("n", n)
    check_count("step", step)
    if stories and (experiment or traces or knockout or candidates):
        raise TomlensError(
            "The experiments need their own stories. Leave out --stories to run them."
        )
    if task and not stories:
        raise TomlensError("--task needs --stories.")
    pairs = Stimuli(stories, None, n, seed, data, task, file).up_to(n).pairs() if stories else []
    if pairs:
        output.reserve("last", "span_[0-9]*")
    else:
        output.reserve("overview", "trace_*", "knockout")

    from tomlens.lookbacks import EXPERIMENTS
    from tomlens.studies.lookbacks.command import run, run_on_pairs

    for name in experiment or ():
        check_choice("experiment", name, EXPERIMENTS)
    loaded = find_model(model, None, device, dtype, planted_for="belief" if pairs else "lookbacks")
    options = {"layers": range(loaded.cfg.n_layers - 1, -1, -step), "format": format}
    if pairs:
        run_on_pairs(loaded, pairs, output, seed=seed, **options)
    else:
        options |= {"candidates": candidates}
        run(loaded, experiment or None, output, traces, knockout, n=n, seed=seed, **options)


def localize(
    *,
    model: ModelNames,
    stories: OptionalStorySet = None,
    output: "Output",
    data: Data = None,
    task: TaskName = None,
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
    set_n: SetSize = 100,
    file: FileOptions,
    seed: Seed = 0,
    format: Format,
    device: Device = "cpu",
    dtype: Dtype = "float32",
) -> None:
    """Find the units that respond to mental states, remove them, and see what suffers."""
    check_count("n_random", n_random, least=0)
    if tom or pragmatics or language:
        check_count("set_n", set_n)
    if (data or task) and not stories:
        raise TomlensError("--data and --task need --stories.")
    given = {"tom": tom, "pragmatics": pragmatics, "language": language}
    sets = {
        domain: find_others(names, set_n, seed, twins=False)
        for domain, names in given.items()
        if names
    }
    items = Stimuli(stories, n, 100, seed, data, task, file).contrasted() if stories else []
    models = list(dict.fromkeys(model))
    tag = "_[0-9]*" if len(models) > 1 else ""
    output.reserve(f"localization{tag}", f"study{tag}", f"accuracies{tag}", "across_models")

    from tomlens.studies.localizers.command import own_texts, run

    check_models(models)
    localizing = {
        "localizers": localizer or None,
        "n": 100 if n is None else n,
        "site": site,
        "share": share,
        "folds": folds,
    }
    localizing |= {"exclude_massive": exclude_massive} | (own_texts(items) if items else {})
    load = partial(find_model_and_sets, device=device, dtype=dtype)
    common = {"format": format, "seed": seed}
    run(
        models, load, output, localizing if masks else None, sets | {"n_random": n_random}, **common
    )
