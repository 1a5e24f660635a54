"""The `tomlens` command. Heavy imports wait until the arguments are known to be good."""

import sys
import tempfile
from pathlib import Path
from typing import Annotated

import typer

from tomlens import stories as generators
from tomlens.errors import TomlensError, check_choice

STORIES = {
    generator.__name__: generator
    for generator in (
        generators.false_belief,
        generators.unexpected_contents,
        generators.belief_vs_reality,
        generators.whose_belief,
        generators.second_order,
    )
}

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def overview() -> None:
    """Find where a language model represents beliefs."""


@app.command()
def patch(
    *,
    model: Annotated[str, typer.Option(help="A name on huggingface.co, or a folder.")],
    stories: Annotated[str, typer.Option(help=f"One of: {', '.join(STORIES)}.")] = "false_belief",
    out: Annotated[Path, typer.Option(help="The folder for the results and index.html.")],
    n: Annotated[int, typer.Option(help="How many pairs.")] = 8,
    wording: Annotated[str | None, typer.Option(help="One wording; by default all.")] = None,
    order: Annotated[
        str | None, typer.Option(help="Order of mention: plain or swapped; by default both.")
    ] = None,
    seed: Annotated[int, typer.Option(help="For the stories and the statistics.")] = 0,
    chat: Annotated[bool, typer.Option("--chat", help="Use the model's chat template.")] = False,
    device: Annotated[str, typer.Option(help="Such as cpu or cuda.")] = "cpu",
    fallback: Annotated[
        str | None, typer.Option(help="A smaller model, for when memory is short.")
    ] = None,
) -> None:
    """Test a model on belief stories, patch its heads and residual stream, and draw heatmaps."""
    check_choice("story set", stories, STORIES)
    pairs = STORIES[stories](n, seed, wording=wording, order=order)
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise TomlensError(
            f"Cannot write to {str(out)!r} ({error.strerror}). Give --out another folder."
        ) from None

    from tomlens.app.memory import choose_model
    from tomlens.app.patch_command import run
    from tomlens.engine.loading import load_model
    from tomlens.engine.prompt_format import Format

    loaded = load_model(choose_model(model, fallback, typer.echo), device=device)
    run(loaded, pairs, Format(chat=chat), seed, out, typer.echo)


def main() -> None:
    try:
        app()
    except (TomlensError, OSError) as error:
        sys.exit(f"Error: {error}")
