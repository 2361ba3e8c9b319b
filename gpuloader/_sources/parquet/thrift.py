"""Reading the numbers that a Parquet footer has for each column chunk, straight from its Thrift.

pyarrow's accessors will not do: they abort the process on an encrypted column or on statistics
that contradict the schema, hide the counts of null items and of decoded text, and are slow for
wide files.
"""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np

from gpuloader._kernels import compiled_kernels
from gpuloader._kernels.parquet.footer import (
    CHUNK_FIELDS,
    FILE_FIELDS,
    MAX_DEPTH,
    METADATA_START,
    METADATA_STOP,
    NUM_COLUMNS,
    NUM_KNOWN_ORDERS,
    NUM_ROW_GROUPS,
    NUM_ROWS,
    SCHEMA_START,
    SCHEMA_STOP,
    VALID,
    WRITER_START,
    WRITER_STOP,
    read_footer_varint,
    walk_footer,
)
from gpuloader._table import Array

TRAILER_BYTES = 8  # after a footer: its length, and "PAR1"
# In Python, a byte of a footer takes about as long as loading this many bytes of data.
FOOTER_WEIGHT = 32

# Types in Thrift's compact protocol.
_STOP = 0
_TRUE = 1
_FALSE = 2
_I64 = 6
_BINARY = 8

FlatStruct: TypeAlias = dict[int, bool | int | bytes]  # by field id


class ChunkMetadata(NamedTuple):
    """The metadata of column chunks. Each field is an array by row group and slot.

    What the footer does not give is 0. The fields' names are stored in indexes, as the columns of
    `layouts/N.arrow`, so they must not change.

    Attributes:
        codec: The compression, as `parquet.thrift` numbers it.
        start: The offset in the file of the chunk's first page.
        stop: The offset at which its last page ends.
        values: The number of values, with the nulls.
        nulls: The null count, or 0 if that is impossible. In lists, empty lists count too.
        null_items: How many values have the second highest definition level. Those are the null
            items only if the leaf itself is nullable.
        text_bytes: The size of the text once decoded, which may be an estimate.
        page_bytes: The size of the pages once decompressed.
        seek_bytes: About how many of `page_bytes` are decompressed in vain for any one slice.
    """

    codec: Array
    start: Array
    stop: Array
    values: Array
    nulls: Array
    null_items: Array
    text_bytes: Array
    page_bytes: Array
    seek_bytes: Array


class Footer(NamedTuple):
    """What a walk over one footer has found.

    Attributes:
        outcome: Whether the footer is valid, encrypted or malformed, as `walk_footer` returns it.
        num_rows: The file's own count of its rows.
        rows: The rows in each row group.
        chunks: An array by field of `CHUNK_FIELDS`, row group and leaf column.
        schema_key: A hash of the schema and the key-value metadata. Equal keys mean equal schemas.
        created_by: The writer's name and version.
        has_column_orders: Whether it says, for every column, that bounds are in the type's order.
    """

    outcome: int
    num_rows: int
    rows: Array
    chunks: Array
    schema_key: bytes
    created_by: str
    has_column_orders: bool

    @property
    def num_columns(self) -> int:
        """The number of column chunks in each row group."""
        return self.chunks.shape[2]

    def chunks_of_column(self, index: int) -> list[dict[str, int]]:
        """Return the `CHUNK_FIELDS` of one leaf column, for each row group."""
        by_row_group = self.chunks[:, :, index].T.tolist()
        return [dict(zip(CHUNK_FIELDS, numbers, strict=True)) for numbers in by_row_group]


class FooterWalker:
    """Walks footers, with the compiled kernel if that is loaded and otherwise in Python.

    The arrays for the results are allocated before the walk. So it expects a footer to have as many
    row groups and columns as the previous one, and walks it again if it does not.
    """

    def __init__(self, row_groups: int = 1, columns: int = 0) -> None:
        self._expected_shape = row_groups, columns

    def walk(self, tail: bytes) -> Footer:
        kernels = compiled_kernels(len(tail) * FOOTER_WEIGHT)
        while True:
            row_groups, columns = self._expected_shape
            rows = np.zeros(row_groups, np.int64)
            chunks = np.zeros((len(CHUNK_FIELDS), row_groups, columns), np.int64)
            file_fields = np.zeros(FILE_FIELDS, np.int64)
            # Signed bytes, since numba makes a float of what mixes signed and unsigned integers.
            data: Array
            stack: Array
            if kernels:
                data = np.frombuffer(bytearray(tail), np.int8)
                stack = np.zeros((3, MAX_DEPTH), np.int64)
                walk = kernels.walk_footer
            else:
                data = memoryview(tail).cast("b")
                stack = [[0] * MAX_DEPTH for _ in range(3)]
                walk = walk_footer
            paths, field_ids, item_types = stack
            outcome = walk(data, paths, field_ids, item_types, file_fields, rows, chunks)
            found = file_fields.tolist()
            shape = found[NUM_ROW_GROUPS], found[NUM_COLUMNS]
            if outcome != VALID or shape == self._expected_shape:
                break
            self._expected_shape = shape
        schema = tail[found[SCHEMA_START] : found[SCHEMA_STOP]]
        metadata = tail[found[METADATA_START] : found[METADATA_STOP]]
        return Footer(
            outcome,
            found[NUM_ROWS],
            rows,
            chunks,
            schema_key=hashlib.sha256(schema + metadata).digest(),
            created_by=tail[found[WRITER_START] : found[WRITER_STOP]].decode("latin-1"),
            has_column_orders=found[NUM_KNOWN_ORDERS] == found[NUM_COLUMNS],
        )


