"""Ordering, cost and memory of the GPU path, on the simulated GPU."""

import contextlib
import gc

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tensorflow as tf
from click.testing import CliRunner

import gpuloader.jax
import gpuloader.tensorflow
import gpuloader.torch
from gpuloader import Dataset, Loader
from gpuloader._cli.doctor import doctor
from gpuloader._loader import planner
from tests.helpers import column_of, loader_threads, rows_of, write
from tests.stand_ins import cuda, cudf, cupy, machine, pylibcudf

pytestmark = pytest.mark.usefixtures("simulated")

IDS = np.arange(6000)
LOADERS = {"cupy": Loader, "torch": gpuloader.torch.Loader, "tf": gpuloader.tensorflow.Loader}


@pytest.fixture(autouse=True)
def checked_kernels(simulated):
    """The first use of a device has launches and waits of its own."""
    for gpu in range(machine.GPUS):
        Loader({"x": [1]}, 1, device=f"cuda:{gpu}").peek()
    simulated.reset()


def slow_loop(framework, source, stream_for=lambda step: contextlib.nullcontext(), **settings):
    """The ids that a loop reads if its GPU work runs long after it has dropped each batch."""
    # 40 int64 are a multiple of 64 bytes, so that TensorFlow too shares the block's memory.
    loader = LOADERS[framework](source, 40, buffer_bytes=128_000, threads=2, **settings)
    gpu, batches, seen = int(loader.device[-1]), iter(loader), np.zeros((len(loader), 40), int)
    hidden = machine.Queue(gpu)  # as TensorFlow's streams are
    for step, out in enumerate(seen):
        with stream_for(step):
            batch = next(batches)
            ids = batch["id"]._raw if framework == "cupy" else np.from_dlpack(batch[0]["id"])
            allocation = machine.allocation_at(ids.ctypes.data)
            raw = allocation.bytes[ids.ctypes.data - allocation.ptr :][:320].view(np.int64)
            queue = hidden if framework == "tf" else cuda.get_current_stream(gpu)._queue
            queue.add(lambda out=out, raw=raw: np.copyto(out, raw))
            del batch, ids, allocation
    machine.run_everything(gpu)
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


def test_the_default_is_the_current_gpu_or_that_of_the_data():
    with cuda.Device(1):
        there = {"id": cupy.asarray(IDS), "l": gpuloader.Ragged(cupy.asarray(IDS), range(6001))}
        assert (
            Loader({"id": IDS}, 9).device
            == gpuloader.torch.Loader({"id": IDS}, 9).device
            == "cuda:1"
        )
    assert column_of(Loader(Dataset(there, dtypes={"id": "int16"}), 900)) == IDS.tolist()


def read_at_once(source):
    return column_of(Loader(source, 40, buffer_bytes=128_000))


def made_on_a_side_stream():
    with cuda.Stream(non_blocking=True):
        return {"id": cupy.asarray(IDS)}


@pytest.mark.parametrize(
    ("waiting_function", "scenario"),
    [
        ("upload", lambda: read_at_once({"id": IDS})),
        ("_task", lambda: read_at_once({"id": IDS})),
        ("_quiet", lambda: read_at_once(made_on_a_side_stream())),
        ("_reclaim", lambda: slow_loop("cupy", {"id": IDS})),
        ("_reclaim", lambda: slow_loop("torch", {"id": IDS})),
        ("_reclaim", lambda: slow_loop("tf", {"id": IDS})),
    ],
)
def test_every_wait_is_needed(simulated, waiting_function, scenario):
    """This is also the proof that the simulation can fail."""
    assert scenario() == IDS.tolist()
    simulated.ignored_waits = {waiting_function}
    assert scenario() != IDS.tolist()


@pytest.mark.parametrize("framework", LOADERS)
def test_the_training_thread_waits_only_when_the_pass_ends(simulated, framework):
    data = {"id": IDS, "items": [[1, 2]] * len(IDS)}
    for _ in LOADERS[framework](data, 10, shuffle=True, buffer_bytes=1 << 20):
        assert {event for event, in_background in +simulated.counts if not in_background} <= {
            "dlpack"
        }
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
        return [simulated.counts[event, True] for event in ("launch", "copy to device", "sync")]

    assert cost(1, 3000) == cost(9, 20) == [2 * (6 + (lists == "padded")), 1, 9]  # 2 blocks


