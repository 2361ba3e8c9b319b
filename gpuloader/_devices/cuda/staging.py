"""Copies between the host and a GPU, through a fixed amount of pinned memory."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator
from contextlib import contextmanager
from queue import SimpleQueue

import cupy
import numpy as np

from gpuloader._base.memory import address_of
from gpuloader._devices.cpu.copying import copy_runs
from gpuloader._devices.cuda.streams import DevicePointer, wait_for
from gpuloader._table import Array

SLOTS = 8  # the threads that can copy at once; this many already saturate the bus


class StagingBuffer:
    """One pinned allocation, cut into slots. Copies go on the current stream, and are awaited."""

    def __init__(self, slot_bytes: int) -> None:
        self.slot_bytes = slot_bytes
        self._memory = cupy.cuda.PinnedMemory(SLOTS * slot_bytes)
        self._free_slots: SimpleQueue[int] = SimpleQueue()
        for number in range(SLOTS):
            self._free_slots.put(self._memory.ptr + number * slot_bytes)

    def upload(self, sources: Array, sizes: Array, target: DevicePointer, starts: Array) -> None:
        """Copy `sizes[i]` bytes from the host address `sources[i]` to `target + starts[i]`."""
        stream = cupy.cuda.get_current_stream()
        stops = starts + sizes
        total = int(stops.max())
        with self._borrow_slot() as slot:
            # The target is filled a slot-sized chunk at a time, from the runs that overlap it.
            for chunk_start in range(0, total, self.slot_bytes):
                chunk_stop = min(chunk_start + self.slot_bytes, total)
                overlap_starts = np.maximum(starts, chunk_start)
                overlap_sizes = np.maximum(np.minimum(stops, chunk_stop) - overlap_starts, 0)
                overlap_sources = sources + (overlap_starts - starts)
                copy_runs(overlap_sources, slot + (overlap_starts - chunk_start), overlap_sizes)
                (target + chunk_start).copy_from_host_async(slot, chunk_stop - chunk_start, stream)
                wait_for(stream)

    def download(self, source: DevicePointer, target: Array) -> None:
        """Fill a host array from the device memory at `source`."""
        stream = cupy.cuda.get_current_stream()
        with self._borrow_slot() as slot:
            for start in range(0, target.nbytes, self.slot_bytes):
                size = min(self.slot_bytes, target.nbytes - start)
                (source + start).copy_to_host_async(slot, size, stream)
                wait_for(stream)
                ctypes.memmove(address_of(target) + start, slot, size)

    @contextmanager
    def _borrow_slot(self) -> Iterator[int]:
        """Wait for a free slot, and give its address to the `with` statement."""
        address = self._free_slots.get()
        try:
            yield address
        finally:
            self._free_slots.put(address)
