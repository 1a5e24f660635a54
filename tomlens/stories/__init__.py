"""Generators of belief stories and dialogues, and ways to vary and convert them.

These are the texts that tomlens runs models on. Most generators return `Pair`s: a clean and a
corrupt prompt, such as a false-belief story and its true-belief version, with the answer to each.
`questions` and `statements` convert pairs to multiple-choice questions and to labelled texts for
probes. Nothing here needs a model.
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
