"""Reads this process's rank from the variables that torchrun, accelerate launch or MPI set."""

import os
from typing import NamedTuple

# The variables that hold the number of processes, this one's rank, and its rank on its machine.
_LAUNCHERS = (
    ("WORLD_SIZE", "RANK", "LOCAL_RANK"),
    ("PMI_SIZE", "PMI_RANK", "MPI_LOCALRANKID"),
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_LOCAL_RANK"),
)


class Process(NamedTuple):
    """The place of this process in a distributed run.

    Attributes:
        size: The number of processes.
        rank: This one's index among them.
        local_rank: Its index among those on its machine.
    """

    size: int = 1
    rank: int = 0
    local_rank: int = 0


def this_process() -> Process:
    """Return the place of this process. With no launcher, it is the only one."""
    for names in _LAUNCHERS:
        if names[0] in os.environ and names[1] in os.environ:
            return Process(*(int(os.environ.get(name, 0)) for name in names))
    return Process()
