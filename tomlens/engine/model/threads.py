"""Lets several threads share one model: their passes take turns, and none sees another's hooks.

A PyTorch hook belongs to the model, so it would fire in every thread's forward pass. tomlens's own
passes therefore hold a lock for each model, and its hooks are wrapped to check which thread is
running. A *method* here is one of tomlens's analyses, such as `patch`.
"""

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


def model_lock(model: Any) -> RLock:
    """Return the lock to hold while a model has hooks attached, or is changed in any other way."""
    return _LOCKS.setdefault(model, RLock())


def outside_other_threads_methods(hook: Callable[..., T]) -> Callable[..., T | None]:
    """Wrap a hook that the user attaches, so that it skips tomlens's methods in other threads.

    It still acts on the user's own calls of the model in any thread.
    """
    return _guarded(hook, lambda: not IS_MEASURING.get())


def in_this_thread(hook: Callable[..., T]) -> Callable[..., T | None]:
    """Wrap a hook so that it acts only in this thread.

    The model's lock is not enough for that, since a user's own calls of the model do not take it.
    """
    return _guarded(hook, lambda: False)


def _guarded(hook: Callable[..., T], acts_elsewhere: Callable[[], bool]) -> Callable[..., T | None]:
    """Wrap a hook so that it acts in this thread, and in another only if `acts_elsewhere()`."""
    owner = get_ident()

    @wraps(hook)
    def guarded(*given: Any, **named: Any) -> T | None:
        return hook(*given, **named) if get_ident() == owner or acts_elsewhere() else None

    return guarded
