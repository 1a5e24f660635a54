"""Belief stories as pairs of prompts. Text only: nothing here needs a model."""

from tomlens.stories.generators import (
    belief_vs_reality,
    control,
    false_belief,
    second_order,
    unexpected_contents,
    whose_belief,
)
from tomlens.stories.pair import Pair
from tomlens.stories.templates import from_template
from tomlens.stories.variations import vary
from tomlens.stories.views import questions, statements

__all__ = [
    "Pair",
    "belief_vs_reality",
    "control",
    "false_belief",
    "from_template",
    "questions",
    "second_order",
    "statements",
    "unexpected_contents",
    "vary",
    "whose_belief",
]
