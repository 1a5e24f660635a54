"""Several threads on one model: their passes take turns, and none sees another's hooks."""

from collections.abc import Callable
from functools import wraps
from threading import RLock, get_ident
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

T = TypeVar("T")
_LOCKS: WeakKeyDictionary[Any, RLock] = WeakKeyDictionary()


def turn(model: Any) -> RLock:
    """The lock to hold while a model has hooks attached, or is changed in any other way."""
    return _LOCKS.setdefault(model, RLock())


def in_this_thread(hook: Callable[..., T]) -> Callable[..., T | None]:
    """A hook that leaves other threads' passes alone. A user's own calls take no lock."""
    owner = get_ident()

    @wraps(hook)
    def guarded(*given: Any, **named: Any) -> T | None:
        return hook(*given, **named) if get_ident() == owner else None

    return guarded
