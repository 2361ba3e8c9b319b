"""From repetition and definition levels to offsets and nulls.

A repetition level tells at which level of lists a value starts a new item; 0 starts a row. A
definition level tells how much of the path to the value is there, so an empty or null list has
levels but no value. Both come here as a byte for each.

`buffers` are one column's. `is_valid` gets a byte for each value of the result, which is 0 if it is
null. It needs room for the column's `capacity`, or for the levels if those are more.
The `append` functions return how many values that is, or the negative of a status.
"""

from __future__ import annotations

from typing import Any

from numba import int64, uint8, uint64

from gpuloader._base.arrays import Array
from gpuloader._kernels.compiler import kernel, subroutine
from gpuloader._kernels.intrinsics import array_at, set_bytes, store
from gpuloader._kernels.parquet.records import (
    DAMAGED,
    LIST_NULL_MASK,
    LIST_OFFSETS,
    NEEDS_MORE_ROOM,
    Buffers,
)
from gpuloader._kernels.records import Matrix


@subroutine
def count_equal(levels: Array, wanted: int) -> int:
    count = 0
    for i in range(len(levels)):
        count += levels[i] == uint8(wanted)
    return count


@subroutine
def highest_of(levels: Array) -> int:
    highest = uint8(0)
    for i in range(len(levels)):
        highest = max(highest, levels[i])
    return int64(highest)


@subroutine
def mark_equal(levels: Array, wanted: int, out: int) -> None:
    marks = array_at(out, len(levels), uint8(0))
    for i in range(len(levels)):
        marks[i] = levels[i] == uint8(wanted)


@subroutine
def append_full_lists(leaf: Any, row_starts: Array, shift: int, buffers: Array) -> None:
    """For one level of lists that are neither null nor empty. A row starts at `shift` more."""
    offsets, rows = buffers[LIST_OFFSETS], len(row_starts)
    out = array_at(offsets.address + 8 * offsets.length, rows, shift)
    for row in range(rows):
        out[row] = row_starts[row] + shift
    if leaf.is_masked:
        set_bytes(buffers[LIST_NULL_MASK].address + offsets.length, 0, rows)
    offsets.length += rows


@subroutine
def append_lists(
    leaf: Any,
    level: Any,
    row_starts: Array,
    first: int,
    def_levels: Array,
    present: int,
    values_before: int,
    buffers: Array,
    is_valid: int,
) -> int:
    """For one level of lists of any length. `def_levels` begin at the page's level `first`.

    The offsets must have room for the rows. `is_valid` is left alone if all values are `present`.
    """
    offsets, rows, item_level = buffers[LIST_OFFSETS], len(row_starts), level.item_def_level
    out, empty_lists = array_at(offsets.address + 8 * offsets.length, rows, first), 0
    goes_on, is_empty, previous_place = False, False, 0
    for row in range(rows):
        place = row_starts[row] - first
        out[row] = values_before + place - empty_lists
        goes_on |= is_empty & (place != previous_place + 1)
        is_empty, previous_place = def_levels[uint64(place)] < item_level, place
        empty_lists += is_empty
    if goes_on or (is_empty and previous_place + 1 != len(def_levels)):
        return -DAMAGED  # a list that has no items goes on
    if leaf.is_masked:
        is_null = array_at(buffers[LIST_NULL_MASK].address + offsets.length, rows, uint8(0))
        for row in range(rows):
            is_null[row] = def_levels[row_starts[row] - first] < item_level - 1
    offsets.length += rows

    if present + empty_lists == len(def_levels):
        return present
    values = 0
    for def_level in def_levels:
        store(is_valid + values, uint8(def_level == leaf.max_def_level))
        values += def_level >= item_level
    return values if values + empty_lists == len(def_levels) else -DAMAGED


@subroutine
def append_nested_lists(
    leaf: Any,
    levels: Array,
    rep_levels: Array,
    def_levels: Array,
    values_before: int,
    capacity: int,
    buffers: Array,
    is_valid: int,
) -> int:
    """For any lists. No repetition level may exceed the number of `levels`."""
    depth, values, previous = len(levels), 0, leaf.max_def_level
    for i in range(len(rep_levels)):
        rep_level, def_level = int64(rep_levels[i]), int64(def_levels[i])
        if rep_level and min(def_level, previous) < levels[rep_level - 1].item_def_level:
            return -DAMAGED  # it goes on with a list that has no items
        count, previous = 1, def_level
        for index in range(rep_level, depth):
            level, offsets = levels[index], buffers[LIST_OFFSETS + 2 * index]
            if offsets.length == offsets.capacity:
                return -NEEDS_MORE_ROOM
            if index + 1 < depth:
                start = buffers[LIST_OFFSETS + 2 * index + 2].length
            else:
                start = values_before + values
            store(offsets.address + 8 * offsets.length, start)
            is_null = def_level < level.item_def_level - 1
            if leaf.is_masked:
                store(buffers[LIST_NULL_MASK + 2 * index].address + offsets.length, uint8(is_null))
            offsets.length += 1
            if def_level < level.item_def_level:
                count = level.null_items if is_null else 0
                break
        if values_before + values + count > capacity:
            return -NEEDS_MORE_ROOM
        store(is_valid + values, uint8(def_level == leaf.max_def_level))
        if count > 1:
            set_bytes(is_valid + values, 0, count)
        values += count
    return values


@subroutine
def close_lists(levels: Array, values: int, buffers: Array) -> bool:
    """Write each level's last offset. Returns whether lists of a fixed size all have it."""
    for index in range(len(levels)):
        level, buffer = levels[index], buffers[LIST_OFFSETS + 2 * index]
        offsets = array_at(buffer.address, buffer.length + 1, values)
        is_innermost = index + 1 == len(levels)
        end = values if is_innermost else buffers[LIST_OFFSETS + 2 * index + 2].length
        offsets[buffer.length] = end
        buffers[LIST_NULL_MASK + 2 * index].length = buffer.length
        if offsets[0]:
            return False
        for i in range(buffer.length if level.list_size >= 0 else 0):
            length = offsets[i + 1] - offsets[i]
            if length != level.list_size and (length or not level.may_be_empty):
                return False
    return True


@kernel
def find_unequal_offsets(pairs: Matrix, buffers: Buffers) -> int:
    """The first buffer of a pair whose closed offsets differ, or -1 if none do."""
    for pair in range(len(pairs)):
        first, second = buffers[pairs[pair, 0]], buffers[pairs[pair, 1]]
        count, differs = min(first.length, second.length) + 1, first.length ^ second.length
        ours, theirs = array_at(first.address, count, count), array_at(second.address, count, count)
        for i in range(count):
            differs |= ours[i] ^ theirs[i]
        if differs:
            return pairs[pair, 0]
    return -1
