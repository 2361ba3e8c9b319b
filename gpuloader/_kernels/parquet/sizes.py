"""Kernels that estimate how much to read of some chunks, and how much room decoding them takes."""

from __future__ import annotations

from gpuloader._base.arrays import Array
from gpuloader._kernels.compiler import kernel, subroutine
from gpuloader._kernels.parquet.records import (
    BOOLEAN,
    BUFFERS_PER_LEVEL,
    BYTE_ARRAY,
    CODE_BYTES,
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
    VALUE_DOES_NOT_FIT,
    VALUES,
    Buffers,
    ChunkRecord,
    Chunks,
    ColumnRecord,
    Columns,
    LeafRecord,
    Leaves,
    Levels,
    PageRecord,
    Pages,
    Ranges,
    Scratches,
    ScratchRecord,
)
from gpuloader._kernels.records import Int64s

_OVERESTIMATE = 1.1  # rows are not all of one size
_SPARE_VALUES = 4096
_MAX_ENTRIES = 1 << 32  # that codes can name


@kernel
def plan_reads(chunks: Chunks, paths: Int64s, ranges: Ranges) -> tuple[int, int, int]:
    """Choose the bytes that should hold each chunk's wanted rows, and join neighbouring ranges.

    A chunk's `data` and a range's `out` are counted from the start of one buffer. Returns the
    number of ranges, the size of that buffer, and about how many values are wanted.

    The caller must ensure that the chunks go by column and then by row group, that `paths` has one
    for each row group, and that `ranges` has room for one for each chunk.
    """
    num_ranges = total_bytes = total_values = 0
    for row_group in range(len(paths)):
        for index in range(row_group, len(chunks), len(paths)):
            chunk = chunks[index]
            chunk.wanted_values = _estimate_wanted_values(chunk)
            chunk.data_bytes = _estimate_wanted_bytes(chunk)
            chunk.data = total_bytes
            num_ranges = _add_range(ranges, num_ranges, paths[row_group], chunk)
            total_values += chunk.wanted_values - chunk.values_before
            total_bytes += chunk.data_bytes
    return num_ranges, total_bytes, total_values


@subroutine
def _estimate_wanted_values(chunk: ChunkRecord) -> int:
    """Estimate how many of the chunk's values come before `stop_row`, erring on the high side."""
    rows_left = max(chunk.num_rows - chunk.rows_before, 1)
    row_fraction = (chunk.stop_row - chunk.rows_before) / rows_left
    value_fraction = min(row_fraction * _OVERESTIMATE * chunk.margin, 1.0)
    values_left = chunk.num_values - chunk.values_before
    return chunk.values_before + int(values_left * value_fraction) + 1


@subroutine
def _estimate_wanted_bytes(chunk: ChunkRecord) -> int:
    """Estimate how many bytes from `position` on it takes to reach `wanted_values`."""
    values_read = chunk.values_before + chunk.open_values
    if chunk.wanted_values < values_read:
        return 0
    values_left = max(chunk.num_values - values_read, 1)
    fraction = min((chunk.wanted_values - values_read) / values_left, 1.0)
    bytes_left = chunk.stop_position - chunk.position
    return min(int(bytes_left * fraction) + chunk.spare_bytes, bytes_left)


@subroutine
def _add_range(ranges: Array, num_ranges: int, path: int, chunk: ChunkRecord) -> int:
    """Add the chunk's bytes to the last range or as a new one, and return the number of ranges."""
    if not chunk.data_bytes:
        return num_ranges
    if num_ranges:
        last = ranges[num_ranges - 1]
        if last.path == path and last.position + last.size == chunk.position:
            last.size += chunk.data_bytes
            return num_ranges
    new = ranges[num_ranges]
    new.path = path
    new.position = chunk.position
    new.size = chunk.data_bytes
    new.out = chunk.data
    return num_ranges + 1


