"""The ways in which a user can name a dataset's rows."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpuloader._table import Array
from gpuloader._table.devices import as_array, to_device


def row_numbers(rows: Any, count: int) -> range | Array:
    """Return checked row numbers from a slice, a mask, or numbers that may count from the end.

    `count` is the dataset's length. An array that is returned is a new one.
    """
    if isinstance(rows, slice):
        return range(count)[rows]
    if isinstance(rows, range) and rows and 0 <= rows[0] < count and 0 <= rows[-1] < count:
        return rows
    array = to_device(as_array(rows), None)
    if array.ndim != 1 or (len(array) and array.dtype.kind not in "biu"):
        raise TypeError(f"rows must be a slice, or a flat list of integers or bools: {rows!r:.60}")
    if array.dtype == bool:
        if len(array) != count:
            raise IndexError(f"the mask has {len(array)} entries, and the dataset {count} rows")
        return np.flatnonzero(array)
    if len(array):
        for row in (int(array.min()), int(array.max())):
            if not -count <= row < count:
                raise IndexError(f"there is no row {row} in a dataset of {count} rows")
    array = array.astype(np.int64)
    array[array < 0] += count
    return array
