"""What `tomlens probe` does once its arguments are read."""

from typing import Any

import pandas as pd

from tomlens.cli.lookup import say
from tomlens.cli.output import Output
from tomlens.cli.stimuli import Material
from tomlens.engine.model.view import Model
from tomlens.errors import quietly
from tomlens.methods.probes import figures as probe_figures
from tomlens.methods.probes.apply import apply_probes, show_probe
from tomlens.methods.probes.overlap import held_out
from tomlens.methods.probes.probe import probe
from tomlens.methods.probes.result import Probes
from tomlens.reporting.page import Section


def fit(model: Model, material: Material, output: Output, **options: Any) -> Probes:
    with quietly():
        probes = probe(model, material.main.statements, **options)
    output.keep("probes", probes)
    for name in probes.record["classes"]:
        if name != probes.target:
            say(f"\n{name}. {probes.view(name).verdict}")
    return probes


def run(model: Model, material: Material, output: Output, with_tests: bool, **options: Any) -> None:
    probes = fit(model, material, output, **options)
    tested = {material.name: probes}
    for name, statements in material.tests.items() if with_tests else ():
        splits = held_out(probes, statements)
        new = [s for s, split in zip(statements, splits, strict=True) if split == "test"]
        with quietly():
            tested[name] = apply_probes(model, probes, new)
        output.keep(f"probes_on_{name}", tested[name], show=False)

    targets = list(probes.record["classes"])
    summary = pd.DataFrame(
        [_row(name, result.view(target)) for target in targets for name, result in tested.items()]
    )
    output.table("summary", summary)
    say(f"\n{summary.to_string(index=False, float_format='{:.2f}'.format)}")

    example = next(
        s for s, is_test in zip(probes.statements, probes.in_test_split, strict=True) if is_test
    )
    sections = [
        Section(
            "What is true, and what is believed",
            "Each probe is fitted on some scenarios, ranked on others, and tested on the rest.",
            [probes.plot("controls"), *(probes.plot("views") for _ in targets[1:2])],
        ),
        *(Section(f"The {t} probes", "", [probes.view(t).plot()], probes.view(t)) for t in targets),
        Section(
            "A closer look",
            "The best probe's activations, and the top three along one story.",
            [probes.plot("plane"), show_probe(model, probes, example)],
        ),
    ]
    if len(tested) > 1:
        figures = [
            probe_figures.controls({n: r.view(t) for n, r in tested.items()}) for t in targets
        ]
        text = "The same probes on other statements of the test scenarios, where word tricks fail."
        sections.append(Section("Do they hold elsewhere?", text, figures))
    verdicts = [f"{target}. {probes.view(target).verdict}" for target in targets]
    output.page(f"Probes for {material.name} on {probes.record['model']}", verdicts, sections)


def _row(name: str, probes: Probes) -> dict[str, Any]:
    return {
        "target": probes.target,
        "statements": name,
        "best": probes.best_name,
        **dict(zip(("accuracy", "low", "high"), probes.best, strict=True)),
        "word_counts": probes.baselines[probes.best_baseline].value,
        "shuffled_most": probes.shuffled_top,
    }
