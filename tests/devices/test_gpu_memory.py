"""These tests check what a process keeps on a GPU between passes, and when it gives that back."""

import gc
import queue
import threading

import numpy as np
import pyarrow as pa
import pytest

from gpuloader import Dataset, Loader, Ragged, TensorTable
from gpuloader.transforms import Normalize, Pad
from tests.helpers import column_of, write
from tests.stand_ins import memory, queues

ALLOCATIONS = "malloc", "free", "pinning", "unpinning"
TIMEOUT_SECONDS = 60  # it only turns a hang into a failure


def sessions(rows):
    """Return a table of ids, and of lists that have 20 items on average."""
    lengths = np.random.default_rng(0).geometric(1 / 20, rows)
    offsets = np.cumsum([0, *lengths])
    return TensorTable({"id": np.arange(rows), "items": Ragged(np.arange(offsets[-1]), offsets)})


@pytest.fixture
def gpu_state(gpu, monkeypatch):
    """Return the process's state for GPU 0, with nothing left on it from other tests."""
    from gpuloader._devices.cuda.gpu import _gpus

    monkeypatch.setenv("GPULOADER_CUDF", "0")
    Loader({"x": [1]}, 1).peek()
    gc.collect()
    _gpus[0].give_back()
    return _gpus[0]


def test_a_thousand_passes_leave_memory_flat(gpu_state):
    loader = Loader(sessions(300), 100, shuffle=True, threads=2)
    pool_sizes = []
    before = gpu_state.pool.total_bytes()
    for number in range(1000):
        # Every other pass is abandoned. A batch outlives each, as a loop's variable does.
        batch = list(loader)[-1] if number % 2 else next(iter(loader))
        pool_sizes.append(gpu_state.pool.total_bytes())
    assert before < pool_sizes[0] == max(pool_sizes)
    del batch
    loader.close()
    assert gpu_state.pool.total_bytes() == before


@pytest.mark.parametrize("source", ["Parquet", "memory", "GPU"])
@pytest.mark.parametrize("transforms", [None, [Normalize({"id": (1, 2)}), Pad("items")]])
def test_a_warm_pass_allocates_nothing(simulated, gpu_state, tmp_path, source, transforms):
    table = sessions(60_000)
    if source == "Parquet":
        table = write(tmp_path / "x.parquet", table.to_arrow(), row_group_size=1500)
    elif source == "GPU":
        table = table.to("cuda")
    loader = Loader(table, 50, shuffle=True, transforms=transforms, buffer_bytes=1 << 24, threads=3)
    assert sum(batch.num_rows for batch in loader) == 60_000
    assert simulated.threads["malloc"]
    assert simulated.threads["pinning"]
    simulated.reset()
    for _ in range(2):
        assert sum(batch.num_rows for batch in loader) == 60_000
        next(iter(loader))
    assert not [event for event in ALLOCATIONS if simulated.threads[event]]


@pytest.mark.parametrize("threads", [1, 16])
def test_pinned_memory_is_bounded_and_given_back(simulated, gpu_state, threads):
    ids = np.arange(2_000_000)
    buffer_bytes = 1 << 23
    device_bytes_before = memory.bytes_in_use()
    pinned_bytes_before = memory.pinned_bytes_in_use()
    simulated.reset()
    with Loader({"id": ids}, 9000, buffer_bytes=buffer_bytes, threads=threads) as loader:
        loaded_ids = np.concatenate([batch["id"].get() for batch in loader])
        assert np.array_equal(loaded_ids, np.arange(2_000_000))
        assert memory.pinned_bytes_in_use() - pinned_bytes_before == buffer_bytes // 8
    assert memory.bytes_in_use() == device_bytes_before
    assert memory.pinned_bytes_in_use() == pinned_bytes_before


