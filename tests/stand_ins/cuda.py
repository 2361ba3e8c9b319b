"""`cupy.cuda`: devices, streams, events and memory."""

import contextlib
import ctypes
import weakref
from collections import defaultdict

import numpy as np

from tests.stand_ins import machine
from tests.stand_ins.machine import current, state


class nvtx:
    @staticmethod
    def RangePush(message):
        state.ranges.append(message)

    @staticmethod
    def RangePop():
        state.ranges.append(None)


class runtime:
    class CUDARuntimeError(RuntimeError):
        pass

    @staticmethod
    def getDevice():
        return current.gpu

    @staticmethod
    def getDeviceCount():
        return machine.GPUS

    @staticmethod
    def getDeviceProperties(device):
        return {"name": b"Simulated", "major": 9, "minor": 0, "totalGlobalMem": 1 << 30}

    @staticmethod
    def driverGetVersion():
        return 13000

    @staticmethod
    def runtimeGetVersion():
        return 12090

    @staticmethod
    def deviceSynchronize():
        machine.count("device sync")
        if not machine.wait_is_ignored():
            machine.run_everything(current.gpu)

    @staticmethod
    def eventRecord(event, stream):
        event, queue = _events[event], machine.queue_of(stream)
        assert event._gpu == queue.gpu, "an event and a stream of different devices"
        event._point = queue, queue.added


class Device:
    def __init__(self, device=None):
        self.id, self._before = current.gpu if device is None else device, []

    def __enter__(self):
        assert self.id < machine.GPUS
        self._before.append(current.gpu)
        current.gpu = self.id
        return self

    def __exit__(self, *args):
        current.gpu = self._before.pop()

    def synchronize(self):
        with Device(self.id):
            runtime.deviceSynchronize()


_events = weakref.WeakValueDictionary()


class Event:
    def __init__(self, block=False, disable_timing=False):
        machine.count("event")
        self.ptr, self._gpu, self._point = id(self), current.gpu, None
        _events[self.ptr] = self

    def synchronize(self):
        machine.count("sync")
        if not machine.wait_is_ignored():
            self._point[0].run(self._point[1])


class Stream:
    def __init__(self, null=False, non_blocking=False):
        assert null or non_blocking, "this stream would be ordered with the default one"
        self._queue = machine.default_queues[current.gpu] if null else machine.Queue(current.gpu)
        self.ptr = 0 if null else self._queue.handle

    def __enter__(self):
        assert self._queue.gpu == current.gpu, "the stream is of another device"
        current.streams.setdefault(current.gpu, []).append(self)
        return self

    def __exit__(self, *args):
        current.streams[self._queue.gpu].pop()

    def record(self, event=None):
        runtime.eventRecord(event.ptr, self.ptr)
        return event

    def wait_event(self, event):
        queue, position = event._point
        if not machine.wait_is_ignored():
            self._queue.add(lambda: queue.run(position))

    def synchronize(self):
        machine.count("sync")
        self._queue.run()


def get_current_stream(device_id=-1):
    with Device(current.gpu if device_id == -1 else device_id):
        return (current.streams.get(current.gpu) or [Stream(null=True)])[-1]


class UnownedMemory:
    def __init__(self, ptr, size, owner, device_id=-1):
        allocation = machine.allocation_at(ptr)
        assert ptr + size <= allocation.ptr + allocation.size and device_id in (-1, allocation.gpu)
        self.ptr, self.size, self.device_id, self._owner = ptr, size, allocation.gpu, owner
        self._bytes = allocation.bytes[ptr - allocation.ptr :][:size]


class _PooledMemory:
    def __init__(self, allocation, size, queue, pool):
        self.ptr, self.size, self.device_id = allocation.ptr, size, allocation.gpu
        self._allocation, self._queue, self._pool = allocation, queue, weakref.ref(pool)
        self._bytes = allocation.bytes[:size]

    def __del__(self):
        # The next user of this stream's free list may write to it at once.
        if pool := self._pool():
            contents = self._allocation.bytes
            with machine.lock:
                self._queue.add(lambda: contents.fill(machine.POISON))
                pool._free[self._queue].append(self._allocation)


class MemoryPointer:
    def __init__(self, mem, offset):
        self.mem, self.ptr, self.device_id = mem, mem.ptr + offset, mem.device_id

    def __add__(self, offset):
        return MemoryPointer(self.mem, self.ptr - self.mem.ptr + offset)

    def copy_from_host_async(self, mem, size, stream=None):
        machine.count("copy to device")
        source, target = _pinned[mem][:size], self.mem._bytes[self.ptr - self.mem.ptr :][:size]
        stream._queue.add(lambda: np.copyto(target, source))


class MemoryPool:
    def __init__(self):
        self._free = defaultdict(list)

    def malloc(self, size):
        queue = get_current_stream()._queue
        with machine.lock:
            fitting = [each for each in self._free[queue] if size <= each.size]
            allocation = min(fitting, key=lambda each: each.size, default=None)
            if allocation and allocation.size <= 2 * size + 512:
                self._free[queue].remove(allocation)
            elif machine.bytes_in_use() + size > state.capacity:
                raise MemoryError(f"Out of memory allocating {size} bytes")
            else:
                allocation = machine.Allocation(size + 1 + -(size + 1) % 512)
        return MemoryPointer(_PooledMemory(allocation, size, queue, self), 0)

    def free_all_blocks(self):
        with machine.lock:
            self._free = defaultdict(list)


_default_pool = MemoryPool()
_pinned = weakref.WeakValueDictionary()


def alloc(size):
    return (current.allocator or _default_pool.malloc)(size)


@contextlib.contextmanager
def using_allocator(allocator=None):
    before, current.allocator = current.allocator, allocator
    try:
        yield
    finally:
        current.allocator = before


class PinnedMemoryPool:
    def __init__(self):
        self._free = []

    def malloc(self, size):
        with machine.lock:
            self._free.sort(key=len)
            if self._free and len(self._free[-1]) >= size:
                contents = self._free.pop()
            else:
                machine.count("pinning")
                contents = np.empty(1 << size.bit_length(), np.uint8)
        pointer = _pinned_type(len(contents)).from_address(contents.ctypes.data)
        pointer.ptr = contents.ctypes.data
        _pinned[pointer.ptr] = contents
        weakref.finalize(pointer, _unpin, contents, self._free)
        return pointer

    def free_all_blocks(self):
        self._free.clear()


def _pinned_type(size):
    return type("PinnedMemoryPointer", (ctypes.c_uint8 * size,), {})


def _unpin(contents, free):
    contents.fill(machine.POISON)
    free.append(contents)
