"""A walk over a footer, which runs compiled or, for small jobs, as the Python that it is.

The footer is a `FileMetaData` struct in Thrift's compact protocol:

    struct       := (field-header value)* byte(0)
    field-header := nibbles(id_delta, type) | nibbles(0, type) zigzag(field_id)
    list, set    := (nibbles(size, item_type) | nibbles(15, item_type) varint(size)) value{size}
    binary       := varint(length) byte{length}
    integer      := zigzag
    nibbles      := one byte, with the first number in its high four bits

A bool field has no value, since its type tells it. `parquet.thrift` gives the fields their ids. A
**path** is the ids of the fields that lead to a value, five bits for each. A list's items have the
path of the list.
"""

from __future__ import annotations

from gpuloader._kernels.parquet.records import PLAIN_DICTIONARY, RLE_DICTIONARY
from gpuloader._kernels.records import Int8s, Int64s, Matrices

_FIELD_ID_BITS = 5
_MAX_FIELD_ID = (1 << _FIELD_ID_BITS) - 1


def _path(*field_ids: int) -> int:
    path = 0
    for field_id in field_ids:
        path = (path << _FIELD_ID_BITS) | field_id
    return path


# What is collected for each column chunk, by its fields' ids within `ColumnMetaData`.
CHUNK_FIELDS = {
    "type": (1,),
    "codec": (4,),
    "num_values": (5,),
    "total_uncompressed_size": (6,),
    "total_compressed_size": (7,),
    "data_page_offset": (9,),
    "dictionary_page_offset": (11,),
    "statistics_start": (12,),  # the offset of `statistics` in the footer
    "null_count": (12, 3),
    "max_value_length": (12, 5),
    "min_value_length": (12, 6),
    "unencoded_byte_array_data_bytes": (16, 1),
    "null_items": (16, 3),  # the last count but one of `definition_level_histogram`
    # These two are sums, and must come last.
    "pages": (13, 3),  # of the counts in `encoding_stats`
    "indexed_pages": (13, 2),  # of those counts whose encoding uses the dictionary
}
_COLUMN_METADATA = (4, 1, 3)  # row_groups.columns.meta_data
_CHUNK_PATHS = tuple(_path(*_COLUMN_METADATA, *field_ids) for field_ids in CHUNK_FIELDS.values())
_PAGES_FIELD = list(CHUNK_FIELDS).index("pages")
_INDEXED_PAGES_FIELD = list(CHUNK_FIELDS).index("indexed_pages")

# What is collected for the file: offsets in the footer, and then counts.
SCHEMA_START, SCHEMA_STOP, METADATA_START, METADATA_STOP, WRITER_START, WRITER_STOP = range(6)
NUM_ROWS, NUM_ROW_GROUPS, NUM_COLUMNS, NUM_KNOWN_ORDERS = range(6, 10)
FILE_FIELDS = 10

VALID, ENCRYPTED, MALFORMED = range(3)  # the outcomes of a walk
MAX_DEPTH = 12
_MAX_PAGE_COUNT = 1 << 31

# The paths that the walk acts on.
_SCHEMA = _path(2)
_FILE_NUM_ROWS = _path(3)
_ROW_GROUP = _path(4)
_COLUMN_CHUNK = _path(4, 1)
_ROW_GROUP_NUM_ROWS = _path(4, 3)
_KEY_VALUE_METADATA = _path(5)
_CREATED_BY = _path(6)
_TYPE_ORDER = _path(7, 1)
_IEEE_754_TOTAL_ORDER = _path(7, 2)
_ENCRYPTION_ALGORITHM = _path(8)
_STATISTICS = _path(*_COLUMN_METADATA, 12)
_PAGE_ENCODING = _path(*_COLUMN_METADATA, 13, 2)
_PAGE_COUNT = _path(*_COLUMN_METADATA, 13, 3)
_DEF_LEVEL_HISTOGRAM = _path(*_COLUMN_METADATA, 16, 3)

# The types of the compact protocol. 0 ends a struct, 1 and 2 are bools, and 11 is a map.
_BYTE = 3
_I16 = 4
_I64 = 6
_DOUBLE = 7
_BINARY = 8
_LIST = 9
_SET = 10
_STRUCT = 12
_LONG_LIST = 15  # in place of a size


def read_footer_varint(data: Int8s, offset: int) -> tuple[int, int]:
    """Return a varint's low 63 bits and the offset after it, which is past the end if it is cut."""
    number = 0
    for shift in range(0, 70, 7):
        if offset >= len(data):
            break
        byte = data[offset]
        offset += 1
        if shift < 63:
            number |= (byte & 0x7F) << shift
        if byte >= 0:  # bytes are signed here, so its top bit is clear
            return number, offset
    return 0, len(data) + 1


