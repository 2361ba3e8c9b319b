"""Turning repetition and definition levels into offsets and nulls.

A repetition level tells at which depth of lists a value starts a new item; 0 starts a row. A
definition level tells how much of the path to the value is there, so an empty or null list has
levels but no value. For a nullable list of nullable numbers, whose `item_def_level` is 2:

    rows          [7, null]   []   null   [8]
    rep_levels     0  1       0    0       0
    def_levels     3  2       1    0       3
    offsets        0          2    2       2   3
    is_valid       1  0                    1

Both kinds of level come here as a byte for each. `buffers` are one column's. `is_valid` gets a byte
for each value of the result. The caller must ensure that it has room for the column's `capacity`,
or for the levels if those are more.
"""

from __future__ import annotations

from numba import int64, uint8, uint64

from gpuloader._base.arrays import Array
from gpuloader._kernels.compiler import kernel, subroutine
from gpuloader._kernels.intrinsics import array_at, set_bytes, store
from gpuloader._kernels.parquet.records import (
    BUFFERS_PER_LEVEL,
    DAMAGED,
    LIST_NULL_MASK,
    LIST_OFFSETS,
    NEEDS_MORE_ROOM,
    Buffers,
    LeafRecord,
    LevelRecord,
)
from gpuloader._kernels.records import Matrix


@subroutine
def count_equal(levels: Array, level: int) -> int:
    count = 0
    for i in range(len(levels)):
        count += levels[i] == uint8(level)  # comparing bytes with no branch, it vectorises
    return count


@subroutine
def highest_level(levels: Array) -> int:
    highest = uint8(0)
    for i in range(len(levels)):
        highest = max(highest, levels[i])
    return int64(highest)


@subroutine
def mask_equal(levels: Array, level: int, out: int) -> None:
    """Write a byte for each of `levels`: 1 if it equals `level`, or else 0."""
    mask = array_at(out, len(levels), uint8)
    for i in range(len(levels)):
        mask[i] = levels[i] == uint8(level)


@subroutine
def append_full_lists(leaf: LeafRecord, row_starts: Array, shift: int, buffers: Array) -> None:
    """Append the offsets of one level of lists, none of which is null or empty.

    Each is its row's start plus `shift`. The caller must ensure that they have room.
    """
    offsets = buffers[LIST_OFFSETS]
    num_rows = len(row_starts)
    out = array_at(offsets.address + 8 * offsets.length, num_rows, int64)
    for row in range(num_rows):
        out[row] = row_starts[row] + shift
    if leaf.is_masked:
        set_bytes(buffers[LIST_NULL_MASK].address + offsets.length, 0, num_rows)
    offsets.length += num_rows


@subroutine
def append_lists(
    leaf: LeafRecord,
    level: LevelRecord,
    row_starts: Array,
    first_index: int,
    def_levels: Array,
    num_valid: int,
    values_before: int,
    buffers: Array,
    is_valid: int,
) -> int:
    """Append the offsets of one level of lists of any length.

    `def_levels` begin at the page's level `first_index`. Returns the number of values in the lists,
    or the negative of a status. `is_valid` is left alone if that number is `num_valid`. The caller
    must ensure that the offsets have room for the rows.
    """
    offsets = buffers[LIST_OFFSETS]
    num_rows = len(row_starts)
    item_def_level = level.item_def_level
    out = array_at(offsets.address + 8 * offsets.length, num_rows, int64)

    # A list that is empty or null must have exactly one level. Such lists come at random, so the
    # loop has no branch.
    num_empty = 0
    is_damaged = False
    is_empty = False
    previous_start = 0
    for row in range(num_rows):
        start = row_starts[row] - first_index
        out[row] = values_before + start - num_empty
        is_damaged |= is_empty & (start != previous_start + 1)  # of the row before
        is_empty = def_levels[uint64(start)] < item_def_level
        num_empty += is_empty
        previous_start = start
    if is_damaged or (is_empty and previous_start + 1 != len(def_levels)):
        return -DAMAGED

    if leaf.is_masked:
        is_null = array_at(buffers[LIST_NULL_MASK].address + offsets.length, num_rows, uint8)
        for row in range(num_rows):
            is_null[row] = def_levels[row_starts[row] - first_index] < item_def_level - 1
    offsets.length += num_rows

    if num_valid + num_empty == len(def_levels):
        return num_valid
    num_values = 0
    for def_level in def_levels:
        # With no branch: every level writes a byte, which is overwritten unless it is an item's.
        store(is_valid + num_values, uint8(def_level == leaf.max_def_level))
        num_values += def_level >= item_def_level
    return num_values if num_values + num_empty == len(def_levels) else -DAMAGED


