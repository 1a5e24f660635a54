"""The lookback experiments on BigToM's forward-belief stories."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

from tomlens.engine.model.view import Model, ModelView
from tomlens.engine.text.prompt_format import resolve_format
from tomlens.engine.text.tokens import Encoder
from tomlens.errors import TomlensError, check_choice, check_count, check_options, warn
from tomlens.methods.causal.interchange import interchange
from tomlens.methods.causal.results.interchange import Interchange
from tomlens.methods.causal.writes import Write
from tomlens.stories.benchmarks.bigtom import BigToM
from tomlens.stories.case import Case, CausalModel
from tomlens.stories.pair import Pair, span_ranges, split_shared_words
from tomlens.studies.lookbacks.stimuli import UNKNOWN

_MODEL = CausalModel(
    pointer=lambda aware, is_protagonist: int(aware) if is_protagonist else None,
    payload=lambda words, pointer: UNKNOWN if pointer is None else words[pointer],
)


class _Telling(NamedTuple):
    text: str
    inputs: dict[str, Any]
    spans: dict[str, Any]


class _Scenario(NamedTuple):
    """`words` are the first in which the unaware and the aware answer differ."""

    pair: Pair
    name: str
    shared: str
    words: list[str]

    def tell(self, aware: bool, about: str | None = None) -> _Telling:
        """The words that both answers begin with end the prompt."""
        text, spans = (self.pair.clean, self.pair.corrupt)[aware], span_ranges(self.pair)
        start, name = spans["question"][aware][0], about or self.name
        tail = re.sub(
            rf"\b{re.escape(self.name)}\b", lambda _: name, f"{text[start:]} {self.shared}"
        )
        text = text[:start] + tail.rstrip()
        found = {"ending": spans["ending"][aware], "tail": (start, len(text))}
        for span, offset in (("q_char", start), ("cue_char", text.rindex("Answer:"))):
            match = re.compile(rf"\b{re.escape(name)}\b ?\S+").search(text, offset)
            found |= {span: match.span()} if match and match.end() < len(text) else {}
        inputs = {"aware": aware, "is_protagonist": name == self.name, "words": self.words}
        return _Telling(text, inputs, found)


# From a scenario and another: the original, and the counterfactual.
_Design = Callable[[_Scenario, _Scenario], tuple[_Telling, _Telling]]


def _noticed(one: _Scenario, _: _Scenario) -> tuple[_Telling, _Telling]:
    return one.tell(False), one.tell(True)


# The design, the variable and the spans of each.
EXPERIMENTS: dict[str, tuple[_Design, str, tuple[str, ...]]] = {
    "answer_pointer": (lambda a, b: (a.tell(True), b.tell(False)), "pointer", ("last",)),
    "answer_payload": (lambda a, b: (a.tell(True), b.tell(True)), "payload", ("last",)),
    "character_pointer": (
        lambda a, b: (a.tell(True, b.name), b.tell(True)),
        "is_protagonist",
        ("q_char", "cue_char"),
    ),
    "visibility_source": (_noticed, "aware", ("ending",)),
    "visibility_payload": (_noticed, "aware", ("tail",)),
    "visibility_address": (_noticed, "aware", ("ending", "tail")),
}


def bigtom(model: Model, benchmark: BigToM, name: str, n: int = 80, **options: Any) -> Interchange:
    """An experiment on the first n usable scenarios, unfiltered, with spans matched at their ends.

    Args:
        benchmark: `tomlens.read_benchmark("bigtom")`.
        name: "answer_pointer", "answer_payload", "character_pointer", "visibility_source",
            "visibility_payload" or "visibility_address". The options are `tomlens.interchange`'s.
    """
    check_choice("experiment on BigToM", name, EXPERIMENTS)
    check_count("n", n)
    check_options(
        "bigtom",
        options,
        ("layers", "only", "align", "edits", "format", "engine", "seed", "progress", "checkpoint"),
    )
    if not isinstance(benchmark, BigToM):
        raise TomlensError("Give the benchmark as tomlens.read_benchmark('bigtom').")
    encoder = Encoder(ModelView(model), resolve_format(options.get("format")))
    design, variable, spans = EXPERIMENTS[name]
    scenarios, cases = [_scenario(pair) for pair in benchmark.pairs()], []
    for number, one in enumerate(scenarios):
        others = scenarios[number + 1 :] + scenarios[:number]
        other = next(
            (s for s in others if s.name != one.name and not set(s.words) & set(one.words)), one
        )
        original, counterfactual = design(one, other)
        words = list({UNKNOWN, *original.inputs["words"], *counterfactual.inputs["words"]})
        tokens = encoder.first_tokens(original.text, words)
        starts = set(encoder.bare_words(tokens)) - {""}
        has_spans = set(spans) - {"last"} <= original.spans.keys() & counterfactual.spans.keys()
        if (
            has_spans
            and len(starts) == len(words)
            and len(set(one.words)) == 2
            and (other is not one or design is _noticed)
        ):
            fields: list[Any] = [
                f for both in zip(original, counterfactual, strict=True) for f in both
            ]
            cases.append(Case(*fields, group=one.pair.group, meta=one.pair.meta))
    if len(cases) < n:
        raise TomlensError(
            f"n is {n}, but only {len(cases)} scenarios are usable for this experiment. Lower it."
        )
    options = {"only": None, "align": "end"} | options
    result = interchange(model, cases, _MODEL, variable, Write(spans), n=n, **options)
    result.record["name"] = f"{name} on BigToM"
    notes = []
    if skipped := len(scenarios) - len(cases):
        notes.append(
            f"{skipped} of {len(scenarios)} scenarios are not usable: their answers begin with one "
            "token, or the protagonist is not named where the experiment needs it."
        )
    if design is _noticed:
        notes.append(
            "The prediction is the counterfactual's own answer, which plain copying gives too."
        )
    result.record["notes"] += notes
    for note in notes:
        warn(note)
    return result


def _scenario(pair: Pair) -> _Scenario:
    shared, rests = split_shared_words(pair.answer, pair.foil)
    words = [rest.split()[0].rstrip(".,").lower() or rest.strip() for rest in rests]
    return _Scenario(pair, pair.answer.split()[0], shared, words)
