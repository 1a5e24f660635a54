"""Opening a saved result of any kind."""

from typing import Any

from tomlens.errors import TomlensError
from tomlens.results import storage
from tomlens.results.ablation_study import AblationStudy
from tomlens.results.across_models import AcrossModels
from tomlens.results.alignment_controls import Controls
from tomlens.results.answers import Answers
from tomlens.results.behaviour import Behaviour
from tomlens.results.circuit import Circuit
from tomlens.results.dialogues import Replies
from tomlens.results.evaluation import Evaluation
from tomlens.results.interchange import Interchange
from tomlens.results.layer_trace import Trace
from tomlens.results.localization import Localization
from tomlens.results.lora import Lora
from tomlens.results.masks import Mask, Selection
from tomlens.results.overview import Overview
from tomlens.results.probes import Probes
from tomlens.results.readings import Attribution, Readings
from tomlens.results.result import Result
from tomlens.results.robustness import Robustness
from tomlens.results.steering import Steering
from tomlens.results.steering_study import SteeringStudy
from tomlens.results.subspace import Subspace
from tomlens.results.sweep import Difference, Sweep
from tomlens.results.validation import Validation

_CLASSES: tuple[type[Result], ...] = (
    Sweep,
    Difference,
    Evaluation,
    Validation,
    Probes,
    Answers,
    SteeringStudy,
    Readings,
    Attribution,
    Circuit,
    Interchange,
    Subspace,
    Overview,
    Behaviour,
    Robustness,
    Localization,
    AblationStudy,
    AcrossModels,
    Trace,
    Replies,
    Controls,
)
_KINDS = {cls._kind: cls for cls in _CLASSES}
_EDITS: dict[str, Any] = {cls._kind: cls for cls in (Steering, Mask, Selection, Lora)}


def load_result(path: storage.FilePath) -> Any:
    """Open a file written by a result's `save`. It needs no model, and runs no stored code."""
    description, arrays = storage.read(path)

    def build(described: dict[str, Any]) -> Result:
        if described["kind"] not in _KINDS:
            raise TomlensError(
                f"{str(path)!r} holds a {described['kind']!r} result, which this tomlens does "
                "not know. Upgrade tomlens."
            )
        kind = _KINDS[described["kind"]]
        return kind(
            storage.unpack(described["data"], arrays),
            [kind._read_item(item) for item in described[f"{kind._axis}s"]],
            described["record"],
            {name: build(part) for name, part in described["parts"].items()},
        )

    if description["kind"] == "checkpoint":
        raise TomlensError(f"{str(path)!r} is part of a checkpoint. Repeat its run to resume it.")
    if description["kind"] in _EDITS:
        return _EDITS[description["kind"]]._load(description, arrays)
    return build(description)
