"""The record types and constants that Python and the gather kernels share. It needs no numba.

Python describes work to a kernel in NumPy record arrays. Each record's fields are declared once, as
a `Protocol`, which gives both the dtype and a type for mypy.
"""

from __future__ import annotations

from typing import Annotated, Any, Protocol, TypeAlias

import numpy as np

from gpuloader._base.arrays import Array

CACHE_LINE_BYTES = 64  # bytes in a cache line
SCRATCH_BYTES = 1 << 14  # on a kernel's stack
TILE_ROWS = 64  # rows transposed at a time; they must stay in the first-level cache
MAX_RECORD_BYTES = SCRATCH_BYTES // TILE_ROWS
MAX_SPAN = 1 << 31  # a span holds a list's start and length in 32 bits each

# In compiled code: a type of number, such as `uint32`, and a number of such a type.
NumberType: TypeAlias = Any
Number: TypeAlias = Any


def record_dtype(record: type) -> np.dtype[Any]:
    """Return a dtype with an int64 field for each attribute of a class, in their order.

    A flag is 0 or 1. A field that refers to memory is an address, unless its comment says not.
    """
    return np.dtype([(name, np.int64) for name in record.__annotations__])


class ArrayRecord(Protocol):
    """One flat array of a table: a column's values, or one level of its offsets."""

    item_bytes: int
    parent: int  # the earlier array of offsets that points into this one, or -1 if it goes by row
    is_offsets: int


class GroupRecord(Protocol):
    """Consecutive columns of one width that are stored row by row."""

    width: int  # in bytes
    first: int  # the index of the first column
    count: int


class PaddingRecord(Protocol):
    """A column of lists to pad."""

    values: int
    offsets: int
    item_bytes: int
    is_left: int  # whether the padding comes before the items
    fill: int  # the padding's bytes, repeated to make eight
    out: int


ARRAY = record_dtype(ArrayRecord)
GROUP = record_dtype(GroupRecord)
PADDING = record_dtype(PaddingRecord)

# The annotations of kernels' arguments: a C-contiguous array's dtype and number of dimensions.
Int8s: TypeAlias = Annotated[Array, np.dtype(np.int8), 1]
UInt32s: TypeAlias = Annotated[Array, np.dtype(np.uint32), 1]
Int64s: TypeAlias = Annotated[Array, np.dtype(np.int64), 1]
Matrix: TypeAlias = Annotated[Array, np.dtype(np.int64), 2]
Matrices: TypeAlias = Annotated[Array, np.dtype(np.int64), 3]
Arrays: TypeAlias = Annotated[Array, ARRAY, 1]
Groups: TypeAlias = Annotated[Array, GROUP, 1]
Paddings: TypeAlias = Annotated[Array, PADDING, 1]
