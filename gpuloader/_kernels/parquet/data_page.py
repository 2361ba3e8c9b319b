"""Appending the wanted rows of one data page to its column's buffers.

    data-page := repetition-levels? definition-levels? values                      levels.py
    values    := dictionary-indices | values in another encoding        hybrid.py, values.py

A page has `num_values` levels of each kind. It stores a value only for each definition level that
equals `max_def_level`. The result has a value for each of those, and one for each null.

`buffers` are one column's, and `levels` are its leaf's. The caller must ensure that the buffers and
`scratch` are as large as `size_buffers` makes them.
"""

from __future__ import annotations

from numba import int64, uint8, uint32

from gpuloader._base.arrays import Array
from gpuloader._kernels.compiler import subroutine
from gpuloader._kernels.intrinsics import array_at, set_bytes
from gpuloader._kernels.parquet.convert import insert_fills
from gpuloader._kernels.parquet.hybrid import (
    ChunkDictionary,
    decode_indices,
    decode_levels,
    is_one_run_of,
)
from gpuloader._kernels.parquet.levels import (
    PageSections,
    bit_width_of,
    find_row_starts,
    find_sections,
)
from gpuloader._kernels.parquet.lists import (
    append_full_lists,
    append_lists,
    append_nested_lists,
    count_equal,
    highest_level,
    mask_equal,
)
from gpuloader._kernels.parquet.records import (
    BYTE_ARRAY,
    CODE_BYTES,
    CODES,
    DAMAGED,
    ENTRIES,
    ENTRY_BYTES,
    NEEDS_MORE_ROOM,
    NULL_CODE,
    NULL_MASK,
    OK,
    PLAIN_DICTIONARY,
    RLE_DICTIONARY,
    VALUE_DOES_NOT_FIT,
    VALUES,
    ChunkRecord,
    LeafRecord,
    PageRecord,
    ScratchRecord,
)
from gpuloader._kernels.parquet.values import StoredCounts, append_byte_arrays, decode_numbers


@subroutine
def decode_data_page(
    chunk: ChunkRecord,
    page: PageRecord,
    body_start: int,
    body_stop: int,
    leaf: LeafRecord,
    levels: Array,
    buffers: Array,
    scratch: ScratchRecord,
    dictionary: ChunkDictionary,
) -> tuple[int, int]:
    """Append what the page after the chunk's cursor has of the wanted rows.

    Returns a status, and the number of rows that start in the page.
    """
    num_levels = page.num_values
    sections = find_sections(page, leaf, body_start, body_stop)
    if sections.values_start > body_stop:
        return DAMAGED, 0
    num_rows = num_levels
    if leaf.max_rep_level:
        max_rows = chunk.num_rows - chunk.rows_before
        num_rows = find_row_starts(
            leaf, sections.rep_start, sections.rep_stop, num_levels, max_rows, scratch
        )
        if num_rows < 0:
            return DAMAGED, 0

    # Find the wanted rows within the page, and the range of their levels.
    start_row = chunk.start_row - chunk.rows_before
    stop_row = chunk.stop_row - chunk.rows_before
    row_starts = array_at(scratch.row_starts, num_rows, int64)
    if leaf.max_rep_level:
        begins_with_row = num_rows > 0 and row_starts[0] == 0
        if chunk.values_before == 0 and not begins_with_row:
            return DAMAGED, 0  # the chunk starts inside a row
        start_index = _first_index_of_row(start_row, row_starts, num_levels)
        stop_index = _first_index_of_row(stop_row, row_starts, num_levels)
        row_starts = row_starts[max(start_row, 0) : stop_row]
    else:
        start_index = min(max(start_row, 0), num_levels)
        stop_index = min(stop_row, num_levels)
    if start_index >= stop_index:
        return OK, num_rows

    are_levels_valid, counts = _read_def_levels(
        leaf, sections, num_levels, start_index, stop_index, scratch
    )
    if not are_levels_valid:
        return DAMAGED, 0
    num_values = _append_offsets_and_find_nulls(
        leaf,
        levels,
        sections,
        num_levels,
        start_index,
        stop_index,
        row_starts,
        counts.wanted,
        buffers,
        scratch,
    )
    if num_values < 0:
        return -num_values, 0
    status = _append_values(
        leaf,
        page.encoding,
        sections.values_start,
        body_stop,
        counts,
        num_values,
        buffers,
        scratch,
        dictionary,
    )
    return status, num_rows


@subroutine
def _first_index_of_row(row: int, row_starts: Array, num_levels: int) -> int:
    """Return the index of a row's first level, or the nearer end if it starts in another page."""
    if row < 0:
        return 0
    return row_starts[row] if row < len(row_starts) else num_levels


