"""Models, story sets and folders by the names that the command line gives them."""

from collections.abc import Sequence
from typing import Any

import typer

from tomlens import stories
from tomlens.engine.run.launchers import this_process
from tomlens.errors import TomlensError

GENERATORS = {
    generator.__name__: generator
    for generator in (
        stories.false_belief,
        stories.unexpected_contents,
        stories.belief_vs_reality,
        stories.whose_belief,
        stories.second_order,
    )
}
PLANTED = "planted"


def is_first_process() -> bool:
    """Of several processes, it alone speaks and writes."""
    return this_process().rank == 0


def say(text: str) -> None:
    if is_first_process():
        typer.echo(text)


def find_model(
    name: str,
    fallback: str | None,
    device: str,
    dtype: str,
    planted_for: str = "belief",
) -> Any:
    from tomlens.cli.memory import choose_model
    from tomlens.engine.model.loading import load_model
    from tomlens.engine.run.distributed import current_processes
    from tomlens.planted import belief_model, lookback_model

    if name == PLANTED:
        build = belief_model if planted_for == "belief" else lookback_model
        return build(device=_planted_device(device, dtype)).model
    if (device, dtype) == ("cpu", "float32"):
        # The first process decides, or they could fall back to different models.
        name = current_processes().gather(choose_model(name, fallback, say))[0]
    place: dict[str, Any] = {"device_map": "auto"} if device == "auto" else {"device": device}
    return load_model(name, dtype=dtype, **place)


def _planted_device(device: str, dtype: str) -> str:
    if dtype != "float32":
        raise TomlensError("The planted models are built in float32. Leave out --dtype.")
    return "cpu" if device == "auto" else device


def find_model_and_sets(name: str, device: str, dtype: str) -> tuple[Any, Any]:
    """The planted model of the localizers knows only its own tasks."""
    from tomlens.planted import localizer_model

    if name != PLANTED:
        return find_model(name, None, device, dtype), {}
    planted = localizer_model(device=_planted_device(device, dtype))
    return planted.model, planted.sets


def check_models(names: Sequence[str]) -> None:
    """A misspelt name should not wait for the models before it."""
    from tomlens.engine.model.loading import footprint

    for name in set(names[1:]) - {PLANTED}:
        footprint(name)
