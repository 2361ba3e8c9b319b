"""Decoding the pages of many columns, each from one or many row groups, into their buffers.

A **coded** column is written as a table of entries, and a uint32 code for each value. Dictionaries
and the values of other pages are all added to that table, whose first entry stands for null.
"""

from __future__ import annotations

from typing import Any

from numpy import int64, uint8, uint32

from gpuloader._base.arrays import Array
from gpuloader._kernels.compiler import kernel, subroutine
from gpuloader._kernels.intrinsics import array_at, copy_bytes, load, set_bytes, store
from gpuloader._kernels.parquet.convert import spread
from gpuloader._kernels.parquet.hybrid import are_all, decode_indices, decode_levels, find_zeros
from gpuloader._kernels.parquet.lists import (
    append_full_lists,
    append_lists,
    append_nested_lists,
    close_lists,
    count_equal,
    highest_of,
    mark_equal,
)
from gpuloader._kernels.parquet.records import (
    BYTE_ARRAY,
    CODES,
    DAMAGED,
    DATA_PAGE_V2,
    DICTIONARY_PAGE,
    ENTRIES,
    ENTRY_BYTES,
    NEEDS_MORE_PAGES,
    NEEDS_MORE_ROOM,
    NULL_MASK,
    OK,
    PLAIN,
    PLAIN_DICTIONARY,
    RLE_DICTIONARY,
    SNAPPY,
    UNFIT_VALUE,
    VALUES,
    Buffers,
    Chunks,
    Columns,
    Leaves,
    Levels,
    Pages,
    Scratches,
)
from gpuloader._kernels.parquet.snappy import decompress_snappy
from gpuloader._kernels.parquet.values import append_byte_arrays, decode_numbers
from gpuloader._kernels.records import Matrix


@kernel
def decode_columns(
    columns: Columns,
    chunks: Chunks,
    pages: Pages,
    leaves: Leaves,
    levels: Levels,
    all_buffers: Buffers,
    slices: Matrix,
    scratches: Scratches,
) -> None:
    """Decode each column whose status is `OK`, and move its chunks' cursors to their `stop_row`.

    `find_pages` must have listed the pages, and any codec but snappy must have been undone. The
    one record of `scratches` must suit every page, and the buffers must be empty. Those of a coded
    column need room for its fill, and for an entry for each value of its pages. Outermost offsets
    need room for all the rows, and a mask for as many as what it masks.

    `slices` may have starts and stops, which rise and do not overlap. Those rows are then decoded
    instead, from pages that `open_pages` has filled in, and the cursors mean nothing.
    """
    for column in columns:
        buffers = all_buffers[column.first_buffer :]
        leaf = leaves[chunks[column.first_chunk].leaf]
        if column.status == OK and leaf.is_coded:
            _add_null_entry(leaf, buffers)
        for chunk in chunks[column.first_chunk : column.stop_chunk]:
            leaf = leaves[chunk.leaf]
            leaf_levels = levels[leaf.first_level : leaf.first_level + leaf.max_rep_level]
            if column.status == OK:
                chunk_pages = pages[chunk.first_page : chunk.stop_page]
                column.status = _decode_chunk(
                    chunk, chunk_pages, leaf, leaf_levels, buffers, slices, scratches[0]
                )
        if column.status == OK:
            values = buffers[CODES if leaf.is_coded else VALUES].length
            buffers[NULL_MASK].length = values
            leaf_levels = levels[leaf.first_level : leaf.first_level + leaf.max_rep_level]
            column.status = OK if close_lists(leaf_levels, values, buffers) else DAMAGED


@subroutine
def _add_null_entry(leaf: Any, buffers: Array) -> None:
    entries, text = buffers[ENTRIES], buffers[ENTRY_BYTES]
    entries.length = 1
    if leaf.stored_type == BYTE_ARRAY:
        text.length = max(leaf.fill_bytes, 0)
        copy_bytes(text.address, leaf.fill, text.length)
        store(entries.address, int64(0))
        store(entries.address + 8, text.length)
    else:
        store(entries.address, leaf.fill)


