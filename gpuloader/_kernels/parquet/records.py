"""The record types and constants that Python and the decoder's kernels share. It needs no numba."""

from __future__ import annotations

from typing import Annotated, Protocol, TypeAlias

from gpuloader._base.arrays import Array
from gpuloader._kernels.records import record_dtype

SLACK_BYTES = 128  # bytes after every buffer, so that loops can read and write in whole steps
MAX_HEADER_BYTES = 1 << 16  # of a page that a page table can list

# `CompressionCodec` in `parquet.thrift`.
UNCOMPRESSED = 0
SNAPPY = 1
GZIP = 2
ZSTD = 6

# `PageType`.
DATA_PAGE = 0
DICTIONARY_PAGE = 2
DATA_PAGE_V2 = 3

# `Encoding`.
PLAIN = 0
PLAIN_DICTIONARY = 2
RLE = 3
DELTA_BINARY_PACKED = 5
DELTA_LENGTH_BYTE_ARRAY = 6
DELTA_BYTE_ARRAY = 7
RLE_DICTIONARY = 8
BYTE_STREAM_SPLIT = 9

# Our numbers for how values are stored, and for what they become. Integers of every width become
# `INTEGER`. Fixed-length binary is a `BYTE_ARRAY` whose `stored_width` is not 0.
BOOLEAN, INT32, UINT32, INT64, INT96, FLOAT, DOUBLE, FLOAT16, BYTE_ARRAY, INTEGER = range(10)

# The status in which decoding a column ended. Python tries again after those below `DAMAGED`, and
# leaves the column to Arrow after the others.
OK = 0
NEEDS_MORE_PAGES = 1
NEEDS_MORE_ROOM = 2
DAMAGED = 3
UNKNOWN_ENCODING = 4
VALUE_DOES_NOT_FIT = 5  # the result's type cannot hold a value, or a null has no fill

# The indices of a column's buffers, counted from its first.
VALUES = 0
NULL_MASK = 1
CODES = 2  # of a coded column: for each value, the index of its entry, as uint32
ENTRIES = 3  # of a coded column: int64 numbers, or offsets into `ENTRY_BYTES`
ENTRY_BYTES = 4
TEXT_OFFSETS = 5
TEXT_NULLS = 6
# These are the outermost lists'. Each deeper level has the next `BUFFERS_PER_LEVEL`.
LIST_OFFSETS = 7
LIST_NULL_MASK = 8
BUFFERS_PER_LEVEL = 2

CODE_BYTES = 4
NULL_CODE = 0  # the first entry of a coded column stands for null

NO_PAGE = -1
# The slots of the pages that a chunk keeps for its next slice.
KEPT_DICTIONARY, KEPT_OPEN_PAGE = 0, 1
KEPT_PAGES_PER_CHUNK = 2


class LeafRecord(Protocol):
    """A column as one file schema stores it, and what it is to become."""

    max_def_level: int
    max_rep_level: int
    first_level: int  # the index of the first of its `max_rep_level` level records
    stored_type: int
    stored_width: int  # in bytes; 0 for byte arrays that vary in length
    target_type: int
    target_width: int
    is_copied: int  # whether the stored bytes are the result as they are
    min_value: int  # the range of integers that the result can hold
    max_value: int
    has_fill: int
    fill: int  # the bits of a number, or the address of text
    fill_bytes: int  # of text; -1 if nulls stay null
    is_masked: int  # whether null masks are wanted
    is_coded: int  # whether the result is a table of entries, and a code for each value


class LevelRecord(Protocol):
    """One level of lists around a leaf. A leaf's levels go from the outside in."""

    item_def_level: int  # the lowest definition level at which the list has an item
    list_size: int  # that every list must have, or -1
    may_be_empty: int  # in spite of `list_size`
    null_items: int  # how many null values stand for a null list


