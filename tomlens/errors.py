"""What tomlens raises and warns with."""

import inspect
import math
import warnings
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Integral, Real
from typing import Any


class TomlensError(ValueError):
    """Input that tomlens cannot use. The message names the item and the remedy."""


class TomlensWarning(UserWarning):
    """A result that is easy to misread, or a slower way of getting it."""


class UnknownOptionError(TomlensError, TypeError):
    """A keyword argument that a function does not take. Python itself raises a TypeError."""


_IS_QUIET = ContextVar("is_quiet", default=False)


def warn(message: str, *, always: bool = False) -> None:
    """Warn at the user's own line, however deep in tomlens the cause lies.

    Args:
        always: Warn inside `quietly` too. This is for news of how a run goes, such as a slower
            engine, which no result repeats in its notes.
    """
    if _IS_QUIET.get() and not always:
        return
    between = ("tomlens.", "functools", "contextlib", "torch.", "transformer_lens.")
    frame, level = inspect.currentframe(), 1
    while frame and frame.f_globals.get("__name__", "").startswith(between):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, TomlensWarning, stacklevel=level)


@contextmanager
def quietly() -> Iterator[None]:
    """Give no warnings in this block, for a caller that shows its results' notes itself."""
    before = _IS_QUIET.set(True)
    try:
        yield
    finally:
        _IS_QUIET.reset(before)


@contextmanager
def naming(place: str) -> Iterator[None]:
    """Errors in the block say first where they arose."""
    try:
        yield
    except TomlensError as error:
        raise TomlensError(f"{place}: {error}") from None


def as_list(given: Any) -> list[Any]:
    """One value or many. A text is one."""
    return [given] if isinstance(given, str) or not isinstance(given, Iterable) else list(given)


def check_options(owner: str, given: Iterable[str], known: Collection[str]) -> None:
    if unknown := [name for name in given if name not in known]:
        listed = ", ".join(known) or "none"
        raise UnknownOptionError(
            f"{owner} has no option {unknown[0]!r}. Its options are: {listed}."
        )


def check_choice(name: str, value: Any, choices: Collection[Any]) -> None:
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        listed = ", ".join(repr(choice) for choice in choices if choice is not None)
        raise TomlensError(f"Unknown {name} {value!r}. Choose one of: {listed}.")


def counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'' if count == 1 else 's'}"


def is_whole_number(value: Any) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool)


def check_count(name: str, value: Any, least: int = 1) -> None:
    if not is_whole_number(value) or value < least:
        raise TomlensError(f"{name} must be a whole number of at least {least}, not {value!r}.")


def check_number(name: str, value: Any) -> None:
    if not isinstance(value, Real) or isinstance(value, bool) or not math.isfinite(value):
        raise TomlensError(f"{name} must be a finite number, not {value!r}.")
