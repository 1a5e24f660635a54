"""`load_result`, which opens a saved result of any class.

A file names its class by a short string, its *kind*, and not by a module. So the modules that
define such classes are all imported first, and the kind is then looked up in `storage.KINDS`.
"""

from functools import cache
from importlib import import_module
from pathlib import Path
from typing import Any

from tomlens.errors import TomlensError
from tomlens.results import storage

# Where the classes that can be saved are defined. None of these modules imports torch.
_RESULT_MODULES = ("edits/*.py", "*/*/result.py", "*/*/results/*.py")


def load_result(path: storage.FilePath) -> Any:
    """Open a file that was written by `.save(path)`. It needs no model, and runs no stored code.

    Args:
        path: The file of a result, a steering, a mask or an adapter.

    Returns:
        An object of the class that was saved.

    Examples:
        >>> _ = tomlens.patch(model, pairs, "head").save("heads.tomlens")
        >>> type(tomlens.load_result("heads.tomlens")).__name__
        'Sweep'
    """
    description, arrays = storage.read(path)
    kind = description["kind"]
    if kind == "checkpoint":
        raise TomlensError(f"{str(path)!r} is part of a checkpoint. Repeat its run to resume it.")
    _import_result_classes()
    if kind not in storage.KINDS:
        raise TomlensError(
            f"{str(path)!r} holds a {kind!r} result, which this tomlens does not know. Upgrade "
            "tomlens."
        )
    return storage.restore(description, arrays)


@cache
def _import_result_classes() -> None:
    """Import every module of `_RESULT_MODULES`, so that its classes enter `storage.KINDS`.

    A class enters when it is defined, so no list of classes has to be kept.
    """
    package = Path(__file__).parents[1]
    for path in (path for pattern in _RESULT_MODULES for path in package.glob(pattern)):
        if path.stem != "__init__":
            import_module(".".join(path.relative_to(package.parent).with_suffix("").parts))
