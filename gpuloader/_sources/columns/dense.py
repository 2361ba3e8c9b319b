"""Finding the shapes of the columns that `dense=` names, from their types or their first rows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gpuloader._base.errors import DataError, error_context
from gpuloader._base.workers import no_background
from gpuloader._sources import BaseSource
from gpuloader._sources.columns.hugging_face import array_shape_in
from gpuloader._sources.columns.selection import SelectedColumn
from gpuloader._sources.columns.spark import DENSE, SPARSE, VECTOR_FIELDS
from gpuloader._sources.filtered import unfiltered
from gpuloader._table import Array, Field, Path, unnest
from gpuloader._table.device_table import DeviceColumn
from gpuloader._table.devices import using_device
from gpuloader._table.nesting import as_single_array, descend, split_lists

_PIECE_VALUES = 1 << 18  # about how many are read at once
_ABSENT = -1  # the fill for a vector's integers, none of which can be negative


class VectorLeaves(NamedTuple):
    """The four leaves that are read for a Spark vector."""

    type: SelectedColumn
    size: SelectedColumn
    indices: SelectedColumn
    values: SelectedColumn


def with_dense_shapes(selected: list[SelectedColumn], source: BaseSource) -> list[SelectedColumn]:
    """Return the columns, with a fixed shape on each that `dense=` names.

    `source` must have any filter applied, since the rows that it drops may have any shape.
    """
    return [_with_shape(column, source) if column.stored else column for column in selected]


def vector_leaves(vector: SelectedColumn) -> list[SelectedColumn]:
    """Return the leaves that are read for a Spark vector, in the order of `VectorLeaves`."""
    depth = vector.field.depth
    int64 = np.dtype(np.int64)

    def leaf(
        name: str, dtype: np.dtype[Any], depth: int, fill: Any = _ABSENT, is_masked: bool = False
    ) -> SelectedColumn:
        field = Field(f"{vector.field.name}.{name}", dtype, depth=depth)
        batch_name = f"{vector.batch_name}.{name}"
        return SelectedColumn((*vector.path, name), field, batch_name, fill, is_masked)

    return [
        leaf("type", int64, depth, is_masked=vector.is_masked),
        leaf("size", int64, depth),
        leaf("indices", int64, depth + 1),
        leaf("values", vector.field.dtype, depth + 1, fill=vector.fill),
    ]


def stored_paths(selected: list[SelectedColumn]) -> list[Path]:
    """Return the leaves of the source that these columns need."""
    paths: list[Path] = []
    for column in selected:
        if column.is_vector:
            paths += [(*column.path, name) for name in VECTOR_FIELDS]
        else:
            paths.append(column.path)
    return paths


def _with_shape(column: SelectedColumn, source: BaseSource) -> SelectedColumn:
    field = column.field
    if not (field.is_list or column.is_vector):
        return column  # its type has a fixed shape already
    with using_device(source.device):
        if column.is_vector:
            return replace(column, field=replace(field, shape=_shape_from_rows(column, source)))
        shape = _declared_shape(column, unfiltered(source))
        if None in shape:
            observed = _shape_from_rows(column, source)
            shape = [observed[axis] if size is None else size for axis, size in enumerate(shape)]
        column = replace(column, field=replace(field, depth=0, shape=tuple(shape)))
        _require_equal_counts(column, source)
    return column


def _declared_shape(column: SelectedColumn, source: BaseSource) -> list[Any]:
    """Return the size of each axis, or None where the types do not tell it."""
    list_axes = [None] * column.field.depth
    shape = [*list_axes, *column.field.shape]
    # Hugging Face's array types give the innermost axes, if all files that have one agree.
    array_shapes = {array_shape_in(schema, column.path) for schema in source.schemas().values()}
    array_shapes.discard(())
    if len(array_shapes) == 1:
        (inner_axes,) = array_shapes
        if len(inner_axes) <= len(shape):
            shape[-len(inner_axes) :] = inner_axes
    return shape


def _shape_from_rows(column: SelectedColumn, source: BaseSource) -> tuple[int, ...]:
    """Return the shape of the first row that shows one."""
    shape_in = _vector_shape_in if column.is_vector else _list_shape_in
    # A filter may keep no rows, and the schema should be the same then.
    for candidate in dict.fromkeys([source, unfiltered(source)]):
        for place, table in _tables_from_start(column, candidate):
            with error_context(place):
                if (shape := shape_in(table, column)) is not None:
                    return shape
    raise DataError(
        f"{source.describe()}: column {column.field.name!r} has no row that shows its shape; "
        "leave it out of dense="
    )


def _list_shape_in(table: pa.Table, column: SelectedColumn) -> tuple[int, ...] | None:
    """Return the length of the first non-null list at each level, or None if a level has none."""
    data = table[column.path[0]]
    field = column.field
    if isinstance(data, DeviceColumn):
        lengths = data.lengths()
        return (int(lengths[0]), *field.shape) if len(lengths) else None
    shape = []
    array, inner_path = descend(as_single_array(data), column.path[1:])
    for _ in range(field.depth):
        if array.null_count == len(array):
            return None
        offsets, items = split_lists(array)
        first_valid = int(array.is_valid().to_numpy(zero_copy_only=False).argmax())
        shape.append(int(offsets[first_valid + 1] - offsets[first_valid]))
        array, inner_path = descend(items, inner_path)
    return (*shape, *field.shape)


def _vector_shape_in(table: pa.Table, column: SelectedColumn) -> tuple[int] | None:
    """Return the size of the first vector that is not null, or None if there is none."""
    leaves = VectorLeaves(*vector_leaves(column))
    # Only the values' offsets matter, and floats can be read with neither a cast nor a fill.
    float_field = replace(leaves.values.field, dtype=np.dtype(float))
    values = replace(leaves.values, field=float_field, fill=None)
    _, value_offsets = unnest(values.to_column(table).column)
    kinds, _ = unnest(leaves.type.to_column(table).column)
    declared_sizes, _ = unnest(leaves.size.to_column(table).column)
    for size in vector_sizes(kinds, declared_sizes, value_counts=np.diff(value_offsets[-1])):
        if size >= 0:
            return (int(size),)
    return None


def vector_sizes(kinds: Array, sizes: Array, value_counts: Array) -> Array:
    """Return how many items each vector stands for: a negative number if null or malformed."""
    return np.select([kinds == DENSE, kinds == SPARSE], [value_counts, sizes], _ABSENT)


def _require_equal_counts(column: SelectedColumn, source: BaseSource) -> None:
    """Fail now, and not an hour into training, if the counts of values show another shape."""
    assert column.stored
    if not (source.count_files() or source.is_in_memory):
        return  # the counts are estimates
    expected = np.multiply(source.partition_rows, math.prod(column.field.shape))
    counts = np.asarray(source.sizes(column.path, column.stored).values)
    suspects = np.flatnonzero((counts != expected) & (expected > 0))
    if not len(suspects):
        return
    # A null that has a fill also changes the count, so convert the rows and let that raise.
    partition = int(suspects[0])
    with error_context(source.describe(partition)):
        for table in _read_in_pieces(column, source, partition):
            column.to_column(table)


def _tables_from_start(
    column: SelectedColumn, source: BaseSource
) -> Iterator[tuple[str, pa.Table]]:
    """Yield tables of the column from the start of the source, each after its place."""
    if source.is_seekable and any(source.partition_rows):
        with error_context(source.describe()):
            first_row = source.take(np.zeros(1, np.int64), [column.path[0]])
        if first_row is not None:
            yield source.describe(), first_row
    for partition in np.flatnonzero(source.partition_rows).tolist():
        place = source.describe(partition)
        with error_context(place):
            yield from ((place, table) for table in _read_in_pieces(column, source, partition))


def _read_in_pieces(
    column: SelectedColumn, source: BaseSource, partition: int
) -> Iterator[pa.Table]:
    """Return one partition of the column, in pieces of about `_PIECE_VALUES` values."""
    leaf = VectorLeaves(*vector_leaves(column)).values if column.is_vector else column
    value_counts = np.asarray(source.sizes(leaf.path, leaf.stored or leaf.field).values)
    rows = source.partition_rows[partition]
    values = max(int(value_counts[partition]), rows)
    piece_rows = max(rows * _PIECE_VALUES // values, 1)
    return source.pieces(partition, [column.path[0]], piece_rows, no_background)
