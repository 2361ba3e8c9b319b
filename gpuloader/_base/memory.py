"""Host memory for columns.

It comes from Arrow's pool, which aligns to 64 bytes and recycles what was freed, decoded
Parquet included. Fresh pages from the system would cost as much as filling them.
"""

from __future__ import annotations

import ctypes
import math
import mmap

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike

from gpuloader._base.arrays import Array


def empty(shape: tuple[int, ...], dtype: DTypeLike) -> Array:
    """A writable, aligned, uninitialised array."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    return np.ndarray(shape, dtype, pa.allocate_buffer(max(size, 1)))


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
