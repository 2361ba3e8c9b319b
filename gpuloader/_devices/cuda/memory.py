"""Allocates one pass's memory on a GPU, and copies its tables there."""

from __future__ import annotations

import cupy
import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from gpuloader._base.memory import address_of, round_up
from gpuloader._devices.base import Workload
from gpuloader._devices.cuda.gpu import Gpu, Slabs, gpu_at
from gpuloader._devices.cuda.lending import LoopStreams
from gpuloader._devices.cuda.staging import SLOTS
from gpuloader._devices.cuda.streams import DevicePointer
from gpuloader._kernels.records import CACHE_LINE_BYTES
from gpuloader._table import Array
from gpuloader._table.arena import ArenaTable

_MIN_SLOT_BYTES = 1 << 16
_MAX_SLOT_BYTES = 16 << 20
_SPARE_BYTES = 1 << 20  # for rounding and scratch space, which small data has too


class GpuBuffer:
    """A part of a GPU allocation, with the `address` and `size` that an Arrow buffer has."""

    __slots__ = ("_pointer", "address", "size")

    def __init__(self, pointer: DevicePointer, size: int) -> None:
        self._pointer = pointer
        self.address = pointer.ptr
        self.size = size

    def array(self, shape: tuple[int, ...], dtype: DTypeLike, start: int) -> Array:
        """View the buffer as a CuPy array that begins at the byte `start`."""
        return cupy.ndarray(shape, dtype, self._pointer + start)


class PassMemory:
    """One pass's share of a GPU's memory.

    Every method but `close` must come after `open`, and works on the current stream.
    """

    gpu: Gpu

    def __init__(self, ordinal: int, workload: Workload) -> None:
        self.loop_streams = LoopStreams()
        self._ordinal = ordinal
        self._is_open = False
        self._slabs = _slabs_for(workload)
        self._max_dropped_bytes = workload.buffer_bytes // (4 if workload.has_large_blocks else 8)
        self._slot_bytes = _slot_bytes_for(workload)

    def open(self) -> None:
        self.gpu = gpu_at(self._ordinal)
        self._is_open = True
        self.gpu.begin_pass(self, self._slabs)

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self.gpu.end_pass(self)

    def reclaim(self) -> None:
        """Take back the memory of dropped batches. It waits if too much of that is pending."""
        self.gpu.lender.reclaim(self._max_dropped_bytes, max_untracked_bytes=self._slabs.blocks[0])

    def lend(self, sizes: list[int]) -> list[GpuBuffer]:
        """Allocate aligned buffers that may reach the loop, all in one allocation."""
        aligned_sizes = [round_up(size, CACHE_LINE_BYTES) for size in sizes]
        *starts, total = np.cumsum([0, *aligned_sizes]).tolist()
        # One byte more, so that even an empty array points into the allocation.
        pointer = self.gpu.lender.lend(total + 1, self.loop_streams)
        return [GpuBuffer(pointer + start, size) for start, size in zip(starts, sizes, strict=True)]

    def upload(self, table: ArenaTable) -> ArenaTable:
        """Copy a table from the host into one allocation."""
        sizes = table.lengths * table.layout.item_bytes
        aligned_sizes = round_up(sizes, CACHE_LINE_BYTES)
        starts = aligned_sizes.cumsum() - aligned_sizes
        total = int(aligned_sizes.sum())
        pointer = self.gpu.pool.malloc(total + 1)
        staging = self.gpu.staging_buffer("up", self._slot_bytes)
        staging.upload(table.addresses, sizes, pointer, starts)
        owners = np.full(len(sizes), GpuBuffer(pointer, total), object)
        return ArenaTable(table.layout, pointer.ptr + starts, table.lengths, owners, table.num_rows)

    def send(self, *tables: ArrayLike) -> list[DevicePointer]:
        """Upload a kernel's small tables of int64 in one copy, and return a pointer to each."""
        arrays = [np.asarray(table, np.int64).ravel() for table in tables]
        joined = np.concatenate(arrays)
        pointer = self.gpu.pool.malloc(joined.nbytes)
        # CUDA has read pageable memory by the time that it returns, so nothing need be kept.
        stream = cupy.cuda.get_current_stream()
        pointer.copy_from_host_async(address_of(joined), joined.nbytes, stream)
        pointers = []
        for array in arrays:
            pointers.append(pointer)
            pointer = pointer + array.nbytes
        return pointers

    def fetch(self, pointer: DevicePointer, shape: tuple[int, ...]) -> Array:
        """Copy a kernel's small result of int64 to the host. It waits for the stream."""
        result = np.empty(shape, np.int64)
        self.gpu.staging_buffer("down", _MIN_SLOT_BYTES).download(pointer, result)
        return result


def _slabs_for(workload: Workload) -> Slabs:
    """Return the shares of the buffer that `_plan/budget.py` gives, or less if the data is small.

    Blocks have several slabs, since a batch that outlives the pass keeps its whole slab alive.
    """
    eighth = workload.buffer_bytes // 8
    all_pieces_bytes = 3 * workload.data_bytes // 2 + _SPARE_BYTES
    all_blocks_bytes = int(all_pieces_bytes * workload.growth)
    if workload.has_large_blocks:
        return Slabs(pieces=[], blocks=[min(2 * eighth, all_blocks_bytes)] * 4)
    pieces = [min(5 * eighth, all_pieces_bytes)] if workload.is_uploaded else []
    return Slabs(pieces, blocks=[min(eighth, all_blocks_bytes)] * 3)


def _slot_bytes_for(workload: Workload) -> int:
    """Return the size of a slot of pinned memory for uploads.

    The data's size is rounded up to a power of two, so that a little growth needs no new slots.
    """
    for_all_data = 1 << workload.data_bytes.bit_length()
    allowed = min(workload.buffer_bytes // 8 // SLOTS, _MAX_SLOT_BYTES)
    return max(min(for_all_data, allowed), _MIN_SLOT_BYTES)
