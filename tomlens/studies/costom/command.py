"""What `tomlens trace` and `tomlens align` do once their arguments are read."""

from collections.abc import Sequence
from typing import Any

from tomlens import costom
from tomlens.cli.output import Output
from tomlens.engine.model.view import Model
from tomlens.errors import TomlensError, quietly
from tomlens.reporting.page import Section
from tomlens.results.result import compare
from tomlens.stories.dialogues.dialogue import Dialogue
from tomlens.studies.costom.results.trace import Trace

_TRACE = "A frozen decoder answers from one layer's states alone. The donor has another dialogue's."


def run_trace(
    model: Model,
    dialogues: list[Dialogue],
    layers: list[int] | None,
    output: Output,
    **options: Any,
) -> Trace:
    with quietly():
        trace = costom.trace(model, dialogues, layers=layers or None, **options)
    output.keep("trace", trace)
    section = Section("The trace", _TRACE, [trace.plot()], trace)
    output.page(f"Mental states in {trace.record['model']}", [trace.verdict], [section])
    return trace


def run_align(
    model: Model,
    parts: Sequence[list[Dialogue]],
    layer: int | None,
    layers: list[int] | None,
    training: dict[str, Any],
    with_controls: bool,
    output: Output,
    **options: Any,
) -> None:
    (train, validation, test), sections = parts, []
    if layer is None:
        trace = run_trace(model, validation, layers, output, **options)
        if (layer := trace.layer) is None:
            raise TomlensError("The trace found no readable layer. Name one with --layer.")
        sections.append(Section("The trace", _TRACE, [trace.plot()], trace))
    training = {**training, **options, "validation": validation}
    adapter = costom.align(
        model, train, layer, checkpoint=output.checkpoint("checkpoint"), **training
    )
    output.keep("adapter", adapter)
    sections.append(Section("Training", adapter.headline(), [adapter.plot()]))

    traces, replies = {}, {}
    with quietly():
        for name, edits in {"untuned": None, "tuned": adapter}.items():
            common = {"edits": edits, **options}
            traces[name] = costom.trace(model, test, layers=layer, **common)
            output.keep(f"held_out_{name}", traces[name])
            replies[name] = costom.respond(model, test, layer=layer, judge=False, **common)
            output.keep(f"replies_{name}", replies[name])
        for heading, results in (("Held-out states", traces), ("Held-out offers", replies)):
            both = compare(results)
            sections.append(Section(heading, "Before and after tuning.", [both.plot()], both))
        if with_controls:
            folder = output.checkpoint("controls_checkpoint")
            controls = costom.controls(model, train, test, layer, checkpoint=folder, **training)
            output.keep("controls", controls)
            sections.append(Section("Controls", "", [controls.plot()], controls))
    output.page(f"Aligning {adapter.record['model']}", [], sections)
