"""The `tomlens` command. Heavy imports wait until the arguments are known to be good."""

import sys
import warnings

import typer

from tomlens.app.dialogue_arguments import align, trace
from tomlens.app.method_arguments import evaluate, patch, probe, steer
from tomlens.app.study_arguments import localize, lookbacks
from tomlens.errors import TomlensError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def overview() -> None:
    """Find where a language model represents beliefs, and change them."""


for command in (evaluate, patch, probe, steer, lookbacks, localize, trace, align):
    app.command()(command)


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        app()
    except (TomlensError, OSError) as error:
        sys.exit(f"Error: {error}")
