"""The `tomlens` command. Heavy imports wait until the arguments are known to be good."""

import sys
import warnings
from contextlib import AbstractContextManager, nullcontext

import typer

from tomlens.app.commands import with_shared_flags
from tomlens.app.dialogue_arguments import align, trace
from tomlens.app.method_arguments import evaluate, patch, probe, steer
from tomlens.app.report_arguments import report, show
from tomlens.app.study_arguments import localize, lookbacks
from tomlens.engine.launchers import this_process
from tomlens.errors import TomlensError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def overview() -> None:
    """Find where a language model represents beliefs, and change them."""


for command in (report, evaluate, patch, probe, steer, lookbacks, localize, trace, align):
    app.command()(with_shared_flags(command))
app.command()(show)


def _processes() -> AbstractContextManager[object]:
    """Under torchrun, accelerate launch or mpirun, every command shares out its items."""
    if this_process().size == 1:
        return nullcontext()
    from tomlens.engine.ranks import distributed

    return distributed()


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        with _processes():
            app()
    except (TomlensError, OSError) as error:
        sys.exit(f"Error: {error}")
