"""Reading Parquet files, the format in which Hugging Face publishes data sets.

`sources.py` calls this. A `ClassLabel` column stores each class as a number, and the file's
metadata lists the names, which the caller puts in place of the numbers.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from tomlens.errors import TomlensError
from tomlens.stories.files.content import MAX_CELLS, check_size


def read_parquet(path: Path) -> tuple[Iterator[dict[str, Any]], dict[str, list[str]]]:
    """Return the rows, and the class names of each column that is a Hugging Face `ClassLabel`."""
    import pyarrow as pa
    from pyarrow import parquet

    check_size(path.stat().st_size, path)
    batches, size = [], 0
    try:
        with parquet.ParquetFile(path) as file:
            if file.metadata.num_rows * file.metadata.num_columns > MAX_CELLS:
                raise TomlensError(
                    f"{str(path)!r} has {file.metadata.num_rows:,} rows, and so is over the limit "
                    f"of {MAX_CELLS:,} cells. Load it yourself, and give a part of the frame."
                )
            # Read in small batches, since a small file can unpack to any size.
            for batch in file.iter_batches(256):
                check_size(size := size + batch.nbytes, path)
                batches.append(batch)
            described = json.loads((file.schema_arrow.metadata or {}).get(b"huggingface", "{}"))
    except (OSError, pa.ArrowException) as error:
        raise TomlensError(f"{str(path)!r} is damaged ({error}). Get the file again.") from None
    features = described.get("info", {}).get("features", {})
    classes = {name: one["names"] for name, one in features.items() if "names" in one}
    return (row for batch in batches for row in batch.to_pylist()), classes
