"""Helpers for the readers of benchmarks: finding the published files, and parsing them.

The readers in this folder expect each file exactly as its authors published it. They parse it
inside `as_published`, so that any other layout gives an error that names the file and the place.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from os import PathLike
from pathlib import Path
from typing import Any

from tomlens.errors import TomlensError
from tomlens.stories.files.content import json_values, read_text


def find_files(source: Any, *patterns: str) -> list[Path]:
    """Return `source` if it is a file, or else the files under it that match the first pattern.

    Later patterns are tried if it matches nothing. The search goes up to two folders deep.
    """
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
    """Return the one value of a JSON file."""
    found = read_lines(path)
    if len(found) != 1:
        cause = f"holds {len(found)} JSON values"
        raise TomlensError(f"{str(path)!r} {cause}. Give the published file.")
    return found[0][1]


def read_lines(path: Path) -> list[tuple[int, Any]]:
    """Return each value of a JSON Lines file, with its line number."""
    return list(json_values(read_text(path), repr(str(path))))


@contextmanager
def as_published(path: Path, place: str = "") -> Iterator[None]:
    """Turn a failure to parse in this block, such as a KeyError, into an error that says where."""
    try:
        yield
    except TomlensError:
        raise
    except (AttributeError, IndexError, KeyError, TypeError, ValueError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else str(error)
        where = f"{str(path)!r}, {place}" if place else repr(str(path))
        raise TomlensError(
            f"{where} is not laid out as published ({cause}). Get the file again, or read your own "
            "with tomlens.read_questions."
        ) from None


def distinct(options: Iterable[str]) -> list[str]:
    """Return the options stripped, and without repeats."""
    return list(dict.fromkeys(option.strip() for option in options))


class StoryGroups(dict[str, str]):
    """Maps each story to the name of its group, and numbers a new story when it is looked up.

    Questions on the same story get the same `group`, so that statistics count them as one scenario.
    """

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix

    def __missing__(self, story: str) -> str:
        return self.setdefault(story, f"{self._prefix}-{len(self):04}")
