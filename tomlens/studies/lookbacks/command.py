"""What `tomlens lookbacks` does once its arguments are read."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from tomlens import lookbacks
from tomlens.cli.lookup import say
from tomlens.cli.output import Output
from tomlens.engine.model.view import Model
from tomlens.errors import quietly
from tomlens.methods.causal.cases import TooFewCases
from tomlens.methods.causal.interchange import interchange
from tomlens.methods.causal.results.interchange import Interchange
from tomlens.methods.causal.writes import Write
from tomlens.reporting.page import Section
from tomlens.stories.case import Case, CausalModel
from tomlens.stories.pair import Pair, span_ranges, split_shared_words
from tomlens.studies.lookbacks.stimuli import WORDS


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
            say(f"\n{name}: {error}")
            sections.append(Section(name, str(error), []))
        else:
            output.keep(name, result)
            sections.append(Section(name, "", [result.plot()]))
    output.page(f"Lookbacks in {overview.record['model']}", overview.headline(), sections)


def run_on_pairs(model: Model, pairs: Sequence[Pair], output: Output, **options: Any) -> None:
    """Pairs state no causal model, so all that can be followed is their answer, span by span."""
    cases, answer = list(map(_case, pairs)), CausalModel(payload=lambda word: word)
    spans = [name for name in pairs[0].spans or () if all(name in (p.spans or ()) for p in pairs)]
    sections = []
    for number, span in enumerate(["last", *spans]):
        with quietly():
            result = interchange(
                model, cases, answer, "payload", Write(span), align="end", only=None, **options
            )
        output.keep(f"span_{number}" if number else "last", result)
        text = "How often the corrupt prompt's residual stream, written in here, brings its answer."
        sections.append(Section(span, text, [result.plot()], result))
    output.page(f"The answer's way through {result.record['model']}", [], sections)


def _case(pair: Pair) -> Case:
    shared, rests = split_shared_words(pair.answer, pair.foil)
    clean, corrupt = (f"{text} {shared}" if shared else text for text in (pair.clean, pair.corrupt))
    answer, foil = ({"word": rest.split()[0].rstrip(".,").lower()} for rest in rests)
    ours, theirs = (
        {name: both[side] for name, both in span_ranges(pair).items()} for side in (0, 1)
    )
    inputs = answer, answer if pair.same_answer else foil
    return Case(clean, corrupt, *inputs, ours, theirs, group=pair.group, meta=pair.meta)
