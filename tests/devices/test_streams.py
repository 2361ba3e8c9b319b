"""These tests check the ordering, cost and memory of the GPU path, on the simulated GPU.

The keys of `simulated.counts` are (event, whether a loader's thread caused it).
"""

import contextlib
import functools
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
def warm_gpus(simulated):
    """Use each GPU once, since the first use checks the kernels, with launches and waits."""
    for gpu in range(machine.GPUS):
        Loader({"x": [1]}, 1, device=f"cuda:{gpu}").peek()
        gc.collect(0)
        release_gpu_memory(gpu)
    simulated.reset()


def address_of_ids(framework, batch):
    if framework == "cupy":
        return batch["id"].data.ptr
    features, _ = batch
    return np.from_dlpack(features["id"]).ctypes.data


def slow_loop(framework, source, stream_for=lambda step: contextlib.nullcontext(), **settings):
    """Return the ids that a loop reads if its GPU work runs long after it drops each batch."""
    # 40 int64 are a multiple of 64 bytes, so that TensorFlow too shares the block's memory.
    batch_size = 40
    loader = LOADERS[framework](source, batch_size, buffer_bytes=128_000, threads=2, **settings)
    gpu = int(loader.device.removeprefix("cuda:"))
    batches = iter(loader)
    ids_read = np.zeros((len(loader), batch_size), int)
    tensorflow_queue = queues.Queue(gpu)  # the loader cannot see TensorFlow's streams
    for step, target in enumerate(ids_read):
        with stream_for(step):
            batch = next(batches)
            batch_memory = memory.view(address_of_ids(framework, batch), batch_size, np.int64)
            with cuda.Device(gpu):
                if framework == "tf":
                    queue = tensorflow_queue
                else:
                    queue = queues.queue_of(cuda.get_current_stream().ptr)
            queue.add(functools.partial(np.copyto, target, batch_memory))
            del batch
    queues.run_everything(gpu)
    return ids_read.ravel().tolist()


@pytest.mark.parametrize("framework", LOADERS)
@pytest.mark.parametrize("gpu_number", [0, 1])
@pytest.mark.parametrize("on_side_stream", [False, True])
def test_a_slow_loop_reads_the_right_data(
    simulated, tmp_path, framework, gpu_number, on_side_stream
):
    path = write(tmp_path / "x.parquet", {"id": IDS}, row_group_size=700)
    with cuda.Device(gpu_number):
        stream = cuda.Stream(null=not on_side_stream, non_blocking=on_side_stream)
        stream.__enter__()  # it stays that GPU's current stream after this block
    try:
        assert slow_loop(framework, path, device=f"cuda:{gpu_number}") == IDS.tolist()
    finally:
        stream.__exit__()
    assert simulated.used_gpus == {gpu_number}


