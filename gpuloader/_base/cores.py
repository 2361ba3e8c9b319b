"""Chooses how many threads a process uses by default."""

from __future__ import annotations

import math
import os
import re
import sys
from collections.abc import Iterator
from contextlib import suppress
from functools import cache
from pathlib import Path, PurePosixPath

# The default buffer cannot keep more threads busy, and each one costs memory in the allocator.
_MAX_DEFAULT_THREADS = 16

# The variables in which launchers give the number of ranks on this machine. A launcher that can run
# inside another's job is asked first: torchrun, Horovod, Open MPI, MPICH or Intel MPI, and MVAPICH.
_TORCHRUN_VARIABLE = "LOCAL_WORLD_SIZE"
_MPI_VARIABLES = (
    "HOROVOD_LOCAL_SIZE",
    "OMPI_COMM_WORLD_LOCAL_SIZE",
    "MPI_LOCALNRANKS",
    "MV2_COMM_WORLD_LOCAL_SIZE",
)


def cores_for_rank() -> int:
    """Return how many of the machine's cores this rank should use."""
    machine_cores = os.cpu_count() or 1
    allowed_cores = machine_cores
    if hasattr(os, "sched_getaffinity"):
        allowed_cores = len(os.sched_getaffinity(0))

    ranks = _first_positive_variable(_TORCHRUN_VARIABLE) or _ranks_of_lightning()
    if ranks:
        cores = allowed_cores // ranks
    else:
        # MPI and Slurm often bind each rank to cores of its own, which need no more dividing.
        ranks = _first_positive_variable(*_MPI_VARIABLES) or _ranks_of_slurm() or 1
        node_cores = _first_positive_variable("SLURM_CPUS_ON_NODE") or machine_cores
        cores = min(allowed_cores, node_cores // ranks)
    if quota := cpu_quota():
        cores = min(cores, math.ceil(quota) // ranks)
    return min(max(cores, 1), _MAX_DEFAULT_THREADS)


@cache
def cpu_quota(root: Path = Path("/")) -> float | None:
    """Return how many cores' worth of time the cgroups allow, as `docker --cpus` sets it."""
    quotas = []
    for folder in _cgroup_folders(root):
        with suppress(OSError, ValueError):  # cgroups version 2, where "max" is no limit
            quota, period = (folder / "cpu.max").read_text().split()
            quotas.append(int(quota) / int(period))
        with suppress(OSError, ValueError):  # version 1, where -1 is no limit
            quota = (folder / "cpu.cfs_quota_us").read_text()
            period = (folder / "cpu.cfs_period_us").read_text()
            quotas.append(int(quota) / int(period))
    return min((quota for quota in quotas if quota > 0), default=None)


def _cgroup_folders(root: Path) -> Iterator[Path]:
    """Yield the folders of this process's CPU cgroups and of all their ancestors.

    A container often has its cgroup mounted as the top folder.
    """
    with suppress(OSError, ValueError):
        for line in (root / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if not controllers:  # version 2
                mount = root / "sys/fs/cgroup"
            elif "cpu" in controllers.split(","):
                mount = root / "sys/fs/cgroup/cpu"
            else:
                continue
            cgroup = PurePosixPath(path.lstrip("/"))
            for folder in (cgroup, *cgroup.parents):
                yield mount / folder


def _first_positive_variable(*variables: str) -> int | None:
    """Return the value of the first environment variable that holds a positive integer."""
    for variable in variables:
        value = os.environ.get(variable, "")
        if value.isdecimal() and int(value) > 0:
            return int(value)
    return None


def _ranks_of_lightning() -> int | None:
    """Return the number of ranks that Lightning has started on this machine, if any.

    Lightning sets no such variable. It starts a rank for each GPU, or else all on one machine.
    """
    world_size = _first_positive_variable("WORLD_SIZE")
    if world_size is None or not {"LOCAL_RANK", "NODE_RANK"} <= os.environ.keys():
        return None
    torch = sys.modules.get("torch")
    gpus = torch.cuda.device_count() if torch else 0
    return min(world_size, gpus) if gpus else world_size


def _ranks_of_slurm() -> int | None:
    """Return the number of tasks that `srun` has started on this node, if any.

    Slurm lists them for all of a step's nodes. `4(x2),3` is two nodes with 4, then one with 3.
    """
    node_id = _first_positive_variable("SLURM_NODEID") or 0
    tasks_per_node = os.environ.get("SLURM_STEP_TASKS_PER_NODE", "")
    nodes_seen = 0
    for tasks, repeats in re.findall(r"([0-9]+)(?:\(x([0-9]+)\))?", tasks_per_node):
        nodes_seen += int(repeats or 1)
        if node_id < nodes_seen:
            return int(tasks)
    return None
