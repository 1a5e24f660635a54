"""The arguments of the commands on dialogues: trace and align."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from tomlens.cli.lookup import PLANTED, find_model, say
from tomlens.cli.options import Device, Dtype, Encoding, Seed, option
from tomlens.engine.text.prompt_format import Format
from tomlens.errors import TomlensError, check_count
from tomlens.stories import negotiations, persuasions
from tomlens.stories.dialogues.dialogue import Dialogue
from tomlens.stories.splitting import split

if TYPE_CHECKING:
    from tomlens.cli.output import Output

_GENERATORS = {"negotiations": negotiations, "persuasions": persuasions}
Pretrained = Annotated[str, option("A name on huggingface.co, or a folder.")]
Dialogues = Annotated[
    str, option("negotiations, persuasions, or your copy of NegotiationToM or PersuasiveToM.")
]
Conversations = Annotated[int | None, option("How many conversations; by default all of a file.")]
Layers = Annotated[
    list[int] | None, option("A layer to trace; repeat it. Default: all.", "--layers")
]


def trace(
    *,
    model: Pretrained,
    stories: Dialogues = "negotiations",
    output: "Output",
    n: Conversations = None,
    layers: Layers = None,
    encoding: Encoding = None,
    seed: Seed = 0,
    format: Format,
    device: Device = "cpu",
    dtype: Dtype = "float32",
) -> None:
    """Find the layer from which a frozen decoder can read a dialogue's mental states."""
    dialogues = _dialogues(stories, n, 16, seed, encoding)
    output.reserve("trace")

    from tomlens.studies.costom.command import run_trace

    run_trace(_model(model, device, dtype), dialogues, layers, output, format=format, seed=seed)


def align(
    *,
    model: Pretrained,
    stories: Dialogues = "negotiations",
    output: "Output",
    n: Conversations = None,
    layer: Annotated[int | None, option("Tune up to this block. Default: trace first.")] = None,
    layers: Layers = None,
    steps: Annotated[int | None, option("Default: ten epochs.")] = None,
    learning_rate: Annotated[float, option("For Adam.")] = 1e-4,
    controls: Annotated[bool, option("Also train every control, 23 trainings in all.")] = False,
    encoding: Encoding = None,
    seed: Seed = 42,
    format: Format,
    device: Device = "cpu",
    dtype: Dtype = "float32",
) -> None:
    """Tune the blocks up to a layer through the bridge. Run it again to resume."""
    if layer is not None and layers:
        raise TomlensError("--layer skips the trace. Leave out either it or --layers.")
    rest, test = split(_dialogues(stories, n, 64, seed, encoding), 0.25, seed=seed)
    parts = (*split(rest, 1 / 3, seed=seed), test)
    output.reserve("trace", "adapter", "held_out_*tuned", "replies_*tuned", "controls")

    from tomlens.engine.model.lora import require_peft
    from tomlens.studies.costom.command import run_align
    from tomlens.studies.costom.training import Recipe

    require_peft()
    Recipe(learning_rate=learning_rate)
    check_count("steps", 1 if steps is None else steps)
    training = {"steps": steps, "learning_rate": learning_rate}
    options = {"format": format, "seed": seed}
    run_align(
        _model(model, device, dtype), parts, layer, layers, training, controls, output, **options
    )


def _model(name: str, device: str, dtype: str) -> Any:
    if name == PLANTED:
        raise TomlensError("The planted models cannot read dialogues. Name a pretrained one.")
    return find_model(name, None, device, dtype)


def _dialogues(
    name: str, n: int | None, default: int, seed: int, encoding: str | None
) -> list[Dialogue]:
    from tomlens.stories.dialogues.readers import read_dialogues

    if name in _GENERATORS:
        return _GENERATORS[name](default if n is None else n, seed)
    if not Path(name).expanduser().exists():
        raise TomlensError(f"There is no file {name!r}. Give one, or {' or '.join(_GENERATORS)}.")
    dialogues = read_dialogues(name, encoding=encoding)
    if n is None:
        return dialogues
    check_count("n", n)
    groups = list(dict.fromkeys(dialogue.group for dialogue in dialogues))
    say(f"Using the first {min(n, len(groups))} of {len(groups)} conversations.")
    return [dialogue for dialogue in dialogues if dialogue.group in groups[:n]]
