"""What `tomlens patch` does once its arguments are read."""

from tomlens.app.output import Output
from tomlens.app.page import Section
from tomlens.engine.adapter import Model
from tomlens.engine.prompt_format import Format
from tomlens.errors import quietly
from tomlens.evaluation.accuracy import evaluate
from tomlens.patching.sweeps import patch
from tomlens.stories.generators import NON_MENTAL, control
from tomlens.stories.pair import Pair


def run(
    model: Model, name: str, pairs: list[Pair], format: Format, seed: int, output: Output
) -> None:
    evaluation = evaluate(model, pairs, format=format, seed=seed)
    output.keep("evaluation", evaluation)
    with quietly():
        heads = patch(model, pairs, "head", at="last", format=format, seed=seed)
        output.keep("heads", heads)
        photos = None
        if all(NON_MENTAL in (pair.controls or {}) for pair in pairs):
            photos = patch(model, control(pairs, NON_MENTAL), "head", format=format, seed=seed)
            output.keep("heads_minus_photograph", specific := heads - photos)
        resid = patch(model, pairs, "resid", at=_columns(pairs), format=format, seed=seed)
        output.keep("resid", resid, show=False)

    pair = pairs[0]
    introduction = [
        evaluation.verdict,
        f"First pair, clean: {pair.clean} → {pair.answer}",
        f"First pair, corrupt: {pair.corrupt} → {pair.foil}",
    ]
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
            [heads.plot(), heads.plot("top", control=photos)],
            heads,
        ),
    ]
    if photos is not None:
        sections.append(
            Section(
                "What is specific to belief",
                "Heads that only copy the answer matter for an outdated photograph too. Here that "
                "control is subtracted.",
                [specific.plot()],
                specific,
            )
        )
    title = f"{name} on {heads.record['model']}"
    output.page(title, introduction, sections)


def _columns(pairs: list[Pair]) -> str | None:
    """Spans, unless the pairs name different ones; `patch` then finds its own."""
    return "spans" if len({frozenset(pair.spans or ()) for pair in pairs}) == 1 else None
