"""Published benchmarks by name: from a file, or downloaded and checked against a pinned hash."""

import codecs
from os import PathLike
from pathlib import Path
from typing import NamedTuple

from tomlens.errors import TomlensError, check_choice
from tomlens.stories.bigtom import BigToM


class Source(NamedTuple):
    file: str
    url: str
    sha256: str


SOURCES = {
    "bigtom": Source(
        "bigtom.csv",
        "https://raw.githubusercontent.com/cicl-stanford/procedural-evals-tom/fe647d680bdd/"
        "data/bigtom/bigtom.csv",
        "a14884fbff5b61d3fa194ab166764b553ab795fcb1359e69d1282eadf3011a46",
    )
}


def read_benchmark(
    name: str, path: str | PathLike[str] | None = None, *, compat: bool = False
) -> BigToM:
    """Read a benchmark as a sequence of questions, with `.pairs()` and `.statements()`.

    Args:
        name: "bigtom" (Gandhi, Fränken, Gerstenberg and Goodman, 2023; MIT licence).
        path: The file or its folder. By default it is downloaded once, into the user's cache or
            the folder that TOMLENS_CACHE names.
        compat: Restore the flaws of Zhu, Zhang and Wang's code, to compare with their figures.
    """
    check_choice("benchmark", name, SOURCES)
    check_choice("compat", compat, (False, True))
    source = SOURCES[name]
    file = _download(source) if path is None else Path(path).expanduser()
    file = file / source.file if file.is_dir() else file
    if not file.is_file():
        raise TomlensError(
            f"There is no file {str(file)!r}. Give the path of {source.file}, or none to download."
        )
    return BigToM(_decode(file), compat)


def _decode(file: Path) -> str:
    content = file.read_bytes()
    is_wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return content.decode("utf-16" if is_wide else "utf-8-sig")
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise TomlensError(f"Line {line} of {str(file)!r} is not UTF-8. Save it as that.") from None


def _download(source: Source) -> Path:
    import pooch

    cache = pooch.create(
        pooch.os_cache("tomlens"),
        base_url="",
        env="TOMLENS_CACHE",
        registry={source.file: f"sha256:{source.sha256}"},
        urls={source.file: source.url},
    )
    try:
        return Path(cache.fetch(source.file))
    except (OSError, ValueError) as error:
        cause = error if isinstance(error, OSError) else "its hash is not the pinned one"
        raise TomlensError(
            f"Cannot download {source.url} ({cause}). Get {source.file} another way, and give "
            "its path."
        ) from None
