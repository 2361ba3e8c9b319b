"""Kernels that find where each page of a row group lies and which rows it has.

With that **page table**, a slice can start anywhere. It is much like Parquet's `OffsetIndex`, but
comes from the pages' own headers, since most files have no offset index.

    column-chunk := dictionary-page? data-page*
    page         := PageHeader byte{compressed_size}                              page_header.py

A `path` is the address of a string that ends with a zero byte.
"""

from __future__ import annotations

from numba import int64, uint32

from gpuloader._base.arrays import Array
from gpuloader._kernels.compiler import kernel, subroutine
from gpuloader._kernels.intrinsics import array_at, load, stack_scratch
from gpuloader._kernels.parquet.files import READ_ONLY, close_file, open_file, pread
from gpuloader._kernels.parquet.levels import find_row_starts, find_sections, uncompressed_body
from gpuloader._kernels.parquet.page_header import (
    MALFORMED_HEADER,
    NUM_HEADER_FIELDS,
    describe_page,
    is_intact,
    read_header,
)
from gpuloader._kernels.parquet.records import (
    DAMAGED,
    DATA_PAGE_V2,
    DICTIONARY_PAGE,
    MAX_HEADER_BYTES,
    OK,
    SNAPPY,
    UNCOMPRESSED,
    Chunks,
    LeafRecord,
    Leaves,
    PageLocationRecord,
    PageLocations,
    PageRecord,
    Pages,
    Scratches,
    ScratchRecord,
)
from gpuloader._kernels.parquet.snappy import decompress_snappy_prefix

_USUAL_HEADER_BYTES = 256


@kernel
def locate_pages(
    chunks: Chunks,
    leaves: Leaves,
    path: int,
    header_buffer: int,
    scratch_pages: Pages,
    locations: PageLocations,
) -> int:
    """List the chunks' pages by walking over their headers in a file, and give each chunk a status.

    Each location gets all but its rows and `first_value`. Returns how many there are, or -1 if
    `locations` is too short. The caller must ensure that `header_buffer` has room for
    `MAX_HEADER_BYTES` and the slack, and that `scratch_pages` has one record.
    """
    num_locations = 0
    page = scratch_pages[0]
    fields = array_at(stack_scratch(), NUM_HEADER_FIELDS, int64)
    descriptor = open_file(path, READ_ONLY)
    for index in range(len(chunks)):
        chunk = chunks[index]
        chunk.status = OK
        position = chunk.position
        values_seen = 0
        while values_seen < chunk.num_values and num_locations < len(locations):
            header_size = _fetch_header(
                descriptor, position, chunk.stop_position, header_buffer, fields
            )
            if header_size <= 0:
                chunk.status = DAMAGED
                break
            page.levels = header_buffer + header_size
            chunk.status = describe_page(page, fields, leaves[chunk.leaf], chunk.codec)
            if chunk.status != OK:
                break

            location = locations[num_locations]
            location.chunk = index
            location.position = position
            location.size = header_size + page.compressed_size
            location.type = page.type
            location.encoding = page.encoding
            location.num_values = page.num_values
            location.uncompressed_size = page.uncompressed_size
            if page.type == DICTIONARY_PAGE:
                num_locations += 1
                if position != chunk.position:  # it must be the first page
                    chunk.status = DAMAGED
                    break
            elif page.num_values > 0:
                num_locations += 1
                values_seen += page.num_values
            position += location.size

        is_as_in_footer = values_seen == chunk.num_values and position <= chunk.stop_position
        if chunk.status == OK and not is_as_in_footer:
            chunk.status = DAMAGED
    if descriptor >= 0:
        close_file(descriptor)
    return num_locations if num_locations < len(locations) else -1


@subroutine
def _fetch_header(
    descriptor: int, position: int, stop_position: int, out: int, fields: Array
) -> int:
    """Read a header from a file into `fields`, and return its size, or 0 if it is not valid."""
    for max_size in (_USUAL_HEADER_BYTES, MAX_HEADER_BYTES):
        size = max(min(max_size, stop_position - position), 0)
        stop = out + pread(descriptor, out, size, position)
        header_stop = read_header(out, stop, fields)
        if header_stop == MALFORMED_HEADER:
            return 0
        if header_stop <= stop:
            return header_stop - out
    return 0


@kernel
def parse_pages(chunks: Chunks, leaves: Leaves, locations: PageLocations, pages: Pages) -> None:
    """Fill in a page for each location, from its header in memory.

    If a page is not what the table says, its chunk gets a bad status and loses all its pages. The
    caller must ensure that each location's `size` bytes have been read to its `address`, and that
    each chunk's `first_page` and `stop_page` say which locations are its own.
    """
    fields = array_at(stack_scratch(), NUM_HEADER_FIELDS, int64)
    for chunk in chunks:
        chunk.status = OK
        chunk.found_bytes = 0
        for index in range(chunk.first_page, chunk.stop_page):
            page, location = pages[index], locations[index]
            if not _parse_page(page, location, fields, leaves[chunk.leaf], chunk.codec):
                chunk.status = DAMAGED
                chunk.stop_page = chunk.first_page
                break
            page.first_row = location.first_row
            page.num_rows = location.num_rows
            page.first_value = location.first_value
            page.num_slices = location.num_slices
            chunk.found_bytes += page.uncompressed_size * page.num_slices


