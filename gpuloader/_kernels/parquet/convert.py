"""From stored numbers to a column's dtype, and from the values that are present to all rows.

A value that the dtype cannot hold only makes a function fail. `_table/casting.py` has the rules,
and words the error.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numba import float32, float64, int8, int16, int32, int64, uint8, uint32

from gpuloader._base.arrays import Array
from gpuloader._kernels.compiler import subroutine
from gpuloader._kernels.intrinsics import array_at, copy_bytes, load, scratch
from gpuloader._kernels.parquet.records import (
    BOOLEAN,
    DOUBLE,
    FLOAT,
    INT32,
    INT64,
    INT96,
    INTEGER,
    UINT32,
)

_AT_ONCE = 1024
_MAX_FLOAT32 = float(np.finfo(np.float32).max)
_JULIAN_DAY_OF_1970 = 2_440_588
_NANOSECONDS_IN_A_DAY = 86_400 * 10**9
_MOST_DAYS = 2**63 // _NANOSECONDS_IN_A_DAY - 1


@subroutine
def convert(leaf: Any, source: int, count: int, out: int) -> bool:
    """Write `count` stored numbers in the leaf's target type. A stored bool is a byte here."""
    if leaf.is_copied:
        copy_bytes(out, source, count * leaf.target_width)
        return True
    tile = scratch()
    for done in range(0, count, _AT_ONCE):
        step = min(_AT_ONCE, count - done)
        stored, target = source + done * leaf.stored_width, out + done * leaf.target_width
        if leaf.stored_type == FLOAT or leaf.stored_type == DOUBLE:
            fits = _convert_floats(leaf, stored, step, tile, target)
        else:
            integers = array_at(tile, step, int64(0))
            fits = _widen(leaf, stored, integers) and _narrow(leaf, integers, target)
        if not fits:
            return False
    return True


@subroutine
def _assign(target: Array, source: Array) -> None:
    for i in range(len(target)):
        target[i] = source[i]


@subroutine
def _widen(leaf: Any, stored: int, integers: Array) -> bool:
    count = len(integers)
    if leaf.stored_type == BOOLEAN:
        _assign(integers, array_at(stored, count, uint8(0)))
    elif leaf.stored_type == INT32:
        _assign(integers, array_at(stored, count, int32(0)))
    elif leaf.stored_type == UINT32:
        _assign(integers, array_at(stored, count, uint32(0)))
    elif leaf.stored_type == INT64:
        _assign(integers, array_at(stored, count, int64(0)))
    elif leaf.stored_type == INT96:
        for i in range(count):
            nanoseconds = load(stored + 12 * i, int64(0))
            days = load(stored + 12 * i + 8, int32(0)) - _JULIAN_DAY_OF_1970
            if abs(days) > _MOST_DAYS or not 0 <= nanoseconds < _NANOSECONDS_IN_A_DAY:
                return False
            integers[i] = days * _NANOSECONDS_IN_A_DAY + nanoseconds
    return True


@subroutine
def _narrow(leaf: Any, integers: Array, out: int) -> bool:
    count, lowest, highest = len(integers), leaf.lowest, leaf.highest
    for i in range(count):
        lowest, highest = min(lowest, integers[i]), max(highest, integers[i])
    if leaf.target_type == FLOAT:
        _assign(array_at(out, count, float32(0)), integers)
    elif leaf.target_type == DOUBLE:
        _assign(array_at(out, count, float64(0)), integers)
    elif leaf.target_width == 1:
        _assign(array_at(out, count, int8(0)), integers)
    elif leaf.target_width == 2:
        _assign(array_at(out, count, int16(0)), integers)
    elif leaf.target_width == 4:
        _assign(array_at(out, count, int32(0)), integers)
    else:
        _assign(array_at(out, count, int64(0)), integers)
    return lowest == leaf.lowest and highest == leaf.highest


@subroutine
def _convert_floats(leaf: Any, stored: int, count: int, tile: int, out: int) -> bool:
    floats, misfits = array_at(stored, count, float64(0)), 0
    if leaf.stored_type == FLOAT:
        floats = array_at(tile, count, float64(0))
        _assign(floats, array_at(stored, count, float32(0)))
    if leaf.target_type == INTEGER:
        # The second half of the tile. A float outside the range has no defined integer.
        integers = array_at(tile + 8 * _AT_ONCE, count, int64(0))
        for i in range(count):
            number = floats[i] if abs(floats[i]) < 2.0**63 else 0.5
            integers[i] = int64(number)
            misfits += float64(integers[i]) != number
        return not misfits and _narrow(leaf, integers, out)
    if leaf.target_type == DOUBLE:
        _assign(array_at(out, count, float64(0)), floats)
        return True
    for i in range(count):
        misfits += (abs(floats[i]) > _MAX_FLOAT32) & (abs(floats[i]) < np.inf)
    _assign(array_at(out, count, float32(0)), floats)
    return not misfits


@subroutine
def spread(values: int, width: int, present: int, is_valid: Array, fill: int) -> None:
    """Move the `present` values to the places that `is_valid` marks, and fill the others.

    `is_valid` must hold exactly `present` ones, and zeros otherwise.
    """
    if width == 1:
        _spread(array_at(values, len(is_valid), int8(0)), present, is_valid, int8(fill))
    elif width == 2:
        _spread(array_at(values, len(is_valid), int16(0)), present, is_valid, int16(fill))
    elif width == 4:
        _spread(array_at(values, len(is_valid), int32(0)), present, is_valid, int32(fill))
    else:
        _spread(array_at(values, len(is_valid), int64(0)), present, is_valid, fill)


@subroutine
def _spread(values: Array, present: int, is_valid: Array, fill: Any) -> None:
    # From the end, so that no value is overwritten before it has moved. Nulls come at random, so
    # the choice is made by arithmetic and not by a branch.
    for place in range(len(values) - 1, -1, -1):
        keeps = int64(is_valid[np.uint64(place)])
        present -= keeps
        values[np.uint64(place)] = fill ^ (values[np.uint64(present)] ^ fill) & -keeps
