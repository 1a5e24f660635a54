"""`Statement`, a labelled text on which probes are trained and tested.

Two labels are usual. "oracle" says whether the text's claim is true in the story, and "protagonist"
whether the main character believes it. A probe is trained on the split "fit", the best heads or
layers are chosen on "select", and accuracy is reported on "test".
"""

import json
from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from tomlens.errors import TomlensError
from tomlens.stories.conversation import Text, as_prompt, check_prompt
from tomlens.stories.items import check_common, check_items, plain
from tomlens.stories.pair import Part, Range, check_span_name, locate_part

Label = int | str | bool
SPLITS = ("fit", "select", "test")


@dataclass(frozen=True)
class Statement:
    """A text, usually a story and then a claim, with the labels that a probe should predict.

    Attributes:
        text: What the model reads: a text, or a list of messages as in a `Pair`.
        labels: Such as `{"oracle": 1, "protagonist": 0}`: whether the claim is true, and whether
            the character believes it. A label is a whole number, a bool or a string.
        group: The name of the scenario. Statements that share it stay in one split.
        meta: Plain values by which `result.by(key)` can break a result down.
        split: "fit", "select" or "test", where a data set fixes that.
        spans: Maps a name to a part of the text at which probes can read: a substring that occurs
            once, or a `(start, end)` range of characters.

    Examples:
        >>> text = "Anna does not see the key go to the bag. Belief: The key is in the bag."
        >>> statement = tomlens.Statement(text, {"oracle": 1, "protagonist": 0}, group="key")
    """

    text: Text
    labels: Mapping[str, Label]
    group: str | int | None = None
    _: KW_ONLY
    meta: Mapping[str, Any] | None = None
    split: str | None = None
    spans: Mapping[str, Part] | None = None

    def __post_init__(self) -> None:
        object.__setattr__(self, "text", as_prompt(self.text))


def check_statements(statements: Iterable[Statement]) -> list[Statement]:
    """Check that these are valid statements, and return them as a list."""
    return check_items(statements, Statement, "text, labels, group", check_statement)


def check_statement(statement: Statement) -> None:
    """Raise unless the statement is valid."""
    check_prompt("text", statement.text)
    if statement.labels is None:
        raise TomlensError("labels must be a dict whose keys are strings.")
    if statement.split not in (*SPLITS, None):
        raise TomlensError(f"split is {statement.split!r}. Use 'fit', 'select', 'test' or None.")
    check_common(statement, ("labels", "meta", "spans"))
    statement_ranges(statement)


def statement_ranges(statement: Statement) -> dict[str, Range]:
    """Return each span's range of characters in the statement's text."""
    return {
        check_span_name(name): locate_part(name, part, statement.text, "statement's")
        for name, part in (statement.spans or {}).items()
    }


def label_of(statement: Statement, target: str) -> Label:
    """Return the label named `target`. Unless it is given, "joint" is 2 × oracle + protagonist."""
    labels = statement.labels
    if target == "joint" and target not in labels and {"oracle", "protagonist"} <= set(labels):
        views = [label_of(statement, view) for view in ("oracle", "protagonist")]
        if not set(views) <= {0, 1}:
            raise TomlensError("'joint' needs 'oracle' and 'protagonist' to be 0 or 1.")
        return 2 * int(views[0]) + int(views[1])
    if target not in labels:
        raise TomlensError(
            f"the label {target!r} is missing. Add it, or probe one of: "
            f"{', '.join(map(repr, labels)) or 'none'}."
        )
    # A round trip through JSON gives a NumPy number the type that it has after saving.
    label = json.loads(json.dumps(labels[target], default=plain))
    if isinstance(label, float) and label.is_integer():
        return int(label)
    if not isinstance(label, int | str):
        raise TomlensError(
            f"the label {target!r} is {label!r}. Probes classify: use a whole number or a string."
        )
    return label
