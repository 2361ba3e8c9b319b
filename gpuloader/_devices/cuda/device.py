"""A pass's streams and memory on one GPU.

Two rules keep it free of races.

1. A task waits, on its own background thread, for the device work that it queued. So whatever a
   task receives is complete, whatever it drops is idle, and a block that reaches the training loop
   can be read on any stream, by any framework, with no further ordering. Tables from cuDF,
   whose memory is not ordered by our streams, are held until that wait is over.
2. A dead tensor may still be read by work that the loop has queued. So its memory is set aside,
   and goes back to the pool only after our stream has been made to wait for the loop's.
"""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any

import cupy
import numpy as np

from gpuloader._devices.base import Backend
from gpuloader._devices.cpu.device import CpuDevice
from gpuloader._devices.cuda.backend import CudaBackend
from gpuloader._devices.cuda.flattening import FlatteningBackend, flat_schema, text_schema
from gpuloader._table import Array, Schema, TensorTable
from gpuloader._table.devices import holding
from gpuloader._table.rows import plain

_ALIGNMENT = 256
_OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation
_PER_THREAD_STREAM = 2  # cudaStreamPerThread: a different stream in each thread that names it


class _Loan:
    """Owns the memory of an array that may reach the loop, and sets it aside when that dies."""

    def __init__(self, pointer: Any, set_aside: deque[Any]) -> None:
        self._pointer, self._set_aside = pointer, set_aside

    def __del__(self) -> None:
        self._set_aside.append(self._pointer)


class CudaDevice:
    def __init__(self, ordinal: int, schema: Schema, buffer_bytes: int, advice: str = "") -> None:
        self.ordinal: int | None = ordinal
        self._buffer_bytes = buffer_bytes
        self._advice = advice
        self.nvtx = cupy.cuda.nvtx if hasattr(cupy.cuda.nvtx, "RangePush") else None
        # Pools of our own, so that closing gives back what we took and nothing of the user's.
        self._pool = cupy.cuda.MemoryPool()
        self._pinned = cupy.cuda.PinnedMemoryPool()
        self._set_aside: deque[Any] = deque()
        self._readers: dict[int | None, Any] = {}
        with self.explaining_memory(), cupy.cuda.Device(ordinal):
            self._reading = cupy.cuda.Stream(non_blocking=True)
            self._filling = cupy.cuda.Stream(non_blocking=True)
        lend, flat = partial(_lend, self._pool, self._set_aside), flat_schema(schema)
        self.text_backend = CpuDevice(text_schema(schema)).backend
        self.backend: Backend = CudaBackend(flat, lend)
        if flat != schema:
            self.backend = FlatteningBackend(schema, self.backend, self.text_backend)

    def reading(self) -> AbstractContextManager[None]:
        return self._task(self._reading)

    @contextmanager
    def filling(self) -> Iterator[None]:
        with self._task(self._filling):
            self._reclaim()
            yield

    def upload(self, piece: TensorTable) -> TensorTable:
        """Move the columns that are on the host, all in one copy from a pinned buffer."""
        piece = plain(piece)
        arrays = [array for array in piece.to_dict().values() if isinstance(array, np.ndarray)]
        if not arrays:
            return piece
        sizes = [array.nbytes + -array.nbytes % _ALIGNMENT for array in arrays]
        total = sum(sizes) + 1  # so that even an empty array points into the allocation
        pinned, target = self._pinned.malloc(total), self._pool.malloc(total)
        staging, start, copies = np.frombuffer(pinned, np.uint8, total), 0, {}
        for array, size in zip(arrays, sizes, strict=True):
            np.ndarray(array.shape, array.dtype, staging, start)[...] = array
            copies[id(array)] = cupy.ndarray(array.shape, array.dtype, target + start)
            start += size
        target.copy_from_host_async(pinned.ptr, total, self._reading)
        _wait_for(self._reading)  # until then, `pinned` must not be used again
        return piece._with_arrays(lambda array: copies.get(id(array), array))

    def note_reader(self, handle: int | None, stream: Any) -> None:
        """The loop queues work on this stream. A handle of None stands for any stream at all."""
        self._readers[None if handle == _PER_THREAD_STREAM else handle] = stream

    def close(self) -> None:
        with self._task(self._filling):
            self._reclaim(everything=True)
        with cupy.cuda.Device(self.ordinal):
            self._pool.free_all_blocks()
            self._pinned.free_all_blocks()

    def _reclaim(self, everything: bool = False) -> None:
        pointers = []
        try:
            while True:
                pointers.append(self._set_aside.popleft())
        except IndexError:
            readers = list(self._readers)
        if None in readers:
            # Only the whole device can be waited for, which is worth doing rarely.
            if not everything and sum(p.mem.size for p in pointers) < self._buffer_bytes // 16:
                self._set_aside.extend(pointers)
            else:
                cupy.cuda.runtime.deviceSynchronize()
        elif pointers:
            for handle in readers:
                passed = cupy.cuda.Event(disable_timing=True)
                cupy.cuda.runtime.eventRecord(passed.ptr, handle)
                self._filling.wait_event(passed)

    @contextmanager
    def _task(self, stream: Any) -> Iterator[None]:
        # The current device, stream and allocator each belong to a thread; the device comes first.
        with (
            self.explaining_memory(),
            cupy.cuda.Device(self.ordinal),
            stream,
            cupy.cuda.using_allocator(self._pool.malloc),
            holding(),
        ):
            try:
                yield
            finally:
                _wait_for(stream)

    @contextmanager
    def explaining_memory(self) -> Iterator[None]:
        try:
            yield
        except (MemoryError, cupy.cuda.runtime.CUDARuntimeError) as error:
            if getattr(error, "status", _OUT_OF_MEMORY) != _OUT_OF_MEMORY:
                raise
            raise MemoryError(
                f"out of memory while loading onto cuda:{self.ordinal}; lower buffer_bytes "
                f"(now {self._buffer_bytes:,}), keep fewer batches, or pass device='cpu'"
                f"{self._advice}"
            ) from error


def _lend(pool: Any, set_aside: deque[Any], shape: tuple[int, ...], dtype: Any) -> Array:
    size = math.prod(shape) * np.dtype(dtype).itemsize + 1
    pointer = pool.malloc(size)
    loan = _Loan(pointer, set_aside)
    memory = cupy.cuda.UnownedMemory(pointer.ptr, size, loan, pointer.device_id)
    return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, 0))


def _wait_for(stream: Any) -> None:
    """Sleep until what is on `stream` now has run. Other threads may go on adding to it."""
    stream.record(cupy.cuda.Event(block=True, disable_timing=True)).synchronize()
