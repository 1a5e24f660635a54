"""Downloading benchmarks from pinned commits, and checking each file against its SHA-256.

`read_benchmark` calls `download` when it is given no path. tomlens ships none of the data.
`sources.json`, beside this file, pins each benchmark's address and the hash of each file.
"""

import hashlib
import json
import zipfile
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple
from urllib.parse import quote

from tomlens.disk import replace_atomically
from tomlens.errors import TomlensError, warn


class Source(NamedTuple):
    """Where a benchmark is published, as listed in sources.json.

    Attributes:
        url: The address of the files' folder, or of a zip archive that holds them.
        files: The SHA-256 of each file, by name.
        partial: What these files hold, if they are only a part of the benchmark.
    """

    url: str
    files: dict[str, str]
    partial: str = ""


_PINNED = json.loads(files(__package__).joinpath("sources.json").read_bytes())
SOURCES = {name: Source(**fields) for name, fields in _PINNED.items()}


def download(name: str) -> Path:
    """Download a benchmark into the cache, unless it is there already, and return its folder."""
    import pooch

    if name not in SOURCES:
        raise TomlensError(f"{name} has no pinned source. Get it from its authors; give its path.")
    source = SOURCES[name]
    cache = pooch.create(
        pooch.os_cache("tomlens"),
        base_url="",
        env="TOMLENS_CACHE",
        registry={f"{name}/{file}": f"sha256:{sha}" for file, sha in source.files.items()},
        urls={f"{name}/{file}": f"{source.url}/{quote(file)}" for file in source.files},
    )
    try:
        _set_changed_files_aside(source, cache.abspath / name)
        if source.url.endswith(".zip"):
            _unpack(pooch, source, cache.abspath / name)
        else:
            for file in cache.registry:
                cache.fetch(file)
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        cause = "its hash is not the pinned one" if isinstance(error, ValueError) else error
        raise TomlensError(
            f"Cannot download {source.url} ({cause}). Get {name} another way, and give its path."
        ) from None
    if source.partial:
        warn(f"The download of {name} has {source.partial}. For all of it, give its folder.")
    return cache.abspath / name


def _set_changed_files_aside(source: Source, folder: Path) -> None:
    """Rename cached files that are not the pinned ones, since they may hold a user's changes."""
    for file, pinned in source.files.items():
        path = folder / file
        if path.is_file() and (found := hashlib.sha256(path.read_bytes()).hexdigest()) != pinned:
            aside = path.rename(folder / f"{file}.changed-{found[:8]}")
            warn(f"{str(path)!r} was not the published file. It is now {aside.name!r}.")


def _unpack(pooch: Any, source: Source, folder: Path) -> None:
    """Download a zip archive, and extract and check the listed files. The zip has no hash."""

    def is_pinned(file: str, content: bytes) -> bool:
        return hashlib.sha256(content).hexdigest() == source.files[file]

    if not (wanted := [file for file in source.files if not (folder / file).is_file()]):
        return
    with TemporaryDirectory() as scratch:
        pooch.HTTPDownloader()(source.url, f"{scratch}/archive.zip", None)
        with zipfile.ZipFile(f"{scratch}/archive.zip") as archive:
            for file in wanted:
                copies = (archive.read(m) for m in archive.namelist() if Path(m).name == file)
                if (content := next((c for c in copies if is_pinned(file, c)), None)) is None:
                    raise ValueError(file)
                replace_atomically(folder / file, [content])
