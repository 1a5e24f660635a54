"""The inputs of interchange interventions: `Case`, a pair of prompts, and `CausalModel`.

An interchange tests whether some activations hold a variable of a hypothesis, the `CausalModel`. It
copies them from the run on a counterfactual prompt into the run on the original. If they hold the
variable, the language model answers as the causal model does when that variable takes its
counterfactual value. The methods that run this are in `methods/causal/`.
"""

import inspect
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from tomlens.errors import TomlensError, check_choice
from tomlens.stories.items import check_common, check_items, check_text, to_json
from tomlens.stories.pair import RESERVED_NAMES, Part, Range, is_range, locate_part

Spans = Mapping[str, Part | Sequence[Part]]


@dataclass(frozen=True)
class Case:
    """An original prompt and a counterfactual one, for an interchange intervention.

    Activations from the counterfactual are written into the run on the original.

    Attributes:
        original: The prompt that the model answers.
        counterfactual: The prompt that the activations come from.
        inputs: The causal model's inputs for the original, as plain values by name.
        counterfactual_inputs: The same for the counterfactual.
        spans: Named parts of the original. A part is a substring that occurs once, or a `(start,
            end)` range of characters. A list of parts is one span with gaps.
        counterfactual_spans: Named parts of the counterfactual. By default the same as `spans`.
        group: The name of the scenario. Cases that share it count as one in confidence intervals,
            and stay on one side of a split into training and test.
        meta: Plain values by which a result can be broken down.

    Examples:
        >>> texts = "The key is in the box. It is in the", "The key is in the bag. It is in the"
        >>> case = tomlens.Case(*texts, {"place": "box"}, {"place": "bag"}, {"thing": "key"})
        >>> case.ranges("original")
        {'thing': [(4, 7)]}
    """

    original: str
    counterfactual: str
    inputs: Mapping[str, Any]
    counterfactual_inputs: Mapping[str, Any]
    spans: Spans | None = None
    counterfactual_spans: Spans | None = None
    _: KW_ONLY
    group: str | int | None = None
    meta: Mapping[str, Any] | None = None

    @property
    def text(self) -> str:
        """The original prompt."""
        return self.original

    def ranges(self, side: str) -> dict[str, list[Range]]:
        """Return each span's ranges of characters in the "original" or the "counterfactual"."""
        spans, found = self.spans, {}
        if side == "counterfactual" and self.counterfactual_spans is not None:
            spans = self.counterfactual_spans
        for name, given in (spans or {}).items():
            if name in RESERVED_NAMES:
                raise TomlensError(f"a span is named {name!r}, which is reserved. Rename it.")
            is_many = isinstance(given, list | tuple) and given and not is_range(given)
            parts: Any = given if is_many else [given]
            found[name] = [locate_part(name, part, getattr(self, side), side) for part in parts]
        return found


def check_cases(cases: Iterable[Case]) -> list[Case]:
    """Check that these are valid cases, and return them as a list."""
    fields = "original, counterfactual, inputs, counterfactual_inputs"
    return check_items(cases, Case, fields, _check_case)


def _check_case(case: Case) -> None:
    check_common(case, ("inputs", "counterfactual_inputs", "spans", "counterfactual_spans", "meta"))
    for side in ("original", "counterfactual"):
        check_text(side, getattr(case, side))
        case.ranges(side)
    try:
        json.loads(to_json(case))
    except (TypeError, ValueError) as error:
        raise TomlensError(
            f"the inputs cannot be saved ({error}). Use strings, numbers, lists and dicts."
        ) from None


class CausalModel:
    """A hypothesis of how an answer is computed, as variables that depend on one another.

    Args:
        **variables: A function for each variable, in the order in which they are computed. Its
            arguments are named for inputs and for earlier variables. The last variable is the
            answer, and must be a word.

    Examples:
        >>> belief = tomlens.CausalModel(answer=lambda saw, old, new: new if saw else old)
        >>> inputs = {"saw": False, "old": "box", "new": "bag"}
        >>> belief.answer(inputs), belief.answer(inputs, saw=True)
        ('box', 'bag')
    """

    def __init__(self, **variables: Callable[..., Any]) -> None:
        if not variables or not all(map(callable, variables.values())):
            raise TomlensError(
                "Give each variable as a function, such as answer=lambda word: word."
            )
        self._variables = {name: (f, _parents(f)) for name, f in variables.items()}

    def run(self, inputs: Mapping[str, Any], /, **do: Any) -> dict[str, Any]:
        """Return the value of every input and variable. A keyword forces one to a value."""
        for name in do:
            check_choice("variable", name, [*inputs, *self._variables])
        values = {**inputs, **do}
        for name, (function, parents) in self._variables.items():
            if missing := [parent for parent in parents if parent not in values]:
                raise TomlensError(
                    f"the variable {name!r} needs {missing[0]!r}, which is neither an input nor an "
                    "earlier variable."
                )
            if name in do:
                continue
            try:
                values[name] = function(**{parent: values[parent] for parent in parents})
            except Exception as error:  # the user's function may raise anything
                raise TomlensError(
                    f"the variable {name!r} failed with {error!r}. Check its inputs."
                ) from error
        return values

    def answer(self, inputs: Mapping[str, Any], /, **do: Any) -> str:
        """Return the last variable. A keyword forces an input or a variable to a value."""
        name = list(self._variables)[-1]
        answer = self.run(inputs, **do)[name]
        if not isinstance(answer, str) or not answer.strip():
            raise TomlensError(f"the last variable, {name!r}, is {answer!r}. It must be a word.")
        return answer

    def predict(self, case: Case, variables: Iterable[str], hold: Iterable[str] = ()) -> str:
        """Return the answer that an interchange should produce.

        The `variables` take their values from the counterfactual, and those in `hold` keep their
        values from the original.
        """
        do = {}
        for names, inputs in ((hold, case.inputs), (variables, case.counterfactual_inputs)):
            values = self.run(inputs)
            for name in names:
                check_choice("variable", name, values)
                do[name] = values[name]
        return self.answer(case.inputs, **do)

    def __repr__(self) -> str:
        lines = (f"{name} ← {', '.join(parents)}" for name, (_, parents) in self._variables.items())
        return "\n".join(lines)


def _parents(function: Callable[..., Any]) -> list[str]:
    """Return the names that a variable depends on: its function's arguments with no default."""
    parameters = inspect.signature(function).parameters.values()
    return [parameter.name for parameter in parameters if parameter.default is parameter.empty]
