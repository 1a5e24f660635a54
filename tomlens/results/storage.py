"""Reading and writing the files of results, and `Storable`, the base class of all that is saved.

A saved result is a safetensors file. Its numbers are tensors, and everything else, its
*description*, is JSON in one more tensor. Nothing is pickled, so opening a file runs no code.
`tomlens.load_result` opens such files through `read` and `restore`, and the checkpoints of long
runs use the same format. Tables are exported as CSV.
"""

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
from tomlens.results.schema import read_record, write_record
from tomlens.stories.files.delimited import guard
from tomlens.stories.items import plain

FORMAT_VERSION = 1
_DESCRIPTION = "description"
Arrays = dict[str, np.ndarray]
# Every class that can be saved, by the name that its files give it.
KINDS: dict[str, type["Storable"]] = {}


class Storable(ABC):
    """The base class of all that can be saved: a result, a steering, a mask or an adapter.

    A subclass sets `kind` and `record`, supplies `to_frame` and `deserialize`, and extends
    `serialize` with its own contents. `Result` does the last two for all results.

    Attributes:
        kind: The name by which files refer to the class. It must be unique, and never change.
        record: How the object was made.
    """

    kind: ClassVar[str]
    # Whether `record` is a whole `Record`, which is completed when an older file is read.
    has_full_record: ClassVar[bool] = False
    record: Any

    def __init_subclass__(cls) -> None:
        if "kind" in vars(cls):
            KINDS[cls.kind] = cls

    @classmethod
    @abstractmethod
    def deserialize(cls, described: dict[str, Any], arrays: Arrays) -> Self:
        """Rebuild the object from what `serialize` gave."""

    @abstractmethod
    def to_frame(self) -> pd.DataFrame:
        """The contents as a tidy table."""

    def serialize(self, arrays: Arrays) -> dict[str, Any]:
        """Describe this object as JSON data. Its numbers become new entries of `arrays`."""
        return {"kind": self.kind, "record": write_record(self.record)}

    def save(self, path: FilePath, *, overwrite: bool = False) -> Path:
        """Write a file that `tomlens.load_result` can open without the model.

        Args:
            path: Where to write. A result that was saved there earlier is replaced.
            overwrite: Replace any other file at `path` too.

        Returns:
            The path of the file.
        """
        return disk.write(path, encode(self), "result", overwrite=overwrite)

    def to_csv(self, path: FilePath, *, overwrite: bool = False) -> Path:
        """Write `to_frame()` as CSV. Text is guarded, so that no spreadsheet reads it as a formula.

        Args:
            path: Where to write. An earlier export is replaced, unless it has been changed since.
            overwrite: Replace any other file at `path` too.

        Returns:
            The path of the file.
        """
        return write_csv(path, [self.to_frame()], overwrite)


def restore(described: dict[str, Any], arrays: Arrays) -> Any:
    """Rebuild an object of any kind from what its `serialize` gave."""
    kind = KINDS[described["kind"]]
    record = read_record(described["record"], fill=kind.has_full_record)
    return kind.deserialize(described | {"record": record}, arrays)


def encode(stored: Storable) -> bytes:
    """The bytes of the file that holds this object."""
    arrays: Arrays = {}
    return encode_described(stored.serialize(arrays), arrays)


def encode_described(description: dict[str, Any], arrays: Arrays) -> bytes:
    """The bytes of a file that holds this description and these arrays, with a checksum."""
    text = json.dumps(description, default=plain)
    tensors = arrays | {_DESCRIPTION: np.frombuffer(text.encode(), np.uint8)}
    return save(tensors, {"tomlens_format": str(FORMAT_VERSION), "sha256": _checksum(tensors)})


def read(path: FilePath) -> tuple[dict[str, Any], Arrays]:
    """Read a file's description and arrays, after checking its format version and checksum."""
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
        raise _damaged(path) from None
    if version > FORMAT_VERSION:
        raise TomlensError(
            f"{str(path)!r} has format version {version}, and this tomlens reads up to "
            f"{FORMAT_VERSION}. Upgrade tomlens."
        )
    if metadata.get("sha256") != _checksum(tensors):
        raise _damaged(path)
    return json.loads(tensors.pop(_DESCRIPTION).tobytes()), tensors


def _damaged(path: FilePath) -> TomlensError:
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
    """Rebuild the dataset that `pack` described."""
    return xr.Dataset(
        {name: (v["dims"], arrays[v["tensor"]]) for name, v in packed["variables"].items()},
        {name: (c["dims"], c["values"], c["attrs"]) for name, c in packed["coords"].items()},
    )


def write_csv(path: FilePath, frames: Iterable[pd.DataFrame], overwrite: bool) -> Path:
    """Write frames that have the same columns as one CSV table."""
    return disk.write(path, encode_csv(frames), "table", overwrite=overwrite)


def encode_csv(frames: Iterable[pd.DataFrame]) -> Iterator[bytes]:
    """The bytes of one CSV table, made a frame at a time from frames with the same columns."""

    def as_text(value: Any) -> Any:
        return guard(value) if isinstance(value, str) else value

    for number, frame in enumerate(frames):
        safe = frame.rename(columns=as_text)
        for column in safe.select_dtypes(exclude=["number", "bool"]):
            safe[column] = safe[column].map(as_text)
        # Without the byte-order mark, Excel reads UTF-8 as the local code page.
        yield safe.to_csv(index=False, header=not number).encode("utf-8" if number else "utf-8-sig")
