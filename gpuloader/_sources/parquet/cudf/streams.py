"""The CUDA streams on which calls to cuDF run beside each other, and beside the model."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

import cupy
import rmm

# By GPU. They are never destroyed, since RMM frees memory on the stream that allocated it.
_idle_streams: dict[int, list[cupy.cuda.Stream]] = {}
_lock = threading.Lock()


@contextmanager
def exclusive_stream() -> Iterator[cupy.cuda.Stream]:
    """Borrow a stream on the current GPU, which no other call uses until it is returned."""
    ordinal = cupy.cuda.runtime.getDevice()
    with _lock:
        if ordinal not in _idle_streams:
            _use_async_memory_resource()
            _idle_streams[ordinal] = []
        idle = _idle_streams[ordinal]
        # It has the default priority: decoding is long, and should not hold up the model.
        stream = idle.pop() if idle else cupy.cuda.Stream(non_blocking=True)
    try:
        yield stream
    finally:
        idle.append(stream)  # without the lock, since the cycle collector may run this


def _use_async_memory_resource() -> None:
    """Replace RMM's default memory resource, whose `cudaFree` waits for the whole GPU.

    A resource that the user has chosen stays. Passing one to each call would not do, since cuDF
    takes its scratch space from the GPU's current resource.
    """
    if type(rmm.mr.get_current_device_resource()) is rmm.mr.CudaMemoryResource:
        with suppress(RuntimeError):  # not every GPU and driver has it
            # Like the default, it keeps nothing that has been freed.
            resource = rmm.mr.CudaAsyncMemoryResource(release_threshold=0)
            rmm.mr.set_current_device_resource(resource)
