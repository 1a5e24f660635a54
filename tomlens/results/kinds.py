"""Opening a saved result of any kind."""

from typing import Any

from tomlens.errors import TomlensError
from tomlens.results import storage
from tomlens.results.evaluation import Evaluation
from tomlens.results.result import Result
from tomlens.results.sweep import Difference, Sweep
from tomlens.results.validation import Validation
from tomlens.stories.pair import from_json

_CLASSES: tuple[type[Result], ...] = (Sweep, Difference, Evaluation, Validation)
_KINDS = {cls._kind: cls for cls in _CLASSES}


def load_result(path: storage.FilePath) -> Any:
    """Open a file written by a result's `save`. It needs no model, and runs no stored code."""
    description, arrays = storage.read(path)

    def build(described: dict[str, Any]) -> Result:
        if described["kind"] not in _KINDS:
            raise TomlensError(
                f"{str(path)!r} holds a {described['kind']!r} result, which this tomlens does "
                "not know. Upgrade tomlens."
            )
        return _KINDS[described["kind"]](
            storage.unpack(described["data"], arrays),
            [from_json(pair) for pair in described["pairs"]],
            described["record"],
            {name: build(part) for name, part in described["parts"].items()},
        )

    return build(description)
