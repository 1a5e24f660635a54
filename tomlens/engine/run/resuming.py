"""Opening a checkpoint, for a run that can be shown to be the one that it holds."""

from collections.abc import Iterable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from tomlens.disk import FilePath
from tomlens.engine.model.fingerprints import NoFingerprintError, digest, digest_model
from tomlens.engine.run.checkpoint import Checkpoint
from tomlens.engine.run.experiment import Experiment
from tomlens.engine.runners.jobs import Item, Job, Pass
from tomlens.engine.runners.metrics import check_finite
from tomlens.engine.runners.reference import ReferenceRunner
from tomlens.engine.text.tokens import TokenPair
from tomlens.errors import TomlensError, warn

# Reading every weight takes seconds, and one call may open many checkpoints.
_MODELS: WeakKeyDictionary[Experiment, str] = WeakKeyDictionary()


def open_checkpoint(
    experiment: Experiment, folder: FilePath | None, record: dict[str, Any], items: Iterable[Item]
) -> Checkpoint | None:
    """The checkpoint in `folder`, for the run that has this record and these tokens.

    A folder of another run is an error. A run that has no fingerprint gets no checkpoint.
    """
    if folder is None:
        return None
    edits = experiment.edits
    steps = [(str(step), step.value, step.units) for step in edits.steps]
    try:
        if experiment not in _MODELS:
            _MODELS[experiment] = digest_model(experiment.view)
        digests = {
            "model": _MODELS[experiment],
            "edits": digest([steps, [dict(one.factors) for one in edits.low_rank]]),
            "metric's code": digest(experiment.metric),
            "tokens": digest([(item.prompt, item.answers) for item in items]),
        }
    except NoFingerprintError as cause:
        warn(
            f"No checkpoint is read or kept: this run depends on {cause}, so a later one could not "
            "be shown to be the same. To resume, use edits in place of hooks, and functions of "
            "numbers and tensors alone."
        )
        return None
    known = {key: record[key] for key in ("dtype", "weight_processing", "format", "metric", "seed")}
    return Checkpoint(
        folder, digests | {"stimuli": record["stimuli_hash"]} | record["arguments"] | known
    )


def check_first_pair(experiment: Experiment, checkpoint: Checkpoint, pair: TokenPair) -> None:
    """Score one pair as the checkpoint's run did, to catch a change in the libraries' own code."""
    job = Job(pair.clean.item, [Pass(pair.clean.item), Pass(pair.corrupt.item)])
    (ours,) = ReferenceRunner(experiment.view).score([job], [experiment.metric], lambda _: None)
    check_finite(pair.name, ours)
    if (saved := checkpoint.read_if_whole("witness")) is None:
        return checkpoint.write("witness", {}, {"scores": ours})
    rounding = experiment.view.tolerance
    if abs(ours - saved[1]["scores"]).max() > 0.01 * np.ptp(ours) + rounding * abs(ours).max():
        raise TomlensError(
            f"The checkpoint {str(checkpoint.folder)!r} is of another run: its first pair scored "
            "otherwise. Restore that run's model and libraries, or give a new folder."
        )
