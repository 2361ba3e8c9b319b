"""A process uses its share of the machine's cores as its default number of threads."""

import os
import sys
from types import SimpleNamespace

import pytest

from gpuloader._base import cores

# Lightning starts a rank for each GPU, and the machine in these tests has four.
LIGHTNING = {"WORLD_SIZE": "8", "LOCAL_RANK": "1", "NODE_RANK": "0"}


@pytest.mark.parametrize(
    ("environment", "allowed_cores", "quota", "expected"),
    [
        ({}, 32, None, 16),
        ({}, 6, None, 6),
        ({}, 32, 2.5, 3),
        ({"LOCAL_WORLD_SIZE": "4"}, 32, None, 8),
        ({"LOCAL_WORLD_SIZE": "4"}, 32, 8, 2),
        ({"LOCAL_WORLD_SIZE": "64"}, 32, None, 1),
        ({"LOCAL_WORLD_SIZE": "many"}, 8, None, 8),
        ({"LOCAL_WORLD_SIZE": "4", "SLURM_STEP_TASKS_PER_NODE": "1"}, 16, None, 4),
        (LIGHTNING, 32, None, 8),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "8"}, 32, None, 4),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "8"}, 4, None, 4),  # each rank has its own 4 cores
        ({"MPI_LOCALNRANKS": "4"}, 32, None, 8),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),8", "SLURM_NODEID": "1"}, 32, None, 8),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x2),8", "SLURM_NODEID": "2"}, 32, None, 4),
        ({"SLURM_STEP_TASKS_PER_NODE": "4", "SLURM_CPUS_ON_NODE": "12"}, 12, None, 3),
        ({"SLURM_STEP_TASKS_PER_NODE": "4", "SLURM_CPUS_ON_NODE": "12"}, 3, None, 3),
        ({"SLURM_TASKS_PER_NODE": "4"}, 8, None, 8),  # a batch script runs alone
    ],
)
def test_a_rank_gets_its_share_of_32_cores(
    monkeypatch, environment, allowed_cores, quota, expected
):
    torch_with_four_gpus = SimpleNamespace(cuda=SimpleNamespace(device_count=lambda: 4))
    monkeypatch.setattr(os, "environ", environment)
    monkeypatch.setattr(os, "cpu_count", lambda: 32)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(allowed_cores), raising=False)
    monkeypatch.setattr(cores, "cpu_quota", lambda: quota)
    monkeypatch.setitem(sys.modules, "torch", torch_with_four_gpus)
    found = cores.cores_for_rank()
    monkeypatch.undo()  # pytest needs the real environment
    assert found == expected


@pytest.mark.parametrize(
    ("cgroups", "files", "expected"),
    [
        ("0::/", {"cpu.max": "250000 100000"}, 2.5),
        ("0::/", {"cpu.max": "max 100000"}, None),
        ("0::/pod/job", {"pod/cpu.max": "200000 100000", "pod/job/cpu.max": "max 100000"}, 2),
        (
            "3:cpuset:/x\n2:cpu,cpuacct:/docker/1",
            {"cpu/cpu.cfs_quota_us": "50000", "cpu/cpu.cfs_period_us": "100000"},
            0.5,
        ),
        ("2:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "100000"}, None),
        (None, {}, None),
    ],
)
def test_the_cpu_quota_is_read_from_cgroups_of_either_version(tmp_path, cgroups, files, expected):
    contents = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    if cgroups is not None:
        contents["proc/self/cgroup"] = cgroups
    for name, text in contents.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert cores.cpu_quota(tmp_path) == expected