@subroutine
def _read_def_levels(
    leaf: LeafRecord,
    sections: PageSections,
    num_levels: int,
    start_index: int,
    stop_index: int,
    scratch: ScratchRecord,
) -> tuple[bool, StoredCounts]:
    """Decode the definition levels to `scratch.def_levels`, and count the stored values by them.

    Returns whether the levels are valid, and the counts. If one run shows that all levels are
    `max_def_level`, they are written only for nested lists, since nothing else then reads them.
    """
    max_def_level = leaf.max_def_level
    bit_width = bit_width_of(max_def_level)
    start, stop = sections.def_start, sections.def_stop
    without_nulls = StoredCounts(num_levels, start_index, stop_index - start_index)
    if not max_def_level or is_one_run_of(start, stop, bit_width, num_levels, max_def_level):
        if leaf.max_rep_level > 1:
            set_bytes(scratch.def_levels + start_index, max_def_level, stop_index - start_index)
        return True, without_nulls

    if not decode_levels(start, stop, bit_width, num_levels, scratch.def_levels):
        return False, without_nulls
    def_levels = array_at(scratch.def_levels, num_levels, uint8)
    if highest_level(def_levels) > max_def_level:
        return False, without_nulls
    skipped = count_equal(def_levels[:start_index], max_def_level)
    wanted = count_equal(def_levels[start_index:stop_index], max_def_level)
    rest = count_equal(def_levels[stop_index:], max_def_level)
    return True, StoredCounts(skipped + wanted + rest, skipped, wanted)


@subroutine
def _append_offsets_and_find_nulls(
    leaf: LeafRecord,
    levels: Array,
    sections: PageSections,
    num_levels: int,
    start_index: int,
    stop_index: int,
    row_starts: Array,
    num_valid: int,
    buffers: Array,
    scratch: ScratchRecord,
) -> int:
    """Append the offsets of any lists, and write `scratch.is_valid` if some value is null.

    Returns the number of values to append, nulls included, or the negative of a status.
    """
    out = buffers[CODES if leaf.is_coded else VALUES]
    count = stop_index - start_index
    def_levels = array_at(scratch.def_levels + start_index, count, uint8)
    if leaf.max_rep_level == 0:
        if num_valid < count:
            mask_equal(def_levels, leaf.max_def_level, scratch.is_valid)
        return count
    if leaf.max_rep_level == 1 and num_valid == count:
        append_full_lists(leaf, row_starts, out.length - start_index, buffers)
        return count
    if leaf.max_rep_level == 1 and not levels[0].null_items:
        return append_lists(
            leaf,
            levels[0],
            row_starts,
            start_index,
            def_levels,
            num_valid,
            out.length,
            buffers,
            scratch.is_valid,
        )

    if leaf.max_rep_level == 1:  # `find_row_starts` has checked these, and not written them
        decode_levels(sections.rep_start, sections.rep_stop, 1, num_levels, scratch.rep_levels)
    rep_levels = array_at(scratch.rep_levels + start_index, count, uint8)
    return append_nested_lists(
        leaf, levels, rep_levels, def_levels, out.length, out.capacity, buffers, scratch.is_valid
    )


@subroutine
def _append_values(
    leaf: LeafRecord,
    encoding: int,
    start: int,
    stop: int,
    counts: StoredCounts,
    num_values: int,
    buffers: Array,
    scratch: ScratchRecord,
    dictionary: ChunkDictionary,
) -> int:
    """Append the wanted stored values with nulls among them, `num_values` in all.

    `scratch.is_valid` tells where the nulls go. Returns a status.
    """
    out = buffers[CODES if leaf.is_coded else VALUES]
    if out.length + num_values > out.capacity:
        return NEEDS_MORE_ROOM
    width = CODE_BYTES if leaf.is_coded else leaf.target_width
    target = out.address + out.length * width
    num_valid = counts.wanted
    if num_valid and encoding in (RLE_DICTIONARY, PLAIN_DICTIONARY):
        if not decode_indices(start, stop, counts.skipped, num_valid, dictionary, target):
            return DAMAGED
    elif num_valid:
        status = decode_direct_values(leaf, encoding, start, stop, counts, buffers, scratch, target)
        if status != OK:
            return status
        if leaf.is_coded:  # each value has become an entry of its own
            codes = array_at(target, num_valid, uint32)
            first_code = buffers[ENTRIES].length - num_valid
            for i in range(len(codes)):
                codes[i] = first_code + i

    has_nulls = num_valid < num_values
    is_valid = array_at(scratch.is_valid, num_values, uint8)
    if has_nulls:
        if not leaf.has_fill:
            return VALUE_DOES_NOT_FIT
        fill = NULL_CODE if leaf.is_coded else leaf.fill
        insert_fills(target, width, num_valid, is_valid, fill)
    if leaf.is_masked:
        null_mask = buffers[NULL_MASK].address + out.length
        if has_nulls:
            mask_equal(is_valid, 0, null_mask)
        else:
            set_bytes(null_mask, 0, num_values)
    out.length += num_values
    return OK


@subroutine
def decode_direct_values(
    leaf: LeafRecord,
    encoding: int,
    start: int,
    stop: int,
    counts: StoredCounts,
    buffers: Array,
    scratch: ScratchRecord,
    out: int,
) -> int:
    """Decode values that are not dictionary indices, and return a status.

    They go to `out`, or to the entries of a coded column.
    """
    entries = buffers[ENTRIES]
    if not counts.wanted:
        return OK
    if leaf.stored_type == BYTE_ARRAY:
        return append_byte_arrays(
            leaf, encoding, start, stop, counts, scratch.values, entries, buffers[ENTRY_BYTES]
        )
    if leaf.is_coded:
        out = entries.address + 8 * entries.length
        entries.length += counts.wanted
    return decode_numbers(leaf, encoding, start, stop, counts, scratch.values, out)
