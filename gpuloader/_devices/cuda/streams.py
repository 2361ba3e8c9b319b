"""Sets up background threads and streams on a GPU, and waits for their work."""

from __future__ import annotations

import ctypes
import threading
from contextlib import suppress
from typing import Any, TypeAlias

import cupy

DevicePointer: TypeAlias = Any  # a `cupy.cuda.MemoryPointer`

_RELAXED_CAPTURE = 2  # CU_STREAM_CAPTURE_MODE_RELAXED
_HIGH_PRIORITY = -1

_thread = threading.local()


def use_gpu(ordinal: int) -> None:
    """Make a GPU current on this thread for good.

    Going back to the previous one, which on a new thread is GPU 0, would make a context there.
    """
    cupy.cuda.Device(ordinal).use()
    if not hasattr(_thread, "is_relaxed"):
        _thread.is_relaxed = True
        # Otherwise our waits would spoil a CUDA graph that another thread is capturing.
        with suppress(OSError):
            mode = ctypes.c_int(_RELAXED_CAPTURE)
            ctypes.CDLL("libcuda.so.1").cuThreadExchangeStreamCaptureMode(ctypes.byref(mode))


def new_stream() -> Any:
    """Make a stream with high priority.

    Our kernels are short and the loop needs their results, so they go ahead of the model's.
    """
    return cupy.cuda.Stream(non_blocking=True, priority=_HIGH_PRIORITY)


def record_event(handle: int) -> Any:
    """Record an event after a stream's present work. A thread that waits for it sleeps."""
    event = cupy.cuda.Event(block=True, disable_timing=True)  # `block`, so as not to spin
    cupy.cuda.runtime.eventRecord(event.ptr, handle)
    return event


def wait_for(stream: Any) -> None:
    """Sleep until what is on `stream` now has run. Other threads may go on adding to it."""
    record_event(stream.ptr).synchronize()
