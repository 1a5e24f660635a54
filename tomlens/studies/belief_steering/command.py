"""What `tomlens steer` does once it has probes."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from tomlens.cli.output import Output
from tomlens.cli.stimuli import Material
from tomlens.engine.model.view import Model
from tomlens.engine.text.prompt_format import Format
from tomlens.errors import TomlensError, quietly
from tomlens.methods.probes.apply import apply_probes, probe_format
from tomlens.methods.probes.overlap import held_out
from tomlens.methods.probes.result import Probes
from tomlens.reporting.page import Section
from tomlens.results.loading import load_result
from tomlens.stories.question import Question
from tomlens.studies.belief_steering.study import OWN, evaluate_steering


def reuse(path: Path, material: Material, format: Format) -> Probes:
    probes = load_result(path)
    if not isinstance(probes, Probes) or probes.statements != material.main.statements:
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


def run(
    model: Model,
    probes: Probes,
    material: Material,
    output: Output,
    transfer: bool,
    also: Mapping[str, list[Question]],
    **options: Any,
) -> None:
    others: dict[str, Any] = dict(also)
    with quietly():
        for name, (statements, questions) in material.transfers.items() if transfer else ():
            # Only sigma is taken from them, and never from the test scenarios.
            splits = held_out(probes, statements)
            known = [s for s, split in zip(statements, splits, strict=True) if split != "test"]
            others[name] = questions, apply_probes(model, probes, known)
        study = evaluate_steering(model, probes, material.main.questions, others=others, **options)
    output.keep("study", study)
    output.table("dose_response", study.dose_response())
    variant, dose = next(iter(study.tuned.items()))
    steering = probes.steering(variant=None if variant == OWN else variant, **dose)
    output.keep("steering", steering, show=False)

    text = (
        "A push towards one answer raises false belief by spending true belief, so what counts is "
        "the share of scenarios with both right."
    )
    title = f"Steering {study.record['model']} on {material.name}"
    output.page(title, [study.verdict], [Section("Steering", text, [study.plot()], study)])