@subroutine
def append_nested_lists(
    leaf: LeafRecord,
    levels: Array,
    rep_levels: Array,
    def_levels: Array,
    values_before: int,
    capacity: int,
    buffers: Array,
    is_valid: int,
) -> int:
    """Append the offsets of lists of any depth and form, level by level.

    Returns the number of values in the lists, or the negative of a status. The caller must ensure
    that no repetition level exceeds the number of `levels`.
    """
    max_depth = len(levels)
    num_values = 0
    previous_def_level = leaf.max_def_level
    for i in range(len(rep_levels)):
        rep_level, def_level = int64(rep_levels[i]), int64(def_levels[i])
        if rep_level and min(def_level, previous_def_level) < levels[rep_level - 1].item_def_level:
            return -DAMAGED  # it continues a list that has no items
        previous_def_level = def_level

        # A new list starts at each depth from `rep_level` on, down to one that has no items.
        new_values = 1
        for depth in range(rep_level, max_depth):
            level = levels[depth]
            offsets = buffers[LIST_OFFSETS + BUFFERS_PER_LEVEL * depth]
            if offsets.length == offsets.capacity:
                return -NEEDS_MORE_ROOM
            if depth + 1 < max_depth:
                start = buffers[LIST_OFFSETS + BUFFERS_PER_LEVEL * (depth + 1)].length
            else:
                start = values_before + num_values
            store(offsets.address + 8 * offsets.length, start)
            is_null = def_level < level.item_def_level - 1
            if leaf.is_masked:
                null_mask = buffers[LIST_NULL_MASK + BUFFERS_PER_LEVEL * depth]
                store(null_mask.address + offsets.length, uint8(is_null))
            offsets.length += 1
            if def_level < level.item_def_level:
                new_values = level.null_items if is_null else 0
                break

        if values_before + num_values + new_values > capacity:
            return -NEEDS_MORE_ROOM
        store(is_valid + num_values, uint8(def_level == leaf.max_def_level))
        if new_values > 1:
            set_bytes(is_valid + num_values, 0, new_values)
        num_values += new_values
    return num_values


@subroutine
def close_lists(levels: Array, num_values: int, buffers: Array) -> bool:
    """Write each level's last offset.

    Returns whether the offsets all start at 0, and the lists of a fixed size all have it.
    """
    for depth in range(len(levels)):
        level = levels[depth]
        buffer = buffers[LIST_OFFSETS + BUFFERS_PER_LEVEL * depth]
        offsets = array_at(buffer.address, buffer.length + 1, int64)
        if depth + 1 == len(levels):
            num_items = num_values
        else:
            num_items = buffers[LIST_OFFSETS + BUFFERS_PER_LEVEL * (depth + 1)].length
        offsets[buffer.length] = num_items
        buffers[LIST_NULL_MASK + BUFFERS_PER_LEVEL * depth].length = buffer.length
        if offsets[0]:
            return False
        if level.list_size < 0:
            continue
        for i in range(buffer.length):
            length = offsets[i + 1] - offsets[i]
            if length != level.list_size and (length or not level.may_be_empty):
                return False
    return True


@kernel
def find_unequal_offsets(pairs: Matrix, buffers: Buffers) -> int:
    """Compare pairs of buffers of offsets, and return the first of a pair that differs, or -1.

    The caller must ensure that `decode_columns` has decoded both buffers of each pair.
    """
    for pair in range(len(pairs)):
        left, right = buffers[pairs[pair, 0]], buffers[pairs[pair, 1]]
        count = min(left.length, right.length) + 1
        left_offsets = array_at(left.address, count, int64)
        right_offsets = array_at(right.address, count, int64)
        differing_bits = left.length ^ right.length
        for i in range(count):
            differing_bits |= left_offsets[i] ^ right_offsets[i]
        if differing_bits:
            return pairs[pair, 0]
    return -1
