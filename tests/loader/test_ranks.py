"""A loader finds its rank, and real processes share an epoch over loopback."""

import json

import numpy as np
import pytest

from gpuloader import Loader
from tests.helpers import column_of, free_port, run_together, torchrun, write

IDS = {"id": np.arange(12)}


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(("rows_by_file", "steps"), [((225, 150, 7), 6), ((1000,), 16)])
def test_uneven_files_give_equal_steps(tmp_path, rows_by_file, steps, shuffle):
    for index, rows in enumerate(rows_by_file):
        first_id = sum(rows_by_file[:index])
        write(tmp_path / f"{index}.parquet", {"id": first_id + np.arange(rows)})
    loaders = [Loader(tmp_path, 16, shuffle=shuffle, rank=rank, world_size=4) for rank in range(4)]
    ids = []
    for loader in loaders:
        batches = list(loader)
        assert len(batches) == len(loader) == steps
        ids += column_of(batches)
    assert sorted(ids) == list(range(sum(rows_by_file)))


def tf_config(job, index):
    """Return the environment of one task in a TensorFlow cluster of a chief and two workers."""
    cluster = {"chief": ["127.0.0.1:1"], "worker": ["127.0.0.1:2", "127.0.0.1:3"]}
    return {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": job, "index": index}})}


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({"RANK": "1", "WORLD_SIZE": "3"}, range(4, 8)),
        ({"WORLD_SIZE": "3"}, range(12)),
        (tf_config("chief", 0), range(4)),
        (tf_config("worker", 1), range(8, 12)),
        (tf_config("evaluator", 0), range(12)),
    ],
)
def test_ranks_are_found_when_a_pass_starts(monkeypatch, environment, expected):
    loader = Loader(IDS, 2)
    batches = iter(loader)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert column_of(batches) == list(expected)
    assert len(loader) == len(expected) // 2
    assert column_of(Loader(IDS, 2, world_size=1)) == list(range(12))


def test_a_rank_beyond_the_world_size_is_refused(monkeypatch):
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(ValueError, match="RANK and WORLD_SIZE"):
        Loader(IDS, 2)


def test_ddp_killed_on_two_processes_resumes_on_three(tmp_path):
    columns = {"id": range(1003), "x": np.ones(1003, "f4")}
    path = write(tmp_path / "x.parquet", columns, row_group_size=90)
    script = """
        import json, os, pathlib, signal, sys
        import torch, torch.distributed as dist
        from gpuloader.torch import Loader

        path = sys.argv[1]
        folder = pathlib.Path(sys.argv[2])
        die_at = int(sys.argv[3])

        loader = Loader(path, 16, shuffle=True, buffer_bytes=20_000)
        dist.init_process_group("gloo")
        del os.environ["RANK"]  # so that only the process group can tell
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        if (folder / "state").exists():
            loader.load_state_dict(json.loads((folder / "state").read_text()))
        for step, (features, _) in enumerate(loader, 1):
            model(features["x"][:, None]).sum().backward()  # hangs unless the steps are equal
            with (folder / f"{die_at}-{dist.get_rank()}.ids").open("a") as file:
                print(*features["id"].tolist(), file=file)
            if step == die_at:
                if dist.get_rank() == 1:
                    (folder / "state").write_text(json.dumps(loader.state_dict()))
                dist.barrier()
                os.kill(os.getpid(), signal.SIGKILL)
        dist.destroy_process_group()
    """
    die_at = 11
    killed_run = torchrun(2, tmp_path, script, path, tmp_path, die_at)
    assert "SIGKILL" in killed_run.stderr
    never = 0  # steps count from 1
    resumed_run = torchrun(3, tmp_path, script, path, tmp_path, never)
    assert resumed_run.returncode == 0, resumed_run.stderr

    # A log has a line for each step. Those of the resumed run sort first.
    logs = [log_path.read_text() for log_path in sorted(tmp_path.glob("*.ids"))]
    assert [log.count("\n") for log in logs] == [14, 14, 14, die_at, die_at]
    ids = [int(word) for log in logs for word in log.split()]
    assert sorted(ids) == list(range(1003))


def test_jax_processes_each_get_their_share():
    pytest.importorskip("jax")
    script = """
        import sys, jax, gpuloader
        from gpuloader.jax import Loader

        loader = gpuloader.Loader({"id": range(6)}, 2)
        address = f"127.0.0.1:{sys.argv[1]}"
        rank = int(sys.argv[2])
        jax.config.update("jax_cpu_collectives_implementation", None)
        jax.distributed.initialize(address, 2, rank, coordinator_bind_address=address)
        features, _ = Loader({"id": range(6)}, 3).peek()
        print([batch["id"].tolist() for batch in loader], features["id"])
    """
    port = free_port()
    assert run_together(script, [(port, 0), (port, 1)]) == [
        "[[0, 1], [2]] [0 1 2]\n",
        "[[3, 4], [5]] [3 4 5]\n",
    ]