def walk_footer(
    data: Int8s,
    paths: Int64s,
    field_ids: Int64s,
    item_types: Int64s,
    file: Int64s,
    rows: Int64s,
    chunks: Matrices,
) -> int:
    """Collect what a footer says of the `file`, of each row group's `rows`, and of the `chunks`.

    Returns an outcome. `chunks` goes by field, row group and column. What has no room there is only
    counted. `paths`, `field_ids` and `item_types` are a stack of the open structs and lists. For a
    struct, `field_ids` has its latest field and `item_types` has 0. For a list, `field_ids` has how
    many items are left.

    The caller must ensure that the outputs start as zeros, that `chunks` and `rows` have room for
    the same row groups, and that the stack has `MAX_DEPTH` entries, of which the first are zeros.
    """
    # This is one function because, as Python, a call for each field would slow it down.
    offset = 0
    depth = 0
    row_group = -1
    column = -1
    previous = 0  # in the latest struct or list: the last count of a histogram, or an encoding
    while depth >= 0:
        if offset + 1 >= len(data) or depth + 1 == MAX_DEPTH:
            return MALFORMED

        # Find the type and path of the next value: an item of a list, or a field of a struct.
        path = paths[depth]
        value_type = item_types[depth]
        if value_type:
            field_ids[depth] -= 1
            is_at_end = field_ids[depth] < 0
        else:
            value_type = data[offset] & 0x0F
            id_delta = (data[offset] >> 4) & 0x0F
            offset += 1
            field_ids[depth] += id_delta
            if value_type and not id_delta:
                zigzag, offset = read_footer_varint(data, offset)
                field_ids[depth] = (zigzag >> 1) & 0xFFFF
            path = (path << _FIELD_ID_BITS) | min(max(field_ids[depth], 1), _MAX_FIELD_ID)
            is_at_end = not value_type

        # Or else close the list or struct.
        if is_at_end:
            if depth == 1 and path == _SCHEMA:
                file[SCHEMA_STOP] = offset
            elif depth == 1 and path == _KEY_VALUE_METADATA:
                file[METADATA_STOP] = offset
            elif depth == 2 and paths[depth] == _ROW_GROUP:
                if row_group and column + 1 != file[NUM_COLUMNS]:
                    return MALFORMED
                file[NUM_COLUMNS] = column + 1
            depth -= 1
            continue

        # Read the value, or open it if it holds others.
        number = 0
        if value_type >= _LIST:
            depth += 1
            paths[depth] = path
            field_ids[depth] = 0
            item_types[depth] = 0
            previous = 0
        if value_type == _STRUCT:
            if path == _ENCRYPTION_ALGORITHM:
                return ENCRYPTED
            if path == _ROW_GROUP:
                row_group += 1
                column = -1
            elif path == _COLUMN_CHUNK:
                column += 1
            elif path in (_TYPE_ORDER, _IEEE_754_TOTAL_ORDER):
                file[NUM_KNOWN_ORDERS] += 1
        elif value_type > _SET or offset >= len(data):
            return MALFORMED
        elif value_type >= _LIST:
            if path == _SCHEMA:
                file[SCHEMA_START] = offset
            elif path == _KEY_VALUE_METADATA:
                file[METADATA_START] = offset
            item_types[depth] = max(data[offset] & 0x0F, _BYTE)  # in a list, a bool takes a byte
            num_items = (data[offset] >> 4) & 0x0F
            offset += 1
            if num_items == _LONG_LIST:
                num_items, offset = read_footer_varint(data, offset)
            field_ids[depth] = num_items
        elif value_type == _BINARY:
            number, start = read_footer_varint(data, offset)  # only its length is collected
            offset = start + min(number, len(data))
            if path == _CREATED_BY:
                file[WRITER_START] = start
                file[WRITER_STOP] = offset
        elif _I16 <= value_type <= _I64:
            zigzag, offset = read_footer_varint(data, offset)
            number = (zigzag >> 1) ^ -(zigzag & 1)
        elif value_type == _BYTE:
            offset += 1
        elif value_type == _DOUBLE:
            offset += 8

        # Collect the number, if it is wanted.
        if path == _DEF_LEVEL_HISTOGRAM:
            number, previous = previous, number  # one behind, so that the last but one stays
        elif path == _STATISTICS:
            number = offset if value_type == _STRUCT else 0
        if path == _FILE_NUM_ROWS:
            file[NUM_ROWS] = number
        elif path == _ROW_GROUP_NUM_ROWS and 0 <= row_group < len(rows):
            rows[row_group] = number
        elif path in _CHUNK_PATHS and 0 <= row_group < len(rows) and 0 <= column < chunks.shape[2]:
            if path == _PAGE_ENCODING:
                previous = number
            elif path == _PAGE_COUNT:
                number = min(max(number, 0), _MAX_PAGE_COUNT)
                chunks[_PAGES_FIELD, row_group, column] += number
                if previous in (PLAIN_DICTIONARY, RLE_DICTIONARY):
                    chunks[_INDEXED_PAGES_FIELD, row_group, column] += number
            for field in range(_PAGES_FIELD):  # all but the sums
                if _CHUNK_PATHS[field] == path:
                    chunks[field, row_group, column] = number
    file[NUM_ROW_GROUPS] = row_group + 1
    return VALID
