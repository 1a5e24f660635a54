"""`align`: tune the blocks up to a layer, so that a frozen decoder reads mental states there.

This is the training step of CoSToM (`tomlens.costom`). One model has two roles: the *encoder* reads
a dialogue, and the *decoder* gets only the encoder's hidden states at one layer, from which it
answers questions on the speakers' desires, beliefs and intentions (`transfer.py`). Only the encoder
is tuned. A *trace*, the result of `costom.trace`, names the layer that the decoder reads best. This
module checks the arguments, also for `controls.py`, and `training.py` has the loop.
"""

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
    """Train a LoRA adapter on blocks 0 to `layer`, so that a frozen decoder reads their states.

    The loss is the decoder's, on the answers to the questions on mental states. The model's own
    weights are left as they were.

    Args:
        model: The model, which is both encoder and decoder.
        dialogues: Labelled dialogues to train on.
        layer: The layer whose states are transferred, or a trace that found a readable layer.
        validation: Dialogues, or the share of conversations to hold out, for early stopping. With 0
            there is none, and the last weights are kept.
        steps: The most steps, each on one dialogue. By default ten epochs.
        learning_rate: Adam's learning rate.
        rank: The rank of the adapter.
        lora_alpha: The adapter's output is scaled by this over `rank`.
        dropout: The dropout on the adapter's input.
        patience: Stop after so many epochs with no better validation loss.
        **options: The common arguments: see `tomlens.RunOptions`. The default `seed` is 42. A
            `checkpoint` is saved every ten steps, and a later call may ask for more `steps`.

    Returns:
        The adapter. It is an edit, so other methods take it as `edits=`.

    Examples:
        >>> dialogues = tomlens.stories.negotiations(2)
        >>> adapter = tomlens.costom.align(model, dialogues, layer=0, steps=1, validation=0)
        >>> adapter.layer
        0
    """
    train, held = hold_out(check_dialogues(dialogues), validation, options["seed"])
    steps = count_steps(steps, train)
    recipe = Recipe(rank, lora_alpha, dropout, learning_rate, patience)
    experiment = Experiment(model, **options)
    route = route_of(layer, experiment.view)
    blocks = range((route.layer or 0) + 1)
    training = Training(experiment, train, held, route, blocks, recipe, experiment.seed)
    return training.run(steps, experiment.loop.checkpoint)


def route_of(layer: int | Trace, view: ModelView) -> Route:
    """The route for the argument `layer`, which is a layer's number or a trace of this model.

    A route says which layer of the encoder is read, and which of the decoder is written to.
    """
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
    """Check the argument `steps`, or work out its default."""
    steps = EPOCHS * len(train) if steps is None else steps
    check_count("steps", steps)
    return int(steps)


def hold_out(
    dialogues: list[Dialogue], validation: Iterable[Dialogue] | float, seed: int
) -> tuple[list[Dialogue], list[Dialogue]]:
    """Return the labelled dialogues to train on, and those to validate on."""
    dialogues = labelled(dialogues)
    if not isinstance(validation, int | float):
        held = labelled(check_dialogues(validation))
        check_apart(dialogues, held, "validation")
        return dialogues, held
    if not 0 <= validation < 1:
        raise TomlensError(f"validation is {validation}. Give a share below 1, or dialogues.")
    return split(dialogues, validation, seed=seed) if validation else (dialogues, [])


def labelled(dialogues: list[Dialogue]) -> list[Dialogue]:
    """Leave out the dialogues with no question on a mental state, unless that is all of them.

    In the data set PersuasiveToM, some have only questions on strategy.
    """
    kept = [dialogue for dialogue in dialogues if mental(dialogue)]
    if kept and (left := len(dialogues) - len(kept)):
        warn(f"{left} of {len(dialogues)} dialogues have no desire, belief or intention: left out.")
    return kept or dialogues


def check_apart(train: Sequence[Dialogue], held: Sequence[Dialogue], name: str) -> None:
    """Refuse held-out dialogues that are also trained on.

    They are compared by conversation, since two conversations may open with the same words. A
    dialogue with no `group` is compared by its text.
    """
    texts, groups = {d.text for d in train}, {str(d.group) for d in train if d.group is not None}
    for index, dialogue in enumerate(held):
        if dialogue.text in texts if dialogue.group is None else str(dialogue.group) in groups:
            raise TomlensError(
                f"Dialogue {index} of the {name} set (conversation {dialogue.group!r}) is also "
                "trained on. Use tomlens.split, or another seed."
            )
