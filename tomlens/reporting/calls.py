"""Calls that are both made and shown as Python, so that the two cannot differ."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from tomlens.engine.text.prompt_format import Format
from tomlens.stories.pair import Pair
from tomlens.stories.views import is_built_in


def keywords(**options: Any) -> str:
    """To follow other arguments. What is None is left to its default."""
    written = {
        name: f"{'tomlens.' * isinstance(value, Format)}{value!r}"
        for name, value in options.items()
        if value is not None
    }
    return "".join(f", {name}={value}" for name, value in written.items())


class Call(NamedTuple):
    function: Callable[..., Any]
    options: dict[str, Any]

    def __call__(self, *first: Any, **more: Any) -> Any:
        return self.function(*first, **self.options | more)

    def python(self, *first: str, **more: Any) -> str:
        rest = keywords(**self.options, **more)
        return f"tomlens.{self.function.__name__}({', '.join(first)}{rest})"


def belief_label(pairs: Sequence[Pair]) -> str:
    """The label that `stories.statements` gives to what is believed."""
    return "protagonist" if all(map(is_built_in, pairs)) else "correct"