class ChunkRecord(Protocol):
    """A column chunk, the rows wanted from it, and how far earlier slices have come.

    Its **open page** is the one that the last slice ended in. That is kept for the next slice.
    """

    leaf: int  # an index
    codec: int
    num_rows: int
    num_values: int
    start_row: int
    stop_row: int

    # The cursor. These rows and values come before the open page, or else before `position`.
    rows_before: int
    values_before: int
    position: int  # in the file, of the first page that has not been read
    stop_position: int
    has_dictionary: int  # whether one is kept from an earlier slice
    open_values: int  # the values in the open page, or 0 if there is none

    # What to read, and where it then lies.
    spare_bytes: int  # to read beyond the estimate
    margin: int  # multiplies the estimate of the values that the wanted rows have
    wanted_values: int  # that estimate, counted from the chunk's start
    data: int
    data_bytes: int

    # What `find_pages` finds. Pages are indices into its list.
    status: int
    first_page: int
    stop_page: int
    largest_page_bytes: int  # of the data pages so far
    missing_bytes: int  # of a page that was cut off
    found_bytes: int  # the total `uncompressed_size` of the pages

    # The pages that the next slice needs, or `NO_PAGE`.
    dictionary_page: int
    open_page: int


class PageRecord(Protocol):
    """A page whose bytes are in memory."""

    type: int
    encoding: int
    num_values: int
    uncompressed_size: int
    compressed_size: int
    rep_levels_size: int  # in version 2, where the levels come first and are not compressed
    def_levels_size: int
    codec: int  # negated once Arrow decompresses the body
    is_kept: int  # whether it has been copied, uncompressed, to outlive a slice
    next_position: int  # of the next page, in the file
    levels: int  # the address of all that follows the header
    body: int  # the address of what follows any version-2 levels
    num_slices: int  # that are decoded from it

    # From a page table, if it was found through one.
    first_row: int
    num_rows: int
    first_value: int


class PageLocationRecord(Protocol):
    """A page in a page table. Its rows are those that start in it."""

    chunk: int  # an index
    position: int  # of its header, in the file
    size: int  # in the file, with its header
    uncompressed_size: int
    type: int
    encoding: int
    first_value: int
    num_values: int
    first_row: int
    num_rows: int
    continues_row: int  # whether it begins with the rest of an earlier page's last list

    # These hold for one call only.
    num_slices: int
    address: int


class BufferRecord(Protocol):
    """An output buffer. Sizes are in its items. Offsets need room for one more than `capacity`."""

    address: int
    capacity: int
    length: int


class ColumnRecord(Protocol):
    """A column to decode from its chunks, which are consecutive."""

    first_buffer: int
    first_chunk: int
    stop_chunk: int
    growth: int  # multiplies the sizes of buffers that can only be guessed
    status: int


class ScratchRecord(Protocol):
    """The addresses of room for the work on any one page, or else the bytes that each needs."""

    page: int  # its uncompressed bytes
    values: int  # 16 bytes for each value
    rep_levels: int  # a byte for each value
    def_levels: int
    row_starts: int  # 8 bytes for each row or value, whichever are fewer
    is_valid: int  # a byte for each value of the page or of the result, whichever are more
    dictionary: int  # 8 bytes for each entry


class RangeRecord(Protocol):
    """Bytes to read from a file."""

    path: int  # the address of a string that ends with a zero byte
    position: int
    size: int
    out: int


LEAF = record_dtype(LeafRecord)
LEVEL = record_dtype(LevelRecord)
CHUNK = record_dtype(ChunkRecord)
PAGE = record_dtype(PageRecord)
PAGE_LOCATION = record_dtype(PageLocationRecord)
BUFFER = record_dtype(BufferRecord)
COLUMN = record_dtype(ColumnRecord)
SCRATCH = record_dtype(ScratchRecord)
RANGE = record_dtype(RangeRecord)

Leaves: TypeAlias = Annotated[Array, LEAF, 1]
Levels: TypeAlias = Annotated[Array, LEVEL, 1]
Chunks: TypeAlias = Annotated[Array, CHUNK, 1]
Pages: TypeAlias = Annotated[Array, PAGE, 1]
PageLocations: TypeAlias = Annotated[Array, PAGE_LOCATION, 1]
Buffers: TypeAlias = Annotated[Array, BUFFER, 1]
Columns: TypeAlias = Annotated[Array, COLUMN, 1]
Scratches: TypeAlias = Annotated[Array, SCRATCH, 1]
Ranges: TypeAlias = Annotated[Array, RANGE, 1]
