"""Finding the ranks, and real processes that share an epoch over loopback."""

import json

import numpy as np
import pytest

from gpuloader import Loader
from tests.helpers import column_of, free_port, run_together, torchrun, write

IDS = {"id": np.arange(12)}


@pytest.mark.parametrize("shuffle", [False, True])
@pytest.mark.parametrize(("files", "steps"), [((225, 150, 7), 6), ((1000,), 16)])
def test_uneven_files_give_equal_steps(tmp_path, files, steps, shuffle):
    for index, rows in enumerate(files):
        write(tmp_path / f"{index}.parquet", {"id": np.arange(rows) + sum(files[:index])})
    loaders = [Loader(tmp_path, 16, shuffle=shuffle, rank=rank, world_size=4) for rank in range(4)]
    ranks = [list(loader) for loader in loaders]
    assert {len(each) for each in (*ranks, *loaders)} == {steps}
    assert sorted(column_of(batch for each in ranks for batch in each)) == list(range(sum(files)))


def tf_config(job, index):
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
    assert (column_of(batches), len(loader)) == (list(expected), len(expected) // 2)
    assert column_of(Loader(IDS, 2, world_size=1)) == list(range(12))


def test_ranks_that_make_no_sense(monkeypatch):
    monkeypatch.setenv("RANK", "3")
    monkeypatch.setenv("WORLD_SIZE", "3")
    with pytest.raises(ValueError, match="RANK and WORLD_SIZE"):
        Loader(IDS, 2)


def test_ddp_killed_on_two_processes_and_resumed_on_three(tmp_path):
    data = write(
        tmp_path / "x.parquet", {"id": range(1003), "x": np.ones(1003, "f4")}, row_group_size=90
    )
    script = """
        import json, os, signal, sys, pathlib, torch, torch.distributed as dist
        from gpuloader.torch import Loader

        data, folder, die_at = sys.argv[1], pathlib.Path(sys.argv[2]), int(sys.argv[3])
        loader = Loader(data, 16, shuffle=True, buffer_bytes=20_000)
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
    assert "SIGKILL" in torchrun(2, tmp_path, script, data, tmp_path, 11).stderr
    result = torchrun(3, tmp_path, script, data, tmp_path, 0)
    assert result.returncode == 0, result.stderr
    logs = [path.read_text() for path in sorted(tmp_path.glob("*.ids"))]
    assert [log.count("\n") for log in logs] == [14, 14, 14, 11, 11]
    assert sorted(map(int, " ".join(logs).split())) == list(range(1003))


def test_jax_processes():
    pytest.importorskip("jax")
    script = """
        import sys, jax, gpuloader
        from gpuloader.jax import Loader

        loader = gpuloader.Loader({"id": range(6)}, 2)
        address = f"127.0.0.1:{sys.argv[1]}"
        jax.config.update("jax_cpu_collectives_implementation", None)
        jax.distributed.initialize(address, 2, int(sys.argv[2]), coordinator_bind_address=address)
        features, _ = Loader({"id": range(6)}, 3).peek()
        print([batch["id"].tolist() for batch in loader], features["id"])
    """
    port = free_port()
    assert run_together(script, [(port, 0), (port, 1)]) == [
        "[[0, 1], [2]] [0 1 2]\n",
        "[[3, 4], [5]] [3 4 5]\n",
    ]
