"""`tomlens.explore` and its notebook widget, for inspecting a patching sweep and editing heads.

The widget shares its state with the front end, explorer.js, as *traits*: attributes that Jupyter
keeps in sync. When the front end sets one, tasks are queued on the background thread (`worker.py`).
Each task is one *stage* of the screen, such as the heatmap or the generated reply. It computes
through the `Session` (`session.py`), and sets the trait that the front end draws.

"Cell" has two senses here. `_cell` is the clicked square of the heatmap, while `after_cell` and
`_mark_stale` concern the cells of the notebook.
"""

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
from tomlens.explorer import panels
from tomlens.explorer.choice import Choice
from tomlens.explorer.session import Session
from tomlens.explorer.worker import BackgroundTask, shared_worker
from tomlens.methods.patching.result import Sweep
from tomlens.methods.probes.result import Probes
from tomlens.plots.theme import COLOURS
from tomlens.results.cells import label
from tomlens.results.sides import side_names
from tomlens.stories.pair import Pair

_ASSETS = files(__package__)
# The seconds between two updates of the progress bar.
_PROGRESS_INTERVAL = 0.15
_OUTPUTS = "_grid", "_detail", "_probe", "_scores", "_replies", "_status", "_error", "code"


class Explorer(AnyWidget):
    """The notebook widget that `tomlens.explore` returns.

    Attributes:
        sweep: The sweep on the screen, or None until it is done.
        code: A program that repeats what is on the screen.
    """

    # One module, as a front end cannot import a second file from the kernel.
    _esm = "\n".join((_ASSETS / n).read_text("utf-8") for n in ("drawing.js", "explorer.js"))
    _css = (_ASSETS / "explorer.css").read_text("utf-8")

    # What the user chooses, as `Choice` describes it. The front end sets these.
    _site = Unicode("head").tag(sync=True)
    _at = Unicode("last").tag(sync=True)
    _cell: Any = List(Int()).tag(sync=True)
    _pair = Int(0).tag(sync=True)
    _heads: Any = List().tag(sync=True)
    _action = Enum(["ablate", "steer"], "ablate").tag(sync=True)
    _strength = Float(1.0).tag(sync=True)

    # What is shown. The kernel sets these.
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
        for_heads = ["last", "all", *spans]
        for_others = ["spans", "each", *for_heads]
        menu = {
            "places": {site: for_heads if site in PER_HEAD else for_others for site in HOOKS},
            "pairs": len(session.pairs),
            "names": side_names(session.pairs),
            "colours": COLOURS[:-1],
            # Colab drops what a thread sends, so there the front end fetches it.
            "polls": "google.colab" in sys.modules,
        }
        super().__init__(_menu=menu)
        self.sweep: Sweep | None = None
        self._session, self._worker = session, shared_worker()
        self._reported, self._has_probe = 0.0, False
        session.report_progress_to(self._on_progress)
        self._fetched: dict[str, Any] = {}
        self._worker.after_cell.add(self._mark_stale)
        stages = {"sweep": self._show_sweep, "cell": self._show_cell, "scores": self._score}
        stages |= {"reply": self._reply, "probe": self._show_probe}
        # Scores finish even if the slider has moved on, or a drag would show none.
        self._tasks = {
            name: BackgroundTask(partial(self._run, stage), priority, restarts=name != "scores")
            for priority, (name, stage) in enumerate(stages.items())
        }
        self.on_msg(self._on_message)
        self._write_code()

    def __repr__(self) -> str:
        return "<tomlens explorer: run this cell in Jupyter, VS Code or Colab to use it>"

    def close(self) -> None:
        """Stop its work and close it. Until then, Jupyter keeps it and its model in memory."""
        if tasks := getattr(self, "_tasks", None):
            self._worker.cancel(*tasks.values())
            self._worker.after_cell.discard(self._mark_stale)
        super().close()

    def _on_message(self, _: Any, message: dict[str, str], __: Any) -> None:
        """Handle a request of the front end: to poll, to cancel, to run again, or to start."""
        if message["do"] == "poll":
            self._answer_poll()
        elif message["do"] == "cancel":
            self._worker.cancel(*self._tasks.values())
            self._error = "Cancelled."
        elif message["do"] == "run" or not (self._grid or self._status or self._error):
            # Work starts only when a front end asks, or a script would race the thread.
            self._request(*self._tasks)

    def _answer_poll(self) -> None:
        """Send a front end that polls what has changed, and whether more is to come."""
        is_busy = self._worker.is_busy_with(
            *self._tasks.values()
        )  # first, so that no last value is missed
        shown = {name: getattr(self, name) for name in _OUTPUTS}
        if new := [name for name in shown if self._fetched.get(name) is not shown[name]]:
            self.send_state(new)
        self._fetched = shown
        self.send({"busy": is_busy})

    def _mark_stale(self) -> None:
        """Drop cached results and flag the heatmap, as a notebook cell may change the model."""
        self._session.clear_caches()
        if self._grid:
            self._grid = self._grid | {"is_old": True}

    @observe("_site", "_at")
    def _on_place(self, _: Any) -> None:
        self._worker.cancel(*self._tasks.values())
        self._heads, self._cell, self._grid, self._detail, self.sweep = [], [], {}, {}, None
        self._request(*self._tasks)

    @observe("_cell")
    def _on_cell(self, _: Any) -> None:
        self._probe, self._has_probe = "", False
        self._request("cell", "probe")

    @observe("_pair")
    def _on_pair(self, _: Any) -> None:
        self._request("cell", "reply")

    @observe("_heads", "_action", "_strength")
    def _on_edit(self, _: Any) -> None:
        self._request("scores", "reply")

    def _request(self, *names: str) -> None:
        """Queue the tasks of these names."""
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
        self.code = self._session.python(self._choice(), self._has_probe)

    def _run(self, stage: Callable[[Choice], None]) -> None:
        """Run one stage for the current choice, and show any error in the widget."""
        try:
            with quietly():
                stage(self._choice())
        except Exception as error:
            # An error is not shown if the choice that caused it has already been replaced.
            self._worker.raise_if_stopped()
            kind = "" if isinstance(error, TomlensError) else f"{type(error).__name__}: "
            self._error = f"{kind}{error}"
        finally:
            self._status = {}

    def _on_progress(self, stage: str, share: float) -> None:
        self._worker.raise_if_stopped()
        if not self._status or monotonic() - self._reported > _PROGRESS_INTERVAL:
            self._status, self._reported = {"stage": stage, "share": share}, monotonic()

    def _publish(self, trait: str, value: Any) -> None:
        """Show a value, unless its task has been stopped for a newer choice."""
        self._worker.raise_if_stopped()
        setattr(self, trait, value)

    def _show_sweep(self, choice: Choice) -> None:
        sweep = self._session.sweep(choice)
        self._publish("_grid", panels.grid(sweep))
        self.sweep = sweep

    def _show_cell(self, choice: Choice) -> None:
        cell = panels.cell(self.sweep, choice) if self.sweep and choice.cell else {}
        self._publish("_detail", cell | panels.story(self._session, choice))

    def _show_probe(self, choice: Choice) -> None:
        if choice.head:
            try:
                text, has_probe = panels.probe(self._session.probes(choice.site), choice), True
            except TomlensError as error:
                text, has_probe = f"No probe: {error}", False
            self._publish("_probe", text)
            self._has_probe = has_probe
            self._write_code()

    def _score(self, choice: Choice) -> None:
        """Show the answers' probabilities with no edit, with the edit, and with random heads."""
        if not choice.heads:
            return self._publish("_scores", {})
        session, others = self._session, self._session.random_heads(choice)
        edited = {"edited": choice.heads, "random heads": others}
        runs = {name: session.edits(choice, heads) for name, heads in edited.items() if heads}
        control = ", ".join(label(*head, None) for head in others)
        rows = panels.probabilities(session, {"unedited": None, **runs})
        self._publish("_scores", _made_for(choice) | {"control": control, "rows": rows})

    def _reply(self, choice: Choice) -> None:
        """Show what the model generates for the chosen pair, with and without the edit."""
        if not choice.heads:
            return self._publish("_replies", {})
        session = self._session
        replies = {
            "unedited": session.replies(choice, None),
            "edited": session.replies(choice, session.edits(choice, choice.heads)),
        }
        self._publish("_replies", _made_for(choice) | replies | {"pair": choice.pair})


def _made_for(choice: Choice) -> dict[str, Any]:
    """The edit that a panel was computed for. The front end dims it once the edit changes."""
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
    """Open a widget to sweep, click cells, and ablate or steer heads.

    It works in Jupyter, VS Code and Colab, and computes in the background between cells.

    Args:
        model: The model to explore.
        pairs: The stories. Few pairs keep the slider quick.
        probes: For a head's probe accuracy. By default they are fitted on the pairs' statements.
        format: As in `tomlens.RunOptions`.
        engine: As in `tomlens.RunOptions`.
        seed: The seed of the intervals, the probes' splits and the random heads.

    Returns:
        The widget, which shows itself as the last value of a cell.

    Examples:
        >>> explorer = tomlens.explore(model, pairs)
        >>> print(explorer.code.splitlines()[1])
        sweep = tomlens.patch(model, pairs, site='head', at='last', seed=0)
        >>> explorer.close()
    """
    return Explorer(Session(model, pairs, probes, format, engine, seed))
