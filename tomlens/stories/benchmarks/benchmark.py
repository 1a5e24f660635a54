"""What every benchmark is: a sequence of questions that says where it comes from."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any, NamedTuple, overload

from tomlens.errors import TomlensError, counted, warn
from tomlens.stories.files.content import json_values, read_text
from tomlens.stories.items import meta_values, name_item
from tomlens.stories.pair import Pair
from tomlens.stories.question import Question, find_twins
from tomlens.stories.views import twin_pair


class About(NamedTuple):
    title: str
    credit: str
    licence: str
    known_errors: tuple[str, ...] = ()
    has_pairs: bool = False


class Benchmark(Sequence[Question]):
    """`credit`, `licence` and `known_errors` are shown with it."""

    def __init__(self, about: About, questions: Iterable[Question]) -> None:
        self.name, self.credit, self.licence, self.known_errors, self._has_pairs = about
        self._questions = list(questions)

    def __len__(self) -> int:
        return len(self._questions)

    @overload
    def __getitem__(self, index: int) -> Question: ...
    @overload
    def __getitem__(self, index: slice) -> list[Question]: ...
    def __getitem__(self, index: int | slice) -> Question | list[Question]:
        return self._questions[index]

    def __repr__(self) -> str:
        lines = [f"{self.name}: {len(self):,} questions", f"By {self.credit}. {self.licence}."]
        return "\n".join([*lines, *(f"Known error: {error}" for error in self.known_errors)])

    def where(self, **meta: Any) -> list[Question]:
        """The questions whose `meta` has these values, or one of a list of them."""
        found = self._questions
        for key, wanted in meta.items():
            values = meta_values(found, key)
            allowed = wanted if isinstance(wanted, list | tuple | set) else [wanted]
            found = [q for q, value in zip(found, values, strict=True) if value in allowed]
            if not found:
                listed = ", ".join(map(repr, list(dict.fromkeys(values))[:25]))
                raise TomlensError(f"No question has {key} = {wanted!r}. The values are: {listed}.")
        return list(found)

    def pairs(self) -> list[Pair]:
        """A story asked about an agent with a false belief (clean), and one with a true belief."""
        twins = find_twins(self)
        if not (self._has_pairs and twins):
            raise TomlensError(
                f"These questions of {self.name} have no true-belief and false-belief twins to "
                "make pairs of. BigToM, ToMi, OpenToM and ToMBench's False Belief Task have."
            )
        is_same = [self[t].answer.casefold() == self[f].answer.casefold() for t, f in twins]
        if any(is_same):
            index = twins[is_same.index(True)][0]
            warn(
                f"{self.name}: {counted(sum(is_same), 'pair')} left out, whose two questions have "
                f"one answer, as in {name_item(index, self[index])}. See .known_errors."
            )
        kept = (twin for twin, same in zip(twins, is_same, strict=True) if not same)
        return [twin_pair(self[true], self[false]) for true, false in kept]


def find_files(source: Any, *patterns: str) -> list[Path]:
    """The file itself, or what the first pattern that matches finds under a folder."""
    if not isinstance(source, str | PathLike):
        raise TomlensError(f"Give the path of a file or a folder, not a {type(source).__name__}.")
    path = Path(source).expanduser()
    if path.is_file():
        return [path]
    for pattern in patterns:
        for depth in ("", "*/", "*/*/"):
            if found := sorted(p for p in path.glob(depth + pattern) if p.name[0] != "."):
                return found
    packed = min((archive.name for archive in path.glob("*.zip")), default=None)
    remedy = f"Unpack {packed} there first" if packed else "Give the published file, or its folder"
    raise TomlensError(f"There is no file {patterns[0]} at {str(path)!r}. {remedy}.")


def read_json(path: Path) -> Any:
    found = read_lines(path)
    if len(found) != 1:
        raise TomlensError(
            f"{str(path)!r} holds {len(found)} JSON values. Give the published file."
        )
    return found[0][1]


def read_lines(path: Path) -> list[tuple[int, Any]]:
    return list(json_values(read_text(path), repr(str(path))))


@contextmanager
def as_published(path: Path, place: str = "") -> Iterator[None]:
    """Turns a stumble over the layout into an error that says where."""
    try:
        yield
    except TomlensError:
        raise
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        raise TomlensError(
            f"{str(path)!r}{', ' * bool(place)}{place} is not laid out as published ({cause}). Get "
            "the file again, or read your own with tomlens.read_questions."
        ) from None


def distinct(options: Iterable[str]) -> list[str]:
    """An option that a file repeats is offered once."""
    return list(dict.fromkeys(option.strip() for option in options))


class Scenarios(dict[str, str]):
    """A group for each story, numbered as they come."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix

    def __missing__(self, story: str) -> str:
        return self.setdefault(story, f"{self._prefix}-{len(self):04}")
