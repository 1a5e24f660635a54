"""`align`: tune the blocks up to a layer, so that a frozen decoder reads mental states there."""

from collections.abc import Iterable, Sequence
from typing import Unpack

from tomlens.edits.lora import Lora
from tomlens.engine.model.identity import check_fitted_on
from tomlens.engine.model.view import Model, ModelView
from tomlens.engine.run.experiment import Experiment
from tomlens.engine.run.options import RunOptions, public_method
from tomlens.errors import TomlensError, check_count, is_whole_number, warn
from tomlens.stories.dialogues.dialogue import Dialogue, check_dialogues, mental
from tomlens.stories.splitting import split
from tomlens.studies.costom.results.trace import Trace
from tomlens.studies.costom.training import Recipe, Training
from tomlens.studies.costom.transfer import Route

EPOCHS = 10


@public_method(without=["edits", "metric"], may_change=["steps"], seed=42)
def align(
    model: Model,
    dialogues: Iterable[Dialogue],
    layer: int | Trace,
    *,
    validation: Iterable[Dialogue] | float = 0.2,
    steps: int | None = None,
    learning_rate: float = 1e-4,
    rank: int = 16,
    lora_alpha: float = 32.0,
    dropout: float = 0.1,
    patience: int = 3,
    **options: Unpack[RunOptions],
) -> Lora:
    """Train LoRA on blocks 0 to `layer`, through the bridge. The model is left as it was.

    Args:
        layer: A number, or a trace that found a readable layer.
        validation: Dialogues, or the share of conversations to hold out, for early stopping. With
            0 there is none, and the last weights are kept.
        steps: The most dialogues to train on, one at a time. By default ten epochs.
        patience: Stop after so many epochs with no better validation loss.
    """
    train, held = hold_out(check_dialogues(dialogues), validation, options["seed"])
    steps, recipe = (
        count_steps(steps, train),
        Recipe(rank, lora_alpha, dropout, learning_rate, patience),
    )
    experiment = Experiment(model, **options)
    route = route_of(layer, experiment.view)
    blocks = range((route.layer or 0) + 1)
    training = Training(experiment, train, held, route, blocks, recipe, experiment.seed)
    return training.run(steps, experiment.loop.checkpoint)


def route_of(layer: int | Trace, view: ModelView) -> Route:
    if is_whole_number(layer) and not isinstance(layer, Trace):
        return Route(view.resolve_layers(layer)[0])
    if not isinstance(layer, Trace):
        raise TomlensError(f"layer is {layer!r}. Give a layer's number, or a trace.")
    check_fitted_on(view, [layer.record["fitted_on"]], "This trace was")
    if layer.layer is None:
        raise TomlensError("The trace found no readable layer. Name one yourself, as layer=2.")
    if layer.record["arguments"]["site"] != "resid_post":
        raise TomlensError("An adapter is read at a block's output. Trace with site='resid_post'.")
    return Route(layer.layer, layer.record["arguments"]["into"])


def count_steps(steps: int | None, train: Sequence[Dialogue]) -> int:
    steps = EPOCHS * len(train) if steps is None else steps
    check_count("steps", steps)
    return int(steps)


def hold_out(
    dialogues: list[Dialogue], validation: Iterable[Dialogue] | float, seed: int
) -> tuple[list[Dialogue], list[Dialogue]]:
    dialogues = labelled(dialogues)
    if not isinstance(validation, int | float):
        held = labelled(check_dialogues(validation))
        check_apart(dialogues, held, "validation")
        return dialogues, held
    if not 0 <= validation < 1:
        raise TomlensError(f"validation is {validation}. Give a share below 1, or dialogues.")
    return split(dialogues, validation, seed=seed) if validation else (dialogues, [])


def labelled(dialogues: list[Dialogue]) -> list[Dialogue]:
    """In PersuasiveToM, some stretches have only questions on strategy."""
    kept = [dialogue for dialogue in dialogues if mental(dialogue)]
    if kept and (left := len(dialogues) - len(kept)):
        warn(f"{left} of {len(dialogues)} dialogues have no desire, belief or intention: left out.")
    return kept or dialogues


def check_apart(train: Sequence[Dialogue], held: Sequence[Dialogue], name: str) -> None:
    """By conversation: two may well open with the same words. With no group, by text."""
    texts, groups = {d.text for d in train}, {str(d.group) for d in train if d.group is not None}
    for index, dialogue in enumerate(held):
        if dialogue.text in texts if dialogue.group is None else str(dialogue.group) in groups:
            raise TomlensError(
                f"Dialogue {index} of the {name} set (conversation {dialogue.group!r}) is also "
                "trained on. Use tomlens.split, or another seed."
            )