@pytest.mark.parametrize("framework", ["cupy", "torch"])
def test_a_loop_may_change_streams(framework):
    streams = [cuda.Stream(non_blocking=True) for _ in range(30)]
    ids_read = slow_loop(framework, {"id": IDS}, stream_for=lambda step: streams[step // 7])
    assert ids_read == IDS.tolist()


def test_the_default_is_the_current_gpu():
    with cuda.Device(1):
        assert Loader({"id": IDS}, 9).device == "cuda:1"
        assert gpuloader.torch.Loader({"id": IDS}, 9).device == "cuda:1"


def test_data_on_another_gpu_is_batched_there():
    with cuda.Device(1):
        columns = {"id": cupy.asarray(IDS), "l": gpuloader.Ragged(cupy.asarray(IDS), range(6001))}
    assert Loader(columns, 900).device == "cuda:1"
    dataset = Dataset(columns, dtypes={"id": "int16"})
    assert column_of(Loader(dataset, 900)) == IDS.tolist()


def read_at_once(source):
    """Return the ids that a loop reads if it copies each batch to the host straight away."""
    return column_of(Loader(source, 40, buffer_bytes=128_000))


def upload_in_several_turns():
    """Return the ids of a source whose one partition is larger than a slot of pinned memory."""
    columns = dict.fromkeys(["id", "a", "b", "c"], IDS)
    return column_of(Loader(iter([pa.table(columns)]), 6000, buffer_bytes=1 << 22))


def make_ids_on_a_side_stream():
    with cuda.Stream(non_blocking=True):
        return {"id": cupy.asarray(IDS)}


@pytest.mark.parametrize(
    ("waiting_function", "scenario"),
    [
        ("upload", upload_in_several_turns),
        ("_task", lambda: read_at_once({"id": IDS})),
        ("_synchronizing_gpu_of", lambda: read_at_once(make_ids_on_a_side_stream())),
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
    training_thread_events = {
        event
        for (event, in_background), count in simulated.counts.items()
        if count and not in_background
    }
    assert training_thread_events <= {"dlpack"}
    if framework == "tf":  # it takes each tensor by itself, so its exports are not bounded
        assert simulated.counts["device sync", True] > 0
    else:
        tensor_count = 3 * 600  # ids, values and offsets for each batch
        assert simulated.counts["dlpack", False] <= tensor_count / 20
        assert simulated.counts["device sync", True] == 0


@pytest.mark.parametrize(
    ("lists", "expected"),
    [
        ("flat", {"raw launch": 10, "copy to device": 12, "sync": 9}),
        ("padded", {"raw launch": 12, "copy to device": 14, "sync": 9}),
    ],
    ids=["flat", "padded"],
)
def test_launches_and_copies_do_not_grow_with_columns_or_batches(
    simulated, monkeypatch, lists, expected
):
    monkeypatch.setattr(planner, "_TINY_BYTES", 0)  # or the narrow table would come as one block
    block_count = 2
    dtypes = ["int32", "int64", "float32", "float64"]

    def cost(columns, batch_size):
        data = {f"x{i}": IDS.astype(dtypes[i % 4]) for i in range(columns)}
        data |= {f"l{i}": [[i], []] * 3000 for i in range(columns)}
        simulated.reset()
        list(gpuloader.torch.Loader(data, batch_size, shuffle=True, lists=lists))
        counts = {event: simulated.counts[event, True] for event in expected}
        # For each block, CuPy launches up to three for a running sum, and one to read its ends.
        cupy_launches = simulated.counts["launch", True] - counts["raw launch"]
        assert cupy_launches <= 4 * block_count
        return counts

    assert cost(columns=1, batch_size=3000) == expected
    assert cost(columns=9, batch_size=20) == expected


@pytest.mark.parametrize("route", ["0", "always"])
@pytest.mark.parametrize("shuffle", [False, True, "local"])
def test_memory_is_bounded_reused_and_given_back(simulated, tmp_path, monkeypatch, route, shuffle):
    """Only what cuDF holds during a call may exceed the buffer: a piece for each thread."""
    buffer_bytes = 1 << 21
    piece_bytes = buffer_bytes // 16
    threads = 2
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
        loader = Loader(path, 500, shuffle=shuffle, buffer_bytes=buffer_bytes, threads=threads)
        assert sum(batch.num_rows for batch in loader) == len(ids)
        next(iter(loader))
        loader.close()
        cudf_pool_bytes = pylibcudf._resource().total_bytes()
        pylibcudf._resource().free_all_blocks()
        assert memory.bytes_in_use() == before
    finally:
        gc.enable()
    assert 0 < simulated.peak_bytes - before - cudf_pool_bytes <= buffer_bytes
    assert simulated.peak_cudf_bytes <= threads * piece_bytes
    # A full shuffle reads this file in slices, which the host decodes.
    should_use_cudf = route == "always" and shuffle is not True
    assert (simulated.peak_cudf_bytes > 0) == should_use_cudf
    assert simulated.counts["pinning", True] <= 2  # for uploads, and for sizes that come back


def test_a_batch_that_outlives_its_pass_is_not_leaked():
    ids = np.arange(300_000)
    lengths = np.random.default_rng(0).geometric(1 / 20, len(ids))
    offsets = np.cumsum([0, *lengths])
    data = {"id": ids, "items": gpuloader.Ragged(np.arange(offsets[-1]), offsets)}
    loader = Loader(data, 1024, shuffle=True, threads=1, buffer_bytes=1 << 27)
    bytes_after_pass = []
    for _ in range(8):
        last_batch = deque(loader, maxlen=1)  # it keeps the last batch beyond the pass's end
        last_batch.clear()
        gc.collect()
        bytes_after_pass.append(memory.bytes_in_use())
    assert bytes_after_pass[-1] <= max(bytes_after_pass[:4]) + (1 << 22)


@pytest.mark.parametrize("framework", LOADERS)
def test_running_out_of_memory_names_the_remedy(simulated, framework):
    simulated.capacity = memory.bytes_in_use(0) + 30_000
    remedy = r"cuda:0; lower buffer_bytes \(now 1,073,741,824"
    with pytest.raises(MemoryError, match=remedy) as caught:
        list(LOADERS[framework]({"id": IDS}, 10))
    has_tensorflow_advice = "TF_FORCE_GPU_ALLOW_GROWTH" in str(caught.value)
    assert has_tensorflow_advice == (framework == "tf")
    assert not loader_threads()
    smaller_loader = LOADERS[framework]({"id": IDS}, 10, buffer_bytes=16_000)
    assert sum(1 for _ in smaller_loader) == 600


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

    # One bit of a constant in the permutation's hash is changed.
    broken = backend.kernel_source().replace("0xC2B2AE35u", "0xC2B2AE37u")
    monkeypatch.setattr(backend, "_kernel", lambda name: cupy.RawKernel(broken, name))
    check.check_kernels.cache_clear()
    with pytest.raises(RuntimeError, match="wrong results on cuda:0"):
        Loader({"id": IDS}, 10).peek()
    report = CliRunner().invoke(doctor, standalone_mode=False)
    assert report.return_value == 1
    assert "plain on cpu: ok" in report.output
    assert "plain on cuda:0: FAILED" in report.output


def test_doctor_reports_routes_and_checks_every_device():
    report = CliRunner().invoke(doctor, standalone_mode=False, catch_exceptions=False)
    lines = [" ".join(line.split()) for line in report.output.splitlines()]
    assert "CUDA driver 13.1, runtime 13.0" in lines
    assert "cuda:1 Simulated, sm_90, 16 GiB" in lines
    assert any(line.startswith("torch loader cuda:0 (it is the current GPU); ") for line in lines)
    checks = [line for line in lines if line.startswith("a small epoch")]
    assert len(checks) == 14
    assert all(line.endswith(": ok") for line in checks)
    assert report.return_value == 0
