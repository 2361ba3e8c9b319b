"""The record types and constants that Python and the gather kernels share. It needs no numba."""

from __future__ import annotations

from typing import Annotated, Any, TypeAlias

import numpy as np

from gpuloader._base.arrays import Array

LINE = 64  # bytes in a cache line
SCRATCH_BYTES = 1 << 14  # on a kernel's stack
TILE = 64  # rows transposed at a time; they must stay in the nearest cache
MAX_RECORD_BYTES = SCRATCH_BYTES // TILE
MAX_SPAN = 1 << 31  # a span holds a list's start and length in 32 bits each


def record_type(*names: str) -> np.dtype[Any]:
    """All fields are int64. Unless said otherwise, a place in memory is an address."""
    return np.dtype([(name, np.int64) for name in names])


# One flat array of a table: a column's values, or one level of its offsets.
ARRAY = record_type(
    "item_bytes",
    "parent",  # the earlier array of offsets that cuts this one, or -1 if it goes by row
    "is_offsets",
)

# Columns of one width that are stored row by row.
GROUP = record_type(
    "width",
    "first",  # its columns are `count` consecutive ones, from this one
    "count",
)

# A column of lists to pad.
PADDING = record_type(
    "values",
    "offsets",
    "item_bytes",
    "is_left",
    "fill",  # the padding's bytes, repeated to make eight
    "out",
)

Int8s: TypeAlias = Annotated[Array, np.dtype(np.int8), 1]
UInt32s: TypeAlias = Annotated[Array, np.dtype(np.uint32), 1]
Int64s: TypeAlias = Annotated[Array, np.dtype(np.int64), 1]
Matrix: TypeAlias = Annotated[Array, np.dtype(np.int64), 2]
Matrices: TypeAlias = Annotated[Array, np.dtype(np.int64), 3]
Arrays: TypeAlias = Annotated[Array, ARRAY, 1]
Groups: TypeAlias = Annotated[Array, GROUP, 1]
Paddings: TypeAlias = Annotated[Array, PADDING, 1]
