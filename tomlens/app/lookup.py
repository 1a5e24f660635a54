"""Models, story sets and folders by the names that the command line gives them."""

import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import typer

from tomlens import stories
from tomlens.errors import TomlensError

if TYPE_CHECKING:
    from tomlens.app.output import Output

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


def find_model(
    name: str,
    fallback: str | None,
    device: str,
    say: Callable[[str], None],
    planted_for: str = "belief",
) -> Any:
    from tomlens.app.memory import choose_model
    from tomlens.engine.loading import load_model
    from tomlens.planted import belief_model, lookback_model

    if name == PLANTED:
        return (belief_model if planted_for == "belief" else lookback_model)(device=device).model
    return load_model(choose_model(name, fallback, say), device=device)


def find_model_and_sets(name: str, device: str, say: Callable[[str], None]) -> tuple[Any, Any]:
    """The planted model of the localizers knows only its own tasks."""
    from tomlens.planted import localizer_model

    if name != PLANTED:
        return find_model(name, None, device, say), {}
    planted = localizer_model(device=device)
    return planted.model, planted.sets


def check_models(names: Sequence[str]) -> None:
    """A misspelt name should not wait for the models before it."""
    from tomlens.engine.loading import footprint

    for name in set(names[1:]) - {PLANTED}:
        footprint(name)


def open_output(out: Path) -> "Output":
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise TomlensError(
            f"Cannot write to {str(out)!r} ({error.strerror}). Give --out another folder."
        ) from None

    from tomlens.app.output import Output

    return Output(out, typer.echo)
