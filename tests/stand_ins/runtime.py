"""This module simulates the CUDA runtime, with the names and parameters of `cupy.cuda.runtime`."""

import ctypes
import functools
import threading

import numpy as np

from tests.stand_ins import machine, memory, queues
from tests.stand_ins.machine import count, current, lock, state
from tests.stand_ins.queues import Queue, queue_of

FUNCTIONS = {}  # by name, those that replace CuPy's
POLLS_UNTIL_READY = 3

# cudaError_t
_SUCCESS = 0
_OUT_OF_MEMORY = 2
_INVALID_DEVICE = 101
_INVALID_HANDLE = 400
_NOT_READY = 600

# cudaMemoryType
_PAGEABLE = 0
_PINNED = 1
_DEVICE = 2

_NON_BLOCKING = 1  # cudaStreamNonBlocking
_MEMCPY_DEFAULT = 4  # the cudaMemcpyKind that leaves the direction to the addresses
_PROPERTIES = {"name": b"Simulated", "major": 9, "minor": 0, "warpSize": 32}
_ATTRIBUTES = {10: "warpSize", 75: "major", 76: "minor"}  # by cudaDeviceAttr
_DIRECTIONS = {  # by (from a device, to a device), in the order of cudaMemcpyKind
    (False, False): "on host",
    (False, True): "to device",
    (True, False): "to host",
    (True, True): "on device",
}

_events = {}  # by handle, the `Point` at which each was recorded
before_each_call = []  # functions, for what must be set up on every thread


def _cupy_runtime():
    from cupy_backends.cuda.api import runtime

    return runtime


def _require(condition, status):
    """Raise CUDA's error with this status unless the condition holds."""
    if not condition:
        raise _cupy_runtime().CUDARuntimeError(status)


def _api(function, makes_context=False):
    """Add a function to `FUNCTIONS`. Calls from CuPy are recorded, and those from here are not."""

    @functools.wraps(function)
    def call(*arguments, **keywords):
        for prepare in before_each_call:
            prepare()
        state.calls.add(function.__name__)
        if makes_context:
            note_context()
        return function(*arguments, **keywords)

    FUNCTIONS[function.__name__] = call
    return function


_api_with_context = functools.partial(_api, makes_context=True)


def note_context():
    """Record that this thread needs a context on its current GPU."""
    state.contexts[current.gpu].add(threading.current_thread().name)


# Devices


@_api
def getDevice():
    return current.gpu


@_api
def getDeviceCount():
    return machine.GPUS


@_api
def setDevice(device):
    _require(0 <= device < machine.GPUS, _INVALID_DEVICE)
    current.gpu = device
    note_context()


@_api
def getDeviceProperties(device):
    return {**_PROPERTIES, "totalGlobalMem": state.capacity}


@_api
def deviceGetAttribute(attrib, device):
    return _PROPERTIES[_ATTRIBUTES[attrib]] if attrib in _ATTRIBUTES else 0


@_api
def deviceCanAccessPeer(device, peerDevice):
    return 0  # so that CuPy refuses an array of another GPU


@_api
def driverGetVersion():
    return 13010  # 13.1


@_api
def runtimeGetVersion():
    return 13000  # 13.0


@_api_with_context
def _ensure_context():
    pass


@_api_with_context
def deviceSynchronize():
    count("device sync")
    if not machine.wait_is_ignored():
        queues.run_everything(current.gpu)


# Memory


@_api_with_context
def memGetInfo():
    free_bytes = max(state.capacity - memory.bytes_in_use(current.gpu), 0)
    return free_bytes, state.capacity


@_api_with_context
def malloc(size):
    ptr = memory.allocate(size, current.gpu)
    _require(ptr, _OUT_OF_MEMORY)
    count("malloc", size)
    state.used_gpus.add(current.gpu)
    return ptr


@_api_with_context
def hostAlloc(size, flags):
    ptr = memory.allocate(size, gpu=None)
    _require(ptr, _OUT_OF_MEMORY)
    count("pinning", size)
    return ptr


@_api_with_context
def free(ptr):
    _free("free", ptr)


@_api_with_context
def freeHost(ptr):
    _free("unpinning", ptr)


def _free(event, ptr):
    """Free device or pinned memory. As in CUDA, this first waits for all work on the GPU."""
    if not ptr:
        return
    allocation = memory.allocation_at(ptr)
    assert allocation and allocation.ptr == ptr, "this is not the start of a live allocation"
    count(event, allocation.size)
    queues.run_everything(current.gpu if allocation.gpu is None else allocation.gpu)
    memory.release(allocation)


@_api_with_context
def pointerGetMemoryType(ptr):
    allocation = memory.allocation_at(ptr)
    if allocation is None:
        return _PAGEABLE
    return _PINNED if allocation.gpu is None else _DEVICE


