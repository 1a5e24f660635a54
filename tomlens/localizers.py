"""Find the units that respond to mental states, ablate them, and see which abilities suffer."""

from tomlens.studies.localizers.ablation import default_sets, study
from tomlens.studies.localizers.arrays import cross_validate, select
from tomlens.studies.localizers.comparison import across_models
from tomlens.studies.localizers.localize import LOCALIZERS, localize
from tomlens.studies.localizers.stimuli.suites import stimuli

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
