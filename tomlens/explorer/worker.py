"""One background thread for all explorers, which gives way to the notebook's own cells."""

from collections.abc import Callable
from functools import cache
from threading import Condition, Thread
from typing import Any, NamedTuple

from IPython.core.getipython import get_ipython


class Stopped(BaseException):
    """Not an Exception, so that nothing between a progress report and the worker catches it."""


class Task(NamedTuple):
    """`run` reads its inputs when it starts, so a task that waits is never out of date."""

    run: Callable[[], None]
    # The lowest goes first.
    priority: int
    # Whether it starts again for a newer request, or finishes first.
    restarts: bool = True


class Worker:
    def __init__(self) -> None:
        self._changed = Condition()
        self._waiting: dict[Task, None] = {}
        self._running: Task | None = None
        self._must_stop = self._is_paused = False
        # Called after each of the notebook's cells, any of which may have changed a model.
        self.after_cell: set[Callable[[], None]] = set()
        Thread(target=self._serve, name="tomlens explorer", daemon=True).start()

    def submit(self, task: Task) -> None:
        with self._changed:
            self._waiting[task] = None
            running = self._running
            if (
                running
                and running.restarts
                and (running is task or running.priority > task.priority)
            ):
                self._postpone()
            self._changed.notify_all()

    def cancel(self, *tasks: Task) -> None:
        with self._changed:
            self._waiting = {task: None for task in self._waiting if task not in tasks}
            self._must_stop |= self._running in tasks
            self._changed.notify_all()

    def has(self, *tasks: Task) -> bool:
        with self._changed:
            return any(task is self._running or task in self._waiting for task in tasks)

    def check(self) -> None:
        """For a task to call as it goes."""
        if self._must_stop:
            raise Stopped

    def wait(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not (self._running or self._waiting))

    def pause(self, *_: Any) -> None:
        """A cell and a task must not run the model at once: each attaches hooks to it."""
        with self._changed:
            self._is_paused = True
            self._postpone()
            self._changed.wait_for(lambda: self._running is None)

    def resume(self, *_: Any) -> None:
        with self._changed:
            for call in list(self.after_cell):
                call()
            self._is_paused = False
            self._changed.notify_all()

    def _postpone(self) -> None:
        if self._running and not self._must_stop:
            self._waiting[self._running], self._must_stop = None, True

    def _serve(self) -> None:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: self._waiting and not self._is_paused)
                self._running = min(self._waiting, key=lambda task: task.priority)
                del self._waiting[self._running]
            try:
                self._running.run()
            except Stopped:
                pass
            finally:
                with self._changed:
                    self._running, self._must_stop = None, False
                    self._changed.notify_all()


@cache
def the_worker() -> Worker:
    worker = Worker()
    if shell := get_ipython():
        shell.events.register("pre_run_cell", worker.pause)
        shell.events.register("post_run_cell", worker.resume)
        if shell.displayhook.exec_result is not None:
            worker.pause()  # for the cell that is making the first explorer
    return worker
