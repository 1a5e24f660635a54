"""`report`: the core methods on one model and one set of stories, as one page."""

import html
import json
import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tomlens import disk
from tomlens.cli.lookup import is_first_process
from tomlens.cli.output import PAGE, Output, name_run
from tomlens.disk import FilePath
from tomlens.engine.model.identity import identify
from tomlens.engine.model.view import Model
from tomlens.engine.run.experiment import Experiment
from tomlens.engine.text.prompt_format import Format
from tomlens.errors import TomlensError, quietly
from tomlens.methods.evaluation.evaluate import evaluate
from tomlens.methods.patching.command import columns, first_pair, mindless_control
from tomlens.methods.patching.heads import check_k
from tomlens.methods.patching.patch import patch
from tomlens.methods.probes.probe import probe
from tomlens.methods.probes.splits import read_labels
from tomlens.methods.steering.contrast import contrast_steering
from tomlens.methods.validation.result import Validation
from tomlens.methods.validation.validate import validate
from tomlens.reporting import findings
from tomlens.reporting.calls import Call, belief_label
from tomlens.reporting.page import Section, render_page
from tomlens.results.display import as_text
from tomlens.stories import views
from tomlens.stories.generate.generators import MINDLESS, control
from tomlens.stories.items import to_json
from tomlens.stories.pair import Pair, check_pairs
from tomlens.stories.splitting import split
from tomlens.stories.statement import Statement, check_statements

# The residual stream changes slowly with depth, and is the dearest sweep.
_MOST_LAYERS = 12
_HALVES = ("first", "second")
_RESULTS = (
    *("evaluation", "resid", "heads", *MINDLESS, *(f"heads_minus_{name}" for name in MINDLESS)),
    *("probes", "steering", "steered", "ablated"),
)


@dataclass(repr=False)
class Report:
    """`findings` has the answer to each question, and `results` the results behind them.

    `page` is the path of the page that `out=` wrote.
    """

    results: dict[str, Any]
    _title: str
    _sections: list[Section]
    page: Path | None = None

    @property
    def findings(self) -> dict[str, str]:
        return {s.heading: s.text for s in self._sections if s.heading.endswith("?")}

    def write_html(self, path: FilePath, *, overwrite: bool = False) -> Path:
        """Write one file with all figures, which opens offline.

        It replaces an unchanged page of tomlens. Any other file needs `overwrite=True`.
        """
        return disk.write(path, self._html(), "page", overwrite=overwrite)

    def _html(self) -> bytes:
        sections = [Section("In short", "", [], self), *self._sections]
        return render_page(self._title, first_pair(self._pairs), sections).encode()

    @property
    def _pairs(self) -> list[Pair]:
        return self.results["evaluation"].pairs

    def __repr__(self) -> str:
        return "\n\n".join([self._title, *(f"{q}\n{a}" for q, a in self.findings.items())])

    def _repr_html_(self) -> str:
        answers = (map(html.escape, both) for both in self.findings.items())
        return as_text("".join(f"<p><b>{q}</b><br>{a}</p>" for q, a in answers))


def report(
    model: Model,
    pairs: Iterable[Pair],
    *,
    statements: Iterable[Statement] | None = None,
    k: int = 5,
    out: FilePath | None = None,
    overwrite: bool = False,
    format: Format | None = None,
    engine: str = "auto",
    seed: int = 0,
    progress: bool = True,
) -> Report:
    """Evaluate, patch, probe, ablate and steer.

    Heads are chosen on each half of the scenarios, and are ablated and steered on the other.

    Args:
        statements: What to probe, for "protagonist" or their first label. By default the pairs'.
        k: The most heads to ablate and steer: the strongest, of those with over 1% of the gap.
        out: A folder for index.html and each result, or the name of an .html file. If the
            folder holds another run, this one goes into a subfolder.
        overwrite: Write into `out` itself, and replace files that this call did not write.
    """
    options = {"format": format, "engine": engine, "progress": progress}
    study = Study(model, pairs, statements, k, seed, options)
    return study.run(None if out is None else Destination(out, study.name, overwrite))


