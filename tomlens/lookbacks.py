"""The experiments of Prakash et al., "Language Models use Lookbacks to Track Beliefs" (2025)."""

from tomlens.studies.lookbacks.bigtom import bigtom
from tomlens.studies.lookbacks.catalogue import EXPERIMENTS as _EXPERIMENTS
from tomlens.studies.lookbacks.options import LookbackOptions
from tomlens.studies.lookbacks.stimuli import causal_model
from tomlens.studies.lookbacks.study import block, cases, overview, run, subspace, trace

EXPERIMENTS = tuple(_EXPERIMENTS)
__all__ = [
    "EXPERIMENTS",
    "LookbackOptions",
    "bigtom",
    "block",
    "cases",
    "causal_model",
    "overview",
    "run",
    "subspace",
    "trace",
]