@kernel
def size_buffers(
    columns: Columns,
    chunks: Chunks,
    pages: Pages,
    leaves: Leaves,
    levels: Levels,
    all_buffers: Buffers,
    all_sizes: Int64s,
    scratch_sizes: Scratches,
) -> None:
    """Empty the columns' buffers, and give each its `capacity`, and its bytes in `all_sizes`.

    A column gets any bad status of its chunks. Unused buffers are left alone, and no size includes
    the slack. The caller must ensure that `find_pages` or `parse_pages` has listed the pages, and
    that the one record of `scratch_sizes` starts as zeros.
    """
    scratch = scratch_sizes[0]
    for column in columns:
        column_chunks = chunks[column.first_chunk : column.stop_chunk]
        leaf = leaves[column_chunks[0].leaf]
        column.status = OK
        num_rows = likely_values = listed_values = num_entries = page_bytes = 0
        for chunk in column_chunks:
            column.status = max(column.status, chunk.status)
            wanted_rows = chunk.stop_row - chunk.start_row
            num_rows += wanted_rows
            likely_values += int(chunk.num_values * (wanted_rows / chunk.num_rows))
            page_bytes += chunk.found_bytes
            for page in pages[chunk.first_page : chunk.stop_page]:
                if page.type != DICTIONARY_PAGE:
                    listed_values += page.num_values
                num_entries += page.num_values * page.num_slices
                _grow_scratch(scratch, page, leaves[chunk.leaf], chunk.num_rows)
        if leaf.is_coded and num_entries >= _MAX_ENTRIES:
            column.status = VALUE_DOES_NOT_FIT
        if column.status != OK:
            continue

        buffers = all_buffers[column.first_buffer :]
        sizes = all_sizes[column.first_buffer :]
        max_items = min(listed_values, (2 * likely_values + _SPARE_VALUES) * column.growth)
        num_values = _size_lists(column, leaf, levels, num_rows, max_items, buffers, sizes)
        scratch.is_valid = max(scratch.is_valid, num_values)
        _set_size(buffers, sizes, NULL_MASK, num_values, num_values if leaf.is_masked else 0)
        if not leaf.is_coded:
            _set_size(buffers, sizes, VALUES, num_values, num_values * leaf.target_width)
            continue
        _set_size(buffers, sizes, CODES, num_values, CODE_BYTES * num_values)
        num_entries += 1  # for null
        _set_size(buffers, sizes, ENTRIES, num_entries, 8 * (num_entries + 1))
        if leaf.stored_type == BYTE_ARRAY:
            entry_bytes = page_bytes * column.growth + max(leaf.fill_bytes, 0)
            _set_size(buffers, sizes, ENTRY_BYTES, entry_bytes, entry_bytes)


@subroutine
def _size_lists(
    column: ColumnRecord,
    leaf: LeafRecord,
    levels: Array,
    num_rows: int,
    max_items: int,
    buffers: Array,
    sizes: Array,
) -> int:
    """Size the offsets and masks of a column's lists, and return the capacity for its values.

    `max_items` is the guess for whatever lies inside a list, be that lists or values.
    """
    num_values = num_rows
    for depth in range(leaf.max_rep_level):
        num_lists = max_items if depth else num_rows
        mask_bytes = num_lists if leaf.is_masked else 0
        shift = BUFFERS_PER_LEVEL * depth
        _set_size(buffers, sizes, LIST_OFFSETS + shift, num_lists, 8 * (num_lists + 1))
        _set_size(buffers, sizes, LIST_NULL_MASK + shift, num_lists, mask_bytes)

        # A null list of fixed size has one level in the page, and gives many values.
        null_items = levels[leaf.first_level + depth].null_items
        if not null_items:
            num_values = max_items
        elif depth == 0:
            num_values = num_rows * null_items
        else:
            num_values = max_items * min(column.growth, null_items)
    return num_values


@subroutine
def _set_size(buffers: Array, sizes: Array, index: int, capacity: int, size: int) -> None:
    buffers[index].capacity = capacity
    buffers[index].length = 0
    sizes[index] = size


@subroutine
def _grow_scratch(sizes: ScratchRecord, page: PageRecord, leaf: LeafRecord, max_rows: int) -> None:
    """Raise the sizes of the scratch space to what this page needs."""
    num_values = page.num_values
    if page.codec == SNAPPY:
        sizes.page = max(sizes.page, page.uncompressed_size)
    is_used_in_place = page.encoding in (PLAIN, PLAIN_DICTIONARY, RLE_DICTIONARY)
    if leaf.stored_type == BOOLEAN or not is_used_in_place:
        sizes.values = max(sizes.values, 16 * num_values)
    if page.type == DICTIONARY_PAGE:
        sizes.dictionary = max(sizes.dictionary, 8 * num_values)
        return
    sizes.def_levels = max(sizes.def_levels, num_values)
    sizes.is_valid = max(sizes.is_valid, num_values)
    if leaf.max_rep_level:
        sizes.rep_levels = max(sizes.rep_levels, num_values)
        sizes.row_starts = max(sizes.row_starts, 8 * min(num_values, max_rows))
