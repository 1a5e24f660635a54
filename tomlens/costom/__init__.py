"""After CoSToM: find the layer that a dialogue's mental states are read from, and tune to it."""

from tomlens.costom.aligning import align
from tomlens.costom.comparing import controls
from tomlens.costom.judging import local_judge
from tomlens.costom.readings import probe, restore, steering
from tomlens.costom.responding import respond
from tomlens.costom.tracing import trace

__all__ = ["align", "controls", "local_judge", "probe", "respond", "restore", "steering", "trace"]
