"""The translation between a result's record in memory and its form in a saved file.

The *record* is the dict that says how a result was made (`record.py`). `storage.py` writes and
reads every record through these two functions, so the record in memory may change while the files
stay in format version 1. If a field is renamed in the code, translate its name here, in both
directions, and never rename it in the file: what users have saved must keep opening.
"""

from collections.abc import Mapping
from typing import Any


def write_record(record: Mapping[str, Any]) -> dict[str, Any]:
    """The record as a file holds it. So far, every field is stored under its own name."""
    return dict(record)


def read_record(stored: Mapping[str, Any], *, fill: bool = True) -> dict[str, Any]:
    """The record that a file holds.

    Args:
        stored: What `write_record` gave, in this or an earlier version of tomlens.
        fill: Add the fields of `Record` that older files lack. Steerings, masks and adapters can
            be built without running a model, so their records need not have those fields.
    """
    added: dict[str, Any] = {"notes": [], "edits": []} if fill else {}
    return {**stored, **{key: value for key, value in added.items() if key not in stored}}
