"""Result files: safetensors, with the description as JSON in one more tensor. Never pickle."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import pandas as pd
import xarray as xr
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from tomlens import disk
from tomlens.disk import FilePath
from tomlens.errors import TomlensError
from tomlens.stories.files.delimited import guard
from tomlens.stories.items import plain

FORMAT_VERSION = 1
_DESCRIPTION = "description"
Arrays = dict[str, np.ndarray]
# Every class that can be saved, by the name that its files give it.
KINDS: dict[str, type["Storable"]] = {}


class Storable(ABC):
    """What can be saved and exported: a result, a steering, a mask or an adapter."""

    kind: ClassVar[str]

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            KINDS[cls.kind] = cls

    @classmethod
    @abstractmethod
    def deserialize(cls, described: dict[str, Any], arrays: Arrays) -> Self:
        """The inverse of `serialize`."""

    @abstractmethod
    def to_frame(self) -> pd.DataFrame: ...

    @abstractmethod
    def serialize(self, arrays: Arrays) -> dict[str, Any]:
        """All that a file holds but the numbers, which become new entries of `arrays`."""

    def save(self, path: FilePath, *, overwrite: bool = False) -> Path:
        """Write a file that `tomlens.load_result` opens with no model.

        It replaces an earlier saved result. Any other file needs `overwrite=True`.
        """
        return disk.write(path, encode(self), "result", overwrite=overwrite)

    def to_csv(self, path: FilePath, *, overwrite: bool = False) -> Path:
        """Write `to_frame()`, with text that a spreadsheet keeps as text.

        It replaces an earlier export that is unchanged. Any other file needs `overwrite=True`.
        """
        return write_csv(path, [self.to_frame()], overwrite)


def encode(stored: Storable) -> bytes:
    arrays: Arrays = {}
    return encode_described(stored.serialize(arrays), arrays)


def encode_described(description: dict[str, Any], arrays: Arrays) -> bytes:
    text = json.dumps(description, default=plain)
    tensors = arrays | {_DESCRIPTION: np.frombuffer(text.encode(), np.uint8)}
    return save(tensors, {"tomlens_format": str(FORMAT_VERSION), "sha256": _checksum(tensors)})


def read(path: FilePath) -> tuple[dict[str, Any], Arrays]:
    source = Path(path).expanduser()
    if not source.is_file():
        raise TomlensError(f"There is no file {str(path)!r}. Give the path of a saved result.")
    if source.suffix.lower() == ".csv":
        raise TomlensError(f"{str(path)!r} is an export. Open the file that .save(path) wrote.")
    try:
        with safe_open(source, framework="numpy") as file:
            metadata = file.metadata() or {}
            version = int(metadata["tomlens_format"])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, KeyError, TypeError, ValueError):
        raise damaged(path) from None
    if version > FORMAT_VERSION:
        raise TomlensError(
            f"{str(path)!r} has format version {version}, and this tomlens reads up to "
            f"{FORMAT_VERSION}. Upgrade tomlens."
        )
    if metadata.get("sha256") != _checksum(tensors):
        raise damaged(path)
    return json.loads(tensors.pop(_DESCRIPTION).tobytes()), tensors


def damaged(path: FilePath) -> TomlensError:
    return TomlensError(
        f"{str(path)!r} is damaged, or is not a tomlens result. Copy it again from its source, "
        "or repeat the run."
    )


def _checksum(tensors: Arrays) -> str:
    digest = hashlib.sha256()
    for name, array in sorted(tensors.items()):
        digest.update(json.dumps([name, array.dtype.name, array.shape]).encode())
        digest.update(array.tobytes())
    return digest.hexdigest()


def pack(data: xr.Dataset, arrays: Arrays) -> dict[str, Any]:
    """Describe a dataset: its labels as JSON, its numbers as new entries of `arrays`."""
    variables = {}
    for name, variable in data.data_vars.items():
        key = f"{len(arrays)}.{name}"
        arrays[key] = np.ascontiguousarray(variable.values)
        variables[name] = {"dims": variable.dims, "tensor": key}
    coords = {
        name: {"dims": coord.dims, "values": coord.values.tolist(), "attrs": coord.attrs}
        for name, coord in data.coords.items()
    }
    return {"variables": variables, "coords": coords}


def unpack(packed: dict[str, Any], arrays: Arrays) -> xr.Dataset:
    return xr.Dataset(
        {name: (v["dims"], arrays[v["tensor"]]) for name, v in packed["variables"].items()},
        {name: (c["dims"], c["values"], c["attrs"]) for name, c in packed["coords"].items()},
    )


def write_csv(path: FilePath, frames: Iterable[pd.DataFrame], overwrite: bool) -> Path:
    return disk.write(path, encode_csv(frames), "table", overwrite=overwrite)


def encode_csv(frames: Iterable[pd.DataFrame]) -> Iterator[bytes]:
    """One table from frames that have the same columns, a frame at a time."""

    def as_text(value: Any) -> Any:
        return guard(value) if isinstance(value, str) else value

    for number, frame in enumerate(frames):
        safe = frame.rename(columns=as_text)
        for column in safe.select_dtypes(exclude=["number", "bool"]):
            safe[column] = safe[column].map(as_text)
        # Without the byte-order mark, Excel reads UTF-8 as the local code page.
        yield safe.to_csv(index=False, header=not number).encode("utf-8" if number else "utf-8-sig")
