"""Reading and checking a page's header, which is a struct in Thrift's compact protocol.

    PageHeader           := 1: type  2: uncompressed_page_size  3: compressed_page_size  4: crc?
                            (5: DataPageHeader | 7: DictionaryPageHeader | 8: DataPageHeaderV2)
    DataPageHeader       := 1: num_values  2: encoding  3: definition_level_encoding
                            4: repetition_level_encoding  5: statistics?
    DictionaryPageHeader := 1: num_values  2: encoding  3: is_sorted?
    DataPageHeaderV2     := 1: num_values  2: num_nulls  3: num_rows  4: encoding
                            5: definition_levels_byte_length  6: repetition_levels_byte_length
                            7: is_compressed?  8: statistics?

`footer.py` has the protocol's grammar. `fields` is an array of `NUM_HEADER_FIELDS` int64.
"""

from __future__ import annotations

from numba import int64, uint32

from gpuloader._base.arrays import Array
from gpuloader._kernels.compiler import subroutine
from gpuloader._kernels.intrinsics import load, load_byte, shift_right_logical
from gpuloader._kernels.parquet.checksum import crc32
from gpuloader._kernels.parquet.records import (
    DAMAGED,
    DATA_PAGE,
    DATA_PAGE_V2,
    DICTIONARY_PAGE,
    GZIP,
    OK,
    PLAIN,
    PLAIN_DICTIONARY,
    RLE,
    UNCOMPRESSED,
    UNKNOWN_ENCODING,
    LeafRecord,
    PageRecord,
)
from gpuloader._kernels.parquet.varint import read_varint, read_zigzag

MALFORMED_HEADER = -1
_MAX_PAGE_BYTES = 1 << 28
_MAX_PAGE_VALUES = 1 << 28
_MAX_DEPTH = 3  # of a field within nested structs

# The types of the compact protocol that a header may have.
_STOP = 0
_TRUE = 1
_FALSE = 2
_I32 = 5
_I64 = 6
_BINARY = 8
_STRUCT = 12

# `fields` has those of `PageHeader` by their ids, and then those of the struct within it.
_FIELDS_PER_STRUCT = 16
NUM_HEADER_FIELDS = 2 * _FIELDS_PER_STRUCT
_ABSENT = -(1 << 62)

_TYPE = 1
_UNCOMPRESSED_SIZE = 2
_COMPRESSED_SIZE = 3
_CRC = 4
_DATA_PAGE_HEADER = 5
_DICTIONARY_PAGE_HEADER = 7
_DATA_PAGE_HEADER_V2 = 8

_NUM_VALUES = _FIELDS_PER_STRUCT + 1
_ENCODING = _FIELDS_PER_STRUCT + 2
_DEF_LEVEL_ENCODING = _FIELDS_PER_STRUCT + 3
_REP_LEVEL_ENCODING = _FIELDS_PER_STRUCT + 4
_V2_ENCODING = _FIELDS_PER_STRUCT + 4
_V2_DEF_LEVELS_SIZE = _FIELDS_PER_STRUCT + 5
_V2_REP_LEVELS_SIZE = _FIELDS_PER_STRUCT + 6
_V2_IS_COMPRESSED = _FIELDS_PER_STRUCT + 7


@subroutine
def read_header(address: int, stop: int, fields: Array) -> int:
    """Put a header's numbers in `fields`, and return the address after it.

    That is past `stop` if the header is cut off, and `MALFORMED_HEADER` if it is not one.
    """
    for index in range(len(fields)):
        fields[index] = _ABSENT
    depth = 0
    field_ids = 0  # a stack with the latest field of each open struct, a byte for each
    while depth >= 0 and address < stop:
        field_type = load_byte(address) & 0x0F
        id_delta = load_byte(address) >> 4
        address += 1
        field_ids += id_delta
        field_id = field_ids & 0xFF
        if field_type == _STOP:
            depth -= 1
            field_ids >>= 8
            continue
        if not id_delta or field_id >= _FIELDS_PER_STRUCT or depth > _MAX_DEPTH:
            return MALFORMED_HEADER

        number = _ABSENT
        if field_type == _BINARY:
            length, address = read_varint(address, stop)
            if shift_right_logical(length, 31):
                return MALFORMED_HEADER
            address += length
        elif field_type == _I32 or (field_type == _I64 and depth > 1):  # only statistics have i64
            number, address = read_zigzag(address, stop)
        elif field_type in (_TRUE, _FALSE):
            number = int64(field_type == _TRUE)
        elif field_type == _STRUCT:
            number = 0  # shows that it is present
        else:
            return MALFORMED_HEADER
        if depth < 2:
            fields[depth * _FIELDS_PER_STRUCT + field_id] = number
        if field_type == _STRUCT:
            depth += 1
            field_ids <<= 8
    return address if depth < 0 else stop + 1