@_api_with_context
def pointerGetAttributes(ptr):
    memory_type = pointerGetMemoryType(ptr)
    if memory_type == _DEVICE:
        gpu = memory.allocation_at(ptr).gpu
        host_ptr = 0
    else:
        gpu = current.gpu
        host_ptr = ptr
    return _cupy_runtime().PointerAttributes(gpu, ptr, host_ptr, memory_type)


@_api_with_context
def memcpyAsync(dst, src, size, kind, stream):
    if not size:
        return
    target_type = pointerGetMemoryType(dst)
    source_type = pointerGetMemoryType(src)
    direction = _DIRECTIONS[source_type == _DEVICE, target_type == _DEVICE]
    if kind != _MEMCPY_DEFAULT:
        stated = list(_DIRECTIONS.values())[kind]
        assert stated == direction, f"a copy {stated} was given memory that is freed, or elsewhere"
    count(f"copy {direction}", size)

    target = _bytes_at(dst, size)
    source = _bytes_at(src, size)
    if source_type == _PAGEABLE:  # the driver stages it before the call returns
        source = source.copy()
    queue = _queue_for_work(stream)
    queue.add(lambda: np.copyto(target, source))
    if target_type == _PAGEABLE:
        queue.run()


@_api_with_context
def memcpy(dst, src, size, kind):
    memcpyAsync(dst, src, size, kind, 0)
    # CUDA may return before other copies to the device have arrived.
    if pointerGetMemoryType(dst) != _DEVICE or pointerGetMemoryType(src) == _PINNED:
        streamSynchronize(0)


@_api_with_context
def memsetAsync(ptr, value, size, stream):
    count("memset", size)
    target = memory.view(ptr, size)
    _queue_for_work(stream).add(lambda: target.fill(value & 0xFF))


@_api_with_context
def memset(ptr, value, size):
    memsetAsync(ptr, value, size, 0)


def _bytes_at(address, size):
    """Return a view of device, pinned or pageable memory."""
    if memory.allocation_at(address):
        return memory.view(address, size)
    return np.frombuffer((ctypes.c_char * size).from_address(address), np.uint8)


def _queue_for_work(stream):
    """Return a stream's queue, and record that its GPU was used."""
    queue = queue_of(stream)
    state.used_gpus.add(queue.gpu)
    return queue


def launch(work, stream):
    """Queue a kernel's work on a stream, as the driver's cuLaunchKernel does."""
    note_context()
    queue = _queue_for_work(stream)
    _require(queue.gpu == current.gpu, _INVALID_HANDLE)
    count("launch")
    if queue in queues.defaults:
        count("launch on the default stream")
    queue.add(work)


# Streams


@_api_with_context
def streamCreateWithPriority(flags, priority):
    count("stream")
    queue = Queue(current.gpu, is_ordered_with_default=not flags & _NON_BLOCKING)
    queues.by_handle[queue.handle] = queue
    return queue.handle


@_api_with_context
def streamCreateWithFlags(flags):
    return streamCreateWithPriority(flags, 0)


@_api_with_context
def streamCreate():
    return streamCreateWithPriority(0, 0)


@_api_with_context
def streamDestroy(stream):
    del queues.by_handle[stream]


@_api_with_context
def streamIsCapturing(stream):
    return False


@_api_with_context
def streamQuery(stream):
    return _poll(queue_of(stream).end())


@_api_with_context
def streamSynchronize(stream):
    count("sync")
    if not machine.wait_is_ignored():
        queue_of(stream).run()


@_api_with_context
def streamWaitEvent(stream, event, flags=0):
    if not machine.wait_is_ignored():
        queue_of(stream).add(_events[event])


# Events


@_api_with_context
def eventCreateWithFlags(flags):
    count("event")
    handle = next(queues.handles)
    _events[handle] = queues.Point(queues.defaults[current.gpu], 0)  # unrecorded, so complete
    return handle


@_api_with_context
def eventCreate():
    return eventCreateWithFlags(0)


@_api_with_context
def eventDestroy(event):
    del _events[event]


@_api_with_context
def eventRecord(event, stream):
    queue = queue_of(stream)
    _require(_events[event].queue.gpu == queue.gpu, _INVALID_HANDLE)
    _events[event] = queue.end()


@_api_with_context
def eventQuery(event):
    return _poll(_events[event])


@_api_with_context
def eventSynchronize(event):
    count("sync")
    if not machine.wait_is_ignored():
        _events[event].wait()


def _poll(point):
    """Return the status of a query for whether a point has been reached.

    Work runs at the third poll that finds its stream at a standstill, unless it is blocked.
    CuPy's own polls do not count. It makes some at each upload, which would hide missing waits.
    """
    if point.is_reached:
        return _SUCCESS
    calling_modules = [frame.f_globals.get("__name__", "") for frame in machine.callers()]
    if any(module.startswith("cupy") for module in calling_modules):
        return _NOT_READY
    with lock:
        point.queue.polls += 1
        if point.queue.polls >= POLLS_UNTIL_READY:
            point.advance()
    return _SUCCESS if point.is_reached else _NOT_READY