@pytest.mark.parametrize("route", ["0", "1"])
@pytest.mark.parametrize("shuffle", [False, True])
def test_memory_is_bounded_reused_and_given_back(simulated, tmp_path, monkeypatch, route, shuffle):
    monkeypatch.setenv("GPULOADER_CUDF", route)
    ids = np.arange(300_000)
    items = pa.ListArray.from_arrays(np.arange(len(ids) + 1) * 2, ids.repeat(2))
    path = write(tmp_path / "x.parquet", {"id": ids, "items": items}, row_group_size=3000)
    gc.collect()
    gc.disable()
    try:
        before = machine.bytes_in_use()
        loader = Loader(path, 500, shuffle=shuffle, buffer_bytes=1 << 21, threads=2)
        assert sum(batch.num_rows for batch in loader) == len(ids)
        next(iter(loader))
        pylibcudf._resource.free_all_blocks()
        assert machine.bytes_in_use() == before
    finally:
        gc.enable()
    assert 0 < simulated.peak_bytes - before <= 1 << 21
    assert simulated.counts["pinning", True] <= 8


@pytest.mark.parametrize("framework", LOADERS)
def test_running_out_of_memory_names_the_remedy(simulated, framework):
    simulated.capacity = machine.bytes_in_use() + 30_000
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


@pytest.mark.parametrize("buffer_bytes", [20_000, 1 << 30])
def test_cudf_decodes_what_it_can_and_arrow_the_rest(simulated, tmp_path, buffer_bytes):
    halves = IDS.astype(np.float16)
    path = write(tmp_path / "x.parquet", {"id": IDS, "l": [[1], []] * 3000, "half": halves})
    expected = pq.read_table(path)
    for columns, uploads in [(["id", "l"], False), (["half", "id"], True)]:
        simulated.reset()
        rows = rows_of(Loader(Dataset(path, columns=columns), 100, buffer_bytes=buffer_bytes))
        assert rows == expected.select(columns).to_pylist()
        assert simulated.counts["cuDF read", True] == 1
        assert bool(simulated.counts["copy to device", True]) == uploads


def test_arrow_takes_over_where_cudf_fails(tmp_path, monkeypatch):
    reader, calls = pylibcudf.io.parquet.ChunkedParquetReader, iter([True] * 5)
    has_next = reader.has_next
    monkeypatch.setattr(
        reader, "has_next", lambda self: (next(calls, False) and has_next(self)) or 1 / 0
    )
    path = write(tmp_path / "x.parquet", {"id": IDS})
    with pytest.warns(UserWarning, match="cuDF could not read.*ZeroDivisionError"):
        assert column_of(Loader(path, 100, buffer_bytes=40_000)) == IDS.tolist()


def test_a_cudf_frame_makes_no_trip_through_the_host(simulated):
    frame = cudf.DataFrame.from_arrow(pa.table({"id": IDS, "l": [[1, None]] * 6000}))
    assert column_of(Loader(Dataset(frame, fill_null=0), 500), "l") == [[1, 0]] * 6000
    assert not {event for event, _ in +simulated.counts} & {"copy to device", "copy to host"}


def test_items_under_a_null_list_are_never_handed_out():
    lists = pa.ListArray.from_arrays([0, 1, 2], [5, 6], mask=pa.array([False, True]))
    with pytest.raises(gpuloader.DataError, match=r"'l'.*null lists that hold items"):
        Dataset(cudf.DataFrame.from_arrow(pa.table({"l": lists})))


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
    assert "CUDA driver 13.0, runtime 12.9" in lines
    assert "cuda:1 Simulated, sm_90, 1 GiB" in lines
    assert "torch loader cuda:0 (it is the current GPU); cuDF decodes" in lines
    checks = [line for line in lines if line.startswith("a small epoch")]
    assert [line.endswith(": ok") for line in checks] == [True] * 12
    assert report.return_value == 0
