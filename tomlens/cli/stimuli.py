"""What `--stories` names: built-in stories, a benchmark or a file, as the items a command needs."""

import random
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from tomlens import stories
from tomlens.cli.lookup import GENERATORS
from tomlens.errors import TomlensError, check_choice, check_count
from tomlens.stories.benchmarks.benchmark import About, Benchmark
from tomlens.stories.benchmarks.bigtom import TASKS, BigToM
from tomlens.stories.benchmarks.catalogue import READERS, read_benchmark
from tomlens.stories.files.any_items import read_items
from tomlens.stories.generate.generators import MINDLESS
from tomlens.stories.items import group_labels
from tomlens.stories.pair import Pair
from tomlens.stories.question import Question, find_twins
from tomlens.stories.statement import Statement


class Task(NamedTuple):
    statements: list[Statement]
    questions: list[Question]


class Material(NamedTuple):
    """`tests` are statements on which a word trick fails; `transfers` are other tasks."""

    name: str
    main: Task
    tests: dict[str, list[Statement]]
    transfers: dict[str, Task]


@dataclass(frozen=True)
class FileOptions:
    """How to read a user's file, as the command line gives it."""

    column: list[str] | None = None
    conditions: str | None = None
    sheet: str | None = None
    encoding: str | None = None
    key: str | None = None
    exact: bool = False


@dataclass(frozen=True)
class Stimuli:
    """`default_n` holds for built-in stories. Of others, `n` scenarios are drawn with `seed`."""

    name: str
    n: int | None
    default_n: int
    seed: int
    data: Path | None = None
    task: str | None = None
    file: FileOptions = field(default_factory=FileOptions)
    wording: str | None = None
    order: str | None = None
    # Whether fewer scenarios than n will do.
    is_limit: bool = False

    def up_to(self, most: int) -> "Stimuli":
        return replace(self, n=most, is_limit=True)

    def items(self) -> list[Any]:
        """Pairs or questions, whichever the source has."""
        if isinstance(self._source, BigToM):
            return self._sample(self._source.questions(self.task or "forward_belief"))
        if isinstance(self._source[0], Statement):
            raise TomlensError(
                f"{self.name!r} holds statements, which only probe takes. Give pairs or questions."
            )
        return self._sample(self._of_task)

    def pairs(self) -> list[Pair]:
        source = self._source
        if isinstance(source, BigToM):
            return self._sample(source.pairs(self.task or "forward_belief"))
        if isinstance(source[0], Pair | Statement):
            return self.items()
        has_pairs = not isinstance(source, Benchmark) or source._has_pairs
        about = About(self.name, "", "", has_pairs=has_pairs)
        return self._sample(Benchmark(about, self._of_task).pairs())

    def contrasted(self) -> list[Any]:
        """Labelled statements, or else pairs."""
        is_labelled = not isinstance(self._source, BigToM) and isinstance(
            self._source[0], Statement
        )
        return self._sample(self._source) if is_labelled else self.pairs()

    def twins_or_all(self) -> list[Question]:
        """Where a set has twins, only they show a belief."""
        found = self._of_task
        if isinstance(self._source, BigToM) or not isinstance(found[0], Question):
            found = self.items()
            return stories.questions(found) if isinstance(found[0], Pair) else found
        has_twins = not isinstance(self._source, Benchmark) or self._source._has_pairs
        twins = [found[index] for both in find_twins(found) for index in both if has_twins]
        return self._sample(twins or found)

    def material(self) -> Material:
        source = self._source
        if isinstance(source, BigToM):
            return _bigtom(source, self.task or "forward_belief", self.n)
        if isinstance(source[0], Statement):
            return Material(self.name, Task(self._sample(source), []), {}, {})
        items = self.items()
        main = Task(
            stories.statements(items),
            stories.questions(items) if isinstance(items[0], Pair) else items,
        )
        # In the other tasks the two sides of a control are one story.
        has_controls = self.name in GENERATORS.keys() - {"belief_vs_reality", "whose_belief"}
        controls = {
            c: stories.control(items, c) for c in ("no_cue", "saw", *MINDLESS) if has_controls
        }
        tasks = {c: Task(stories.statements(p), stories.questions(p)) for c, p in controls.items()}
        tests = {control: found.statements for control, found in tasks.items()}
        return Material(self.name, main, tests, {c: t for c, t in tasks.items() if c != "saw"})

    @cached_property
    def _source(self) -> Any:
        if self.n is not None:
            check_count("n", self.n)
        is_file = self.name not in (*GENERATORS, *READERS)
        for given, fits, message in (
            (
                self.data or self.task,
                self.name in READERS,
                "--data and --task belong to a benchmark",
            ),
            (
                self.wording or self.order,
                self.name in GENERATORS,
                "--wording and --order belong to built-in stories",
            ),
            (
                self.file != FileOptions(),
                is_file,
                "--column, --conditions, --sheet, --encoding, --key and --exact belong to a file",
            ),
        ):
            if given and not fits:
                raise TomlensError(f"{message}, and --stories is {self.name!r}.")
        if self.name in GENERATORS:
            count = self.n or self.default_n
            return GENERATORS[self.name](count, self.seed, wording=self.wording, order=self.order)
        return _read_file(self.name, self.file) if is_file else read_benchmark(self.name, self.data)

    @property
    def _of_task(self) -> list[Any]:
        if self.task is None:
            return list(self._source)
        key = "task" if "task" in self._source[0].meta else "condition"
        return self._source.where(**{key: self.task})

    def _sample(self, items: list[Any]) -> list[Any]:
        if self.n is None or self.name in GENERATORS:
            return items
        groups = group_labels(items)
        if self.n > len(distinct := list(dict.fromkeys(groups))) and not self.is_limit:
            raise TomlensError(
                f"n is {self.n}, but {self.name!r} has {len(distinct)} scenarios. Lower it."
            )
        kept = set(random.Random(self.seed).sample(distinct, min(self.n, len(distinct))))
        return [item for item, group in zip(items, groups, strict=True) if group in kept]


