"""How many threads a process should use by default."""

from __future__ import annotations

import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

# The default buffer has work for no more, and each thread costs memory in the allocator.
_MAX_DEFAULT_THREADS = 16

# Where each launcher tells how many ranks it has started on this machine. One that runs inside
# another's job comes first: torchrun, Horovod, Open MPI, MPICH and Intel MPI, and MVAPICH.
_LOCAL_SIZE_VARIABLES = (
    "LOCAL_WORLD_SIZE",
    "HOROVOD_LOCAL_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "MV2_COMM_WORLD_LOCAL_SIZE",
)


def cores_for_rank() -> int:
    """This rank's share of the machine."""
    machine = os.cpu_count() or 1
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else machine
    if ranks := _number_in(*_LOCAL_SIZE_VARIABLES[:1]) or _ranks_of_lightning():
        share = allowed // ranks
    else:
        # These launchers often bind each rank to cores of its own, which need no more dividing.
        ranks = _number_in(*_LOCAL_SIZE_VARIABLES[1:]) or _ranks_of_slurm() or 1
        share = min(allowed, (_number_in("SLURM_CPUS_ON_NODE") or machine) // ranks)
    if quota := cpu_quota():
        share = min(share, math.ceil(quota) // ranks)
    return min(max(share, 1), _MAX_DEFAULT_THREADS)


@cache
def cpu_quota(root: Path = Path("/")) -> float | None:
    """The cores' worth of time that this process's cgroups allow, as `docker --cpus` sets it."""
    quotas = []
    for folder in _cgroup_folders(root):
        with suppress(OSError, ValueError):  # "max" is no limit
            quota, period = (folder / "cpu.max").read_text().split()
            quotas.append(int(quota) / int(period))
        with suppress(OSError, ValueError):  # version 1, where -1 is no limit
            quota, period = (
                (folder / f"cpu.cfs_{name}_us").read_text() for name in ("quota", "period")
            )
            quotas.append(int(quota) / int(period))
    return min((quota for quota in quotas if quota > 0), default=None)


def _cgroup_folders(root: Path) -> Iterator[Path]:
    """Its own and those above it. A container often has its own mounted as the top one."""
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers or "cpu" in controllers.split(","):
                mount = root / "sys/fs/cgroup" / ("cpu" if controllers else "")
                own = PurePosixPath(path.lstrip("/"))
                yield from (mount / folder for folder in (own, *own.parents))


def _number_in(*variables: str) -> int | None:
    values = (os.environ.get(variable, "") for variable in variables)
    return next((int(value) for value in values if value.isdecimal() and int(value)), None)


def _ranks_of_lightning() -> int | None:
    """It sets no count for each machine, but starts a rank for each GPU, or else all on one."""
    world_size = _number_in("WORLD_SIZE")
    if world_size is None or not {"LOCAL_RANK", "NODE_RANK"} <= os.environ.keys():
        return None
    torch = sys.modules.get("torch")
    return min(world_size, (torch and torch.cuda.device_count()) or world_size)


def _ranks_of_slurm() -> int | None:
    """Within `srun`, a list such as `4(x2),3` has the tasks on each of the step's nodes."""
    node = _number_in("SLURM_NODEID") or 0
    listed = os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")
    for tasks, nodes in re.findall(r"([0-9]+)(?:\(x([0-9]+)\))?", listed):
        node -= int(nodes or 1)
        if node < 0:
            return int(tasks)
    return None