@subroutine
def _decode_chunk(
    chunk: Any, pages: Array, leaf: Any, levels: Array, buffers: Array, slices: Array, scratch: Any
) -> int:
    chunk.open_page = -1
    dictionary = (0, 0, 0)  # as `decode_indices` takes it
    for index in range(len(pages)):
        page = pages[index]
        at, stop = page_body(page, scratch)
        if not at:
            return DAMAGED
        if page.type == DICTIONARY_PAGE:
            if leaf.is_coded:
                dictionary = (buffers[ENTRIES].length, page.num_values, 0)
            else:
                dictionary = (scratch.dictionary, page.num_values, leaf.target_width)
            wanted = (page.num_values, 0, page.num_values)
            status = _decode_unindexed(
                leaf, PLAIN, at, stop, wanted, buffers, scratch, scratch.dictionary
            )
            if status != OK:
                return status
            continue

        # One call serves both ways of decoding, since each would be compiled anew.
        rows = 0
        for turn in range(max(len(slices), 1)):
            if len(slices) and not _aim_at(chunk, page, slices[turn, 0], slices[turn, 1]):
                continue
            status, rows = _decode_page(
                chunk, page, at, stop, leaf, levels, buffers, scratch, dictionary
            )
            if status != OK:
                return status
            if len(slices) and rows != page.num_rows:
                return DAMAGED
        if len(slices):
            continue
        chunk.position = page.next_position
        # A list may go on in the next page, until another row starts.
        if chunk.rows_before + rows > chunk.stop_row:
            chunk.open_page = chunk.first_page + index
            return OK
        chunk.rows_before += rows
        chunk.values_before += page.num_values
    if len(slices):
        return OK
    if chunk.values_before == chunk.num_values:
        return OK if chunk.rows_before == chunk.num_rows else DAMAGED
    is_done = not leaf.max_rep_level and chunk.rows_before == chunk.stop_row
    return OK if is_done else NEEDS_MORE_PAGES


@subroutine
def page_body(page: Any, scratch: Any) -> tuple[int, int]:
    """Where it starts and stops, with snappy undone. Both are 0 if that fails."""
    size = page.uncompressed_size - page.rep_levels_size - page.def_levels_size
    if page.codec != SNAPPY:
        return page.body, page.body + size
    if decompress_snappy(page.body, page.levels + page.compressed_size, scratch.page, size):
        return scratch.page, scratch.page + size
    return 0, 0


@subroutine
def _aim_at(chunk: Any, page: Any, start_row: int, stop_row: int) -> bool:
    """Put the cursor before a listed page. Returns whether that may have some of those rows."""
    chunk.start_row, chunk.stop_row = start_row, stop_row
    chunk.rows_before, chunk.values_before = page.first_row, page.first_value
    # The buffers have no room for more rows than are listed.
    chunk.num_rows = page.first_row + page.num_rows
    return start_row < chunk.num_rows and stop_row >= page.first_row


@subroutine
def _bit_width(max_level: int) -> int:
    bit_width = 0
    while max_level >> bit_width:
        bit_width += 1
    return bit_width


@subroutine
def find_levels(page: Any, leaf: Any, at: int, stop: int) -> tuple[int, int, int, int, int]:
    """Where the repetition and definition levels each start and stop, and the values start."""
    if page.type == DATA_PAGE_V2:
        middle = page.levels + page.rep_levels_size
        return page.levels, middle, middle, middle + page.def_levels_size, at
    rep_start = rep_stop = def_start = at
    if leaf.max_rep_level:
        rep_start = at + 4
        at = rep_stop = rep_start + load(at, uint32(0))
    if leaf.max_def_level and at <= stop:
        def_start = at + 4
        at = def_start + load(at, uint32(0))
    return rep_start, rep_stop, def_start, at, at


@subroutine
def find_rows(leaf: Any, at: int, stop: int, count: int, room: int, scratch: Any) -> int:
    """Write the places at which rows start. Returns how many there are, or -1."""
    if leaf.max_rep_level == 1:
        return find_zeros(at, stop, count, room, scratch.row_starts)
    if not decode_levels(at, stop, _bit_width(leaf.max_rep_level), count, scratch.rep_levels):
        return -1
    rep_levels, rows = array_at(scratch.rep_levels, count, uint8(0)), 0
    if highest_of(rep_levels) > leaf.max_rep_level or count_equal(rep_levels, 0) > room:
        return -1
    for place in range(count):
        store(scratch.row_starts + 8 * rows, place)
        rows += rep_levels[place] == 0
    return rows


