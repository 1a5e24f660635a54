"""What `tomlens patch` does once its arguments are read."""

from pathlib import Path
from typing import Any

from tomlens.cli.lookup import say
from tomlens.cli.output import Output
from tomlens.engine.model.view import Model
from tomlens.errors import quietly
from tomlens.methods.evaluation.evaluate import evaluate
from tomlens.methods.patching.cost import patch_cost
from tomlens.methods.patching.patch import patch
from tomlens.methods.patching.result import Sweep
from tomlens.reporting.page import Section
from tomlens.stories.generate.generators import MINDLESS, control
from tomlens.stories.pair import Pair


def mindless_control(pairs: list[Pair]) -> str | None:
    """The name of the control with no mind in it that all the pairs have."""
    return next((name for name in MINDLESS if all(name in (p.controls or {}) for p in pairs)), None)


def first_pair(pairs: list[Pair]) -> list[str]:
    pair = pairs[0]
    return [
        f"First pair, clean: {pair.clean} → {pair.answer}",
        f"First pair, corrupt: {pair.corrupt} → {pair.answer if pair.same_answer else pair.foil}",
    ]


def _sweeps(pairs: list[Pair]) -> dict[str, tuple[list[Pair], str, str | None]]:
    """The pairs, site and `at` of each."""
    name = mindless_control(pairs)
    mindless = {name: (control(pairs, name), "head", "last")} if name else {}
    return {"heads": (pairs, "head", "last"), **mindless, "resid": (pairs, "resid", columns(pairs))}


def say_cost(model: Model, pairs: list[Pair], **options: Any) -> None:
    for name, (members, site, at) in _sweeps(pairs).items():
        say(f"{name}: {patch_cost(model, members, site, at=at, **options)!r}")


def run(
    model: Model,
    name: str,
    pairs: list[Pair],
    output: Output,
    checkpoint: Path | None,
    screen: int | None,
    **options: Any,
) -> None:
    def sweep(key: str) -> Sweep:
        (members, site, at), folder = planned[key], checkpoint and checkpoint / key
        return patch(model, members, site, at=at, screen=screen, checkpoint=folder, **options)

    planned, evaluation = _sweeps(pairs), evaluate(model, pairs, **options)
    output.keep("evaluation", evaluation)
    with quietly():
        output.keep("heads", heads := sweep("heads"))
        mindless = sweep(key) if (key := mindless_control(pairs)) else None
        if mindless is not None:
            output.keep(f"heads_minus_{key}", specific := heads - mindless)
        output.keep("resid", resid := sweep("resid"), show=False)

    introduction = [evaluation.verdict, *first_pair(pairs)]
    sections = [
        Section(
            "Behaviour",
            "A heatmap means little unless the model does the task, and passes its controls.",
            [evaluation.plot()],
            evaluation,
        ),
        Section(
            "The residual stream, by span",
            "Each cell runs the corrupt prompt with one span's residual stream taken from the "
            "clean one. 1 restores the whole gap.",
            [resid.plot(), resid.plot("layers")],
            resid,
        ),
        Section(
            "Heads, at the last token",
            "The same for each head's output.",
            [heads.plot(), heads.plot("top", control=mindless)],
            heads,
        ),
    ]
    if mindless is not None:
        sections.append(
            Section(
                "What is specific to belief",
                "Heads that only copy the answer matter in a story with no mind in it too. Here "
                "that control is subtracted.",
                [specific.plot()],
                specific,
            )
        )
    title = f"{name} on {heads.record['model']}"
    output.page(title, introduction, sections)


def columns(pairs: list[Pair]) -> str | None:
    """Spans, unless the pairs name different ones; `patch` then finds its own."""
    return "spans" if len({frozenset(pair.spans or ()) for pair in pairs}) == 1 else None
