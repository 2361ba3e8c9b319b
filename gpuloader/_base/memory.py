"""Allocates host memory for columns, and finds the addresses of arrays.

The memory comes from Arrow's pool, which aligns to 64 bytes and recycles what was freed, decoded
Parquet included. Fresh pages from the system would cost as much as filling them.
"""

from __future__ import annotations

import ctypes
import math
import mmap
from collections.abc import Callable, Iterable
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from gpuloader._base.arrays import Array

_ALIGNMENT = 64
_LARGE_ARRAY_BYTES = 768 << 10


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """Allocate a writable, aligned, uninitialised array."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, pa.allocate_buffer(max(size, 1)))


def view_buffer(buffer: Any, shape: tuple[int, ...], dtype: DTypeLike, start: int = 0) -> Array:
    """View an Arrow buffer or a `GpuBuffer` as an array that begins at the byte `start`."""
    if isinstance(buffer, pa.Buffer):
        return np.ndarray(shape, dtype, buffer, start)
    return buffer.array(shape, dtype, start)


def _allocate_host_buffers(sizes: list[int]) -> Array:
    """Return an object array with an Arrow buffer of each size."""
    buffers = (pa.allocate_buffer(size or 1) for size in sizes)
    return np.fromiter(buffers, object, len(sizes))


class Arenas:
    """An assignment of many arrays to a few shared buffers, which are called arenas.

    Arrays that have the same key lie end to end in one arena.

    Attributes:
        numbers: For each array, its arena's number. The numbers count up from 0.
    """

    def __init__(self, keys: Array) -> None:
        _, self.numbers, array_counts = np.unique(keys, return_inverse=True, return_counts=True)
        self._by_arena = self.numbers.argsort(kind="stable")  # the arrays, sorted by arena
        self._positions = self._by_arena.argsort()  # where each array is in that order
        self._last_positions = array_counts.cumsum() - 1  # where each arena's last array is

    def for_sizes(self, sizes: Array) -> Arenas:
        """Return this assignment, or one with a buffer for each array if the arrays are large.

        Arrow's pool is poor at reusing very large buffers.
        """
        are_large = sizes.sum() > _LARGE_ARRAY_BYTES * len(sizes)
        return self._one_per_array if are_large else self

    @cached_property
    def _one_per_array(self) -> Arenas:
        return Arenas(np.arange(len(self.numbers)))

    def allocate(
        self, sizes: Array, make_buffers: Callable[[list[int]], Array] = _allocate_host_buffers
    ) -> tuple[Array, Array]:
        """Allocate arrays of `sizes` bytes, and return each one's address and buffer.

        The arrays are aligned if all sizes are multiples of 64.
        """
        # Positions are first counted as if all the arenas lay end to end.
        array_ends = sizes[self._by_arena].cumsum()
        array_starts = array_ends[self._positions] - sizes
        borders = [0, *array_ends[self._last_positions].tolist()]
        buffers = make_buffers([stop - start for start, stop in pairwise(borders)])
        shifts = [buffer.address - start for buffer, start in zip(buffers, borders, strict=False)]
        addresses = array_starts + np.array(shifts)[self.numbers]
        return addresses, buffers[self.numbers]


def allocate_together(sizes: Array) -> tuple[Array, pa.Buffer]:
    """Allocate arrays end to end in one buffer, and return their addresses and the buffer."""
    ends = sizes.cumsum()
    buffer = pa.allocate_buffer(int(ends[-1]) or 1)
    return ends - sizes + buffer.address, buffer


def address_of(array: Array) -> int:
    """Return the address of a CuPy array, or of a contiguous array on the host."""
    if not isinstance(array, np.ndarray) and hasattr(array, "data"):  # CuPy's
        return array.data.ptr
    return pa.py_buffer(array).address  # quicker than `ctypes`, and refuses a strided array


def addresses_of(arrays: Iterable[Array]) -> Array:
    return np.array([address_of(array) for array in arrays], np.int64)


def round_up(sizes: Array, step: Array) -> Array:
    """Round integers up to multiples of `step`."""
    return sizes + (-sizes) % step


def ensure_aligned(array: Array) -> Array:
    """Return `array` if it starts on a multiple of 64 bytes, or else a copy that does."""
    if address_of(array) % _ALIGNMENT == 0:
        return array
    copy = empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def advise_huge_pages(mapped: pa.Buffer) -> pa.Buffer:
    """Ask the system to back a memory-mapped file with huge pages, and return the mapping.

    Random reads then spend less time on page tables.
    """
    if mapped.size and hasattr(mmap, "MADV_HUGEPAGE"):
        address = ctypes.c_void_p(mapped.address)
        size = ctypes.c_size_t(mapped.size)
        ctypes.CDLL(None).madvise(address, size, mmap.MADV_HUGEPAGE)
    return mapped


def release_unused() -> None:
    """Give the pool's free memory back to the system."""
    pa.default_memory_pool().release_unused()
