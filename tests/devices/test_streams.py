"""Ordering, cost and memory of the GPU path, on the simulated GPU."""

import contextlib
import gc
from collections import deque

import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
from click.testing import CliRunner

import gpuloader.jax
import gpuloader.tensorflow
import gpuloader.torch
from gpuloader import Dataset, Loader
from gpuloader._cli.doctor import doctor
from gpuloader._devices import release_gpu_memory
from gpuloader._loader import planner
from tests.helpers import column_of, loader_threads, write
from tests.stand_ins import machine, memory, pylibcudf, queues, runtime

with contextlib.suppress(ModuleNotFoundError):  # these tests are then deselected
    import cupy
    from cupy import cuda

pytestmark = pytest.mark.usefixtures("simulated")

IDS = np.arange(6000)
LOADERS = {"cupy": Loader, "torch": gpuloader.torch.Loader, "tf": gpuloader.tensorflow.Loader}


@pytest.fixture(autouse=True)
def checked_kernels(simulated):
    """The first use of a device has launches and waits of its own."""
    for gpu in range(machine.GPUS):
        Loader({"x": [1]}, 1, device=f"cuda:{gpu}").peek()
        gc.collect(0)
        release_gpu_memory(gpu)
    simulated.reset()


def address_of_ids(framework, batch):
    if framework == "cupy":
        return batch["id"].data.ptr
    return np.from_dlpack(batch[0]["id"]).ctypes.data


def slow_loop(framework, source, stream_for=lambda step: contextlib.nullcontext(), **settings):
    """The ids that a loop reads if its GPU work runs long after it has dropped each batch."""
    # 40 int64 are a multiple of 64 bytes, so that TensorFlow too shares the block's memory.
    loader = LOADERS[framework](source, 40, buffer_bytes=128_000, threads=2, **settings)
    gpu, batches, seen = int(loader.device[-1]), iter(loader), np.zeros((len(loader), 40), int)
    hidden = queues.Queue(gpu)  # as TensorFlow's streams are
    for step, out in enumerate(seen):
        with stream_for(step):
            batch = next(batches)
            raw = memory.view(address_of_ids(framework, batch), 40, np.int64)
            with cuda.Device(gpu):
                queue = (
                    hidden if framework == "tf" else queues.queue_of(cuda.get_current_stream().ptr)
                )
            queue.add(lambda out=out, raw=raw: np.copyto(out, raw))
            del batch
    queues.run_everything(gpu)
    return seen.ravel().tolist()


@pytest.mark.parametrize("framework", LOADERS)
@pytest.mark.parametrize("gpu_number", [0, 1])
@pytest.mark.parametrize("on_side_stream", [False, True])
def test_a_slow_loop_reads_the_right_data(
    simulated, tmp_path, framework, gpu_number, on_side_stream
):
    path = write(tmp_path / "x.parquet", {"id": IDS}, row_group_size=700)
    with cuda.Device(gpu_number):
        stream = cuda.Stream(null=not on_side_stream, non_blocking=on_side_stream)
        stream.__enter__()
    try:
        assert slow_loop(framework, path, device=f"cuda:{gpu_number}") == IDS.tolist()
    finally:
        stream.__exit__()
    assert simulated.used_gpus == {gpu_number}


