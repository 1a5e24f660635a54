"""Reading a file as bytes, text or JSON values, within limits on its size and nesting.

The readers of users' files and of benchmarks share these functions. The limits make a huge or
deeply nested file raise a clear error before it exhausts the memory or the stack.
"""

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

MAX_BYTES = 500_000_000
MAX_CELLS = 20_000_000
MAX_DEPTH = 32
_SPACE = re.compile(r"\s*")


def check_size(size: int, path: Path) -> None:
    """Raise if `size`, the number of bytes in a file once it is unpacked, is over the limit."""
    if size > MAX_BYTES:
        raise TomlensError(
            f"{str(path)!r} is over the limit of {MAX_BYTES / 1e6:,.0f} MB, once unpacked. "
            "Split it, or load it yourself and give the frame."
        )


def read_bytes(path: Path) -> bytes:
    """Return a file's content, unpacked if its name ends in .gz."""
    if not path.is_file():
        what = f"{str(path)!r} is a folder" if path.is_dir() else f"There is no file {str(path)!r}"
        raise TomlensError(f"{what}. Give the path of a file.")
    check_size(path.stat().st_size, path)
    if path.suffix.lower() != ".gz":
        return path.read_bytes()
    try:
        with gzip.open(path) as file:
            # Measure it before holding it in memory, since a small file can unpack to any size.
            while file.read(2**24):
                check_size(file.tell(), path)
            file.rewind()
            return file.read()
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise TomlensError(f"{str(path)!r} is damaged ({error}). Get the file again.") from None


def read_text(path: Path, encoding: str | None = None) -> str:
    """Return a file's text, with no byte-order mark and with all line ends as line feeds.

    Without `encoding` it is detected, with a warning if it is not Unicode.
    """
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
    """Yield each JSON value with its line number: one for JSON, many for JSON Lines.

    A bare NaN becomes None. `where` names the text in errors.
    """
    decoder = json.JSONDecoder(object_pairs_hook=_unique_keys, parse_constant=lambda _: None)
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
                f"{where}, from line {line}, is nested more than {MAX_DEPTH} deep. Flatten it."
            ) from None
        except ValueError as error:
            raise TomlensError(f"{where}, from line {line}: {error}") from None
        yield line, value


def check_depth(value: Any) -> None:
    """Raise a RecursionError if lists and dicts are nested more than `MAX_DEPTH` deep."""
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        if not (nested := [one for one in level if isinstance(one, dict | list)]):
            return
        level = [v for one in nested for v in (one.values() if isinstance(one, dict) else one)]
    raise RecursionError


def _unique_keys(members: list[tuple[str, Any]]) -> dict[str, Any]:
    """Return a JSON object as a dict, and raise if it has a key twice."""
    found = dict(members)
    if len(found) < len(members):
        ((twice, _),) = Counter(key for key, _ in members).most_common(1)
        raise TomlensError(f"an object has the key {twice!r} twice. Remove one.")
    return found
