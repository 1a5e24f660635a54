"""The record of a result: which model, stimuli and arguments it was made with.

Every result keeps such a dict as `.record`, and saves it in its file. `new_record` starts one, and
`Experiment.record` (`engine/run/experiment.py`) adds what is known of the model. The *stimuli* are
the inputs of the run, most often pairs of a clean and a corrupt prompt, which are a pair's two
*sides*. A *group* is the stimuli that share a story.
"""

import hashlib
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from typing import Any, Generic, NotRequired, TypedDict, TypeVar

from tomlens.stories.items import to_json

Arguments = TypeVar("Arguments")


class Kept(TypedDict):
    """With only="correct", the number of `pairs` that were kept, out `of` the number given."""

    pairs: int
    of: int


class Record(TypedDict, Generic[Arguments]):
    """How a result was made. Each kind of result declares its `Arguments`, and may add fields.

    A result that no model made, such as a comparison of models, lacks the model's fields.

    Attributes:
        stimuli_hash: A SHA-256 of the stimuli.
        versions: The versions of tomlens, torch, TransformerLens and transformers.
        arguments: The method's own arguments, as they were resolved.
        notes: What the method noticed as it ran, and what a reader should know.
        rounding_noise: In half precision, the largest rounding error that a sample of scores had.
        edits: A description of each edit that held in every run.
        left_out: A sentence on the layers that were skipped because they lack the activation in
            question, as in a model where only some layers have attention.
        kept: With only="correct", how many pairs the model got right on both sides.
        both_wrong: With only="correct", how many pairs it got wrong on both sides.
        groups_given: With only="correct", how many groups there were before any pair was dropped.
    """

    stimuli_hash: str
    versions: dict[str, str]
    seed: int
    arguments: Arguments
    notes: list[str]
    rounding_noise: float | None
    edits: list[str]
    model: NotRequired[str]
    model_class: NotRequired[str]
    revision: NotRequired[str | None]
    dtype: NotRequired[str]
    compute_dtype: NotRequired[str]
    device: NotRequired[str]
    weight_processing: NotRequired[str]
    format: NotRequired[dict[str, Any]]
    engine: NotRequired[str]
    metric: NotRequired[str]
    left_out: NotRequired[str]
    kept: NotRequired[Kept]
    both_wrong: NotRequired[int]
    groups_given: NotRequired[int]


def new_record(
    items: Sequence[Any], seed: int, arguments: Arguments, notes: Iterable[str] = ()
) -> Record[Arguments]:
    """The part of a record that needs no model."""
    packages = ("tomlens", "torch", "transformer-lens", "transformers")
    return Record(
        stimuli_hash=hash_stimuli(items),
        versions={package: version(package) for package in packages},
        seed=int(seed),
        arguments=arguments,
        notes=list(notes),
        rounding_noise=None,
        edits=[],
    )


def hash_stimuli(items: Sequence[Any]) -> str:
    """A SHA-256 of the stimuli, in their order."""
    return hashlib.sha256("\n".join(map(to_json, items)).encode()).hexdigest()
