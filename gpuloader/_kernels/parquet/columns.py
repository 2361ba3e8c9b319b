"""Decoding the pages of many columns, each from one or many row groups, into their buffers.

    column-chunk    := dictionary-page? data-page*                                 data_page.py
    dictionary-page := num_values entries, encoded as PLAIN                        values.py

A **coded** column is written as a table of entries, and a uint32 code for each value. Dictionaries
and the values of other pages are all added to that table, whose first entry stands for null.
"""

from __future__ import annotations

from numba import int64

from gpuloader._base.arrays import Array
from gpuloader._kernels.compiler import kernel, subroutine
from gpuloader._kernels.intrinsics import copy_bytes, store
from gpuloader._kernels.parquet.data_page import decode_data_page, decode_direct_values
from gpuloader._kernels.parquet.hybrid import ChunkDictionary
from gpuloader._kernels.parquet.levels import uncompressed_body
from gpuloader._kernels.parquet.lists import close_lists
from gpuloader._kernels.parquet.records import (
    BYTE_ARRAY,
    CODES,
    DAMAGED,
    DICTIONARY_PAGE,
    ENTRIES,
    ENTRY_BYTES,
    NEEDS_MORE_PAGES,
    NO_PAGE,
    NULL_MASK,
    OK,
    PLAIN,
    VALUES,
    Buffers,
    ChunkRecord,
    Chunks,
    Columns,
    LeafRecord,
    Leaves,
    Levels,
    PageRecord,
    Pages,
    Scratches,
    ScratchRecord,
)
from gpuloader._kernels.parquet.values import StoredCounts
from gpuloader._kernels.records import Matrix

_START_ROW, _STOP_ROW = 0, 1  # the fields of a slice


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

    If `slices` is not empty, it has a start and a stop row for each slice. Those rows are then
    decoded instead, from pages that `parse_pages` has filled in, and the cursors mean nothing.

    The caller must ensure what follows. `size_buffers` gives sizes that satisfy the last three.

    - `find_pages` or `parse_pages` has listed the pages, and any codec but snappy has been undone.
    - The slices rise, and do not overlap.
    - The one record of `scratches` suits every page, and the buffers are empty.
    - A coded column has room for its fill, and for an entry for each value of its pages.
    - Outermost offsets have room for all the rows, and a mask for as many items as what it masks.
    """
    for column in columns:
        if column.status != OK:
            continue
        buffers = all_buffers[column.first_buffer :]
        leaf = leaves[chunks[column.first_chunk].leaf]
        if leaf.is_coded:
            _add_null_entry(leaf, buffers)
        for chunk in chunks[column.first_chunk : column.stop_chunk]:
            leaf = leaves[chunk.leaf]
            leaf_levels = levels[leaf.first_level : leaf.first_level + leaf.max_rep_level]
            chunk_pages = pages[chunk.first_page : chunk.stop_page]
            column.status = _decode_chunk(
                chunk, chunk_pages, leaf, leaf_levels, buffers, slices, scratches[0]
            )
            if column.status != OK:
                break
        if column.status == OK:
            num_values = buffers[CODES if leaf.is_coded else VALUES].length
            buffers[NULL_MASK].length = num_values
            leaf_levels = levels[leaf.first_level : leaf.first_level + leaf.max_rep_level]
            column.status = OK if close_lists(leaf_levels, num_values, buffers) else DAMAGED


@subroutine
def _add_null_entry(leaf: LeafRecord, buffers: Array) -> None:
    """Make the leaf's fill the first entry of a coded column."""
    entries = buffers[ENTRIES]
    entries.length = 1
    if leaf.stored_type == BYTE_ARRAY:
        text = buffers[ENTRY_BYTES]
        text.length = max(leaf.fill_bytes, 0)
        copy_bytes(text.address, leaf.fill, text.length)
        store(entries.address, int64(0))
        store(entries.address + 8, text.length)
    else:
        store(entries.address, leaf.fill)


@subroutine
def _decode_chunk(
    chunk: ChunkRecord,
    pages: Array,
    leaf: LeafRecord,
    levels: Array,
    buffers: Array,
    slices: Array,
    scratch: ScratchRecord,
) -> int:
    """Append the wanted rows of one chunk, and return a status."""
    chunk.open_page = NO_PAGE
    has_slices = len(slices) > 0
    dictionary = ChunkDictionary(0, 0, 0)
    for index in range(len(pages)):
        page = pages[index]
        start, stop = uncompressed_body(page, scratch)
        if not start:
            return DAMAGED
        if page.type == DICTIONARY_PAGE:
            if leaf.is_coded:
                dictionary = ChunkDictionary(buffers[ENTRIES].length, page.num_values, 0)
            else:
                dictionary = ChunkDictionary(scratch.dictionary, page.num_values, leaf.target_width)
            counts = StoredCounts(total=page.num_values, skipped=0, wanted=page.num_values)
            status = decode_direct_values(
                leaf, PLAIN, start, stop, counts, buffers, scratch, scratch.dictionary
            )
            if status != OK:
                return status
            continue

        # A page is decoded once for each slice, or else once from the cursor. One call serves both
        # ways, since each would be compiled anew.
        num_rows = 0
        for i in range(max(len(slices), 1)):
            if has_slices and not _seek(chunk, page, slices[i, _START_ROW], slices[i, _STOP_ROW]):
                continue
            status, num_rows = decode_data_page(
                chunk, page, start, stop, leaf, levels, buffers, scratch, dictionary
            )
            if status != OK:
                return status
            if has_slices and num_rows != page.num_rows:
                return DAMAGED
        if has_slices:
            continue

        chunk.position = page.next_position
        # A list may go on in the next page, so the last row is complete only once another starts.
        if chunk.rows_before + num_rows > chunk.stop_row:
            chunk.open_page = chunk.first_page + index
            return OK
        chunk.rows_before += num_rows
        chunk.values_before += page.num_values

    if has_slices:
        return OK
    if chunk.values_before == chunk.num_values:
        return OK if chunk.rows_before == chunk.num_rows else DAMAGED
    is_done = not leaf.max_rep_level and chunk.rows_before == chunk.stop_row
    return OK if is_done else NEEDS_MORE_PAGES


@subroutine
def _seek(chunk: ChunkRecord, page: PageRecord, start_row: int, stop_row: int) -> bool:
    """Put the cursor before a page of a page table, and make those rows the wanted ones.

    Returns whether the page may have some of them.
    """
    chunk.start_row, chunk.stop_row = start_row, stop_row
    chunk.rows_before = page.first_row
    chunk.values_before = page.first_value
    # The buffers have no room for more rows than the page table lists.
    chunk.num_rows = page.first_row + page.num_rows
    return start_row < chunk.num_rows and stop_row >= page.first_row
