"""A loader follows some launchers, warns of others, and warns when ranks disagree."""

import json
import sys
import warnings
from types import SimpleNamespace

import pytest

from gpuloader import Loader
from tests.helpers import column_of, torchrun

IDS = {"id": range(8)}


def test_horovod_is_asked_once_initialised_and_its_variables_are_used_before(monkeypatch):
    monkeypatch.setenv("HOROVOD_RANK", "1")
    monkeypatch.setenv("HOROVOD_SIZE", "4")
    horovod = SimpleNamespace(is_initialized=lambda: False, rank=lambda: 1, size=lambda: 2)
    monkeypatch.setitem(sys.modules, "horovod.torch", horovod)
    assert column_of(Loader(IDS, 3)) == [2, 3]
    horovod.is_initialized = lambda: True
    assert column_of(Loader(IDS, 3)) == [4, 5, 6, 7]


@pytest.mark.parametrize(
    ("rank_variable", "size_variable"),
    [
        ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
        ("PMI_RANK", "PMI_SIZE"),
        ("SLURM_PROCID", "SLURM_NTASKS"),
    ],
)
def test_tasks_with_no_process_group_are_warned_once(monkeypatch, rank_variable, size_variable):
    monkeypatch.setenv(rank_variable, "1")
    monkeypatch.setenv(size_variable, "4")
    loader = Loader(IDS, 3)
    with pytest.warns(UserWarning, match=f"{size_variable} shows 4 tasks.*rank and world_size"):
        assert column_of(loader) == list(range(8))
    with warnings.catch_warnings(action="error"):
        list(loader)
        list(Loader(IDS, 3, world_size=1))
        monkeypatch.setenv(size_variable, "1")
        list(Loader(IDS, 3))


def test_a_rank_whose_seed_or_data_differs_is_warned_once(tmp_path):
    script = """
        import json, pathlib, sys, warnings
        import torch.distributed as dist
        from gpuloader import Loader

        def warnings_of_two_passes(rows=20, **options):
            with warnings.catch_warnings(record=True, action="always") as caught:
                loader = Loader({"id": range(rows)}, 2, **options)
                list(loader)
                list(loader)
            return [str(warning.message) for warning in caught]

        dist.init_process_group("gloo")
        rank = dist.get_rank()
        if rank == 1:
            dist.barrier()  # so rank 0 finishes alone, which it could not if it waited
        else:
            warnings_of_two_passes(9, world_size=1)
        found = {
            "same order": [
                *warnings_of_two_passes(shuffle=True),
                *warnings_of_two_passes(30, shuffle=True, seed=1),
                *warnings_of_two_passes(seed=rank),  # without a shuffle, the seed does not matter
            ],
            "other seed": warnings_of_two_passes(shuffle=True, seed=rank),
            "other data": warnings_of_two_passes(20 + rank),
            "not sharded": warnings_of_two_passes(20 + rank, world_size=1),
        }
        if rank == 0:
            dist.barrier()
        pathlib.Path(sys.argv[1], f"{rank}.json").write_text(json.dumps(found))
        dist.barrier()
        dist.destroy_process_group()
    """
    result = torchrun(2, tmp_path, script, tmp_path)
    assert result.returncode == 0, result.stderr

    on_rank_0 = json.loads((tmp_path / "0.json").read_text())
    assert not any(on_rank_0.values())
    on_rank_1 = json.loads((tmp_path / "1.json").read_text())
    assert on_rank_1["same order"] == []
    assert on_rank_1["not sharded"] == []
    (seed_warning,) = on_rank_1["other seed"]
    assert "seed is 1 here and 0 there" in seed_warning
    (data_warning,) = on_rank_1["other data"]
    assert "the data differs" in data_warning