def choose_target(material: Material, given: str | None, usual: str) -> str:
    labels = list(material.main.statements[0].labels)
    labels += ["joint"] * ({"oracle", "protagonist"} <= set(labels))
    check_choice("target", given, [*labels, None])
    return given or (usual if usual in labels else labels[0])


def find_others(
    names: Iterable[str], most: int, seed: int, twins: bool = True
) -> dict[str, list[Any]]:
    others = {}
    for given in dict.fromkeys(names):
        name, _, path = given.partition("=")
        if name not in READERS:
            name, path = given, ""
        source = Stimuli(name, None, most, seed, Path(path) if path else None).up_to(most)
        label = given if Path(name).stem in others else Path(name).stem
        others[label] = source.twins_or_all() if twins else source.items()
    return others


def _read_file(name: str, options: FileOptions) -> list[Any]:
    if not Path(name).expanduser().exists():
        raise TomlensError(
            f"Unknown story set {name!r}. Give the path of a file, or one of: "
            f"{', '.join([*GENERATORS, *READERS])}."
        )
    columns: dict[str, list[str]] = {}
    for mapping in options.column or ():
        name_of_field, equals, column = mapping.partition("=")
        if not equals:
            raise TomlensError(f"--column is {mapping!r}. Write it as in clean='story A'.")
        columns.setdefault(name_of_field.strip(), []).extend([column] if column else [])
    conditions = options.conditions.split(",") if options.conditions else None
    mapped = {of_field: names or None for of_field, names in columns.items()}
    reading = {"sheet": options.sheet, "encoding": options.encoding, "exact": options.exact}
    return read_items(name, mapped, conditions, options.key, **reading)


def _bigtom(bigtom: BigToM, task: str, n: int | None) -> Material:
    check_choice("task", task, TASKS)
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
