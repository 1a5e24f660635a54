"""`Choice`: the state of the controls of the explorer, the notebook widget of `tomlens.explore`.

The explorer shows the heatmap of a patching *sweep*, which patches one *site* (a kind of
activation, such as "head") in every layer, at the tokens that `at` names. The user clicks a *cell*
of the heatmap to inspect it, and selects heads to ablate or steer. `widget.py` takes a `Choice` as
a snapshot of the controls, and `session.py` computes what it asks for.
"""

from dataclasses import dataclass

from tomlens.edits.interventions import scale
from tomlens.edits.sites import PER_HEAD
from tomlens.methods.steering.contrast import contrast_steering
from tomlens.reporting.calls import Call

Head = tuple[int, int]
# A sweep at the last token or at all tokens covers only the prompt. This maps its `at` to that of
# an edit at the same tokens which also goes on through the generated reply.
_SCOPES = {"last": "reply", "all": "everywhere"}
# The sites whose heads have an attention pattern. Keys and values may be shared among heads.
SITES_WITH_PATTERN = ("head", "q", "pattern")


@dataclass(frozen=True)
class Choice:
    """What the user has chosen on the screen.

    Attributes:
        site: The site of the sweep.
        at: The tokens that the sweep patches, such as "last", "all" or a named span of the prompt.
        cell: The clicked cell's index on the sweep's axes. It is empty until one is clicked.
        pair: The index of the pair whose text is shown.
        heads: The heads selected for editing.
        action: "ablate" or "steer".
        strength: The slider: the share of the heads' output removed, or the steering's multiple.
    """

    site: str
    at: str
    cell: tuple[int, ...]
    pair: int
    heads: tuple[Head, ...]
    action: str
    strength: float

    @property
    def head(self) -> Head | None:
        """The clicked cell as a head, if the sweep is over heads."""
        return (self.cell[0], self.cell[1]) if self.cell and self.site in PER_HEAD else None

    @property
    def is_at_span(self) -> bool:
        """Whether `at` names a span of the story, so that an edit needs the pairs to find it."""
        return self.at not in _SCOPES

    @property
    def edit(self) -> Call:
        """The call that makes the edit. The caller adds the heads.

        To steer, the caller also adds the model and the pairs, and multiplies the result by
        `strength`. The vector is the mean activation on clean prompts minus that on corrupt ones.
        """
        place = {"site": self.site, "at": _SCOPES.get(self.at, self.at)}
        if self.action == "ablate":
            return Call(scale, {"factor": round(1 - self.strength, 6), **place})
        return Call(contrast_steering, {**place, "read_at": self.at})
