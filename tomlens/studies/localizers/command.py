"""What `tomlens localize` does once its arguments are read."""

import gc
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from tomlens import localizers
from tomlens.cli.lookup import say
from tomlens.cli.output import Output
from tomlens.engine.model.view import Model
from tomlens.engine.run.experiment import Experiment
from tomlens.errors import TomlensError, quietly
from tomlens.reporting.page import Section
from tomlens.stories.items import group_labels
from tomlens.stories.statement import Statement, label_of
from tomlens.studies.localizers.ablation import prepare_sets
from tomlens.studies.localizers.results.across_models import LEAST_MODELS

# From a name: the model, and the sets to test it on where the user gives none.
Load = Callable[[str], tuple[Model, Mapping[str, Any]]]


def own_texts(items: Sequence[Any]) -> dict[str, Any]:
    """Pairs set clean against corrupt, in a paired test. Statements set label 1 against 0."""
    if not isinstance(items[0], Statement):
        sides = {"target": "clean", "control": "corrupt"}
        texts = {
            side: {n: getattr(p, name) for n, p in enumerate(items)} for side, name in sides.items()
        }
        return texts | {"paired": True, "groups": [group_labels(items)] * 2}
    name = next(iter(items[0].labels))
    labels = [str(label_of(statement, name)).lower() for statement in items]
    if set(labels) not in ({"0", "1"}, {"target", "control"}):
        raise TomlensError(f"The label {name!r} must be 1 or 0, or target or control.")
    is_target = [label in ("1", "target") for label in labels]
    return {
        side: [s for s, found in zip(items, is_target, strict=True) if found == wanted]
        for side, wanted in (("target", True), ("control", False))
    }


def run(
    models: Sequence[str],
    load: Load,
    output: Output,
    localizing: dict[str, Any] | None,
    studying: dict[str, Any],
    **common: Any,
) -> None:
    """Without `localizing`, the intact models are only scored."""
    sections, studies = [], []
    for number, name in enumerate(models, start=1):
        (model, sets), tag = load(name), f"_{number}" * (len(models) > 1)
        masks = None
        with quietly():
            if localizing is not None:
                # A bad set should not wait for the localizers.
                experiment = Experiment(model, engine="auto", progress=False, **common)
                prepare_sets(experiment, **{**sets, **studying})
                del experiment  # or it would hold this model while the next one loads
                masks = localizers.localize(model, **localizing, **common)
                output.keep(f"localization{tag}", masks)
                sections.append(
                    Section(f"Units of {name}", "", [masks.plot(), masks.plot("overlap")], masks)
                )
            studies.append(
                study := localizers.study(model, masks, **{**sets, **studying}, **common)
            )
        output.keep(f"study{tag}", study)
        output.table(f"accuracies{tag}", study.accuracies())
        kinds = ["contrasts", "localizers", "accuracy"] if study.contrasts else ["accuracy"]
        sections.append(Section(f"Ablation in {name}", "", list(map(study.plot, kinds)), study))
        del model
        gc.collect()  # a model's modules refer to each other, and the next needs the room
    if len(studies) >= LEAST_MODELS:
        across = localizers.across_models(studies)
        output.keep("across_models", across)
        sections.insert(0, Section("Across models", "", [across.plot()], across))
    elif len(studies) > 1:
        say(f"\nA correlation across models needs at least {LEAST_MODELS}.")
    verdicts = [": ".join(study.headline()) for study in studies]
    output.page("Do ToM and pragmatics share units?", verdicts, sections)
