"""Models and story sets by the names that the command line gives them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from tomlens import stories
from tomlens.errors import TomlensError, check_choice, check_count
from tomlens.stories.benchmarks.bigtom import TASKS, BigToM
from tomlens.stories.generators import NON_MENTAL
from tomlens.stories.benchmarks.catalogue import read_benchmark
from tomlens.stories.question import Question
from tomlens.stories.statement import Statement

GENERATORS = {
    generator.__name__: generator
    for generator in (
        stories.false_belief,
        stories.unexpected_contents,
        stories.belief_vs_reality,
        stories.whose_belief,
        stories.second_order,
    )
}
BIGTOM, PLANTED = "bigtom", "planted"
DEFAULT_SCENARIOS = 100


class Task(NamedTuple):
    statements: list[Statement]
    questions: list[Question]


class Material(NamedTuple):
    """`tests` are statements on which a word trick fails; `transfers` are other tasks."""

    name: str
    main: Task
    tests: dict[str, list[Statement]]
    transfers: dict[str, Task]


def find_model(
    name: str,
    fallback: str | None,
    device: str,
    say: Callable[[str], None],
    planted_for: str = "belief",
) -> Any:
    from tomlens.app.memory import choose_model
    from tomlens.engine.loading import load_model
    from tomlens.planted import belief_model, lookback_model

    if name == PLANTED:
        return (belief_model if planted_for == "belief" else lookback_model)(device=device).model
    return load_model(choose_model(name, fallback, say), device=device)


def find_material(
    name: str, data: Path | None, task: str | None, n: int | None, seed: int
) -> Material:
    check_choice("story set", name, [*GENERATORS, BIGTOM])
    if n is not None:
        check_count("n", n)
    if name == BIGTOM:
        check_choice("task", task, [*TASKS, None])
        return _bigtom(read_benchmark(BIGTOM, data), task or "forward_belief", n)
    if data or task:
        raise TomlensError("--data and --task belong to --stories bigtom.")
    pairs = GENERATORS[name](n or DEFAULT_SCENARIOS, seed)
    # In the other tasks the two sides of a control are one story.
    has_controls = name not in ("belief_vs_reality", "whose_belief")
    controls = {c: stories.control(pairs, c) for c in ("no_cue", "saw", NON_MENTAL) if has_controls}
    tasks = {c: Task(stories.statements(p), stories.questions(p)) for c, p in controls.items()}
    main = Task(stories.statements(pairs), stories.questions(pairs))
    tests = {control: found.statements for control, found in tasks.items()}
    return Material(name, main, tests, {c: found for c, found in tasks.items() if c != "saw"})


def _bigtom(bigtom: BigToM, task: str, n: int | None) -> Material:
    rows = sorted({(question.meta or {})["row"] for question in bigtom})
    if n is not None and n > len(rows):
        raise TomlensError(f"n is {n}, but the file has {len(rows)} scenarios. Lower it.")
    # From both halves, which have different splits.
    half, count = len(rows) // 2, n or len(rows)
    kept = {*rows[: count // 2], *rows[half : half + count - count // 2]}

    def chosen(items: list[Any]) -> list[Any]:
        return [item for item in items if item.meta["row"] in kept]

    tasks = {t: Task(chosen(bigtom.statements(t)), chosen(bigtom.questions(t))) for t in TASKS}
    main = tasks.pop(task)
    tests = {other: found.statements for other, found in tasks.items()}
    tests["false_control"] = chosen(bigtom.statements(task, "false_control"))
    if task != "backward_belief":
        tests["crossed_endings"] = chosen(bigtom.statements(task, crossed=True))
    return Material(f"BigToM {task}", main, tests, tasks)
