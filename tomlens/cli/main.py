"""The `tomlens` command. Heavy imports wait until the arguments are known to be good."""

import sys
import warnings
from contextlib import AbstractContextManager, nullcontext

import typer

from tomlens.cli.dialogue_arguments import align, trace
from tomlens.cli.flags import with_shared_flags
from tomlens.cli.method_arguments import evaluate, patch, probe, steer
from tomlens.cli.study_arguments import localize, lookbacks
from tomlens.engine.run.launchers import this_process
from tomlens.errors import TomlensError
from tomlens.reporting.command import report, show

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
    from tomlens.engine.run.distributed import distributed

    return distributed()


def main() -> None:
    warnings.formatwarning = lambda message, *_, **__: f"Warning: {message}\n"
    try:
        with _processes():
            app()
    except (TomlensError, OSError) as error:
        sys.exit(f"Error: {error}")
