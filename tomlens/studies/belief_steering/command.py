"""`tomlens steer`: fit or reuse belief probes, steer along them, and test the answers.

This is the command line of `evaluate_steering` (`study.py`). Probes are fitted on *statements*,
which are stories with a labelled claim. Steering adds their directions to the k best heads at a
strength alpha, and is tested on *questions* about held-out scenarios of the same stories. The
command saves the study, its scores at every k and alpha (`dose_response`), the tuned steering and a
page of figures.
"""

from dataclasses import asdict, replace
from functools import partial
from pathlib import Path
from typing import Annotated, Any

import tomlens
from tomlens.cli.flags import RunFlags, command, option
from tomlens.cli.models import OneModel
from tomlens.cli.stimuli import ProbingSets, SetSize, Stimuli, read_test_sets
from tomlens.engine.text.prompt_format import Format
from tomlens.errors import TomlensError, check_count, check_number, quietly
from tomlens.methods.probes.command import fit_probes
from tomlens.reporting.page import Section

_WHAT_COUNTS = (
    "A push towards one answer raises false belief by spending true belief, so what counts is "
    "the share of scenarios with both right."
)


@command(default_n=100)
def steer(
    model: OneModel,
    stimuli: Stimuli,
    run: RunFlags,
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
) -> None:
    """Steer with belief probes, and test whether answers change more than by chance."""
    for count in k or ():
        check_count("k", count)
    for strength in alpha or ():
        check_number("alpha", strength)
    check_count("n_random", n_random)
    check_count("also_n", also_n)
    stimuli.items()  # refuses a file of statements, which has no questions to steer
    sets = stimuli.probing_sets()
    others: dict[str, Any] = read_test_sets(also or (), also_n, run.seed)
    saved = "study", "dose_response", "steering", *(() if probes else ["probes"])
    output = run.output.reserve(*saved, builds_on=probes)

    from tomlens.engine.model.view import ModelView
    from tomlens.methods.patching.heads import check_k
    from tomlens.methods.probes.overlap import held_out
    from tomlens.studies.belief_steering.study import OWN

    fitted = _load_probes(probes, sets, run.format) if probes else None
    loaded = model.load()
    if fitted is None:
        check_k(max(k or [1]), ModelView(loaded))  # before the probes, which take minutes
        fitted = fit_probes(loaded, sets, run, target=sets.choose_target(None, "joint"))
    checkpoint = run.options(loaded)["checkpoint"]
    options: dict[str, Any] = {
        name: grid for name, grid in {"k": k, "alpha": alpha}.items() if grid
    }
    options |= {"n_random": n_random, "generation": generation, "checkpoint": checkpoint}
    with quietly():
        for name, (statements, questions) in sets.transfers.items() if transfer else ():
            # On another task, steering is scaled by the spread of that task's activations. The
            # statements of test scenarios are kept out of that estimate.
            splits = held_out(fitted, statements)
            seen = [s for s, split in zip(statements, splits, strict=True) if split != "test"]
            applied = tomlens.apply_probes(loaded, fitted, seen, checkpoint=checkpoint)
            others[name] = questions, applied
        questions = sets.main.questions
        study = tomlens.evaluate_steering(loaded, fitted, questions, others=others, **options)

    output.keep("study", study)
    output.table("dose_response", study.dose_response())
    variant, dose = next(iter(study.tuned.items()))
    steering = fitted.steering(variant=None if variant == OWN else variant, **dose)
    output.keep("steering", steering, show=False)
    title = f"Steering {study.record['model']} on {sets.name}"
    output.page(title, [study.verdict], [Section.of("Steering", study, _WHAT_COUNTS)])


def _load_probes(path: Path, sets: ProbingSets, format: Format) -> "tomlens.Probes":
    """Load saved probes, and check that they were fitted on these stories in this format."""
    from tomlens.methods.probes.apply import probe_format

    probes = tomlens.load_result(path)
    bare = partial(replace, spans=None)  # spans do not make it another story
    fitted_on = probes.statements if isinstance(probes, tomlens.Probes) else []
    if list(map(bare, fitted_on)) != list(map(bare, sets.main.statements)):
        raise TomlensError(
            f"{str(path)!r} does not hold probes of these stories. Give the probes.tomlens of a "
            "run with the same --stories, --task, --n and --seed."
        )
    # The steering runs in the probes' own format, so a flag that is left out takes their value.
    fitted = asdict(probe_format(probes))
    for name, value in asdict(format).items():
        if value != fitted[name] and (name == "chat" or value != getattr(Format(), name)):
            flag = name.replace("_", "-")
            raise TomlensError(f"{str(path)!r} was fitted with another --{flag}. Give the same.")
    return probes
