"""Fitted probes on new text: other statements, or each token of a story."""

from collections.abc import Iterable
from typing import Unpack

import numpy as np
from plotly.graph_objects import Figure

from tomlens.edits.base import GivenEdits
from tomlens.engine.model.identity import check_fitted_on
from tomlens.engine.model.view import Model
from tomlens.engine.run.experiment import Experiment
from tomlens.engine.run.options import RunOptions, public_method
from tomlens.engine.text.prompt_format import Format
from tomlens.errors import TomlensError
from tomlens.methods.probes.features import collect
from tomlens.methods.probes.overlap import group_splits, held_out
from tomlens.methods.probes.plots import token_lines
from tomlens.methods.probes.result import Probes
from tomlens.methods.probes.splits import as_statements, labelled_items, read_labels, scenario_names
from tomlens.plots.theme import Title
from tomlens.stories.items import name_item
from tomlens.stories.pair import Pair
from tomlens.stories.statement import Label, Statement


@public_method(without=["metric", "format", "seed"])
def apply_probes(
    model: Model,
    probes: Probes,
    statements: Iterable[Statement] | Iterable[Pair],
    **options: Unpack[RunOptions],
) -> Probes:
    """The same probes, ranking and controls on other statements, with nothing fitted again.

    Statements of the scenarios that the probes were fitted or ranked on are not tested. They
    give `.steering` its sigma, as is needed to steer another task.
    """
    experiment = probing_experiment(model, probes, options)
    items, listed = as_statements(labelled_items(statements, probes.target))
    groups, splits = scenario_names(listed), held_out(probes, listed)
    labels = {}
    for name, classes in probes.record["classes"].items():
        try:
            labels[name] = _class_numbers(listed, name, classes)
        except TomlensError:
            if name == probes.target:
                raise
            labels[name] = np.full(len(listed), -1)

    arguments = probes.record["arguments"]
    activations = collect(
        experiment, items, arguments["site"], arguments["at"], arguments["layers"]
    )
    data = probes.data.drop_dims("statement").assign(
        activations=activations, labels=(("target", "statement"), np.stack(list(labels.values())))
    )
    data = data.assign_coords(group=("statement", groups), split=("statement", splits))
    record = probes.record | experiment.record(listed, arguments)
    source = {name: probes.record[name] for name in ("stimuli_hash", "edits")}
    record |= {"source": probes.record.get("source", source), "notes": []}
    if record["edits"] != record["source"]["edits"]:
        record["notes"].append(
            "The probes were fitted under other edits than these statements ran under."
        )
    if untested := len(splits) - splits.count("test"):
        record["notes"].append(
            f"{untested} of the {len(splits)} statements are of scenarios that fitted or ranked "
            "the probes, and are not tested."
        )
    used = group_splits(probes)
    if reused := sum(g in used and s == "test" for g, s in zip(groups, splits, strict=True)):
        record["notes"].append(
            f"{reused} statements have the group of a scenario that fitted or ranked the probes, "
            "but tell another story, so they are tested."
        )
    return Probes(data, listed, record)


def show_probe(
    model: Model,
    probes: Probes,
    text: str | Statement,
    heads: Iterable[tuple[int, int]] | Iterable[int] | None = None,
    *,
    toward: Label | None = None,
    edits: GivenEdits = None,
) -> Figure:
    """Draw what probes read at each token of a text: by default the top three.

    `toward` is the class whose probability is drawn, as in `probes.steering`.
    """
    experiment = probing_experiment(model, probes, RunOptions(edits=edits, progress=False))
    if not isinstance(text, str | Statement):
        raise TomlensError("show_probe draws one text or statement, such as statements[0].")
    cells = probes.cell_indices(
        probes.top(min(3, probes.accuracy.size)) if heads is None else heads
    )
    number, arguments = probes.class_number(toward), probes.record["arguments"]
    values = collect(experiment, [text], arguments["site"], "each", arguments["layers"]).values

    lines = {}
    for cell in cells:
        scores = probes._scores(values[:, cell[0], cell[1]], cell).astype(float)
        chances = np.exp(scores - scores.max(-1, keepdims=True))
        name = f"{probes.cell_name(cell)} (test {probes.correct[:, cell[0], cell[1]].mean():.0%})"
        lines[name] = chances[:, number] / chances.sum(-1)
    words = experiment.encoder.words(experiment.encode(text)[0].clean)
    caution = (
        f"The probes were fitted at {arguments['at']!r} only, so other tokens are outside what "
        "they have seen."
    )
    title = Title(f"The {probes.target} probe along a text", [str(probes.record["model"]), caution])
    return token_lines(words, lines, title, f"p({probes.target} = {probes.classes[number]})")


def probing_experiment(model: Model, probes: Probes, options: RunOptions) -> Experiment:
    """In the format that the probes were fitted in."""
    if not isinstance(probes, Probes):
        raise TomlensError(f"Expected the result of tomlens.probe, not a {type(probes).__name__}.")
    experiment = Experiment(
        model, **options | {"format": probe_format(probes), "seed": probes.seed}
    )
    check_fitted_on(experiment.view, [probes.record["fitted_on"]], "These probes were")
    if experiment.view.is_processed != probes.record["fitted_on"]["processed"]:
        raise TomlensError(
            "These probes were fitted under another weight processing, which shifts activations. "
            "Load the model as it was then, or fit again."
        )
    return experiment


def probe_format(probes: Probes) -> Format:
    """A record with no `prefill` is of prompts that stood whole in the user's turn."""
    return Format(**{"prefill": False} | probes.record.get("format_given", probes.record["format"]))


def _class_numbers(statements: list[Statement], target: str, classes: list[Label]) -> np.ndarray:
    labels = read_labels(statements, target)
    for index, label in enumerate(labels):
        if label not in classes:
            raise TomlensError(
                f"In {name_item(index, statements[index])}: {target} is {label!r}, but the probes "
                f"know only {', '.join(map(repr, classes))}. Relabel it, or fit again."
            )
    return np.array([classes.index(label) for label in labels])