class Destination:
    """Where a report goes: a folder, or one .html file. Making one checks that it may."""

    def __init__(self, out: FilePath, run: str, overwrite: bool) -> None:
        self._path, self._overwrite = Path(out).expanduser(), overwrite
        self.output: Output | None = None
        if self._path.suffix.lower() in (".html", ".htm"):
            disk.check_writable(self._path, "page", overwrite=overwrite)
        else:
            self.output = Output(self._path, run, overwrite).reserve(*_RESULTS)

    def write(self, made: Report) -> Path:
        if self.output:
            return self.output.write(PAGE, made._html())
        if is_first_process():
            made.write_html(self._path, overwrite=self._overwrite)
        return self._path


class Study:
    """Each step runs as the line of Python that the page shows."""

    def __init__(
        self,
        model: Model,
        pairs: Iterable[Pair],
        statements: Iterable[Statement] | None,
        k: int,
        seed: int,
        options: dict[str, Any],
    ) -> None:
        pairs = check_pairs(pairs)
        first, second = split(pairs, seed=seed)
        experiment = Experiment(model, seed=seed, **options)
        experiment.encode(pairs)
        check_k(k, experiment.view)
        self._names: dict[str, Any] = {
            "model": model,
            "pairs": pairs,
            "first": first,
            "second": second,
        }
        self._lines = [f"first, second = tomlens.split(pairs, seed={seed})"]
        depth, self._target = experiment.view.n_layers, belief_label(pairs)
        self._layers = range(0, depth, math.ceil(depth / _MOST_LAYERS))
        if statements is not None:
            self._names["statements"] = listed = check_statements(statements)
            labels = list(listed[0].labels)
            self._target = "protagonist" if "protagonist" in labels else labels[0]
            read_labels(listed, self._target)
            experiment.encode(listed)
        self._k, self._seed, self._options = int(k), int(seed), options
        self._experiment = experiment
        self._results: dict[str, Any] = {}

    @property
    def name(self) -> str:
        """The same for the same model, stories and arguments."""
        experiment = self._experiment
        given = [*self._names["pairs"], *self._names.get("statements", ())]
        same = [identify(experiment.view), experiment.edits.descriptions, self._k, self._seed]
        return name_run("report", [*same, experiment.encoder.format, list(map(to_json, given))])

    def run(self, destination: Destination | None, command: str = "") -> Report:
        self._output = destination.output if destination else None
        given = "model, pairs and statements" if "statements" in self._names else "model and pairs"
        with quietly():
            sections = [self._behaviour(), *self._patching(), *self._probing(), *self._editing()]
        record = self._results["evaluation"].record
        about = {key: record[key] for key in record.keys() - {"arguments", "edits", "metric"}}
        sections += [Section("To repeat this", "", [], code=command)] * bool(command)
        sections += [
            Section("The same in Python", f"With {given}:", [], code="\n".join(self._lines)),
            Section("What it ran on", "", [], code=json.dumps(about, indent=1, sort_keys=True)),
        ]
        made = Report(self._results, f"Beliefs in {record['model']}", sections)
        made.page = destination.write(made) if destination else None
        return made

    def _behaviour(self) -> Section:
        found = self._step("evaluation", evaluate, "pairs", seed=self._seed)
        question = "Can the model do the task, and for the right reason?"
        return Section(question, found.verdict, [found.plot()], found)

    def _patching(self) -> list[Section]:
        pairs, at_last = self._names["pairs"], {"site": "head", "at": "last", "seed": self._seed}
        where = {"at": columns(pairs), "layers": self._layers}
        resid = self._step("resid", patch, "pairs", site="resid", **where, seed=self._seed)
        halves = [self._step(f"heads_of_{half}", patch, half, **at_last) for half in _HALVES]
        for half, sweep in zip(_HALVES, halves, strict=True):
            k = max(1, min(self._k, len(findings.sizeable(sweep))))
            self._define(f"chosen_on_{half}", sweep.top(k), f"heads_of_{half}.top({k})")
        heads = self._define("heads", halves[0] + halves[1], "heads_of_first + heads_of_second")
        k = max(1, min(self._k, len(findings.found(heads) or findings.sizeable(heads))))
        self._define("chosen", heads.top(k), f"heads.top({k})")
        mindless = specific = None
        if name := mindless_control(pairs):
            # In the order of `heads`, since pairs with no group are matched by their places.
            made = f"tomlens.stories.control(heads.pairs, {name!r})"
            self._define("controls", control(heads.pairs, name), made)
            mindless = self._step(name, patch, "controls", **at_last)
            specific = self._define(f"heads_minus_{name}", heads - mindless, f"heads - {name}")
        figures = [heads.plot(), heads.plot("top", control=mindless)]
        figures += [] if specific is None else [specific.plot()]
        said = findings.in_the_heads(heads, specific, self._k)
        return [
            Section("Where is the effect?", findings.in_the_stream(resid), [resid.plot()], resid),
            Section("Which heads carry it?", said, figures, heads),
        ]

    def _probing(self) -> list[Section]:
        questions = "What do probes decode?", "Are the heads of patching those of probes?"
        try:
            if "statements" not in self._names:
                made = views.statements(self._names["pairs"])
                self._define("statements", made, "tomlens.stories.statements(pairs)")
            probes = self._step("probes", probe, "statements", target=self._target, seed=self._seed)
        except TomlensError as error:
            return [Section(question, f"Not tested. {error}", []) for question in questions]
        targets = [name for name in probes.record["classes"] if name != "joint"]
        said = " ".join(f"“{name}”. {probes.view(name).verdict}" for name in targets)
        return [
            Section(questions[0], said, [probes.plot(), probes.plot("controls")], probes),
            Section(questions[1], findings.same_heads(self._results["heads"], self._k, probes), []),
        ]

    def _editing(self) -> list[Section]:
        sections = []
        for action, run in {"ablating": self._ablating, "steering": self._steering}.items():
            question = f"Does {action} them beat random ones, on new stories?"
            try:
                found = run()
                sections.append(Section(question, found.verdict, [found.plot()], found))
            except TomlensError as error:
                sections.append(Section(question, f"Not tested. {error}", []))
        return sections

    def _ablating(self) -> Validation:
        return self._crossed("ablated", "chosen_on", ablation="mean")

    def _steering(self) -> Validation:
        self._step("steering", contrast_steering, "pairs", "chosen")
        for half in _HALVES:
            self._step(f"steering_of_{half}", contrast_steering, half, f"chosen_on_{half}")
        return self._crossed("steered", "steering_of")

    def _crossed(self, name: str, source: str, **options: Any) -> Validation:
        """Validate on each half what the other half gave, and pool the two."""
        first, second = (
            self._step(
                f"{name}_on_{half}",
                validate,
                f"{source}_{other}",
                half,
                **options,
                seed=self._seed + n,
            )
            for n, (half, other) in enumerate([_HALVES, _HALVES[::-1]])
        )
        return self._define(name, first + second, f"{name}_on_first + {name}_on_second")

    def _step(self, name: str, function: Any, *inputs: str, **options: Any) -> Any:
        call, shared = Call(function, options), self._options
        value = call(self._names["model"], *(self._names[one] for one in inputs), **shared)
        shown = {
            "format": None if shared["format"] == Format() else shared["format"],
            "engine": None if shared["engine"] == "auto" else shared["engine"],
        }
        return self._define(name, value, call.python("model", *inputs, **shown))

    def _define(self, name: str, value: Any, python: str) -> Any:
        """Give a value its name and its line of Python. One of the report's results is saved."""
        self._names[name] = value
        self._lines.append(f"{name} = {python}")
        if name in _RESULTS:
            self._results[name] = value
            if self._output:
                self._output.keep(name, value, show=False)
        return value
