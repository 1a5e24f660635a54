"""Find the units that respond to mental states, remove them, and see what suffers."""

from tomlens.localizers.ablation import default_sets, study
from tomlens.localizers.arrays import cross_validate, select
from tomlens.localizers.comparison import across_models
from tomlens.localizers.localizing import LOCALIZERS, localize
from tomlens.stories.localizing.suites import stimuli

__all__ = [
    "LOCALIZERS",
    "across_models",
    "cross_validate",
    "default_sets",
    "localize",
    "select",
    "stimuli",
    "study",
]