class WatchedRequests:
    """This wraps the queue on which the thread that frees a GPU's memory waits for requests.

    Each time that the wait times out, the thread checks whether the GPU is idle.
    """

    def __init__(self, requests):
        self._requests = requests
        self._timeouts = threading.Semaphore(0)

    def put(self, request):
        self._requests.put(request)

    def get(self, timeout):
        try:
            return self._requests.get(timeout=timeout)
        except queue.Empty:
            self._timeouts.release()
            raise

    def wait_for_idle_checks(self, count):
        for _ in range(count + 1):  # a check is over by the time of the next time-out
            assert self._timeouts.acquire(timeout=TIMEOUT_SECONDS)


def test_memory_is_given_back_when_idle_and_only_then(gpu_state, monkeypatch):
    from gpuloader._devices.cuda import gpu

    freed = threading.Event()
    free_unused = gpu_state._free_unused

    def free_unused_and_signal():
        free_unused()
        freed.set()

    before = gpu_state.pool.total_bytes()
    batches = iter(Loader(sessions(3000), 100))
    held_batch = next(batches)
    monkeypatch.setattr(gpu, "IDLE_SECONDS", 0.001)
    gpu_state.give_back()  # so that its thread sees the new setting
    monkeypatch.setattr(gpu_state, "_free_unused", free_unused_and_signal)
    requests = WatchedRequests(gpu_state._requests)
    monkeypatch.setattr(gpu_state, "_requests", requests)
    requests.wait_for_idle_checks(100)
    assert not freed.is_set()

    batches.close()
    assert freed.wait(TIMEOUT_SECONDS)
    assert held_batch["id"].tolist() == list(range(100))
    assert gpu_state.pool.total_bytes() > before
    del held_batch
    for _ in range(2):  # the first may have begun while the batch was alive
        freed.clear()
        assert freed.wait(TIMEOUT_SECONDS)
    assert gpu_state.pool.total_bytes() == before


@pytest.mark.parametrize("transforms", [None, Pad("items")])
def test_filling_lists_does_not_wait_for_the_loop(simulated, gpu_state, gpu, transforms):
    loader = Loader(sessions(2000), 20, shuffle=True, transforms=transforms)
    list(loader)
    simulated.reset()
    with queues.Block(gpu.cuda.get_current_stream()) as long_step:
        assert sum(batch.num_rows for batch in loader) == 2000
        assert not long_step.waiters
    # These are the calls that would spin.
    assert not simulated.calls & {"streamSynchronize", "deviceSynchronize"}


def test_a_loop_that_falls_far_behind_holds_the_loader_up(simulated, gpu_state, gpu):
    loader = Loader({"id": np.arange(500_000)}, 500, buffer_bytes=1 << 20)
    before = memory.bytes_in_use()
    batch_sizes = []

    def run_loop():
        for batch in loader:
            batch_sizes.append(batch.num_rows)

    simulated.reset()
    with queues.Block(gpu.cuda.get_current_stream()) as long_step:
        loop = threading.Thread(target=run_loop)
        loop.start()
        assert long_step.is_awaited.wait(TIMEOUT_SECONDS)
    loop.join()
    assert sum(batch_sizes) == 500_000
    assert set(long_step.waiters) == {"gpuloader"}
    assert simulated.peak_bytes - before <= 1 << 20


def test_no_thread_makes_a_context_on_another_gpu(simulated, gpu, tmp_path):
    path = write(tmp_path / "x.parquet", sessions(900).to_arrow(), row_group_size=200)
    gpu.cuda.Device(1).use()
    try:
        simulated.reset()
        with Loader(path, 100, shuffle=True, transforms=lambda table: table) as loader:
            assert sorted(column_of(loader)) == list(range(900))
        gpus_with_context = {number for number, threads in simulated.contexts.items() if threads}
        assert gpus_with_context == {1}
    finally:
        gpu.cuda.Device(0).use()


@pytest.mark.parametrize("wanted", [None, "cuda:1"])
def test_making_a_loader_makes_no_cuda_call(simulated, wanted):
    dataset = Dataset(pa.table({"x": [1, 2]}))
    simulated.reset()
    for transforms in (None, Normalize({"x": (1, 2)}), lambda table: table):
        assert len(Loader(dataset, 1, device=wanted, transforms=transforms)) == 2
    assert not simulated.calls
