"""Several threads on one model: their passes take turns, and none sees another's hooks."""

from collections.abc import Callable
from contextvars import ContextVar
from functools import wraps
from threading import RLock, get_ident
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

T = TypeVar("T")
_LOCKS: WeakKeyDictionary[Any, RLock] = WeakKeyDictionary()
# Whether the pass that is running in this thread is one of tomlens's own.
IS_MEASURING = ContextVar("is_measuring", default=False)


def turn(model: Any) -> RLock:
    """The lock to hold while a model has hooks attached, or is changed in any other way."""
    return _LOCKS.setdefault(model, RLock())


def apart_from_other_calls(hook: Callable[..., T]) -> Callable[..., T | None]:
    """A hook for the user to attach in any thread, which leaves other threads' methods alone."""
    owner = get_ident()

    @wraps(hook)
    def guarded(*given: Any, **named: Any) -> T | None:
        return None if IS_MEASURING.get() and get_ident() != owner else hook(*given, **named)

    return guarded


def in_this_thread(hook: Callable[..., T]) -> Callable[..., T | None]:
    """A hook that leaves other threads' passes alone. A user's own calls take no lock."""
    owner = get_ident()

    @wraps(hook)
    def guarded(*given: Any, **named: Any) -> T | None:
        return hook(*given, **named) if get_ident() == owner else None

    return guarded
