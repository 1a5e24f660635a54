"""The widget: the state that both ends share, and which work each change of it asks for."""

import sys
from collections.abc import Callable, Iterable
from functools import partial
from importlib.resources import files
from time import monotonic
from typing import Any

from anywidget import AnyWidget
from traitlets import Dict, Enum, Float, Int, List, Unicode, observe

from tomlens.edits.sites import HOOKS, PER_HEAD
from tomlens.engine.model.view import Model
from tomlens.engine.text.prompt_format import Format
from tomlens.errors import TomlensError, quietly
from tomlens.explorer import views
from tomlens.explorer.choice import Choice
from tomlens.explorer.session import Session
from tomlens.explorer.worker import Task, the_worker
from tomlens.methods.patching.result import Sweep
from tomlens.methods.probes.result import Probes
from tomlens.plots.theme import COLOURS
from tomlens.results.cells import label
from tomlens.stories.pair import Pair

_ASSETS = files(__package__)
# Seconds between two reports of progress.
_EVERY = 0.15
_OUTPUTS = "_grid", "_detail", "_probe", "_scores", "_replies", "_status", "_error", "code"


class Explorer(AnyWidget):
    """Made by `tomlens.explore`. `.sweep` is the sweep on screen, and `.code` repeats it all."""

    # One module, as a front end cannot import a second file from the kernel.
    _esm = "\n".join((_ASSETS / n).read_text("utf-8") for n in ("drawing.js", "explorer.js"))
    _css = (_ASSETS / "explorer.css").read_text("utf-8")

    _site = Unicode("head").tag(sync=True)
    _at = Unicode("last").tag(sync=True)
    _cell: Any = List(Int()).tag(sync=True)
    _pair = Int(0).tag(sync=True)
    _heads: Any = List().tag(sync=True)
    _action = Enum(["ablate", "steer"], "ablate").tag(sync=True)
    _strength = Float(1.0).tag(sync=True)

    _menu: Any = Dict().tag(sync=True)
    _grid: Any = Dict().tag(sync=True)
    _detail: Any = Dict().tag(sync=True)
    _probe = Unicode().tag(sync=True)
    _scores: Any = Dict().tag(sync=True)
    _replies: Any = Dict().tag(sync=True)
    _status: Any = Dict().tag(sync=True)
    _error = Unicode().tag(sync=True)
    code = Unicode().tag(sync=True)

    def __init__(self, session: Session) -> None:
        spans = session.spans
        places = {True: ["last", "all", *spans], False: ["spans", "each", "last", "all", *spans]}
        menu = {
            "places": {site: places[site in PER_HEAD] for site in HOOKS},
            "pairs": len(session.pairs),
            "colours": COLOURS[:-1],
            # Colab drops what a thread sends, so there the front end fetches it.
            "polls": "google.colab" in sys.modules,
        }
        super().__init__(_menu=menu)
        self.sweep: Sweep | None = None
        self._session, self._worker = session, the_worker()
        self._reported = 0.0
        session.report_progress_to(self._watch)
        self._fetched: dict[str, Any] = {}
        self._worker.after_cell.add(self._expire)
        stages = self._show_sweep, self._show_cell, self._score, self._reply, self._show_probe
        # Scores finish even if the slider has moved on, or a drag would show none.
        self._tasks = {
            name: Task(partial(self._run, stage), priority, restarts=name != "scores")
            for priority, (name, stage) in enumerate(
                zip(("sweep", "cell", "scores", "reply", "probe"), stages, strict=True)
            )
        }
        self.on_msg(self._on_message)
        self._write_code()

    def __repr__(self) -> str:
        return "<tomlens explorer: run this cell in Jupyter, VS Code or Colab to use it>"

    def close(self) -> None:
        """Stop its work. Until it is closed, Jupyter keeps it and its model in memory."""
        if tasks := getattr(self, "_tasks", None):
            self._worker.cancel(*tasks.values())
            self._worker.after_cell.discard(self._expire)
        super().close()

    def _on_message(self, _: Any, message: dict[str, str], __: Any) -> None:
        if message["do"] == "poll":
            self._answer_poll()
        elif message["do"] == "cancel":
            self._worker.cancel(*self._tasks.values())
            self._error = "Cancelled."
        elif message["do"] == "run" or not (self._grid or self._status or self._error):
            # Not before a front end asks: a script would share its model with the thread.
            self._ask(*self._tasks)

    def _answer_poll(self) -> None:
        is_busy = self._worker.has(*self._tasks.values())  # first, so that no last value is missed
        shown = {name: getattr(self, name) for name in _OUTPUTS}
        if new := [name for name in shown if self._fetched.get(name) is not shown[name]]:
            self.send_state(new)
        self._fetched = shown
        self.send({"busy": is_busy})

    def _expire(self) -> None:
        self._session.forget()
        if self._grid:
            self._grid = self._grid | {"is_old": True}

    @observe("_site", "_at")
    def _on_place(self, _: Any) -> None:
        self._worker.cancel(*self._tasks.values())
        self._heads, self._cell, self._grid, self._detail, self.sweep = [], [], {}, {}, None
        self._ask(*self._tasks)

    @observe("_cell")
    def _on_cell(self, _: Any) -> None:
        self._probe = ""
        self._ask("cell", "probe")

    @observe("_pair")
    def _on_pair(self, _: Any) -> None:
        self._ask("cell", "reply")

    @observe("_heads", "_action", "_strength")
    def _on_edit(self, _: Any) -> None:
        self._ask("scores", "reply")

    def _ask(self, *names: str) -> None:
        if self._grid or "sweep" in names:
            self._error = ""
        self._write_code()
        for name in names:
            self._worker.submit(self._tasks[name])

    def _choice(self) -> Choice:
        heads = tuple((layer, head) for layer, head in self._heads)
        edit = heads, self._action, self._strength
        return Choice(self._site, self._at, tuple(self._cell), self._pair, *edit)

    def _write_code(self) -> None:
        self.code = self._session.python(self._choice(), self._probe.startswith("Probe"))

    def _run(self, stage: Callable[[Choice], None]) -> None:
        try:
            with quietly():
                stage(self._choice())
        except Exception as error:
            self._worker.check()  # what failed may have been a choice that is already replaced
            kind = "" if isinstance(error, TomlensError) else f"{type(error).__name__}: "
            self._error = f"{kind}{error}"
        finally:
            self._status = {}

    def _watch(self, stage: str, share: float) -> None:
        self._worker.check()
        if not self._status or monotonic() - self._reported > _EVERY:
            self._status, self._reported = {"stage": stage, "share": share}, monotonic()

    def _publish(self, trait: str, value: Any) -> None:
        self._worker.check()
        setattr(self, trait, value)

    def _show_sweep(self, choice: Choice) -> None:
        sweep = self._session.sweep(choice)
        self._publish("_grid", views.grid(sweep))
        self.sweep = sweep

    def _show_cell(self, choice: Choice) -> None:
        cell = views.cell(self.sweep, choice) if self.sweep and choice.cell else {}
        self._publish("_detail", cell | views.story(self._session, choice))

    def _show_probe(self, choice: Choice) -> None:
        if choice.head:
            try:
                text = views.probe(self._session.probes(choice.site), choice)
            except TomlensError as error:
                text = f"No probe: {error}"
            self._publish("_probe", text)
            self._write_code()

    def _score(self, choice: Choice) -> None:
        if not choice.heads:
            return self._publish("_scores", {})
        session, others = self._session, self._session.other_heads(choice)
        runs = {
            "unedited": session.probabilities(None),
            "edited": session.probabilities(session.edits(choice, choice.heads)),
        }
        if others:
            runs["random heads"] = session.probabilities(session.edits(choice, others))
        control = ", ".join(label(*head, None) for head in others)
        rows = views.probabilities(runs)
        self._publish("_scores", _made_for(choice) | {"control": control, "rows": rows})

    def _reply(self, choice: Choice) -> None:
        if not choice.heads:
            return self._publish("_replies", {})
        session = self._session
        replies = {
            "unedited": session.replies(choice, None),
            "edited": session.replies(choice, session.edits(choice, choice.heads)),
        }
        self._publish("_replies", _made_for(choice) | replies | {"pair": choice.pair})


def _made_for(choice: Choice) -> dict[str, Any]:
    """The front end dims what was computed for another choice."""
    return {"strength": choice.strength, "action": choice.action, "heads": choice.heads}


def explore(
    model: Model,
    pairs: Iterable[Pair],
    *,
    probes: Probes | None = None,
    format: Format | None = None,
    engine: str = "auto",
    seed: int = 0,
) -> Explorer:
    """A widget to sweep, click cells, and ablate or steer heads, in Jupyter, VS Code or Colab.

    Args:
        probes: For a head's probe accuracy. By default they are fitted on the pairs' statements.
    """
    return Explorer(Session(model, pairs, probes, format, engine, seed))