def read_flat_struct(tail: bytes, position: int) -> FlatStruct:
    """Read the struct at `position` in a valid footer. It may hold only bools, i64s and binaries.

    Each field begins with one byte. Its low four bits are the field's type, which for a bool is
    also the value. Its high four bits are the difference from the previous field's id.
    """
    data: Array = memoryview(tail).cast("b")
    fields: FlatStruct = {}
    field_id = 0
    while True:
        header = tail[position]
        position += 1
        field_type = header & 0x0F
        id_delta = header >> 4
        if field_type == _STOP:
            return fields
        if not id_delta or field_type not in (_TRUE, _FALSE, _I64, _BINARY):
            raise ValueError("the struct has an unexpected field")
        field_id += id_delta
        if field_type == _I64:
            zigzag, position = read_footer_varint(data, position)
            fields[field_id] = (zigzag >> 1) ^ -(zigzag & 1)  # the lowest bit is the sign
        elif field_type == _BINARY:
            length, position = read_footer_varint(data, position)
            fields[field_id] = tail[position : position + length]
            position += length
        else:
            fields[field_id] = field_type == _TRUE


def build_chunk_table(footers: Sequence[Footer], columns: Array) -> Array:
    """Return the `ChunkMetadata` of some leaf columns as one array, by field, row group and slot.

    The row groups of all the footers follow each other.
    """
    empty = np.zeros((len(CHUNK_FIELDS), 0, len(columns)), np.int64)
    tables = [footer.chunks[:, :, columns] for footer in footers if len(footer.rows)]
    fields = dict(zip(CHUNK_FIELDS, np.concatenate([empty, *tables], axis=1), strict=True))
    start = _chunk_starts(fields)
    nulls = _plausible_null_counts(fields)
    chunks = ChunkMetadata(
        codec=fields["codec"],
        start=start,
        stop=start + fields["total_compressed_size"],
        values=fields["num_values"],
        nulls=nulls,
        null_items=fields["null_items"],
        text_bytes=_estimate_text_bytes(fields, nulls),
        page_bytes=fields["total_uncompressed_size"],
        seek_bytes=_estimate_seek_bytes(fields, start),
    )
    return np.array(chunks)


def _chunk_starts(fields: Mapping[str, Array]) -> Array:
    """Return the offset of each chunk's first page. An offset of 0 means that there is no page."""
    data_page = fields["data_page_offset"]
    dictionary_page = fields["dictionary_page_offset"]
    is_dictionary_first = (dictionary_page < data_page) | (data_page == 0)
    return np.where((dictionary_page > 0) & is_dictionary_first, dictionary_page, data_page)


def _plausible_null_counts(fields: Mapping[str, Array]) -> Array:
    """Return the null counts, with 0 in place of those that are impossible."""
    # A chunk with a maximum has a value, and so cannot be wholly null.
    has_maximum = fields["max_value_length"] > 0
    highest = np.where(has_maximum, fields["num_values"] - 1, fields["num_values"])
    nulls = fields["null_count"]
    return np.where((nulls >= 0) & (nulls <= highest), nulls, 0)


def _estimate_text_bytes(fields: Mapping[str, Array], nulls: Array) -> Array:
    """Estimate the size of each chunk's text once it is decoded.

    Few writers record it, and a dictionary hides it from the size of the pages. The lengths of the
    minimum and the maximum then stand for those of all the values.
    """
    typical_length = (fields["min_value_length"] + fields["max_value_length"]) // 2
    from_bounds = typical_length * (fields["num_values"] - nulls)
    estimate = np.maximum(from_bounds, fields["total_uncompressed_size"])
    recorded = fields["unencoded_byte_array_data_bytes"]
    return np.where(recorded > 0, recorded, estimate)


def _estimate_seek_bytes(fields: Mapping[str, Array], start: Array) -> Array:
    """Estimate how many bytes of each chunk are decompressed in vain for any one slice.

    That is one data page, and the dictionary page if that data page needs it.
    """
    compressed_size = np.maximum(fields["total_compressed_size"], 1)
    dictionary_share = np.clip((fields["data_page_offset"] - start) / compressed_size, 0, 1)

    # Writers that do not count their pages tend to write one data page.
    all_pages = fields["pages"]
    data_pages = np.maximum(np.where(dictionary_share > 0, all_pages - 1, all_pages), 1)
    dictionary_encoded_share = np.minimum(fields["indexed_pages"] / data_pages, 1)
    dictionary_chance = np.where(all_pages != 0, dictionary_encoded_share, 1)

    data_page_share = (1 - dictionary_share) / data_pages
    wasted_share = dictionary_share * dictionary_chance + data_page_share
    # The limit keeps a damaged size within int64 after the product has rounded it.
    uncompressed_size = np.clip(fields["total_uncompressed_size"], 0, 1 << 62)
    return (uncompressed_size * wasted_share).astype(np.int64)
