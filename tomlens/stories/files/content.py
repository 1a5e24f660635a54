"""A file's bytes, text and JSON values, within the limits on size and nesting."""

import gzip
import json
import re
import zlib
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import chardet

from tomlens.errors import TomlensError, warn

MOST_BYTES = 500_000_000
MOST_CELLS = 20_000_000
MOST_DEPTH = 32
_SPACE = re.compile(r"\s*")


def check_size(size: int, path: Path) -> None:
    if size > MOST_BYTES:
        raise TomlensError(
            f"{str(path)!r} is over the limit of {MOST_BYTES / 1e6:,.0f} MB, once unpacked. "
            "Split it, or load it yourself and give the frame."
        )


def read_bytes(path: Path) -> bytes:
    """A file whose name ends in .gz is unpacked."""
    if not path.is_file():
        what = f"{str(path)!r} is a folder" if path.is_dir() else f"There is no file {str(path)!r}"
        raise TomlensError(f"{what}. Give the path of a file.")
    check_size(path.stat().st_size, path)
    if path.suffix.lower() != ".gz":
        return path.read_bytes()
    try:
        with gzip.open(path) as file:
            # Measured first, since a small file can unpack to any size.
            while file.read(2**24):
                check_size(file.tell(), path)
            file.rewind()
            return file.read()
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise TomlensError(f"{str(path)!r} is damaged ({error}). Get the file again.") from None


def read_text(path: Path, encoding: str | None = None) -> str:
    """With no byte-order mark, and with \\n for every line end."""
    content = read_bytes(path)
    era, size = chardet.EncodingEra.MODERN_WEB, len(content) + 1
    name = encoding or chardet.detect(content, encoding_era=era, max_bytes=size)["encoding"]
    try:
        text = content.decode(name or "utf-8")
    except LookupError:
        raise TomlensError(f"Unknown encoding {encoding!r}. Try 'cp1252' or 'gb18030'.") from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise TomlensError(
            f"Line {line} of {str(path)!r} is not {name or 'text'}. Save it as UTF-8, or give its "
            "encoding=."
        ) from None
    is_unicode = (name or "utf").lower().startswith(("utf", "ascii"))
    if not (encoding or is_unicode) and (found := re.search(r"[^\0-\x7f]", text)):
        start = max(text.rfind("\n", 0, found.start()) + 1, found.start() - 10)
        sample = text[start : found.start() + 20].splitlines()[0]
        warn(
            f"{str(path)!r} is not Unicode, and was read as {name}, which gives {sample!r}. If "
            "that is wrong, give its encoding=."
        )
    return re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))


def json_values(text: str, where: str) -> Iterator[tuple[int, Any]]:
    """Each value with its line: one for JSON, many for JSON Lines. A bare NaN is None."""
    decoder = json.JSONDecoder(object_pairs_hook=_object, parse_constant=lambda _: None)
    start, line, counted = 0, 1, 0
    while (start := _SPACE.match(text, start).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, start = decoder.raw_decode(text, start)
            check_depth(value)
        except json.JSONDecodeError as error:
            raise TomlensError(
                f"{where} is not JSON at line {error.lineno}, column {error.colno} ({error.msg}). "
                "Mend it there. JSON allows no comments and no comma after the last item."
            ) from None
        except RecursionError:
            raise TomlensError(
                f"{where}, from line {line}, is nested more than {MOST_DEPTH} deep. Flatten it."
            ) from None
        except ValueError as error:
            raise TomlensError(f"{where}, from line {line}: {error}") from None
        yield line, value


def check_depth(value: Any) -> None:
    level = [value]
    for _ in range(MOST_DEPTH + 1):
        nested = [v.values() if isinstance(v, dict) else v for v in level if _is_nested(v)]
        if not nested:
            return
        level = [member for members in nested for member in members]
    raise RecursionError


def _is_nested(value: Any) -> bool:
    return isinstance(value, dict | list)


def _object(members: list[tuple[str, Any]]) -> dict[str, Any]:
    found = dict(members)
    if len(found) < len(members):
        ((twice, _),) = Counter(key for key, _ in members).most_common(1)
        raise TomlensError(f"an object has the key {twice!r} twice. Remove one.")
    return found