@subroutine
def _decode_page(
    chunk: Any,
    page: Any,
    at: int,
    stop: int,
    leaf: Any,
    levels: Array,
    buffers: Array,
    scratch: Any,
    dictionary: tuple[int, int, int],
) -> tuple[int, int]:
    """Append what a data page has of the wanted rows. Returns a status, and the page's rows."""
    count = rows = page.num_values
    rep_start, rep_stop, def_start, def_stop, at = find_levels(page, leaf, at, stop)
    if at > stop:
        return DAMAGED, 0
    if leaf.max_rep_level:
        room = chunk.num_rows - chunk.rows_before
        rows = find_rows(leaf, rep_start, rep_stop, count, room, scratch)
        if rows < 0:
            return DAMAGED, 0

    # The wanted rows of the page, and their levels.
    start_row, stop_row = chunk.start_row - chunk.rows_before, chunk.stop_row - chunk.rows_before
    first, last = min(max(start_row, 0), count), min(stop_row, count)
    row_starts = array_at(scratch.row_starts, rows, int64(0))
    if leaf.max_rep_level:
        if not chunk.values_before and not (rows and row_starts[0] == 0):
            return DAMAGED, 0  # the chunk starts inside a row
        first = 0 if start_row < 0 else row_starts[start_row] if start_row < rows else count
        last = row_starts[stop_row] if stop_row < rows else count
        row_starts = row_starts[max(start_row, 0) : stop_row]
    if first >= last:
        return OK, rows

    # The values that are stored: in the page, before the wanted levels, and among them.
    total, skip, present = count, first, last - first
    max_def_level, def_width = leaf.max_def_level, _bit_width(leaf.max_def_level)
    all_def_levels = array_at(scratch.def_levels, count, uint8(0))
    def_levels = all_def_levels[first:last]
    if max_def_level and not are_all(def_start, def_stop, def_width, count, max_def_level):
        if not decode_levels(def_start, def_stop, def_width, count, scratch.def_levels):
            return DAMAGED, 0
        if highest_of(all_def_levels) > max_def_level:
            return DAMAGED, 0
        skip = count_equal(all_def_levels[:first], max_def_level)
        present = count_equal(def_levels, max_def_level)
        total = skip + present + count_equal(all_def_levels[last:], max_def_level)
    elif leaf.max_rep_level > 1:
        set_bytes(scratch.def_levels + first, max_def_level, last - first)

    # The values of the result, which include nulls.
    out, values = buffers[CODES if leaf.is_coded else VALUES], last - first
    if leaf.max_rep_level == 0:
        if present < values:
            mark_equal(def_levels, max_def_level, scratch.is_valid)
    elif leaf.max_rep_level == 1 and present == values:
        append_full_lists(leaf, row_starts, out.length - first, buffers)
    elif leaf.max_rep_level == 1 and not levels[0].null_items:
        values = append_lists(
            leaf,
            levels[0],
            row_starts,
            first,
            def_levels,
            present,
            out.length,
            buffers,
            scratch.is_valid,
        )
    else:
        if leaf.max_rep_level == 1:
            decode_levels(rep_start, rep_stop, 1, count, scratch.rep_levels)
        rep_levels = array_at(scratch.rep_levels + first, last - first, uint8(0))
        values = append_nested_lists(
            leaf,
            levels,
            rep_levels,
            def_levels,
            out.length,
            out.capacity,
            buffers,
            scratch.is_valid,
        )
    if values < 0:
        return -values, 0
    if out.length + values > out.capacity:
        return NEEDS_MORE_ROOM, 0
    wanted = (total, skip, present)
    return _append_values(
        leaf, page.encoding, at, stop, wanted, values, buffers, scratch, dictionary
    ), rows


@subroutine
def _append_values(
    leaf: Any,
    encoding: int,
    at: int,
    stop: int,
    wanted: tuple[int, int, int],
    values: int,
    buffers: Array,
    scratch: Any,
    dictionary: tuple[int, int, int],
) -> int:
    """Append `values` values, of which those that `scratch.is_valid` marks are stored."""
    _, skip, present = wanted
    out = buffers[CODES if leaf.is_coded else VALUES]
    width = 4 if leaf.is_coded else leaf.target_width
    target = out.address + out.length * width
    if present and (encoding in (RLE_DICTIONARY, PLAIN_DICTIONARY)):
        if not decode_indices(at, stop, skip, present, dictionary, target):
            return DAMAGED
    elif present:
        status = _decode_unindexed(leaf, encoding, at, stop, wanted, buffers, scratch, target)
        if status != OK:
            return status
        codes = array_at(target, present if leaf.is_coded else 0, uint32(0))
        first_code = buffers[ENTRIES].length - present
        for i in range(len(codes)):
            codes[i] = first_code + i

    is_valid = array_at(scratch.is_valid, values, uint8(0))
    if present < values:
        if not leaf.has_fill:
            return UNFIT_VALUE
        spread(target, width, present, is_valid, 0 if leaf.is_coded else leaf.fill)
    if leaf.is_masked:
        mask = buffers[NULL_MASK].address + out.length
        if present < values:
            mark_equal(is_valid, 0, mask)
        else:
            set_bytes(mask, 0, values)
    out.length += values
    return OK


@subroutine
def _decode_unindexed(
    leaf: Any,
    encoding: int,
    at: int,
    stop: int,
    wanted: tuple[int, int, int],
    buffers: Array,
    scratch: Any,
    out: int,
) -> int:
    """Values that are not dictionary indices go to `out`, or to the entries of a coded column."""
    entries, count = buffers[ENTRIES], wanted[2]
    if not count:
        return OK
    if leaf.stored_type == BYTE_ARRAY:
        return append_byte_arrays(
            leaf, encoding, at, stop, wanted, scratch.stored, entries, buffers[ENTRY_BYTES]
        )
    if leaf.is_coded:
        out = entries.address + 8 * entries.length
        entries.length += count
    return decode_numbers(leaf, encoding, at, stop, wanted, scratch.stored, out)