@pytest.mark.parametrize("framework", ["cupy", "torch"])
def test_a_loop_may_change_streams(framework):
    streams = [cuda.Stream(non_blocking=True) for _ in range(30)]
    assert slow_loop(framework, {"id": IDS}, lambda step: streams[step // 7]) == IDS.tolist()


def test_the_default_is_the_current_gpu():
    with cuda.Device(1):
        assert (
            Loader({"id": IDS}, 9).device
            == gpuloader.torch.Loader({"id": IDS}, 9).device
            == "cuda:1"
        )


def test_data_on_another_gpu_is_batched_there():
    with cuda.Device(1):
        there = {"id": cupy.asarray(IDS), "l": gpuloader.Ragged(cupy.asarray(IDS), range(6001))}
    assert Loader(there, 900).device == "cuda:1"
    assert column_of(Loader(Dataset(there, dtypes={"id": "int16"}), 900)) == IDS.tolist()


def read_at_once(source):
    return column_of(Loader(source, 40, buffer_bytes=128_000))


def uploaded_in_several_turns():
    """Its one partition is larger than a slot of pinned memory."""
    columns = dict.fromkeys(["id", "a", "b", "c"], IDS)
    return column_of(Loader(iter([pa.table(columns)]), 6000, buffer_bytes=1 << 22))


def made_on_a_side_stream():
    with cuda.Stream(non_blocking=True):
        return {"id": cupy.asarray(IDS)}


@pytest.mark.parametrize(
    ("waiting_function", "scenario"),
    [
        ("upload", uploaded_in_several_turns),
        ("_task", lambda: read_at_once({"id": IDS})),
        ("_synchronizing_gpu_of", lambda: read_at_once(made_on_a_side_stream())),
        ("_wait_for_oldest", lambda: slow_loop("cupy", {"id": IDS})),
        ("_wait_for_oldest", lambda: slow_loop("torch", {"id": IDS})),
        ("_wait_for_device", lambda: slow_loop("tf", {"id": IDS})),
    ],
)
def test_every_wait_is_needed(simulated, monkeypatch, waiting_function, scenario):
    """This is also the proof that the simulation can fail."""
    monkeypatch.setattr(runtime, "POLLS_UNTIL_READY", float("inf"))
    assert scenario() == IDS.tolist()
    simulated.ignored_waits = {waiting_function}
    assert scenario() != IDS.tolist()


@pytest.mark.parametrize("framework", LOADERS)
def test_the_training_thread_never_waits(simulated, framework):
    data = {"id": IDS, "items": [[1, 2]] * len(IDS)}
    for _ in LOADERS[framework](data, 10, shuffle=True, buffer_bytes=1 << 20):
        pass
    assert {event for event, in_background in +simulated.counts if not in_background} <= {"dlpack"}
    if framework != "tf":  # which takes each tensor by itself
        assert simulated.counts["dlpack", False] <= 3 * 600 / 20
    assert (simulated.counts["device sync", True] > 0) == (framework == "tf")


@pytest.mark.parametrize("lists", ["flat", "padded"])
def test_launches_and_copies_do_not_grow_with_columns_or_batches(simulated, lists, monkeypatch):
    monkeypatch.setattr(planner, "_TINY_BYTES", 0)  # or the narrow table would come as one block

    def cost(columns, batch_size):
        data = {f"x{i}": IDS.astype("ilfd"[i % 4]) for i in range(columns)}
        data |= {f"l{i}": [[i], []] * 3000 for i in range(columns)}
        simulated.reset()
        list(gpuloader.torch.Loader(data, batch_size, shuffle=True, lists=lists))
        counts = [simulated.counts[each, True] for each in ("raw launch", "copy to device", "sync")]
        # CuPy's own, for each block: up to three for a running sum, and one to read its ends.
        assert simulated.counts["launch", True] - counts[0] <= 2 * 4
        return counts

    expected = [12, 14, 9] if lists == "padded" else [10, 12, 9]  # for 2 blocks
    assert cost(1, 3000) == cost(9, 20) == expected


@pytest.mark.parametrize("route", ["0", "always"])
@pytest.mark.parametrize("shuffle", [False, True, "local"])
def test_memory_is_bounded_reused_and_given_back(simulated, tmp_path, monkeypatch, route, shuffle):
    """Only what cuDF holds during a call is on top: a piece for each thread."""
    monkeypatch.setenv("GPULOADER_CUDF", route)
    ids = np.arange(300_000)
    items = pa.ListArray.from_arrays(np.arange(len(ids) + 1) * 2, ids.repeat(2))
    path = write(tmp_path / "x.parquet", {"id": ids, "items": items}, row_group_size=3000)
    gc.collect()
    release_gpu_memory(0)  # what the loaders of other tests have left for a next pass
    pylibcudf._resource().free_all_blocks()
    gc.disable()
    try:
        before = memory.bytes_in_use()
        loader = Loader(path, 500, shuffle=shuffle, buffer_bytes=1 << 21, threads=2)
        assert sum(batch.num_rows for batch in loader) == len(ids)
        next(iter(loader))
        loader.close()
        cudf_pool_bytes = pylibcudf._resource().total_bytes()
        pylibcudf._resource().free_all_blocks()
        assert memory.bytes_in_use() == before
    finally:
        gc.enable()
    assert 0 < simulated.peak_bytes - before - cudf_pool_bytes <= 1 << 21
    assert simulated.peak_cudf_bytes <= 2 * (1 << 21) // 16
    # A full shuffle reads this file in slices, which the host decodes.
    assert bool(simulated.peak_cudf_bytes) == (route == "always" and shuffle is not True)
    assert simulated.counts["pinning", True] <= 2  # for uploads, and for sizes that come back


def test_a_batch_that_outlives_its_pass_is_not_leaked():
    ids = np.arange(300_000)
    offsets = np.cumsum([0, *np.random.default_rng(0).geometric(1 / 20, len(ids))])
    data = {"id": ids, "items": gpuloader.Ragged(np.arange(offsets[-1]), offsets)}
    loader, held = Loader(data, 1024, shuffle=True, threads=1, buffer_bytes=1 << 27), []
    for _ in range(8):
        last = deque(loader, maxlen=1)
        last.clear()
        gc.collect()
        held.append(memory.bytes_in_use())
    assert held[-1] <= max(held[:4]) + (1 << 22)


@pytest.mark.parametrize("framework", LOADERS)
def test_running_out_of_memory_names_the_remedy(simulated, framework):
    simulated.capacity = memory.bytes_in_use(0) + 30_000
    with pytest.raises(
        MemoryError, match=r"cuda:0; lower buffer_bytes \(now 1,073,741,824"
    ) as caught:
        list(LOADERS[framework]({"id": IDS}, 10))
    assert ("TF_FORCE_GPU_ALLOW_GROWTH" in str(caught.value)) == (framework == "tf")
    assert not loader_threads()
    assert sum(1 for _ in LOADERS[framework]({"id": IDS}, 10, buffer_bytes=16_000)) == 600


def test_tensorflow_is_asked_to_leave_room(simulated):
    gpuloader.tensorflow.Loader({"id": IDS}, 10, device="cpu")
    assert not simulated.growing
    gpuloader.tensorflow.Loader({"id": IDS}, 10)
    assert simulated.growing == {"GPU:0": True, "GPU:1": True}


def test_tensorflow_with_other_gpu_numbers_is_refused(monkeypatch):
    monkeypatch.setattr(tf.config, "get_visible_devices", lambda kind: ["GPU:1"])
    assert gpuloader.tensorflow.Loader({"id": IDS}, 10).device == "cpu"
    with pytest.raises(ValueError, match="CUDA_VISIBLE_DEVICES"):
        gpuloader.tensorflow.Loader({"id": IDS}, 10, device="/GPU:0")


def test_wrong_kernels_are_caught_on_first_use(monkeypatch):
    from gpuloader._devices.cuda import backend, check

    broken = backend.kernel_source().replace("0xC2B2AE35u", "0xC2B2AE37u")
    monkeypatch.setattr(backend, "_kernel", lambda name: cupy.RawKernel(broken, name))
    check.check_kernels.cache_clear()
    with pytest.raises(RuntimeError, match="wrong results on cuda:0"):
        Loader({"id": IDS}, 10).peek()
    report = CliRunner().invoke(doctor, standalone_mode=False)
    assert report.return_value == 1
    assert "plain on cpu: ok" in report.output and "plain on cuda:0: FAILED" in report.output


def test_doctor_reports_routes_and_checks_every_device():
    report = CliRunner().invoke(doctor, standalone_mode=False, catch_exceptions=False)
    lines = [" ".join(line.split()) for line in report.output.splitlines()]
    assert "CUDA driver 13.1, runtime 13.0" in lines
    assert "cuda:1 Simulated, sm_90, 16 GiB" in lines
    assert any(line.startswith("torch loader cuda:0 (it is the current GPU); ") for line in lines)
    checks = [line for line in lines if line.startswith("a small epoch")]
    assert [line.endswith(": ok") for line in checks] == [True] * 14
    assert report.return_value == 0
