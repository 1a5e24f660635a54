"""What `tomlens evaluate` does once its arguments are read."""

import gc
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from tomlens import behaviour, stories
from tomlens.cli.lookup import check_models
from tomlens.cli.output import Output
from tomlens.engine.model.view import Model
from tomlens.engine.text.prompt_format import Format
from tomlens.errors import check_choice, check_count, quietly
from tomlens.methods.evaluation.evaluate import evaluate
from tomlens.methods.robustness.evaluate import evaluate_robustness
from tomlens.reporting.page import Section
from tomlens.results.breakdown import Breakdown
from tomlens.results.result import Result
from tomlens.stories.items import meta_values
from tomlens.stories.pair import Pair
from tomlens.studies.behaviour.study import DEFAULT_N

MAIN = "evaluation"


@dataclass
class Plan:
    """Checked when made, before any model is loaded."""

    name: str
    items: list[Any]
    tests: Sequence[str]
    n: int | None
    method: str
    keys: Sequence[str]
    robustness: bool
    reasoning: int | None

    def __post_init__(self) -> None:
        for test in self.tests:
            check_choice("test", test, [*behaviour.TESTS, "all"])
        self.tests = behaviour.TESTS if "all" in self.tests else list(dict.fromkeys(self.tests))
        for test in self.tests:
            behaviour.pairs(test, DEFAULT_N if self.n is None else self.n)
        check_count("reasoning", self.reasoning or 0, least=0)
        if self.items and isinstance(self.items[0], Pair) and self.method != "likelihood":
            self.items = stories.questions(self.items)
        for key in self.keys:
            meta_values(self.items, key)

    def run(
        self,
        models: Sequence[str],
        load: Callable[[str], Model],
        format: Format,
        seed: int,
        output: Output,
    ) -> None:
        names = list(dict.fromkeys(models))
        saved = [MAIN] * bool(self.items) + ["robustness"] * self.robustness + [*self.tests]
        numbered = [f"{part}_[0-9]*" for part in saved if len(names) > 1]
        output.reserve(*saved, *numbered, *(["by_[0-9]*"] if self.keys else ()))
        check_models(names)
        results: dict[str, dict[str, Result]] = defaultdict(dict)
        for number, name in enumerate(names, start=1):
            with quietly():
                for part, result in self._results(load(name), format=format, seed=seed):
                    output.keep(f"{part}_{number}" if len(names) > 1 else part, result)
                    results[part][name] = result
            gc.collect()  # a model's modules refer to each other, and the next needs the room

        sections = []
        for part, by_model in results.items():
            shown: Any = (
                Breakdown("model", dict(by_model.items())) if len(names) > 1 else by_model[names[0]]
            )
            output.table(part, shown.to_frame())
            sections.append(Section(self.name if part == MAIN else part, "", [shown.plot()], shown))
        for number, key in enumerate(self.keys, start=1):
            for index, (name, result) in enumerate(results[MAIN].items(), start=1):
                parts = result.by(key)
                output.table(f"by_{number}" + f"_{index}" * (len(names) > 1), parts.to_frame())
                sections.append(Section(f"{name}, by {key}", "", [parts.plot()], parts))
        output.page(f"Evaluation of {', '.join(names)}", [], sections)

    def _results(self, model: Model, **options: Any) -> Iterator[tuple[str, Result]]:
        if self.items:
            yield MAIN, evaluate(model, self.items, method=self.method, **options)
        if self.robustness:
            yield (
                "robustness",
                evaluate_robustness(model, self.items, method=self.method, **options),
            )
        for test in self.tests:
            count = self.n or DEFAULT_N
            yield test, behaviour.run(model, test, count, reasoning=self.reasoning, **options)
