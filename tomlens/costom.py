"""After CoSToM: find the layer that a dialogue's mental states are read from, and tune to it."""

from tomlens.studies.costom.align import align
from tomlens.studies.costom.alternatives import probe, restore, steering
from tomlens.studies.costom.controls import controls
from tomlens.studies.costom.judge import local_judge
from tomlens.studies.costom.respond import respond
from tomlens.studies.costom.trace import trace

__all__ = ["align", "controls", "local_judge", "probe", "respond", "restore", "steering", "trace"]
