"""Finding the pages of column chunks. A page's header is in Thrift's compact protocol."""

from __future__ import annotations

from typing import Any

from numba import int64, uint32

from gpuloader._base.arrays import Array
from gpuloader._kernels.compiler import kernel, subroutine
from gpuloader._kernels.intrinsics import array_at, byte_at, load, scratch, shift_right
from gpuloader._kernels.parquet.checksum import crc32
from gpuloader._kernels.parquet.delta import zigzag
from gpuloader._kernels.parquet.hybrid import varint
from gpuloader._kernels.parquet.records import (
    DAMAGED,
    DATA_PAGE,
    DATA_PAGE_V2,
    DICTIONARY_PAGE,
    GZIP,
    NEEDS_MORE_PAGES,
    OK,
    PLAIN,
    PLAIN_DICTIONARY,
    RLE,
    RLE_DICTIONARY,
    UNCOMPRESSED,
    UNKNOWN_ENCODING,
    Chunks,
    Leaves,
    Pages,
)

_MAX_PAGE_BYTES = _MAX_PAGE_VALUES = 1 << 28
_ABSENT = -(1 << 62)
MALFORMED = -1
_TRUE, _FALSE, _I32, _I64, _BINARY, _STRUCT = 1, 2, 5, 6, 8, 12

# A header's fields by their numbers. Those of the struct for the page's type come from `_INNER` on.
_INNER = 16
HEADER_FIELDS = 2 * _INNER
_TYPE, _UNCOMPRESSED_SIZE, _COMPRESSED_SIZE, _CRC = 1, 2, 3, 4
_DATA_HEADER, _DICTIONARY_HEADER, _DATA_V2_HEADER = 5, 7, 8
_NUM_VALUES, _ENCODING, _DEF_ENCODING, _REP_ENCODING = range(_INNER + 1, _INNER + 5)
_V2_ENCODING, _DEF_LEVELS_SIZE, _REP_LEVELS_SIZE, _IS_COMPRESSED = range(_INNER + 4, _INNER + 8)


@kernel
def find_pages(chunks: Chunks, kept: Pages, leaves: Leaves, pages: Pages) -> int:
    """List each chunk's kept pages and the whole ones in its `data`, as far as they are wanted.

    `kept` has two places for each chunk, for its dictionary and its open page. The `data_bytes`
    from `data` must be readable. The cursor moves past a dictionary, and past pages that are known
    to end before `start_row`. Returns the number of pages, or -1 if they have too little room; it
    must then be called again on the original chunks.
    """
    count, fields = 0, array_at(scratch(), HEADER_FIELDS, int64(0))
    for index in range(len(chunks)):
        chunk = chunks[index]
        chunk.first_page, chunk.missing_bytes = count, 0
        if count + 2 >= len(pages):
            return -1
        if chunk.has_dictionary:
            pages[count] = kept[2 * index]
            count += 1
        chunk.status, count = _list_pages(
            chunk, kept[2 * index + 1 :], leaves[chunk.leaf], pages, count, fields
        )
        if count == len(pages):
            return -1
        chunk.stop_page = count = count if chunk.status == OK else chunk.first_page
        _summarise(chunk, leaves[chunk.leaf], pages)
    return count


@subroutine
def _list_pages(
    chunk: Any, open_page: Array, leaf: Any, pages: Array, count: int, fields: Array
) -> tuple[int, int]:
    at, stop = chunk.data, chunk.data + chunk.data_bytes
    address_to_position = chunk.position - chunk.data
    values, has_enough, is_kept = chunk.values_before, False, chunk.open_values > 0
    while values < chunk.num_values and not has_enough and count < len(pages):
        page = pages[count]
        if is_kept:
            pages[count], is_kept = open_page[0], False
        else:
            page.levels = read_header(at, stop, fields)
            if page.levels == MALFORMED:
                return DAMAGED, count
            if page.levels > stop:
                break
            status = describe_page(page, fields, leaf, chunk.codec)
            if status != OK:
                return status, count
            end = page.levels + page.compressed_size
            if page.type != DICTIONARY_PAGE:
                chunk.largest_page_bytes = max(chunk.largest_page_bytes, end - at)
            if end > stop:
                chunk.missing_bytes = end - stop
                break
            at, page.next_position = end, end + address_to_position

        is_wanted = page.num_values > 0
        if page.type == DICTIONARY_PAGE:
            if values or count > chunk.first_page:
                return DAMAGED, count
            chunk.position, is_wanted = page.next_position, True
        elif leaf.max_rep_level:
            # Only levels tell the rows of lists, so one page more than the estimate is listed.
            has_enough = values >= chunk.wanted_values
            values += page.num_values
        else:
            values += page.num_values
            has_enough = values >= chunk.stop_row
            if values <= chunk.start_row:
                chunk.position, is_wanted = page.next_position, False
                chunk.rows_before = chunk.values_before = values
        if values > chunk.num_values:
            return DAMAGED, count
        if is_wanted and not (page.is_kept or is_intact(page, fields)):
            return DAMAGED, count
        count += is_wanted

    lacks_pages = values < chunk.num_values and not has_enough
    if lacks_pages and stop + address_to_position == chunk.stop_position:
        return DAMAGED, count
    return NEEDS_MORE_PAGES if lacks_pages and not leaf.max_rep_level else OK, count


