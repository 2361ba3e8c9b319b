"""Where each page of a row group lies and which rows it has, so that a slice can start anywhere.

The table comes from the pages' own headers, since most files have no offset index.
"""

from __future__ import annotations

from typing import Any

from numba import int64, uint32

from gpuloader._base.arrays import Array
from gpuloader._kernels.compiler import kernel, subroutine
from gpuloader._kernels.intrinsics import array_at, load, scratch
from gpuloader._kernels.parquet.columns import find_levels, find_rows, page_body
from gpuloader._kernels.parquet.files import READ_ONLY, close_file, open_file, read_at
from gpuloader._kernels.parquet.pages import (
    HEADER_FIELDS,
    MALFORMED,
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
    Leaves,
    PageLocations,
    Pages,
    Scratches,
)
from gpuloader._kernels.parquet.snappy import decompress_snappy_start

_USUAL_HEADER_BYTES = 256


@kernel
def locate_pages(
    chunks: Chunks, leaves: Leaves, path: int, header: int, page: Pages, locations: PageLocations
) -> int:
    """Walk over the chunks' page headers in the file at `path`, and give each chunk a status.

    `header` needs room for `MAX_HEADER_BYTES` and the slack, and `page` has one record to work in.
    Each location gets all but its rows and `first_value`. Returns how many there are, or -1 if
    they have too little room.
    """
    count, fields = 0, array_at(scratch(), HEADER_FIELDS, int64(0))
    descriptor = open_file(path, READ_ONLY)
    for index in range(len(chunks)):
        chunk = chunks[index]
        position, values, chunk.status = chunk.position, 0, OK
        while values < chunk.num_values and chunk.status == OK and count < len(locations):
            header_bytes = _fetch_header(descriptor, position, chunk.stop_position, header, fields)
            page[0].levels = header + header_bytes
            chunk.status = DAMAGED
            if header_bytes > 0:
                chunk.status = describe_page(page[0], fields, leaves[chunk.leaf], chunk.codec)
            if chunk.status == OK:
                location = locations[count]
                location.chunk, location.position = index, position
                location.size = header_bytes + page[0].compressed_size
                location.type, location.encoding = page[0].type, page[0].encoding
                location.num_values = page[0].num_values
                location.uncompressed_size = page[0].uncompressed_size
                is_dictionary = location.type == DICTIONARY_PAGE
                if is_dictionary and position != chunk.position:
                    chunk.status = DAMAGED
                values += 0 if is_dictionary else location.num_values
                position += location.size
                count += is_dictionary or location.num_values > 0
        if chunk.status == OK and (values != chunk.num_values or position > chunk.stop_position):
            chunk.status = DAMAGED
    if descriptor >= 0:
        close_file(descriptor)
    return count if count < len(locations) else -1


@subroutine
def _fetch_header(descriptor: int, position: int, stop: int, out: int, fields: Array) -> int:
    """Put its numbers in `fields`. Returns its size, or 0 if there is no sound header."""
    for most in (_USUAL_HEADER_BYTES, MAX_HEADER_BYTES):
        size = read_at(descriptor, out, max(min(most, stop - position), 0), position)
        end = read_header(out, out + size, fields)
        if end == MALFORMED:
            return 0
        if end <= out + size:
            return end - out
    return 0


@kernel
def open_pages(chunks: Chunks, leaves: Leaves, locations: PageLocations, pages: Pages) -> None:
    """Fill in a page for each location, whose `size` bytes have been read to its `address`.

    Each chunk's `first_page` and `stop_page` say which are its own. If one of them is not what the
    table says, the chunk gets a bad status and loses them all.
    """
    fields = array_at(scratch(), HEADER_FIELDS, int64(0))
    for chunk in chunks:
        chunk.status, chunk.found_bytes = OK, 0
        for index in range(chunk.first_page, chunk.stop_page):
            page, location = pages[index], locations[index]
            if not _is_as_listed(page, location, fields, leaves[chunk.leaf], chunk.codec):
                chunk.status, chunk.stop_page = DAMAGED, chunk.first_page
                break
            page.first_row, page.num_rows = location.first_row, location.num_rows
            page.first_value, page.slices = location.first_value, location.slices
            chunk.found_bytes += page.uncompressed_size * page.slices


@subroutine
def _is_as_listed(page: Any, location: Any, fields: Array, leaf: Any, codec: int) -> bool:
    stop = location.address + location.size
    page.levels = read_header(location.address, stop, fields)
    if page.levels == MALFORMED or page.levels > stop:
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

    `open_pages` must have filled in the pages, and any codec but snappy must have been undone. The
    one record of `scratches` must suit every page.
    """
    room = scratches[0]
    for chunk in chunks:
        leaf = leaves[chunk.leaf]
        for index in range(chunk.first_page, chunk.stop_page):
            page, rows = pages[index], -1
            at, stop = page_body(page, room)
            if at:
                rep_start, rep_stop, _, _, values_start = find_levels(page, leaf, at, stop)
                if values_start <= stop:
                    count = page.num_values
                    rows = find_rows(leaf, rep_start, rep_stop, count, chunk.num_rows, room)
            if rows < 0:
                chunk.status = DAMAGED
                break
            _note_rows(locations[index], rows, room)


@kernel
def count_rows_from_starts(
    chunks: Chunks,
    leaves: Leaves,
    path: int,
    data: int,
    page: Pages,
    locations: PageLocations,
    scratches: Scratches,
) -> None:
    """As `count_rows`, from only the first `size` bytes of each page, where its levels lie.

    `num_rows` is -1 where that does not tell, as with zstd. `data` needs room for the largest
    `size` and the slack, and so does the scratch's `page`. `page` has one record to work in.
    """
    fields, room = array_at(scratch(), HEADER_FIELDS, int64(0)), scratches[0]
    descriptor = open_file(path, READ_ONLY)
    for location in locations:
        chunk, rows = chunks[location.chunk], -1
        leaf = leaves[chunk.leaf]
        stop = data + max(read_at(descriptor, data, location.size, location.position), 0)
        page[0].levels = read_header(data, stop, fields)
        if (
            page[0].levels != MALFORMED
            and page[0].levels <= stop
            and describe_page(page[0], fields, leaf, chunk.codec) == OK
        ):
            at, stop = _rep_levels_within(page[0], stop, room.page, location.size)
            if at:
                rows = find_rows(leaf, at, stop, location.num_values, chunk.num_rows, room)
        _note_rows(location, rows, room)
    if descriptor >= 0:
        close_file(descriptor)


@subroutine
def _rep_levels_within(page: Any, stop: int, out: int, room: int) -> tuple[int, int]:
    """Where they start and stop, if the page's bytes up to `stop` hold them all; else 0 and 0."""
    at, size = page.levels, page.rep_levels_size
    if page.type != DATA_PAGE_V2:
        if page.codec == SNAPPY:
            at, stop = out, out + decompress_snappy_start(at, stop, out, room)
        elif page.codec != UNCOMPRESSED:
            return 0, 0
        at, size = at + 4, load(at, uint32(0))
    return (at, at + size) if at + size <= stop else (0, 0)


@subroutine
def _note_rows(location: Any, rows: int, room: Any) -> None:
    location.num_rows = rows
    location.continues_row = rows <= 0 or load(room.row_starts, int64(0)) > 0
