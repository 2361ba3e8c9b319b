"""Casting stored numbers to a column's dtype, and making room among them for nulls.

    INT32, INT64, FLOAT, DOUBLE := little-endian
    INT96                       := int64(nanoseconds of the day) int32(Julian day)

A value that the dtype cannot hold only makes a function return False. `_table/casting.py` has the
rules, and words the error.
"""

from __future__ import annotations

import numpy as np
from numba import float32, float64, int8, int16, int32, int64, uint8, uint32, uint64

from gpuloader._base.arrays import Array
from gpuloader._kernels.compiler import subroutine
from gpuloader._kernels.intrinsics import array_at, copy_bytes, load, stack_scratch
from gpuloader._kernels.parquet.records import (
    BOOLEAN,
    DOUBLE,
    FLOAT,
    INT32,
    INT64,
    INT96,
    INTEGER,
    UINT32,
    LeafRecord,
)
from gpuloader._kernels.records import Number

_TILE_VALUES = 1024  # the stack's scratch space holds two tiles of 8-byte numbers
_MAX_FLOAT32 = float(np.finfo(np.float32).max)
_INT64_LIMIT = 2.0**63
_JULIAN_DAY_OF_1970 = 2_440_588
_NANOSECONDS_IN_A_DAY = 86_400 * 10**9
_MAX_DAYS = 2**63 // _NANOSECONDS_IN_A_DAY - 1  # from 1970, in int64 nanoseconds


@subroutine
def convert(leaf: LeafRecord, source: int, count: int, out: int) -> bool:
    """Write `count` stored numbers in the leaf's target type, and return whether they all fit.

    A stored bool is a byte here. The caller must ensure that both buffers hold `count` numbers.
    """
    if leaf.is_copied:
        copy_bytes(out, source, count * leaf.target_width)
        return True
    tile = stack_scratch()
    for done in range(0, count, _TILE_VALUES):
        step = min(_TILE_VALUES, count - done)
        stored = source + done * leaf.stored_width
        target = out + done * leaf.target_width
        if leaf.stored_type == FLOAT or leaf.stored_type == DOUBLE:
            all_fit = _convert_floats(leaf, stored, step, tile, target)
        else:
            integers = array_at(tile, step, int64)
            all_fit = _to_int64(leaf, stored, integers) and _from_int64(leaf, integers, target)
        if not all_fit:
            return False
    return True


@subroutine
def _cast_into(target: Array, source: Array) -> None:
    for i in range(len(target)):
        target[i] = source[i]


@subroutine
def _to_int64(leaf: LeafRecord, stored: int, integers: Array) -> bool:
    """Widen stored integers, and return whether they all fit. Only an `INT96` may not."""
    count = len(integers)
    if leaf.stored_type == BOOLEAN:
        _cast_into(integers, array_at(stored, count, uint8))
    elif leaf.stored_type == INT32:
        _cast_into(integers, array_at(stored, count, int32))
    elif leaf.stored_type == UINT32:
        _cast_into(integers, array_at(stored, count, uint32))
    elif leaf.stored_type == INT64:
        _cast_into(integers, array_at(stored, count, int64))
    elif leaf.stored_type == INT96:
        for i in range(count):
            nanoseconds = load(stored + 12 * i, int64)
            days = load(stored + 12 * i + 8, int32) - _JULIAN_DAY_OF_1970
            if abs(days) > _MAX_DAYS or not 0 <= nanoseconds < _NANOSECONDS_IN_A_DAY:
                return False
            integers[i] = days * _NANOSECONDS_IN_A_DAY + nanoseconds
    return True


@subroutine
def _from_int64(leaf: LeafRecord, integers: Array, out: int) -> bool:
    """Write integers in the leaf's target type, and return whether they all lie in its range."""
    count = len(integers)
    # Any value outside the range moves one of its ends. With no branch, the loop vectorises.
    min_value, max_value = leaf.min_value, leaf.max_value
    for i in range(count):
        min_value = min(min_value, integers[i])
        max_value = max(max_value, integers[i])
    if leaf.target_type == FLOAT:
        _cast_into(array_at(out, count, float32), integers)
    elif leaf.target_type == DOUBLE:
        _cast_into(array_at(out, count, float64), integers)
    elif leaf.target_width == 1:
        _cast_into(array_at(out, count, int8), integers)
    elif leaf.target_width == 2:
        _cast_into(array_at(out, count, int16), integers)
    elif leaf.target_width == 4:
        _cast_into(array_at(out, count, int32), integers)
    else:
        _cast_into(array_at(out, count, int64), integers)
    return min_value == leaf.min_value and max_value == leaf.max_value


@subroutine
def _convert_floats(leaf: LeafRecord, stored: int, count: int, tile: int, out: int) -> bool:
    """Write stored floats in the leaf's target type, and return whether they all fit."""
    floats = array_at(stored, count, float64)
    if leaf.stored_type == FLOAT:
        floats = array_at(tile, count, float64)
        _cast_into(floats, array_at(stored, count, float32))

    num_failures = 0  # they are counted with no branch, so that the loops vectorise
    if leaf.target_type == INTEGER:
        integers = array_at(tile + 8 * _TILE_VALUES, count, int64)
        for i in range(count):
            # Casting a float outside the range is undefined, so a fraction fails in its place.
            number = floats[i] if abs(floats[i]) < _INT64_LIMIT else 0.5
            integers[i] = int64(number)
            num_failures += float64(integers[i]) != number
        return not num_failures and _from_int64(leaf, integers, out)
    if leaf.target_type == DOUBLE:
        _cast_into(array_at(out, count, float64), floats)
        return True
    for i in range(count):
        magnitude = abs(floats[i])
        num_failures += (magnitude > _MAX_FLOAT32) & (magnitude < np.inf)
    _cast_into(array_at(out, count, float32), floats)
    return not num_failures


@subroutine
def insert_fills(values: int, width: int, num_valid: int, is_valid: Array, fill: int) -> None:
    """Move the first `num_valid` values to where `is_valid` is 1, and write `fill` between them.

    The caller must ensure that `is_valid` holds exactly `num_valid` ones and otherwise zeros, and
    that `values` has room for as many.
    """
    count = len(is_valid)
    if width == 1:
        _insert_fills(array_at(values, count, int8), num_valid, is_valid, int8(fill))
    elif width == 2:
        _insert_fills(array_at(values, count, int16), num_valid, is_valid, int16(fill))
    elif width == 4:
        _insert_fills(array_at(values, count, int32), num_valid, is_valid, int32(fill))
    else:
        _insert_fills(array_at(values, count, int64), num_valid, is_valid, fill)


@subroutine
def _insert_fills(values: Array, num_valid: int, is_valid: Array, fill: Number) -> None:
    # It goes from the end, so that no value is overwritten before it has moved.
    source = num_valid
    for target in range(len(values) - 1, -1, -1):
        has_value = int64(is_valid[uint64(target)])
        source -= has_value
        value = values[uint64(source)]
        # This is `value if has_value else fill`. Nulls come at random, so a mask of all ones or all
        # zeros makes the choice, and not a branch.
        mask = -has_value
        values[uint64(target)] = fill ^ ((value ^ fill) & mask)