@subroutine
def _summarise(chunk: Any, leaf: Any, pages: Array) -> None:
    """Add up the sizes. A dictionary is left out once the writer has given up using it."""
    chunk.dictionary_page = chunk.open_page = -1
    listed = pages[chunk.first_page : chunk.stop_page]
    if len(listed) and listed[0].type == DICTIONARY_PAGE:
        is_used = len(listed) == 1
        for page in listed[1:]:
            is_used |= page.encoding in (RLE_DICTIONARY, PLAIN_DICTIONARY)
        if is_used:
            chunk.dictionary_page = chunk.first_page
        else:
            chunk.first_page += 1
    # Among several pages of lists, only decoding tells which one the slice ends in.
    data_pages = chunk.stop_page - chunk.first_page - (chunk.dictionary_page >= 0)
    if data_pages == 1 or (data_pages and not leaf.max_rep_level):
        chunk.open_page = chunk.stop_page - 1
    chunk.found_bytes = 0
    for page in pages[chunk.first_page : chunk.stop_page]:
        chunk.found_bytes += page.uncompressed_size


@subroutine
def read_header(at: int, stop: int, fields: Array) -> int:
    """Put its numbers in `fields`. Returns its end, which is past `stop` if it is cut off."""
    for index in range(len(fields)):
        fields[index] = _ABSENT
    depth = 0
    field_ids = 0  # the latest field of each open struct, a byte for each
    while depth >= 0 and at < stop:
        kind, step, at = byte_at(at) & 15, byte_at(at) >> 4, at + 1
        field_ids += step
        field, number = field_ids & 255, _ABSENT
        if not kind:
            depth, field_ids = depth - 1, field_ids >> 8
            continue
        if not step or field >= _INNER or depth > 3:
            return MALFORMED
        if kind == _BINARY:
            length, at = varint(at, stop)
            if shift_right(length, 31):
                return MALFORMED
            at += length
        elif kind == _I32 or (kind == _I64 and depth > 1):
            number, at = zigzag(at, stop)
        elif kind in (_TRUE, _FALSE):
            number = int64(kind == _TRUE)
        elif kind == _STRUCT:
            number = 0
        else:
            return MALFORMED
        if depth < 2:
            fields[depth * _INNER + field] = number
        if kind == _STRUCT:
            depth, field_ids = depth + 1, field_ids << 8
    return at if depth < 0 else stop + 1


@subroutine
def describe_page(page: Any, fields: Array, leaf: Any, codec: int) -> int:
    """Fill in a page from its header's fields. Returns a status."""
    page.type, page.codec, page.is_kept, page.slices = fields[_TYPE], codec, 0, 1
    page.num_values, page.encoding = fields[_NUM_VALUES], fields[_ENCODING]
    page.uncompressed_size = fields[_UNCOMPRESSED_SIZE]
    page.compressed_size = fields[_COMPRESSED_SIZE]
    page.def_levels_size = page.rep_levels_size = 0
    if page.type == DATA_PAGE_V2 and fields[_DATA_V2_HEADER] != _ABSENT:
        page.encoding = fields[_V2_ENCODING]
        page.def_levels_size = fields[_DEF_LEVELS_SIZE]
        page.rep_levels_size = fields[_REP_LEVELS_SIZE]
        if fields[_IS_COMPRESSED] == 0:
            page.codec = UNCOMPRESSED
    elif page.type == DATA_PAGE and fields[_DATA_HEADER] != _ABSENT:
        if leaf.max_def_level and fields[_DEF_ENCODING] != RLE:
            return UNKNOWN_ENCODING
        if leaf.max_rep_level and fields[_REP_ENCODING] != RLE:
            return UNKNOWN_ENCODING
    elif page.type == DICTIONARY_PAGE and fields[_DICTIONARY_HEADER] != _ABSENT:
        if page.encoding != PLAIN and page.encoding != PLAIN_DICTIONARY:
            return UNKNOWN_ENCODING
        if page.num_values > page.uncompressed_size:
            return DAMAGED
    else:
        return DAMAGED

    smaller_size = min(page.uncompressed_size, page.compressed_size)
    levels_size = page.def_levels_size + page.rep_levels_size
    if not (
        0 <= page.num_values <= _MAX_PAGE_VALUES
        and 0 <= page.def_levels_size <= smaller_size
        and 0 <= page.rep_levels_size <= smaller_size - page.def_levels_size
        and max(page.uncompressed_size, page.compressed_size) <= _MAX_PAGE_BYTES
    ):
        return DAMAGED
    page.body = page.levels + levels_size
    if page.codec == UNCOMPRESSED and page.compressed_size != page.uncompressed_size:
        return DAMAGED
    if page.uncompressed_size == levels_size:  # some writers do not compress an empty body
        page.codec = UNCOMPRESSED
    return OK


@subroutine
def is_intact(page: Any, fields: Array) -> bool:
    crc, end = fields[_CRC], page.levels + page.compressed_size
    if page.codec == GZIP:
        # Arrow does not tell of gzip that comes out too short, but zlib checks this trailer.
        size = page.uncompressed_size - (page.body - page.levels)
        if end - page.body < 4 or load(end - 4, uint32(0)) != size:
            return False
    return crc == _ABSENT or crc32(page.levels, end) == crc & 0xFFFFFFFF
