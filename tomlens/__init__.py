"""Find where a language model represents beliefs."""

from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING, Any

from tomlens import stories
from tomlens.errors import TomlensError, TomlensWarning
from tomlens.stories.pair import Pair
from tomlens.stories.splitting import split

if TYPE_CHECKING:
    from tomlens.engine.loading import load_model
    from tomlens.engine.prompt_format import Format
    from tomlens.evaluation.accuracy import evaluate
    from tomlens.patching.inspection import activations, show_alignment
    from tomlens.patching.sweeps import patch
    from tomlens.patching.validation import validate
    from tomlens.results.grid import plot_sweeps
    from tomlens.results.kinds import load_result
    from tomlens.results.sweep import Sweep

# Imported on first use: torch and TransformerLens take seconds to load.
_LAZY = {
    "Format": "engine.prompt_format",
    "Sweep": "results.sweep",
    "activations": "patching.inspection",
    "evaluate": "evaluation.accuracy",
    "load_model": "engine.loading",
    "load_result": "results.kinds",
    "patch": "patching.sweeps",
    "plot_sweeps": "results.grid",
    "show_alignment": "patching.inspection",
    "validate": "patching.validation",
}
__version__ = version("tomlens")
__all__ = [
    "Format",
    "Pair",
    "Sweep",
    "TomlensError",
    "TomlensWarning",
    "activations",
    "evaluate",
    "load_model",
    "load_result",
    "patch",
    "plot_sweeps",
    "show_alignment",
    "split",
    "stories",
    "validate",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'tomlens' has no attribute {name!r}")
    return getattr(import_module(f"tomlens.{_LAZY[name]}"), name)


def __dir__() -> list[str]:
    return __all__
