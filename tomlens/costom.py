"""Find the layer that holds a dialogue's mental states, and tune a model to use them.

The method follows CoSToM (Li, Shi and Deng, arXiv 2604.10031). `trace` finds the layer, `align`
trains an adapter on the blocks up to it, `respond` writes the next turn, and `controls` compares
the training with simpler alternatives. This module only gathers the public names; the code is in
`studies/costom/`.
"""

from tomlens.studies.costom.align import align
from tomlens.studies.costom.alternatives import probe, restore, steering
from tomlens.studies.costom.controls import controls
from tomlens.studies.costom.judge import local_judge
from tomlens.studies.costom.respond import respond
from tomlens.studies.costom.trace import trace

__all__ = ["align", "controls", "local_judge", "probe", "respond", "restore", "steering", "trace"]
