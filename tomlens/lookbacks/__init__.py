"""The experiments of Prakash et al., "Language Models use Lookbacks to Track Beliefs" (2025)."""

from tomlens.lookbacks.catalogue import EXPERIMENTS as _EXPERIMENTS
from tomlens.lookbacks.generalisation import bigtom
from tomlens.lookbacks.studies import block, cases, overview, run, subspace, trace
from tomlens.stories.causaltom import causal_model

EXPERIMENTS = tuple(_EXPERIMENTS)
__all__ = [
    "EXPERIMENTS",
    "bigtom",
    "block",
    "cases",
    "causal_model",
    "overview",
    "run",
    "subspace",
    "trace",
]
