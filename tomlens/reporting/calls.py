"""`Call`: a function call that can be both made and written as a line of Python.

The report and the explorer widget show users the code that repeats their results. They run their
steps through `Call`s, so that the code shown is the code that ran.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from tomlens.engine.text.prompt_format import Format


def write_keywords(**options: Any) -> str:
    """Keyword arguments as Python, each after a comma. Those that are None are left out."""
    return "".join(
        f", {name}={'tomlens.' if isinstance(value, Format) else ''}{value!r}"
        for name, value in options.items()
        if value is not None
    )


class Call(NamedTuple):
    """A public function of tomlens with its keyword arguments.

    The positional arguments are given later: as values to make the call, or as code to `python`.
    """

    function: Callable[..., Any]
    options: dict[str, Any]

    def __call__(self, *first: Any, **more: Any) -> Any:
        return self.function(*first, **self.options | more)

    def python(self, *first: str, **more: Any) -> str:
        """The call as a line of Python. `first` holds the code of its positional arguments."""
        rest = write_keywords(**self.options, **more)
        return f"tomlens.{self.function.__name__}({', '.join(first)}{rest})"
