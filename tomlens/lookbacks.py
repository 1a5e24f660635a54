"""The experiments of Prakash et al., "Language Models use Lookbacks to Track Beliefs" (2025).

In a *lookback*, a later token holds a pointer, attends to the earlier token with the matching
address, and fetches what is stored there. `run` tests one step of that account by copying
activations between two stories, and `overview` tests them all. This module only gathers the public
names; the code is in `studies/lookbacks/`.
"""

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
