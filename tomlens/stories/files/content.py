"""A file's bytes, text and JSON values, within the limits on size and nesting."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tomlens.errors import TomlensError, warn

MOST_BYTES = 500_000_000
MOST_DEPTH = 32
_SPACE = re.compile(r"\s*")
# Excel's plain CSV is Windows-1252 in the West. Any bytes would decode as that, so it is ruled out
# by runs of high bytes (another script), UTF-8 letters, and bytes that it leaves undefined.
_NOT_WESTERN = re.compile(
    rb"[\x80-\xff]{4}|[\xc2\xc3][\x80-\xbf]|\xe2\x80|[\0\x81\x8d\x8f\x90\x9d]"
)


def check_size(size: int, path: Path) -> None:
    if size > MOST_BYTES:
        raise TomlensError(
            f"{str(path)!r} holds {size / 1e6:,.0f} MB, over the limit of {MOST_BYTES / 1e6:,.0f} "
            "MB. Split it, or load it yourself and give the frame."
        )


def read_bytes(path: Path) -> bytes:
    if not path.is_file():
        what = f"{str(path)!r} is a folder" if path.is_dir() else f"There is no file {str(path)!r}"
        raise TomlensError(f"{what}. Give the path of a file.")
    check_size(path.stat().st_size, path)
    return path.read_bytes()


def read_text(path: Path, encoding: str | None = None) -> str:
    """With no byte-order mark, and with \\n for every line end."""
    content = read_bytes(path)
    try:
        text = content.decode(encoding or json.detect_encoding(content))
    except LookupError:
        raise TomlensError(f"Unknown encoding {encoding!r}. Try 'cp1252' or 'gb18030'.") from None
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        fault = f"Line {line} of {str(path)!r} is not {encoding or error.encoding.upper()}."
        if encoding or _NOT_WESTERN.search(content):
            raise TomlensError(f"{fault} Save it as UTF-8, or give its encoding=.") from None
        text = content.decode("cp1252")
        word = text[max(0, error.start - 10) : error.start + 10]
        warn(f"{fault} As Windows-1252 it has {word!r}. If that is wrong, give its encoding=.")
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
        keys = [key for key, _ in members]
        twice = next(key for key in found if keys.count(key) > 1)
        raise TomlensError(f"an object has the key {twice!r} twice. Remove one.")
    return found
