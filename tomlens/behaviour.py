"""Behavioural tests of theory of mind, small enough that a model can be scored and patched.

`run` puts one of `TESTS` to a model, and `pairs` makes that test's clean and corrupt prompts for
activation patching. This module only gathers the public names; the code is in `studies/behaviour/`.
"""

from tomlens.studies.behaviour.frozen import freeze_reasoning
from tomlens.studies.behaviour.study import TESTS, embedding_baseline, pairs, run

__all__ = ["TESTS", "embedding_baseline", "freeze_reasoning", "pairs", "run"]
