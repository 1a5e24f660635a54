"""Writing files safely. This module alone decides whether a path may be written.

A file is replaced only if tomlens wrote it, as the same `Kind` of file, and nobody has changed it
since, as far as that kind can show. A saved result is recognised by a key in its header, and an
HTML page by a final comment that holds its hash. For tables, figures and stimuli (files of
prompts), and for all that a command writes, a hidden file in the folder keeps a *receipt* with the
file's SHA-256.

The command line also passes `run`, an id of the command and its settings. A command may then
replace its own earlier output, but not that of a different run.
"""

import hashlib
import json
import os
import shutil
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from tomlens.errors import TomlensError

FilePath = str | os.PathLike[str]
Kind = Literal["result", "table", "stimuli", "page", "figure", "circuit"]
RECEIPTS = ".tomlens-written"

# The suffixes of each kind of file, its usual one first.
_SUFFIXES: dict[Kind, tuple[str, ...]] = {
    "result": (".tomlens", ".safetensors"),
    "table": (".csv", ".txt"),
    "stimuli": (".csv", ".tsv", ".json", ".jsonl", ".xlsx"),
    "page": (".html", ".htm"),
    "figure": (".pdf", ".svg", ".png"),
    "circuit": (".json",),
}
# Any other suffix, such as that of "alpha_0.5", is taken for a part of the name.
_KNOWN_SUFFIXES = {suffix for suffixes in _SUFFIXES.values() for suffix in suffixes} | {
    *(".xls", ".xlsm", ".ods", ".parquet", ".ndjson", ".xml", ".yaml", ".yml", ".toml"),
    *(".py", ".ipynb", ".md", ".tex", ".doc", ".docx", ".pptx", ".jpg", ".jpeg"),
    *(".gz", ".zip", ".tar", ".pt", ".pth", ".pkl", ".npy", ".npz", ".nc", ".h5"),
}
# The part of an error message that says which call writes which kind of file.
_WRITERS = (
    ".save(path) writes .tomlens, .to_csv(path) .csv, .plot().write_html(path) .html, and "
    "tomlens.save_figure .pdf, .svg or .png"
)


class Receipt(NamedTuple):
    """A note that tomlens wrote a file. `run` identifies the command run that wrote it, if any."""

    name: str
    kind: str
    sha256: str
    run: str | None


def check_writable(
    path: FilePath, kind: Kind, *, overwrite: bool = False, run: str | None = None
) -> Path:
    """Raise unless a file of this kind may be written at `path`, and return the resolved path.

    With `run`, an existing file must also have been written by that run of a command.
    """
    target, suffix = Path(path).expanduser().resolve(), Path(path).suffix.lower()
    if suffix in _KNOWN_SUFFIXES and suffix not in _SUFFIXES[kind]:
        raise TomlensError(
            f"Cannot write a {kind} to {str(path)!r}, since {suffix} is another kind of file. End "
            f"the name in {_SUFFIXES[kind][0]}. For other kinds, {_WRITERS}."
        )
    folder = next(parent for parent in (*target.parents, target) if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        cause = "read-only" if folder.is_dir() else "a file"
        raise TomlensError(
            f"Cannot write {str(path)!r}: {str(folder)!r} is {cause}. Choose another folder."
        )
    if not target.exists():
        return target
    if not target.is_file() or not os.access(target, os.W_OK):
        cause = "it is read-only" if target.is_file() else "it is a folder or a device"
        raise TomlensError(f"Cannot write {str(path)!r}: {cause}. Choose another name.")
    if not (overwrite or target.stat().st_size == 0 or _is_ours(target, kind, run)):
        writer = "this run" if run else f"tomlens as a {kind}" if kind != "stimuli" else "tomlens"
        raise TomlensError(
            f"{str(path)!r} exists, and was not written by {writer}, or has been changed since. "
            f"Choose another {'folder' if run else 'name'}, or replace it with overwrite=True "
            "(--overwrite on the command line)."
        )
    return target


def write(
    path: FilePath,
    content: bytes | Iterable[bytes],
    kind: Kind,
    *,
    overwrite: bool = False,
    run: str | None = None,
) -> Path:
    """Write a file, given whole or in pieces, if `check_writable` allows it. Return its path."""
    target = check_writable(path, kind, overwrite=overwrite, run=run)
    digest = hashlib.sha256()

    def pieces() -> Iterable[bytes]:
        for piece in [content] if isinstance(content, bytes) else content:
            digest.update(piece)
            yield piece
        if kind == "page":
            yield (signature := _signature(digest.hexdigest()))
            digest.update(signature)
        # Add the receipt before the file is moved into place, so that no interrupt can lose it.
        if run or kind not in ("result", "page"):
            add_receipt(target.parent, Receipt(target.name, kind, digest.hexdigest(), run))

    replace_atomically(target, pieces())
    return Path(path).expanduser()


def replace_atomically(target: Path, pieces: Iterable[bytes]) -> None:
    """Write a file so that an interrupt leaves either the old file or the whole new one.

    The file keeps its mode. There is no check, so call this directly only in a folder that tomlens
    keeps for itself, such as a checkpoint.
    """
    partial = target.parent / f".{uuid.uuid4().hex}.part"
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        with partial.open("xb") as file:
            if target.exists():
                shutil.copymode(target, partial)
            file.writelines(pieces)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(target)
    finally:
        partial.unlink(missing_ok=True)


def add_receipt(folder: Path, receipt: Receipt) -> None:
    """Append a receipt to a folder's list. Appending lets several processes share the folder."""
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / RECEIPTS).open("a", encoding="ascii") as file:
        file.write(f"{json.dumps(receipt)}\n")


def receipts(folder: Path) -> list[Receipt]:
    """Return the receipts of what tomlens has written into a folder, skipping damaged lines."""
    found, listed = [], folder / RECEIPTS
    for line in listed.read_bytes().splitlines() if listed.is_file() else ():
        with suppress(TypeError, ValueError):
            found.append(Receipt(*json.loads(line)))
    return found


def _is_ours(target: Path, kind: Kind, run: str | None) -> bool:
    """Whether tomlens wrote this file, and it is unchanged as far as its kind can show."""
    if run is None and kind == "result":
        with target.open("rb") as file:
            # The file is safetensors: 8 bytes of length, then JSON that begins with the metadata.
            start = file.read(256)[8:]
        return start.startswith(b'{"__metadata__":') and b'"tomlens_format"' in start
    if run is None and kind == "page":
        page, length = target.read_bytes(), len(_signature("0" * 64))
        return page[-length:] == _signature(hashlib.sha256(page[:-length]).hexdigest())
    with target.open("rb") as file:
        ours = target.name, kind, hashlib.file_digest(file, "sha256").hexdigest()
    return any(one[:3] == ours and run in (None, one.run) for one in receipts(target.parent))


def _signature(sha256: str) -> bytes:
    """Return the HTML comment that ends a page, and that holds the hash of the rest of it."""
    return f"\n<!-- Written by tomlens. SHA-256 of all above: {sha256} -->\n".encode()
