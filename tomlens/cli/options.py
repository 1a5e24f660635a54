"""The options that several commands share."""

from pathlib import Path
from typing import Annotated

import typer

from tomlens.cli.lookup import GENERATORS, PLANTED


def option(text: str, *names: str) -> typer.models.OptionInfo:
    return typer.Option(*names, help=text)


_STORIES = (
    f"A file of yours, a benchmark such as bigtom or tomi, or one of: {', '.join(GENERATORS)}."
)
_MODEL = f"A name on huggingface.co, a folder, or {PLANTED}."

ModelName = Annotated[str, option(_MODEL)]
ModelNames = Annotated[list[str], option(f"{_MODEL} Repeat it to compare.")]
Wording = Annotated[str | None, option("One wording; by default all.")]
Order = Annotated[str | None, option("Of mention: plain or swapped; by default both.")]
Fallback = Annotated[
    str | None, option("A smaller model, for when memory is short on a CPU in float32.")
]
Seed = Annotated[int, option("For the stories and the statistics.")]
Device = Annotated[str, option("Such as cpu or cuda; auto spreads the model over all GPUs.")]
Dtype = Annotated[str, option("float32, bfloat16 or float16.")]
StorySet = Annotated[str, option(_STORIES)]
OptionalStorySet = Annotated[str | None, option(_STORIES)]
Data = Annotated[Path | None, option("A benchmark's file or folder; by default it is downloaded.")]
TaskName = Annotated[str | None, option("One task of a benchmark, such as forward_action.")]
Scenarios = Annotated[
    int | None,
    option(
        "How many scenarios. Default: all of a file or benchmark; of built-in stories 8 for "
        "patch, 100 for probe and steer, else 32."
    ),
]
Encoding = Annotated[str | None, option("Of your file, if it is not Unicode.")]
SetSize = Annotated[
    int, option("At most so many scenarios of each of those sets.", "--also-n", "--set-n")
]
TestSets = Annotated[
    list[str] | None, option("A file, or BENCHMARK[=PATH], to test on; repeat it.")
]
