"""These tests check the simulated GPU itself, since other tests are only as strict as it is."""

import contextlib
import threading

import numpy as np
import pytest

from tests.helpers import run_script
from tests.stand_ins import memory, queues

with contextlib.suppress(ModuleNotFoundError):  # these tests are then deselected
    import cupy
    from cupy.cuda import runtime

pytestmark = pytest.mark.usefixtures("simulated")

POISONED = [memory.POISON] * 4
SEVENS = [7] * 4
NOT_READY = 600  # cudaErrorNotReady


@pytest.fixture
def stream():
    return cupy.cuda.Stream(non_blocking=True)


def sevens_on(stream):
    """Return an array that holds `SEVENS` once the stream has run its work."""
    with stream:
        return cupy.full(4, 7, np.uint8)


def start_thread(function):
    thread = threading.Thread(target=function, name="helper")
    thread.start()
    return thread


def assign(array, where, values):
    array[where] = values
    return array


@pytest.mark.parametrize(
    "compute",
    [
        lambda xp, x: (x[::-3] + 1) / np.float32(3),
        lambda xp, x: x.astype(np.uint64) >> np.uint64(3),
        lambda xp, x: xp.where(x > 4, x, 0.5),
        lambda xp, x: xp.cumsum(x),
        lambda xp, x: x.reshape(-1, 4).max(axis=1),
        lambda xp, x: x.reshape(-1, 4).sum(axis=0),
        lambda xp, x: x.reshape(-1, 4)[:, x[1:3]],
        lambda xp, x: x[x % 3 == 0],
        lambda xp, x: assign(x.reshape(-1, 4), x[:5] * 2, 7),
        lambda xp, x: assign(x, x < 3, x[5:8]),
        lambda xp, x: xp.concatenate([x[:i] for i in range(12)]),
        lambda xp, x: xp.stack([x + i for i in range(10)], 1),
        lambda xp, x: xp.searchsorted(x, x[::-3], "right"),
    ],
)
def test_cupy_computes_what_numpy_does(compute):
    found = compute(cupy, cupy.arange(2000))
    expected = compute(np, np.arange(2000))
    np.testing.assert_array_equal(found.get(), expected, strict=True)


def test_work_is_seen_only_after_a_wait(stream):
    sevens = sevens_on(stream)
    assert sevens.tolist() == POISONED
    cupy.cuda.Stream.null.wait_event(stream.record())
    assert sevens.tolist() == SEVENS


@pytest.mark.parametrize("options", [{}, {"ptds": True}])
def test_other_streams_take_turns_with_the_default_one(options):
    assert sevens_on(cupy.cuda.Stream(**options)).tolist() == SEVENS


def test_a_freed_block_is_poisoned_after_the_work_of_its_stream(stream):
    sevens = sevens_on(stream)
    with stream:
        in_order = sevens.copy()
    too_late = sevens.copy()
    del sevens
    stream.synchronize()
    assert in_order.tolist() == SEVENS
    assert too_late.tolist() == POISONED


def test_pinned_memory_is_read_late_and_pageable_memory_at_once():
    pinned = np.frombuffer(cupy.cuda.alloc_pinned_memory(4), np.uint8, 4)
    pageable = np.full(4, 7, np.uint8)
    target = cupy.empty((2, 4), np.uint8)
    pinned[:] = 7
    target[0].set(pinned)
    target[1].set(pageable)
    del pinned
    pageable[:] = 0
    assert target.tolist() == [POISONED, SEVENS]


def test_polling_ends_but_cupys_own_polls_run_nothing(stream):
    with stream:
        arrays = [cupy.asarray(np.full(4, 7, np.uint8)) for _ in range(5)]
    event = stream.record()
    assert arrays[0].tolist() == POISONED
    # Each of these is a poll, and the third runs the work.
    assert event.done is False
    assert runtime.eventQuery(event.ptr) == NOT_READY
    assert stream.done is True
    assert arrays[0].tolist() == SEVENS


@pytest.mark.parametrize("wait", ["event", "device", "free"])
def test_a_blocked_stream_blocks_whoever_waits_for_it(simulated, stream, wait):
    ptr = runtime.malloc(1)
    with queues.Block(cupy.cuda.Stream.null) as block:
        stream.wait_event(cupy.cuda.Stream.null.record())
        sevens = sevens_on(stream)
        event = stream.record()
        assert not any(event.done for _ in range(10))
        waits = {
            "event": event.synchronize,
            "device": runtime.deviceSynchronize,
            "free": lambda: runtime.free(ptr),
        }
        thread = start_thread(waits[wait])
        assert block.is_awaited.wait(60)
        assert block.waiters == ["helper"]
        with cupy.cuda.Stream(non_blocking=True) as other:
            assert sevens_on(other).tolist() == SEVENS
        assert memory.view_of(sevens).tolist() == POISONED
    thread.join()
    assert memory.view_of(sevens).tolist() == SEVENS
    if wait != "free":
        runtime.free(ptr)
    else:
        runtime.free(0)  # a null pointer is accepted


def test_each_thread_has_its_device_and_contexts_are_noted(simulated):
    assert runtime.getDevice() == 0
    assert runtime.getDeviceCount() == 2
    start_thread(cupy.cuda.Device(1).use).join()
    assert runtime.getDevice() == 0
    assert simulated.contexts == {1: {"helper"}}


def test_memory_is_counted_and_runs_out(simulated):
    before = memory.bytes_in_use()
    pool = cupy.cuda.MemoryPool()
    simulated.capacity = memory.bytes_in_use(0) + 3072
    block = pool.malloc(2048)
    free_bytes, _ = runtime.memGetInfo()
    assert free_bytes == 1024
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError):
        pool.malloc(2048)
    with pytest.raises(runtime.CUDARuntimeError, match="cudaErrorMemoryAllocation"):
        runtime.malloc(2048)
    del block
    pool.free_all_blocks()
    assert simulated.counts["malloc", False] == 1
    assert simulated.peak_bytes == before + 2048
    assert memory.bytes_in_use() <= before


def test_a_write_past_an_allocation_is_noticed(simulated):
    ptr = runtime.malloc(8)
    one_byte_too_long = np.lib.stride_tricks.as_strided(memory.view(ptr, 8), (9,))
    one_byte_too_long[8] = 0
    runtime.free(ptr)
    assert simulated.overruns.pop() == 8


def test_a_script_gets_the_simulated_gpu_with_one_call():
    result = run_script(
        """
        import gpuloader.torch
        from tests import stand_ins

        state = stand_ins.install()
        assert not state.calls
        loader = gpuloader.torch.Loader({"id": range(5)}, 5)
        features, _ = loader.peek()
        print(loader.device, features["id"].tolist(), "malloc" in state.calls)
        """
    )
    assert (result.stdout, result.stderr) == ("cuda:0 [0, 1, 2, 3, 4] True\n", "")
