"""An original prompt with its counterfactual, and the causal model that gives their answers."""

import inspect
import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any

from tomlens.errors import TomlensError, check_choice
from tomlens.stories.items import check_common, check_items, to_json
from tomlens.stories.pair import RESERVED_NAMES, Part, Range, is_range, locate_part

Spans = Mapping[str, Part | Sequence[Part]]


@dataclass(frozen=True)
class Case:
    """Two prompts for an interchange: values from `counterfactual` are written into `original`.

    Args:
        inputs: What the causal model needs to know of the original, as plain values by name.
        spans: Names parts of the original. A part is a substring that occurs once or a
            `(start, end)` range of characters; a list of parts is one span with gaps.
        counterfactual_spans: By default the same as `spans`.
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
        return self.original

    def ranges(self, side: str) -> dict[str, list[Range]]:
        """The characters of each span, in the "original" or the "counterfactual"."""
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
    return check_items(
        cases, Case, "original, counterfactual, inputs, counterfactual_inputs", _check
    )


def _check(case: Case) -> None:
    check_common(case, ("inputs", "counterfactual_inputs", "spans", "counterfactual_spans", "meta"))
    for side in ("original", "counterfactual"):
        if not isinstance(text := getattr(case, side), str) or not text.strip():
            raise TomlensError(f"{side} is {text!r}. Give it some text.")
        case.ranges(side)
    try:
        json.loads(to_json(case))
    except (TypeError, ValueError) as error:
        raise TomlensError(
            f"the inputs cannot be saved ({error}). Use strings, numbers, lists and dicts."
        ) from None


class CausalModel:
    """Variables in the order in which they are computed; the last is the answer, as a word.

    Each is a function whose arguments are named for inputs and for earlier variables.
    """

    def __init__(self, **variables: Callable[..., Any]) -> None:
        if not variables or not all(map(callable, variables.values())):
            raise TomlensError(
                "Give each variable as a function, such as answer=lambda word: word."
            )
        self._variables = variables
        self._parents = {name: _parents(function) for name, function in variables.items()}

    def run(self, inputs: Mapping[str, Any], /, **do: Any) -> dict[str, Any]:
        """Every input and variable. A keyword sets one, whatever it would have been."""
        for name in do:
            check_choice("variable", name, [*inputs, *self._variables])
        values = {**inputs, **do}
        for name, function in self._variables.items():
            if missing := [parent for parent in self._parents[name] if parent not in values]:
                raise TomlensError(
                    f"the variable {name!r} needs {missing[0]!r}, which is neither an input nor an "
                    "earlier variable."
                )
            if name in do:
                continue
            try:
                values[name] = function(
                    **{parent: values[parent] for parent in self._parents[name]}
                )
            except Exception as error:  # the user's function may raise anything
                raise TomlensError(
                    f"the variable {name!r} failed with {error!r}. Check its inputs."
                ) from error
        return values

    def answer(self, inputs: Mapping[str, Any], /, **do: Any) -> str:
        """The last variable, with those in `do` held at the values given."""
        name = list(self._variables)[-1]
        answer = self.run(inputs, **do)[name]
        if not isinstance(answer, str) or not answer.strip():
            raise TomlensError(f"the last variable, {name!r}, is {answer!r}. It must be a word.")
        return answer

    def predict(self, case: Case, variables: Iterable[str], hold: Iterable[str] = ()) -> str:
        """The original's answer with `variables` from the counterfactual, and `hold` kept."""
        do = {}
        for names, inputs in ((hold, case.inputs), (variables, case.counterfactual_inputs)):
            values = self.run(inputs)
            for name in names:
                check_choice("variable", name, values)
                do[name] = values[name]
        return self.answer(case.inputs, **do)

    def __repr__(self) -> str:
        return "\n".join(
            f"{name} ← {', '.join(parents)}" for name, parents in self._parents.items()
        )


def _parents(function: Callable[..., Any]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [parameter.name for parameter in parameters if parameter.default is parameter.empty]
