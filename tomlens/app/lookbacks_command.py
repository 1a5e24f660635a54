"""What `tomlens lookbacks` does once its arguments are read."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tomlens import lookbacks
from tomlens.app.output import Output, quietly
from tomlens.app.page import Section
from tomlens.causal.trial import TooFewCases
from tomlens.engine.adapter import Model
from tomlens.results.interchange import Interchange
from tomlens.stories.causaltom import WORDS


def run(
    model: Model,
    experiments: Sequence[str] | None,
    output: Output,
    traces: bool,
    knockout: bool,
    **options: Any,
) -> None:
    with quietly():
        overview = lookbacks.overview(model, experiments, **options)
    output.keep("overview", overview)
    text = (
        "Each row writes in a counterfactual's residual stream, and counts the predicted answers."
    )
    sections = [Section("Windows", text, [overview.plot()], overview)]
    sections += [Section(name, "", [result.plot()]) for name, result in overview.results.items()]

    more: dict[str, Callable[..., Interchange]] = {}
    more |= {
        f"trace_{entity}": partial(lookbacks.trace, model, entity) for entity in WORDS if traces
    }
    more |= {"knockout": partial(lookbacks.block, model)} if knockout else {}
    for name, study in more.items():
        try:
            with quietly():
                result = study(**options)
        except TooFewCases as error:
            output.say(f"\n{name}: {error}")
            sections.append(Section(name, str(error), []))
        else:
            output.keep(name, result)
            sections.append(Section(name, "", [result.plot()]))
    output.page(f"Lookbacks in {overview.record['model']}", overview._headline(), sections)
