"""What the process keeps on a GPU between passes, and when it gives that back."""

import gc
import threading

import numpy as np
import pyarrow as pa
import pytest

from gpuloader import Dataset, Loader, Ragged, TensorTable
from gpuloader.transforms import Normalize, Pad
from tests.helpers import column_of, write
from tests.stand_ins import memory, queues

ALLOCATIONS = "malloc", "free", "pinning", "unpinning"


def sessions(rows):
    offsets = np.cumsum([0, *np.random.default_rng(0).geometric(1 / 20, rows)])
    return TensorTable({"id": np.arange(rows), "items": Ragged(np.arange(offsets[-1]), offsets)})


@pytest.fixture
def kept(gpu, monkeypatch):
    """The process's state for GPU 0, with nothing left on it from other tests."""
    from gpuloader._devices.cuda.gpu import _gpus

    monkeypatch.setenv("GPULOADER_CUDF", "0")
    Loader({"x": [1]}, 1).peek()
    gc.collect()
    _gpus[0].give_back()
    return _gpus[0]


def test_a_thousand_passes_leave_memory_flat(kept):
    loader, held = Loader(sessions(300), 100, shuffle=True, threads=2), []
    before = kept.pool.total_bytes()
    for number in range(1000):
        # The last batch outlives its pass, as a loop's variable does.
        batch = list(loader)[-1] if number % 2 else next(iter(loader))
        held.append(kept.pool.total_bytes())
    assert before < held[0] == max(held)
    del batch
    loader.close()
    assert kept.pool.total_bytes() == before


@pytest.mark.parametrize("source", ["Parquet", "memory", "GPU"])
@pytest.mark.parametrize("transforms", [None, [Normalize({"id": (1, 2)}), Pad("items")]])
def test_a_warm_pass_allocates_nothing(simulated, kept, tmp_path, source, transforms):
    table = sessions(60_000)
    if source == "Parquet":
        table = write(tmp_path / "x.parquet", table.to_arrow(), row_group_size=1500)
    elif source == "GPU":
        table = table.to("cuda")
    loader = Loader(table, 50, shuffle=True, transforms=transforms, buffer_bytes=1 << 24, threads=3)
    assert sum(batch.num_rows for batch in loader) == 60_000
    assert simulated.threads["malloc"] and simulated.threads["pinning"]
    simulated.reset()
    for _ in range(2):
        assert sum(batch.num_rows for batch in loader) == 60_000
        next(iter(loader))
    assert not [event for event in ALLOCATIONS if simulated.threads[event]]


@pytest.mark.parametrize("threads", [1, 16])
def test_pinned_memory_is_bounded_and_given_back(simulated, kept, threads):
    before = memory.bytes_in_use(), memory.pinned_bytes_in_use()
    simulated.reset()
    with Loader(
        {"id": np.arange(2_000_000)}, 9000, buffer_bytes=1 << 23, threads=threads
    ) as loader:
        assert np.concatenate([batch["id"].get() for batch in loader]).tolist() == [
            *range(2_000_000)
        ]
        assert memory.pinned_bytes_in_use() - before[1] == (1 << 23) // 8
    assert (memory.bytes_in_use(), memory.pinned_bytes_in_use()) == before


def test_memory_is_given_back_when_idle_and_only_then(kept, monkeypatch):
    from gpuloader._devices.cuda import gpu

    before, freed, free_unused = kept.pool.total_bytes(), threading.Event(), kept._free_unused
    batches = iter(Loader(sessions(3000), 100))
    last = next(batches)
    monkeypatch.setattr(gpu, "IDLE_SECONDS", 0.001)
    kept.give_back()  # so that its thread sees the new setting
    monkeypatch.setattr(kept, "_free_unused", lambda: (free_unused(), freed.set()))
    assert not freed.wait(0.05)

    batches.close()
    assert freed.wait(60)
    assert last["id"].tolist() == list(range(100))
    assert kept.pool.total_bytes() > before
    del last
    for _ in range(2):  # the first may have begun while the batch was alive
        freed.clear()
        assert freed.wait(60)
    assert kept.pool.total_bytes() == before


@pytest.mark.parametrize("transforms", [None, Pad("items")])
def test_filling_lists_does_not_wait_for_the_loop(simulated, kept, gpu, transforms):
    loader = Loader(sessions(2000), 20, shuffle=True, transforms=transforms)
    list(loader)
    simulated.reset()
    with queues.Block(gpu.cuda.get_current_stream()) as long_step:
        assert sum(batch.num_rows for batch in loader) == 2000
        assert not long_step.waiters
    # These are the calls that would spin.
    assert not simulated.calls & {"streamSynchronize", "deviceSynchronize"}


def test_a_loop_that_falls_far_behind_holds_the_loader_up(simulated, kept, gpu):
    loader = Loader({"id": np.arange(500_000)}, 500, buffer_bytes=1 << 20)
    before, rows = memory.bytes_in_use(), []
    simulated.reset()
    with queues.Block(gpu.cuda.get_current_stream()) as long_step:
        loop = threading.Thread(target=lambda: rows.extend(batch.num_rows for batch in loader))
        loop.start()
        assert long_step.is_awaited.wait(60)
    loop.join()
    assert sum(rows) == 500_000
    assert set(long_step.waiters) == {"gpuloader"}
    assert simulated.peak_bytes - before <= 1 << 20


def test_no_thread_makes_a_context_on_another_gpu(simulated, gpu, tmp_path):
    path = write(tmp_path / "x.parquet", sessions(900).to_arrow(), row_group_size=200)
    gpu.cuda.Device(1).use()
    try:
        simulated.reset()
        with Loader(path, 100, shuffle=True, transforms=lambda table: table) as loader:
            assert sorted(column_of(loader)) == list(range(900))
        assert {number for number, threads in simulated.contexts.items() if threads} == {1}
    finally:
        gpu.cuda.Device(0).use()


@pytest.mark.parametrize("wanted", [None, "cuda:1"])
def test_making_a_loader_calls_nothing_of_cuda(simulated, wanted):
    dataset = Dataset(pa.table({"x": [1, 2]}))
    simulated.reset()
    for transforms in (None, Normalize({"x": (1, 2)}), lambda table: table):
        assert len(Loader(dataset, 1, device=wanted, transforms=transforms)) == 2
    assert not simulated.calls
