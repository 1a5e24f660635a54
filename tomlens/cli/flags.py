"""The flags that commands share: its output, its prompt format, its file's layout."""

import hashlib
import inspect
import os
from collections.abc import Callable
from dataclasses import fields
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from tomlens.cli.options import Encoding, option
from tomlens.cli.stimuli import FileOptions
from tomlens.engine.text.prompt_format import Format

# A flag for each field of `Format`.
_FORMAT_FLAGS = {
    "chat": Annotated[bool, option("Use the model's chat template.", "--chat")],
    "system": Annotated[str | None, option("With --chat: the system message.")],
    "reply_start": Annotated[str, option("With --chat: how the assistant's turn begins.")],
    "prefill": Annotated[
        bool, option("With --chat: begin the assistant's turn with an unfinished last sentence.")
    ],
    "thinking": Annotated[bool | None, option("With --chat: the template's enable_thinking.")],
    "date": Annotated[str, option("With --chat: the day that a template prints as today.")],
    "bos": Annotated[bool | None, option("Put BOS first. Default: as the model expects.")],
}
# And for each field of `FileOptions`.
_FILE_FLAGS = {
    "column": Annotated[
        list[str] | None,
        option("FIELD=NAME: your file's column for a field, or FIELD= for none; repeat it."),
    ],
    "conditions": Annotated[
        str | None, option("CLEAN,CORRUPT: two conditions of your file to pair up.")
    ],
    "sheet": Annotated[str | None, option("The sheet of your workbook.")],
    "encoding": Encoding,
    "key": Annotated[
        str | None, option("How your file names a right option: text, letter, from_0 or from_1.")
    ],
    "exact": Annotated[
        bool, option("Take your file's prompts as they stand, with spaces and blanks.", "--exact")
    ],
}
# Each of these arguments stands for the flags of its class's fields.
_BUNDLES: dict[str, tuple[Any, dict[str, Any]]] = {
    "file": (FileOptions, _FILE_FLAGS),
    "format": (Format, _FORMAT_FLAGS),
}
_OUT = Annotated[Path, option("The folder for the results and index.html.")]
_OVERWRITE = Annotated[
    bool, option("Replace files in --out that this command did not write.", "--overwrite")
]
# These say where and how a run is carried out, so a run that changes them is still the same one.
_NOT_PART_OF_A_RUN = ("out", "overwrite", "checkpoint", "device", "steps")


def with_shared_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Turn a command's `file`, `format` and `output` arguments into flags, for Typer.

    `output` is an `Output` for the folder `--out`. A command that declares `out` itself may give
    it a default.
    """
    own = dict(inspect.signature(command).parameters)
    flags = [parameter for name, parameter in own.items() if name not in (*_BUNDLES, "output")]
    bundles = {name: bundle for name, bundle in _BUNDLES.items() if name in own}

    def add(name: str, annotation: Any, default: Any = inspect.Parameter.empty) -> None:
        kind = inspect.Parameter.KEYWORD_ONLY
        flags.append(inspect.Parameter(name, kind, default=default, annotation=annotation))

    if "out" not in own:
        add("out", _OUT)
    add("overwrite", _OVERWRITE, False)
    for kind, annotations in bundles.values():
        for field in fields(kind):
            add(field.name, annotations[field.name], field.default)

    @wraps(command)
    def run(**given: Any) -> None:
        from tomlens.cli.output import Output, name_run

        out = Path(given["out"] or "").expanduser()
        described = {n: _in_full(v, out) for n, v in given.items() if n not in _NOT_PART_OF_A_RUN}
        if given.get("stories") and (file := Path(given["stories"]).expanduser()).is_file():
            with file.open("rb") as content:
                described["stories"] = hashlib.file_digest(content, "sha256").hexdigest()
        given["output"] = Output(out, name_run(command.__name__, described), given["overwrite"])
        for argument, (kind, names) in bundles.items():
            given[argument] = kind(**{name: given[name] for name in names})
        command(**{name: given[name] for name in own})

    run.__signature__ = inspect.Signature(flags)  # type: ignore[attr-defined]
    run.__annotations__ = {flag.name: flag.annotation for flag in flags}
    return run


def _in_full(value: Any, out: Path) -> Any:
    """A path from the root, since "model" in two working folders is two models."""
    if isinstance(value, list):
        return [_in_full(one, out) for one in value]
    if not (isinstance(value, str | Path) and os.path.exists(os.path.expanduser(value))):
        return value
    # As in `--model planted --out planted`, whose first run makes that folder.
    return value if (path := Path(value).expanduser().resolve()) == out.resolve() else path