@subroutine
def _parse_page(
    page: PageRecord, location: PageLocationRecord, fields: Array, leaf: LeafRecord, codec: int
) -> bool:
    """Fill in a page from its header, and return whether it is intact and as the table lists it."""
    stop = location.address + location.size
    page.levels = read_header(location.address, stop, fields)
    if page.levels == MALFORMED_HEADER or page.levels > stop:
        return False
    return (
        describe_page(page, fields, leaf, codec) == OK
        and page.levels + page.compressed_size == stop
        and page.type == location.type
        and page.num_values == location.num_values
        and page.uncompressed_size == location.uncompressed_size
        and is_intact(page, fields)
    )


@kernel
def count_rows(
    chunks: Chunks, leaves: Leaves, pages: Pages, locations: PageLocations, scratches: Scratches
) -> None:
    """Give the locations of data pages of lists their `num_rows` and `continues_row`.

    The caller must ensure that `parse_pages` has filled in the pages, that any codec but snappy has
    been undone, and that the one record of `scratches` suits every page.
    """
    scratch = scratches[0]
    for chunk in chunks:
        leaf = leaves[chunk.leaf]
        for index in range(chunk.first_page, chunk.stop_page):
            page = pages[index]
            num_rows = -1
            body_start, body_stop = uncompressed_body(page, scratch)
            if body_start:
                sections = find_sections(page, leaf, body_start, body_stop)
                if sections.values_start <= body_stop:
                    start, stop = sections.rep_start, sections.rep_stop
                    num_rows = find_row_starts(
                        leaf, start, stop, page.num_values, chunk.num_rows, scratch
                    )
            if num_rows < 0:
                chunk.status = DAMAGED
                break
            _set_rows(locations[index], num_rows, scratch)


@kernel
def count_rows_from_prefixes(
    chunks: Chunks,
    leaves: Leaves,
    path: int,
    data: int,
    scratch_pages: Pages,
    locations: PageLocations,
    scratches: Scratches,
) -> None:
    """Set `num_rows` and `continues_row` from only the first `size` bytes of each page in a file.

    That is where its repetition levels lie. `num_rows` is -1 where those bytes do not tell, as with
    zstd. The caller must ensure that `data` and the scratch's `page` have room for the largest
    `size` and the slack, and that `scratch_pages` has one record.
    """
    page = scratch_pages[0]
    scratch = scratches[0]
    fields = array_at(stack_scratch(), NUM_HEADER_FIELDS, int64)
    descriptor = open_file(path, READ_ONLY)
    for location in locations:
        chunk = chunks[location.chunk]
        leaf = leaves[chunk.leaf]
        num_rows = -1
        data_stop = data + max(pread(descriptor, data, location.size, location.position), 0)
        page.levels = read_header(data, data_stop, fields)
        if (
            page.levels != MALFORMED_HEADER
            and page.levels <= data_stop
            and describe_page(page, fields, leaf, chunk.codec) == OK
        ):
            start, stop = _find_rep_levels_in_prefix(page, data_stop, scratch.page, location.size)
            if start:
                num_rows = find_row_starts(
                    leaf, start, stop, location.num_values, chunk.num_rows, scratch
                )
        _set_rows(location, num_rows, scratch)
    if descriptor >= 0:
        close_file(descriptor)


@subroutine
def _find_rep_levels_in_prefix(
    page: PageRecord, stop: int, out: int, out_size: int
) -> tuple[int, int]:
    """Return where a page's repetition levels start and stop, decompressed to `out` if need be.

    Both are 0 if the page's bytes up to `stop` do not hold them all.
    """
    start = page.levels
    size = page.rep_levels_size
    if page.type != DATA_PAGE_V2:
        if page.codec == SNAPPY:
            stop = out + decompress_snappy_prefix(start, stop, out, out_size)
            start = out
        elif page.codec != UNCOMPRESSED:
            return 0, 0
        size = load(start, uint32)
        start += 4
    if start + size > stop:
        return 0, 0
    return start, start + size


@subroutine
def _set_rows(location: PageLocationRecord, num_rows: int, scratch: ScratchRecord) -> None:
    """Note what `find_row_starts` has just found in a page."""
    location.num_rows = num_rows
    location.continues_row = num_rows <= 0 or load(scratch.row_starts, int64) > 0
