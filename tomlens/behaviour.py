"""Behavioural tests of theory of mind, small enough that a model can be scored and patched."""

from tomlens.studies.behaviour.frozen import freeze_reasoning
from tomlens.studies.behaviour.study import TESTS, embedding_baseline, pairs, run

__all__ = ["TESTS", "embedding_baseline", "freeze_reasoning", "pairs", "run"]
