"""Launchers that we follow, those that we only warn of, and ranks that disagree."""

import json
import sys
import warnings
from types import SimpleNamespace

import pytest

from gpuloader import Loader
from tests.helpers import column_of, torchrun

IDS = {"id": range(8)}


def test_horovod(monkeypatch):
    monkeypatch.setenv("HOROVOD_RANK", "1")
    monkeypatch.setenv("HOROVOD_SIZE", "4")
    horovod = SimpleNamespace(is_initialized=lambda: False, rank=lambda: 1, size=lambda: 2)
    monkeypatch.setitem(sys.modules, "horovod.torch", horovod)
    assert column_of(Loader(IDS, 3)) == [2, 3]
    horovod.is_initialized = lambda: True
    assert column_of(Loader(IDS, 3)) == [4, 5, 6, 7]


@pytest.mark.parametrize(
    ("rank", "size"),
    [
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        ("PMI_RANK", "PMI_SIZE"),
        ("SLURM_PROCID", "SLURM_NTASKS"),
    ],
)
def test_tasks_with_no_group_are_warned_once(monkeypatch, rank, size):
    monkeypatch.setenv(rank, "1")
    monkeypatch.setenv(size, "4")
    loader = Loader(IDS, 3)
    with pytest.warns(UserWarning, match=f"{size} shows 4 tasks.*rank and world_size"):
        assert column_of(loader) == list(range(8))
    with warnings.catch_warnings(action="error"):
        list(loader), list(Loader(IDS, 3, world_size=1))
        monkeypatch.setenv(size, "1")
        list(Loader(IDS, 3))


def test_ranks_that_differ_are_told(tmp_path):
    script = """
        import json, pathlib, sys, warnings, torch.distributed as group
        from gpuloader import Loader

        def warned(rows=20, **options):
            with warnings.catch_warnings(record=True, action="always") as caught:
                loader = Loader({"id": range(rows)}, 2, **options)
                list(loader), list(loader)
            return [str(each.message) for each in caught]

        group.init_process_group("gloo")
        rank = group.get_rank()
        if rank == 1:
            group.barrier()  # so rank 0 finishes alone, which it could not if it waited
        else:
            warned(9, world_size=1)
        found = {
            "same": warned(shuffle=True) + warned(30, shuffle=True, seed=1) + warned(seed=rank),
            "seed": warned(shuffle=True, seed=rank),
            "data": warned(20 + rank),
            "own": warned(20 + rank, world_size=1),
        }
        if rank == 0:
            group.barrier()
        pathlib.Path(sys.argv[1], f"{rank}.json").write_text(json.dumps(found))
        group.barrier()
        group.destroy_process_group()
    """
    result = torchrun(2, tmp_path, script, tmp_path)
    assert result.returncode == 0, result.stderr
    first, second = (json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2))
    assert not any(first.values())
    assert second["same"] == second["own"] == []
    assert ["seed is 1 here and 0 there" in each for each in second["seed"]] == [True]
    assert ["the data differs" in each for each in second["data"]] == [True]
