"""The record types and constants that Python and the decoder share. It needs no numba."""

from __future__ import annotations

from typing import Annotated, TypeAlias

from gpuloader._base.arrays import Array
from gpuloader._kernels.records import record_type

SLACK = 128
MAX_HEADER_BYTES = 1 << 16  # of a page that a page table can list

# The format's own numbers.
UNCOMPRESSED, SNAPPY, GZIP, ZSTD = 0, 1, 2, 6
DATA_PAGE, DICTIONARY_PAGE, DATA_PAGE_V2 = 0, 2, 3
PLAIN, PLAIN_DICTIONARY, RLE, RLE_DICTIONARY, BYTE_STREAM_SPLIT = 0, 2, 3, 8, 9
DELTA_BINARY_PACKED, DELTA_LENGTH_BYTE_ARRAY, DELTA_BYTE_ARRAY = 5, 6, 7

# How values are stored, and what they become. Integers of every width become `INTEGER`.
BOOLEAN, INT32, UINT32, INT64, INT96, FLOAT, DOUBLE, FLOAT16, BYTE_ARRAY, INTEGER = range(10)

# How decoding a column ended. After the second or the third, Python tries again with more.
OK, NEEDS_MORE_PAGES, NEEDS_MORE_ROOM, DAMAGED, UNKNOWN_ENCODING, UNFIT_VALUE = range(6)

# A column's buffers, counted from its first. Each level of lists adds the last two.
VALUES, NULL_MASK, CODES, ENTRIES, ENTRY_BYTES, TEXT_OFFSETS, TEXT_NULLS = range(7)
LIST_OFFSETS, LIST_NULL_MASK = 7, 8

# A column as one file schema stores it, and what it is to become.
LEAF = record_type(
    "max_def_level",
    "max_rep_level",
    "first_level",  # its `max_rep_level` records in the levels start here
    "stored_type",
    "stored_width",  # 0 for byte arrays that vary in length
    "target_type",
    "target_width",
    "is_copied",  # whether the stored bytes are the result as they are
    "lowest",  # the range of integers that the result can hold
    "highest",
    "has_fill",
    "fill",  # the bits of a number, or the address of text
    "fill_bytes",  # of text; -1 if nulls stay null
    "is_masked",
    "is_coded",  # whether the result is a table of entries, and a code for each value
)

# One level of lists around a leaf, from the outside in.
LEVEL = record_type(
    "item_def_level",  # the lowest definition level at which the list has an item
    "list_size",  # that every list must have, or -1
    "may_be_empty",  # in spite of `list_size`
    "null_items",  # that stand for a null list
)

# A column chunk, the rows wanted from it, and how far earlier slices have come.
CHUNK = record_type(
    "leaf",
    "codec",
    "num_rows",
    "num_values",
    "start_row",
    "stop_row",
    # The cursor. These rows and values come before the open page, or else before `position`.
    "rows_before",
    "values_before",
    "position",  # in the file, of the first page that has not been read
    "stop_position",
    "has_dictionary",  # whether one is kept from an earlier slice
    "open_values",  # of the page that the last slice ended in, which is kept; or 0
    # What to read, and where it then lies.
    "spare_bytes",  # beyond an estimate
    "margin",  # how many times an estimate of values to list
    "wanted_values",
    "data",
    "data_bytes",
    # What `find_pages` finds.
    "status",
    "first_page",
    "stop_page",
    "largest_page_bytes",  # of the data pages so far
    "missing_bytes",  # of a page that was cut off
    "found_bytes",  # uncompressed
    # The pages that the next slice needs, or -1.
    "dictionary_page",
    "open_page",
)

PAGE = record_type(
    "type",
    "encoding",
    "num_values",
    "uncompressed_size",
    "compressed_size",
    "rep_levels_size",  # in version 2, where the levels come first and are not compressed
    "def_levels_size",
    "codec",
    "is_kept",  # whether it comes from an earlier slice
    "next_position",  # of the next page, in the file
    "levels",  # the address of all that follows the header
    "body",  # the address of what follows any version-2 levels
    "slices",  # how many are decoded from it
    # From a page table, if it was found through one.
    "first_row",
    "num_rows",
    "first_value",
)

# A page in a page table. Its rows are those that start in it.
PAGE_LOCATION = record_type(
    "chunk",
    "position",  # of its header, in the file
    "size",  # with its header
    "uncompressed_size",
    "type",
    "encoding",
    "first_value",
    "num_values",
    "first_row",
    "num_rows",
    "continues_row",  # whether it begins with the rest of an earlier page's last list
    # For one call.
    "slices",
    "address",
)

# Sizes are in the buffer's items. Offsets need room for one more than their `capacity`.
BUFFER = record_type("address", "capacity", "length")

# A column to decode from its chunks, which are consecutive. `growth` multiplies guessed sizes.
COLUMN = record_type("first_buffer", "first_chunk", "stop_chunk", "growth", "status")

# Room for the work on any one page.
SCRATCH = record_type(
    "page",  # its uncompressed bytes
    "stored",  # 16 bytes for each value
    "rep_levels",  # a byte for each value
    "def_levels",
    "row_starts",  # 8 bytes for each row or value, whichever are fewer
    "is_valid",  # a byte for each value of the page or of the result, whichever are more
    "dictionary",  # 8 bytes for each entry
)

# Bytes to read from a file. The path ends with a zero byte.
RANGE = record_type("path", "position", "count", "out")

Leaves: TypeAlias = Annotated[Array, LEAF, 1]
Levels: TypeAlias = Annotated[Array, LEVEL, 1]
Chunks: TypeAlias = Annotated[Array, CHUNK, 1]
Pages: TypeAlias = Annotated[Array, PAGE, 1]
PageLocations: TypeAlias = Annotated[Array, PAGE_LOCATION, 1]
Buffers: TypeAlias = Annotated[Array, BUFFER, 1]
Columns: TypeAlias = Annotated[Array, COLUMN, 1]
Scratches: TypeAlias = Annotated[Array, SCRATCH, 1]
Ranges: TypeAlias = Annotated[Array, RANGE, 1]
