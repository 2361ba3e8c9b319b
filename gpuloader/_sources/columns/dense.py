"""The shapes of the columns that `dense=` names, from their types or else from their first rows."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from gpuloader._base.errors import DataError, error_context
from gpuloader._base.workers import no_background
from gpuloader._sources import BaseSource, FilteredSource
from gpuloader._sources.columns.hugging_face import array_shape_in
from gpuloader._sources.columns.selection import SelectedColumn
from gpuloader._sources.columns.spark import DENSE, PARTS, SPARSE
from gpuloader._table import Array, Field, Path, unnested
from gpuloader._table.device_table import DeviceColumn
from gpuloader._table.devices import using_device
from gpuloader._table.nesting import as_single_array, descend, split_lists

_PIECE_VALUES = 1 << 18  # about how many are read at once
_ABSENT = -1  # the fill for a vector's integers, none of which can be negative


def with_dense_shapes(selected: list[SelectedColumn], source: BaseSource) -> list[SelectedColumn]:
    """`source` has any filter applied, since the rows that it leaves out may have any shape."""
    return [_shaped(column, source) if column.stored else column for column in selected]


def parts_of(vector: SelectedColumn) -> list[SelectedColumn]:
    """The leaves that are read for a Spark vector, in the order of `PARTS`."""
    depth, integers = vector.field.depth, np.dtype(np.int64)

    def part(
        name: str, dtype: np.dtype[Any], depth: int, fill: Any, is_masked: bool
    ) -> SelectedColumn:
        field = Field(f"{vector.field.name}.{name}", dtype, depth=depth)
        return SelectedColumn(
            (*vector.path, name), field, f"{vector.batch_name}.{name}", fill, is_masked
        )

    return [
        part("type", integers, depth, _ABSENT, vector.is_masked),
        part("size", integers, depth, _ABSENT, False),
        part("indices", integers, depth + 1, _ABSENT, False),
        part("values", vector.field.dtype, depth + 1, vector.fill, False),
    ]


def stored_paths(selected: list[SelectedColumn]) -> list[Path]:
    """The leaves of the source that these columns need."""
    paths = []
    for column in selected:
        paths += [(*column.path, part) for part in PARTS] if column.is_vector else [column.path]
    return paths


def _shaped(column: SelectedColumn, source: BaseSource) -> SelectedColumn:
    field = column.field
    if not (field.is_list or column.is_vector):
        return column
    with using_device(source.device):
        if column.is_vector:
            return replace(column, field=replace(field, shape=_shape_from_rows(column, source)))
        shape = _declared_shape(column, _unfiltered(source))
        if None in shape:
            found = _shape_from_rows(column, source)
            shape = [found[axis] if size is None else size for axis, size in enumerate(shape)]
        column = replace(column, field=replace(field, depth=0, shape=tuple(shape)))
        _require_equal_counts(column, source)
    return column


def _declared_shape(column: SelectedColumn, source: BaseSource) -> list[Any]:
    """The size of each axis, or None where the types do not tell it."""
    field = column.field
    shape = [*[None] * field.depth, *field.shape]
    declared = {array_shape_in(schema, column.path) for schema in source.schemas().values()} - {()}
    if len(declared) == 1 and len(inner := declared.pop()) <= len(shape):
        shape[-len(inner) :] = inner
    return shape


def _shape_from_rows(column: SelectedColumn, source: BaseSource) -> tuple[int, ...]:
    shape_in = _vector_shape_in if column.is_vector else _list_shape_in
    # A filter may keep no rows, and the schema should be the same then.
    for candidate in dict.fromkeys([source, _unfiltered(source)]):
        for place, table in _first_rows(column, candidate):
            with error_context(place):
                if (shape := shape_in(table, column)) is not None:
                    return shape
    raise DataError(
        f"{source.describe()}: column {column.field.name!r} has no row that shows its shape; "
        "leave it out of dense="
    )


def _list_shape_in(table: Any, column: SelectedColumn) -> tuple[int, ...] | None:
    """The length of the first list that is not null, at each level."""
    data, field = table[column.path[0]], column.field
    if isinstance(data, DeviceColumn):
        lengths = data.lengths()
        return (int(lengths[0]), *field.shape) if len(lengths) else None
    shape = []
    array, path = descend(as_single_array(data), column.path[1:])
    for _ in range(field.depth):
        if array.null_count == len(array):
            return None
        offsets, items = split_lists(array)
        first = int(array.is_valid().to_numpy(zero_copy_only=False).argmax())
        shape.append(int(offsets[first + 1] - offsets[first]))
        array, path = descend(items, path)
    return (*shape, *field.shape)


def _vector_shape_in(table: Any, column: SelectedColumn) -> tuple[int] | None:
    """The size of the first vector that is not null."""
    kinds, sizes, _, values = parts_of(column)
    values = replace(values, field=replace(values.field, dtype=np.dtype(float)), fill=None)
    value_offsets = unnested(values.to_column(table).column)[1][-1]
    each_size = vector_sizes(
        kinds=unnested(kinds.to_column(table).column)[0],
        sizes=unnested(sizes.to_column(table).column)[0],
        value_counts=np.diff(value_offsets),
    )
    return next(((int(size),) for size in each_size if size >= 0), None)


def vector_sizes(kinds: Array, sizes: Array, value_counts: Array) -> Array:
    """How many items each vector stands for. It is negative for one that is null or malformed."""
    return np.select([kinds == DENSE, kinds == SPARSE], [value_counts, sizes], _ABSENT)


def _require_equal_counts(column: SelectedColumn, source: BaseSource) -> None:
    """Fail now, and not an hour into training, if the counts of values show another shape."""
    assert column.stored
    if not (source.count_files() or source.is_in_memory):
        return  # the counts are estimates
    expected = np.multiply(source.partition_rows, math.prod(column.field.shape))
    counts = np.asarray(source.sizes(column.path, column.stored).values)
    # Only the rows can tell, since a null that has a fill also changes the count.
    for partition in np.flatnonzero((counts != expected) & (expected > 0))[:1].tolist():
        with error_context(source.describe(partition)):
            for table in _pieces(column, source, partition):
                column.to_column(table)


def _first_rows(column: SelectedColumn, source: BaseSource) -> Iterator[tuple[str, Any]]:
    """Tables from the start of the source, and where each comes from."""
    if source.is_seekable and any(source.partition_rows):
        with error_context(source.describe()):
            table = source.take(np.zeros(1, np.int64), [column.path[0]])
        if table is not None:
            yield source.describe(), table
    for partition in np.flatnonzero(source.partition_rows).tolist():
        place = source.describe(partition)
        with error_context(place):
            yield from ((place, table) for table in _pieces(column, source, partition))


def _pieces(column: SelectedColumn, source: BaseSource, partition: int) -> Iterator[Any]:
    leaf = parts_of(column)[-1] if column.is_vector else column
    values = np.asarray(source.sizes(leaf.path, leaf.stored or leaf.field).values)[partition]
    rows = source.partition_rows[partition]
    piece_rows = max(rows * _PIECE_VALUES // max(int(values), rows), 1)
    return source.pieces(partition, [column.path[0]], piece_rows, no_background)


def _unfiltered(source: BaseSource) -> BaseSource:
    return source.unfiltered if isinstance(source, FilteredSource) else source
