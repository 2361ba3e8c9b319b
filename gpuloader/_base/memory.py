"""Host memory for columns.

It comes from Arrow's pool, which aligns to 64 bytes and recycles what was freed, decoded
Parquet included. Fresh pages from the system would cost as much as filling them.
"""

from __future__ import annotations

import ctypes
import math
import mmap
from collections.abc import Iterable

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from gpuloader._base.arrays import Array


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """A writable, aligned, uninitialised array."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, pa.allocate_buffer(max(size, 1)))


def allocate(sizes: Array, arenas: Array) -> tuple[Array, Array]:
    """Room for many arrays: the address of each, and the buffer that it lies in.

    Those with the same number in `arenas` lie end to end in one buffer, in their order. An array
    is aligned if the sizes before it are multiples of 64 bytes.
    """
    addresses, buffers = np.empty(len(sizes), np.int64), np.empty(arenas.max() + 1, object)
    for arena in np.bincount(arenas).nonzero()[0].tolist():
        members = arenas == arena
        member_sizes = sizes[members]
        ends = member_sizes.cumsum()
        buffers[arena] = buffer = pa.allocate_buffer(max(int(ends[-1]), 1))
        addresses[members] = ends - member_sizes + buffer.address
    return addresses, buffers[arenas]


def address_of(array: Array) -> int:
    return pa.py_buffer(array).address  # quicker than `ctypes`, and refuses a strided array


def addresses_of(arrays: Iterable[Array]) -> Array:
    return np.array([address_of(array) for array in arrays], np.int64)


def round_up(sizes: Array, step: Array) -> Array:
    return sizes + -sizes % step


def aligned(array: Array) -> Array:
    """`array` itself if it starts on a multiple of 64 bytes, or else a copy that does."""
    if array.ctypes.data % 64 == 0:
        return array
    copy = empty(array.shape, array.dtype)
    copy[...] = array
    return copy


def with_huge_pages(mapped: pa.Buffer) -> pa.Buffer:
    """Ask for them where a file is mapped. Random reads then spend less on page tables."""
    if mapped.size and hasattr(mmap, "MADV_HUGEPAGE"):
        where = ctypes.c_void_p(mapped.address), ctypes.c_size_t(mapped.size)
        ctypes.CDLL(None).madvise(*where, mmap.MADV_HUGEPAGE)
    return mapped


def release_unused() -> None:
    """Give the pool's free memory back to the system."""
    pa.default_memory_pool().release_unused()