@subroutine
def describe_page(page: PageRecord, fields: Array, leaf: LeafRecord, codec: int) -> int:
    """Fill in a page from its header's fields, check its sizes, and return a status.

    The caller must have set `page.levels` to the address after the header.
    """
    page.type = fields[_TYPE]
    page.codec = codec
    page.is_kept = 0
    page.num_slices = 1
    page.num_values = fields[_NUM_VALUES]
    page.encoding = fields[_ENCODING]
    page.uncompressed_size = fields[_UNCOMPRESSED_SIZE]
    page.compressed_size = fields[_COMPRESSED_SIZE]
    page.def_levels_size = 0
    page.rep_levels_size = 0
    if page.type == DATA_PAGE_V2 and fields[_DATA_PAGE_HEADER_V2] != _ABSENT:
        page.encoding = fields[_V2_ENCODING]
        page.def_levels_size = fields[_V2_DEF_LEVELS_SIZE]
        page.rep_levels_size = fields[_V2_REP_LEVELS_SIZE]
        if fields[_V2_IS_COMPRESSED] == 0:
            page.codec = UNCOMPRESSED
    elif page.type == DATA_PAGE and fields[_DATA_PAGE_HEADER] != _ABSENT:
        if leaf.max_def_level and fields[_DEF_LEVEL_ENCODING] != RLE:
            return UNKNOWN_ENCODING
        if leaf.max_rep_level and fields[_REP_LEVEL_ENCODING] != RLE:
            return UNKNOWN_ENCODING
    elif page.type == DICTIONARY_PAGE and fields[_DICTIONARY_PAGE_HEADER] != _ABSENT:
        if page.encoding != PLAIN and page.encoding != PLAIN_DICTIONARY:
            return UNKNOWN_ENCODING
        if page.num_values > page.uncompressed_size:
            return DAMAGED
    else:
        return DAMAGED

    smaller_size = min(page.uncompressed_size, page.compressed_size)
    if not (
        0 <= page.num_values <= _MAX_PAGE_VALUES
        and 0 <= page.def_levels_size <= smaller_size
        and 0 <= page.rep_levels_size <= smaller_size - page.def_levels_size
        and max(page.uncompressed_size, page.compressed_size) <= _MAX_PAGE_BYTES
    ):
        return DAMAGED
    levels_size = page.def_levels_size + page.rep_levels_size
    page.body = page.levels + levels_size
    if page.codec == UNCOMPRESSED and page.compressed_size != page.uncompressed_size:
        return DAMAGED
    if page.uncompressed_size == levels_size:  # some writers do not compress an empty body
        page.codec = UNCOMPRESSED
    return OK


@subroutine
def is_intact(page: PageRecord, fields: Array) -> bool:
    """Return whether a page matches its CRC, if it has one, and the size in any gzip trailer.

    The caller must ensure that all of the page is in memory.
    """
    crc = fields[_CRC]
    page_stop = page.levels + page.compressed_size
    if page.codec == GZIP:
        # Arrow does not tell of gzip that comes out too short, but zlib checks this trailer.
        body_size = page.uncompressed_size - (page.body - page.levels)
        if page_stop - page.body < 4 or load(page_stop - 4, uint32) != body_size:
            return False
    return crc == _ABSENT or crc32(page.levels, page_stop) == (crc & 0xFFFFFFFF)
