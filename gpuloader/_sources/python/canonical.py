"""Makes partitions and hashes that depend on nothing but a stream's rows.

An engine cuts its result into record batches by its threads, numbers a dictionary's entries as it
meets them, and leaves any bytes under a null. Ranks and resumed runs must agree in spite of that.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gpuloader._sources.python.spool import PARTITION_BYTES, BytesLike
from gpuloader._table import Array, Path, leaves_in
from gpuloader._table.leaves import LISTS, item_of
from gpuloader._table.nesting import as_single_array, descend, nulls_of, split_lists
from gpuloader._table.text import text_buffers

_ROWS_AT_ONCE = 1 << 16  # one record batch may be a whole table, which must not be copied whole
_OFFSET_BYTES = 8


class _EnclosingList(NamedTuple):
    """One of the list arrays around a leaf, and its offsets from 0."""

    array: pa.Array
    offsets: Array


def canonical_partitions(
    record_batches: Iterable[pa.RecordBatch], schema: pa.Schema
) -> Iterator[pa.Table]:
    """Yield the same rows, cut wherever their running size passes a multiple of a partition's.

    There is always one partition, even if it has no rows, so that the types are known.
    """
    schema = pa.schema(map(_without_shared_buffers, schema), schema.metadata)
    pending: list[pa.RecordBatch] = []  # the rows of the current partition so far
    partition = 0
    bytes_so_far = 0
    for rows in _split_and_cast(record_batches, schema):
        row_bytes = _estimate_row_bytes(rows)
        bytes_before_row = bytes_so_far + np.cumsum(row_bytes) - row_bytes
        partition_of_row = bytes_before_row // PARTITION_BYTES
        cuts = np.flatnonzero(np.diff(partition_of_row, prepend=partition))
        start = 0
        for stop in cuts.tolist():
            yield pa.Table.from_batches([*pending, rows[start:stop]], schema).combine_chunks()
            pending = []
            start = stop
        pending.append(rows[start:])
        bytes_so_far += int(row_bytes.sum())
        partition = partition_of_row[-1]

    if pending:
        yield pa.Table.from_batches(pending, schema).combine_chunks()
    else:
        yield pa.table([pa.nulls(0, field.type) for field in schema], schema=schema)


def canonical_buffers(table: pa.Table) -> Iterator[BytesLike]:
    """Yield buffers to hash, which are the same whenever the names, types and values are."""
    if not table.num_rows:
        return
    for leaf in leaves_in(table.schema):
        if not item_of(leaf.type):
            continue  # it cannot be loaded
        yield repr((leaf.path, leaf.levels, leaf.type, table.num_rows)).encode()
        levels, values = _unnest(as_single_array(table[leaf.path[0]]), leaf.path)
        for level in levels:
            yield _null_bitmap(level.array)
            yield level.offsets
        yield _null_bitmap(values)
        if values.null_count < len(values):
            yield from _value_buffers(values.drop_null() if values.null_count else values)


def _without_shared_buffers(field: pa.Field) -> pa.Field:
    """Return the field with plain types in place of dictionaries and views.

    A few rows of such a type would be written with all the buffers that they share with the rest.
    """
    arrow_type = field.type
    if isinstance(arrow_type, pa.DictionaryType):
        return _without_shared_buffers(field.with_type(arrow_type.value_type))
    if arrow_type == pa.string_view():
        arrow_type = pa.large_string()
    elif arrow_type == pa.binary_view():
        arrow_type = pa.large_binary()
    elif isinstance(arrow_type, pa.StructType):
        arrow_type = pa.struct(map(_without_shared_buffers, arrow_type))
    elif isinstance(arrow_type, pa.FixedSizeListType):
        arrow_type = pa.list_(_without_shared_buffers(arrow_type.value_field), arrow_type.list_size)
    elif isinstance(arrow_type, pa.LargeListType):
        arrow_type = pa.large_list(_without_shared_buffers(arrow_type.value_field))
    elif isinstance(arrow_type, pa.ListType) and not isinstance(arrow_type, pa.MapType):
        arrow_type = pa.list_(_without_shared_buffers(arrow_type.value_field))
    return field.with_type(arrow_type)


def _split_and_cast(
    record_batches: Iterable[pa.RecordBatch], schema: pa.Schema
) -> Iterator[pa.RecordBatch]:
    """Yield the rows with the types of `schema`, at most `_ROWS_AT_ONCE` at a time."""
    for record_batch in record_batches:
        for start in range(0, record_batch.num_rows, _ROWS_AT_ONCE):
            rows = record_batch.slice(start, _ROWS_AT_ONCE)
            columns = zip(rows.columns, schema.types, strict=True)
            yield pa.record_batch(
                [_cast(column, arrow_type) for column, arrow_type in columns], schema=schema
            )


def _cast(array: pa.Array, arrow_type: pa.DataType) -> pa.Array:
    if array.type == arrow_type:
        return array
    if isinstance(array.type, pa.DictionaryType):  # Arrow cannot decode a dictionary of views
        return _cast(array.dictionary, arrow_type).take(array.indices)
    return array.cast(arrow_type)


def _estimate_row_bytes(rows: pa.RecordBatch) -> Array:
    """Return about how many bytes each row has. It decides partitions, so it must not change."""
    fixed_bytes = 1  # what every row has alike
    row_bytes = np.zeros(rows.num_rows, np.int64)
    for leaf in leaves_in(rows.schema):
        item = item_of(leaf.type)
        value_bytes = item.dtype.itemsize if item else 0
        is_text = item is not None and item.dtype.hasobject
        if not leaf.levels and not is_text:
            fixed_bytes += value_bytes
            continue

        levels, values = _unnest(rows[leaf.path[0]], leaf.path)
        # Where each row begins among the items of a level, as we go down the levels.
        row_offsets = np.arange(rows.num_rows + 1)
        for level in levels:
            row_bytes += _OFFSET_BYTES * np.diff(row_offsets)
            row_offsets = level.offsets[row_offsets]
        items_per_row = np.diff(row_offsets)
        if len(levels) < len(leaf.levels):
            # The next level's lists are all null. They must count as they would among valid ones.
            row_bytes += _OFFSET_BYTES * items_per_row
            continue
        row_bytes += value_bytes * items_per_row
        if is_text and values.null_count < len(values):
            text_offsets = np.cumsum(np.append(0, _text_lengths(values)))
            row_bytes += np.diff(text_offsets[row_offsets])
    return row_bytes + fixed_bytes


def _unnest(column: pa.Array, path: Path) -> tuple[list[_EnclosingList], pa.Array]:
    """Return the lists on the way to a leaf, outermost first, and the leaf's values."""
    levels = []
    array, rest_of_path = descend(column, path[1:])
    while isinstance(array.type, LISTS):
        offsets, items = split_lists(array)
        levels.append(_EnclosingList(array, offsets))
        array, rest_of_path = descend(items, rest_of_path)
    return levels, array


def _text_lengths(text: pa.Array) -> Array:
    """Return the length of each string in bytes, which is 0 for a null."""
    _, offsets = text_buffers(text.cast(pa.large_binary()))
    lengths = np.diff(offsets)
    nulls = nulls_of(text)
    return lengths if nulls is None else np.where(nulls, 0, lengths)


def _null_bitmap(array: pa.Array) -> BytesLike:
    nulls = nulls_of(array)
    return b"" if nulls is None else np.packbits(nulls)


def _value_buffers(values: pa.Array) -> list[BytesLike]:
    """Return buffers that hold just these values, none of which may be null."""
    if pa.types.is_boolean(values.type):
        return [np.packbits(values.to_numpy(zero_copy_only=False))]
    if pa.types.is_primitive(values.type) or pa.types.is_decimal(values.type):
        width = values.type.byte_width
        _, data = values.buffers()
        return [data.slice(values.offset * width, len(values) * width)]
    data, offsets = text_buffers(values.cast(pa.large_binary()))
    return [np.diff(offsets), data[offsets[0] : offsets[-1]]]
