"""`tomlens align`: train a LoRA adapter on dialogues, and test it on held-out ones.

This is the command line of `costom.align`. The adapter tunes the blocks up to a layer, so that the
untuned model can answer questions on the speakers' mental states from that layer's hidden states
alone. Passing states in place of text is called the *bridge*. Without `--layer`, a *trace* first
finds the layer that is read best. Before and after tuning, the command tests mental states and
*offers*, in which the model picks the trade that suits what the partner is believed to want.
"""

from typing import Annotated, Any

import tomlens
from tomlens.cli.flags import RunFlags, Seed, command, option
from tomlens.errors import TomlensError, check_count, quietly
from tomlens.reporting.page import Section
from tomlens.studies.costom.commands.trace import DialogueFlags, Layers, PretrainedModel, run_trace


# The checkpoint stays, so that a run with a higher --steps goes on from it.
@command(keeps_checkpoint=True)
def align(
    model: PretrainedModel,
    source: DialogueFlags,
    run: RunFlags,
    layer: Annotated[int | None, option("Tune up to this block. Default: trace first.")] = None,
    layers: Layers = None,
    steps: Annotated[int | None, option("Default: ten epochs.")] = None,
    learning_rate: Annotated[float, option("For Adam.")] = 1e-4,
    controls: Annotated[bool, option("Also train every control, 23 trainings in all.")] = False,
    seed: Seed = 42,
) -> None:
    """Tune the blocks up to a layer through the bridge. Run it again to resume."""
    if layer is not None and layers:
        raise TomlensError("--layer skips the trace. Leave out either it or --layers.")
    rest, test = tomlens.split(source.read(default_n=64), 0.25, seed=seed)
    train, validation = tomlens.split(rest, 1 / 3, seed=seed)
    output = run.output.reserve("trace", "adapter", "held_out_*tuned", "replies_*tuned", "controls")

    from tomlens import costom
    from tomlens.engine.model.lora import require_peft
    from tomlens.studies.costom.training import Recipe

    require_peft()
    Recipe(learning_rate=learning_rate)  # refuses a bad rate before the model loads
    check_count("steps", 1 if steps is None else steps)
    loaded, sections = model.load(), []
    if layer is None:
        trace, section = run_trace(loaded, validation, layers, run)
        if (layer := trace.layer) is None:
            raise TomlensError("The trace found no readable layer. Name one with --layer.")
        sections.append(section)
    options = run.options(loaded)
    training: dict[str, Any] = {"steps": steps, "learning_rate": learning_rate}
    training |= {"validation": validation, **options}
    output.keep("adapter", adapter := costom.align(loaded, train, layer, **training))
    sections.append(Section("Training", adapter.headline(), [adapter.plot()]))

    traces, replies = {}, {}
    with quietly():
        for name, edits in {"untuned": None, "tuned": adapter}.items():
            edited: dict[str, Any] = {"edits": edits, **options}
            traces[name] = costom.trace(loaded, test, layers=layer, **edited)
            output.keep(f"held_out_{name}", traces[name])
            replies[name] = costom.respond(loaded, test, layer=layer, judge=False, **edited)
            output.keep(f"replies_{name}", replies[name])
        for heading, both in (("Held-out states", traces), ("Held-out offers", replies)):
            sections.append(Section.of(heading, tomlens.compare(both), "Before and after tuning."))
        if controls:
            output.keep(
                "controls", found := costom.controls(loaded, train, test, layer, **training)
            )
            sections.append(Section.of("Controls", found))
    output.page(f"Aligning {adapter.record['model']}", [], sections)
