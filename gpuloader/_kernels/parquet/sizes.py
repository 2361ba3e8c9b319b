"""How much to read for some chunks, and how much room decoding their pages takes."""

from __future__ import annotations

from typing import Any

from gpuloader._base.arrays import Array
from gpuloader._kernels.compiler import kernel, subroutine
from gpuloader._kernels.parquet.records import (
    BOOLEAN,
    BYTE_ARRAY,
    CODES,
    DICTIONARY_PAGE,
    ENTRIES,
    ENTRY_BYTES,
    LIST_NULL_MASK,
    LIST_OFFSETS,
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
    Ranges,
    Scratches,
)
from gpuloader._kernels.records import Int64s

_OVERESTIMATE = 1.1  # rows are not all of one size
_SPARE_VALUES = 4096
_MAX_ENTRIES = 1 << 32  # that codes can name


@kernel
def plan_reads(chunks: Chunks, paths: Int64s, ranges: Ranges) -> tuple[int, int, int]:
    """Choose the bytes that should hold each chunk's wanted rows, and join neighbouring ranges.

    The chunks go by column and then by row group, and each row group has one of `paths`. `ranges`
    needs room for one for each chunk. `data` and `out` are counted from the start of one buffer.
    Returns the number of ranges, the size of that buffer, and about how many values are wanted.
    """
    count = size = values = 0
    for group in range(len(paths)):
        for index in range(group, len(chunks), len(paths)):
            chunk = chunks[index]
            chunk.wanted_values = _wanted_values(chunk)
            chunk.data_bytes = _wanted_bytes(chunk)
            values += chunk.wanted_values - chunk.values_before
            chunk.data = size
            count = _add_range(ranges, count, paths[group], chunk.position, chunk.data_bytes, size)
            size += chunk.data_bytes
    return count, size, values


@subroutine
def _wanted_values(chunk: Any) -> int:
    """About how many of the chunk's values come before `stop_row`, and rather too many."""
    share = (chunk.stop_row - chunk.rows_before) / max(chunk.num_rows - chunk.rows_before, 1)
    values_left = chunk.num_values - chunk.values_before
    return (
        chunk.values_before + int(values_left * min(share * _OVERESTIMATE * chunk.margin, 1.0)) + 1
    )


@subroutine
def _wanted_bytes(chunk: Any) -> int:
    values_read = chunk.values_before + chunk.open_values
    if chunk.wanted_values < values_read:
        return 0
    share = (chunk.wanted_values - values_read) / max(chunk.num_values - values_read, 1)
    bytes_left = chunk.stop_position - chunk.position
    return min(int(bytes_left * min(share, 1.0)) + chunk.spare_bytes, bytes_left)


@subroutine
def _add_range(ranges: Array, count: int, path: int, position: int, size: int, out: int) -> int:
    if not size:
        return count
    last = ranges[max(count - 1, 0)]
    if count and last.path == path and last.position + last.count == position:
        last.count += size
        return count
    added = ranges[count]
    added.path, added.position, added.count, added.out = path, position, size, out
    return count + 1


@kernel
def size_buffers(
    columns: Columns,
    chunks: Chunks,
    pages: Pages,
    leaves: Leaves,
    levels: Levels,
    buffers: Buffers,
    sizes: Int64s,
    scratch_sizes: Scratches,
) -> None:
    """Empty the columns' buffers, and give each its `capacity` and its bytes in `sizes`.

    `find_pages` must have listed the pages; a column gets any bad status of its chunks. Unused
    buffers are left alone. The one record of `scratch_sizes` must start as zeros. No size includes
    the slack.
    """
    for column in columns:
        column_chunks = chunks[column.first_chunk : column.stop_chunk]
        leaf, column.status = leaves[column_chunks[0].leaf], OK
        rows = likely_values = found_values = entries = entry_bytes = 0
        for chunk in column_chunks:
            column.status = max(column.status, chunk.status)
            rows += chunk.stop_row - chunk.start_row
            likely_values += int(
                chunk.num_values * ((chunk.stop_row - chunk.start_row) / chunk.num_rows)
            )
            entry_bytes += chunk.found_bytes
            for page in pages[chunk.first_page : chunk.stop_page]:
                found_values += 0 if page.type == DICTIONARY_PAGE else page.num_values
                entries += page.num_values * page.slices
                _fit_scratch(scratch_sizes[0], page, leaves[chunk.leaf], chunk.num_rows)
        if leaf.is_coded and entries >= _MAX_ENTRIES:
            column.status = UNFIT_VALUE
        if column.status != OK:
            continue

        first = column.first_buffer
        lists = min(found_values, (2 * likely_values + _SPARE_VALUES) * column.growth)
        values = rows
        for index in range(leaf.max_rep_level):
            count = lists if index else rows
            _reserve(buffers, sizes, first + LIST_OFFSETS + 2 * index, count, 8 * (count + 1))
            _reserve(
                buffers, sizes, first + LIST_NULL_MASK + 2 * index, count, count * leaf.is_masked
            )
            # A null list of fixed size has one level, and gives many values.
            values, null_items = lists, levels[leaf.first_level + index].null_items
            if null_items:
                values = rows * null_items if index == 0 else lists * min(column.growth, null_items)
        scratch_sizes[0].is_valid = max(scratch_sizes[0].is_valid, values)
        _reserve(buffers, sizes, first + NULL_MASK, values, values * leaf.is_masked)
        if not leaf.is_coded:
            _reserve(buffers, sizes, first + VALUES, values, values * leaf.target_width)
            continue
        _reserve(buffers, sizes, first + CODES, values, 4 * values)
        _reserve(buffers, sizes, first + ENTRIES, entries + 1, 8 * (entries + 2))
        if leaf.stored_type == BYTE_ARRAY:
            entry_bytes = entry_bytes * column.growth + max(leaf.fill_bytes, 0)
            _reserve(buffers, sizes, first + ENTRY_BYTES, entry_bytes, entry_bytes)


@subroutine
def _reserve(buffers: Array, sizes: Array, index: int, capacity: int, size: int) -> None:
    buffers[index].capacity, buffers[index].length, sizes[index] = capacity, 0, size


@subroutine
def _fit_scratch(sizes: Any, page: Any, leaf: Any, rows: int) -> None:
    values = page.num_values
    if page.codec == SNAPPY:
        sizes.page = max(sizes.page, page.uncompressed_size)
    is_used_in_place = page.encoding in (PLAIN, PLAIN_DICTIONARY, RLE_DICTIONARY)
    if leaf.stored_type == BOOLEAN or not is_used_in_place:
        sizes.stored = max(sizes.stored, 16 * values)
    if page.type == DICTIONARY_PAGE:
        sizes.dictionary = max(sizes.dictionary, 8 * values)
        return
    sizes.def_levels = max(sizes.def_levels, values)
    sizes.is_valid = max(sizes.is_valid, values)
    if leaf.max_rep_level:
        sizes.rep_levels = max(sizes.rep_levels, values)
        sizes.row_starts = max(sizes.row_starts, 8 * min(values, rows))
