"""Partitions and hashes that depend on a stream's rows alone.

An engine cuts its result into batches by its threads, numbers a dictionary's entries as it meets
them, and leaves any bytes under a null. Ranks and resumed runs must agree in spite of all that.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import pyarrow as pa

from gpuloader._sources.python.spool import PARTITION_BYTES
from gpuloader._table import Array, Path, leaves_in
from gpuloader._table.leaves import LISTS, item_of
from gpuloader._table.nesting import as_single_array, descend, nulls_of, split_lists
from gpuloader._table.text import bytes_of

_ROWS_AT_ONCE = 1 << 16  # one batch may be a whole table, which must not be copied whole
_OFFSET_BYTES = 8


def in_partitions(batches: Iterable[pa.RecordBatch], schema: pa.Schema) -> Iterator[pa.Table]:
    """The same rows, cut wherever their running weight passes a multiple of a partition's.

    There is always one partition, even of no rows, so that the types are known.
    """
    schema = pa.schema(map(_unshared, schema), schema.metadata)
    held: list[pa.RecordBatch] = []
    weight = partition = 0
    for batch in _in_slices(batches, schema):
        weights = _row_weights(batch)
        partitions = (weight + np.cumsum(weights) - weights) // PARTITION_BYTES
        start = 0
        for stop in np.flatnonzero(np.diff(partitions, prepend=partition)).tolist():
            yield pa.Table.from_batches([*held, batch[start:stop]], schema).combine_chunks()
            held, start = [], stop
        held.append(batch[start:])
        weight, partition = weight + int(weights.sum()), partitions[-1]
    yield pa.Table.from_batches(held, schema).combine_chunks() if held else _no_rows(schema)


def contents_of(table: pa.Table) -> Iterator[Any]:
    """Buffers that are the same whenever the names, types and values are."""
    for leaf in leaves_in(table.schema):
        if not (table.num_rows and item_of(leaf.type)):
            continue  # it cannot be loaded
        yield repr((leaf.path, leaf.levels, leaf.type, table.num_rows)).encode()
        lists, values = _down_to_leaf(as_single_array(table[leaf.path[0]]), leaf.path)
        for level, offsets in lists:
            yield from (_null_bits(level), offsets)
        yield _null_bits(values)
        if values.null_count < len(values):
            yield from _value_buffers(values.drop_null() if values.null_count else values)


def _no_rows(schema: pa.Schema) -> pa.Table:
    return pa.table([pa.nulls(0, field.type) for field in schema], schema=schema)


def _unshared(field: pa.Field) -> pa.Field:
    """Without dictionaries and views, a slice of which is written with all that it shares."""
    kind = field.type
    if isinstance(kind, pa.DictionaryType):
        return _unshared(field.with_type(kind.value_type))
    if kind == pa.string_view():
        kind = pa.large_string()
    elif kind == pa.binary_view():
        kind = pa.large_binary()
    elif isinstance(kind, pa.StructType):
        kind = pa.struct(map(_unshared, kind))
    elif isinstance(kind, pa.FixedSizeListType):
        kind = pa.list_(_unshared(kind.value_field), kind.list_size)
    elif isinstance(kind, pa.LargeListType):
        kind = pa.large_list(_unshared(kind.value_field))
    elif isinstance(kind, pa.ListType) and not isinstance(kind, pa.MapType):
        kind = pa.list_(_unshared(kind.value_field))
    return field.with_type(kind)


def _in_slices(batches: Iterable[pa.RecordBatch], schema: pa.Schema) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        for start in range(0, batch.num_rows, _ROWS_AT_ONCE):
            columns = zip(batch.slice(start, _ROWS_AT_ONCE).columns, schema.types, strict=True)
            yield pa.record_batch([_cast(column, kind) for column, kind in columns], schema=schema)


def _cast(array: pa.Array, kind: pa.DataType) -> pa.Array:
    if array.type == kind:
        return array
    if isinstance(array.type, pa.DictionaryType):  # Arrow cannot decode a dictionary of views
        return _cast(array.dictionary, kind).take(array.indices)
    return array.cast(kind)


def _row_weights(batch: pa.RecordBatch) -> Array:
    """About the bytes of each row."""
    weights, same_for_all = np.zeros(batch.num_rows, np.int64), 1
    for leaf in leaves_in(batch.schema):
        item = item_of(leaf.type)
        value_bytes = item.dtype.itemsize if item else 0
        is_text = item is not None and item.dtype.hasobject
        if not (leaf.levels or is_text):
            same_for_all += value_bytes
            continue
        lists, values = _down_to_leaf(batch[leaf.path[0]], leaf.path)
        borders = np.arange(batch.num_rows + 1)  # of the rows, among the items of each level
        for _, offsets in lists:
            weights += _OFFSET_BYTES * np.diff(borders)
            borders = offsets[borders]
        if len(lists) < len(leaf.levels):  # all are null here, and weigh as among others
            weights += _OFFSET_BYTES * np.diff(borders)
            continue
        weights += value_bytes * np.diff(borders)
        if is_text and values.null_count < len(values):
            weights += np.diff(np.cumsum(np.append(0, _text_lengths(values)))[borders])
    return weights + same_for_all


def _down_to_leaf(column: pa.Array, path: Path) -> tuple[list[tuple[pa.Array, Array]], pa.Array]:
    """Each list on the way with its offsets, and the values."""
    lists = []
    array, rest = descend(column, path[1:])
    while isinstance(array.type, LISTS):
        offsets, items = split_lists(array)
        lists.append((array, offsets))
        array, rest = descend(items, rest)
    return lists, array


def _text_lengths(text: pa.Array) -> Array:
    lengths = np.diff(bytes_of(text.cast(pa.large_binary()))[1])
    nulls = nulls_of(text)
    return lengths if nulls is None else np.where(nulls, 0, lengths)


def _null_bits(array: pa.Array) -> Any:
    nulls = nulls_of(array)
    return b"" if nulls is None else np.packbits(nulls)


def _value_buffers(values: pa.Array) -> list[Any]:
    if pa.types.is_boolean(values.type):
        return [np.packbits(values.to_numpy(zero_copy_only=False))]
    if pa.types.is_primitive(values.type) or pa.types.is_decimal(values.type):
        width = values.type.byte_width
        return [values.buffers()[1].slice(values.offset * width, len(values) * width)]
    data, offsets = bytes_of(values.cast(pa.large_binary()))
    return [np.diff(offsets), data[offsets[0] : offsets[-1]]]
