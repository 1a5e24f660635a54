"""Generators of belief stories and dialogues, and ways to vary and convert them.

All of this is text: nothing here needs a model.
"""

from tomlens.stories.dialogues.generators import negotiations, persuasions
from tomlens.stories.dialogues.views import twins
from tomlens.stories.generate.generators import (
    belief_vs_reality,
    control,
    false_belief,
    second_order,
    unexpected_contents,
    whose_belief,
)
from tomlens.stories.generate.templates import from_template
from tomlens.stories.generate.variations import vary
from tomlens.stories.pair import Pair
from tomlens.stories.views import questions, statements

__all__ = [
    "Pair",
    "belief_vs_reality",
    "control",
    "false_belief",
    "from_template",
    "negotiations",
    "persuasions",
    "questions",
    "second_order",
    "statements",
    "twins",
    "unexpected_contents",
    "vary",
    "whose_belief",
]
