"""Spark ML vectors as arrays. Their fields are decoded like any others, and then expanded."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from gpuloader._base.errors import DataError, error_context
from gpuloader._base.memory import empty
from gpuloader._dataset.readers.base import Reader
from gpuloader._dataset.readers.mapped import MappedReader
from gpuloader._dataset.readers.parquet_slices import reader_of
from gpuloader._dataset.steps import Transform, TransformStep
from gpuloader._plan import Slice
from gpuloader._sources import BaseSource
from gpuloader._sources.columns.dense import parts_of, vector_sizes, with_dense_shapes
from gpuloader._sources.columns.selection import SelectedColumn
from gpuloader._sources.columns.spark import DENSE, SPARSE
from gpuloader._table import Array, Column, Field, Schema, TensorTable, nested, unnested
from gpuloader._table.arrow import null_in_dense_column
from gpuloader._table.rows import no_rows, select_columns
from gpuloader._table.weights import require_row_size


def dense_reader(
    source: BaseSource, selected: list[SelectedColumn], row_index: str | None
) -> Reader:
    """As `reader_of`, but with the columns that `dense=` names as arrays."""
    selected = with_dense_shapes(selected, source)
    vectors = [column for column in selected if column.is_vector]
    if not vectors:
        return reader_of(source, selected, row_index)
    stored = [
        leaf for column in selected for leaf in (parts_of(column) if column.is_vector else [column])
    ]
    parent = reader_of(source, stored, row_index)
    names = [field.name for column in selected for field in column.batch_fields()]
    if row_index is not None:
        names.append(row_index)
    added_row_bytes = _expanded_row_bytes(vectors, source)
    step = TransformStep(_Expand(vectors, names), parent.schema, no_rows(parent.schema))
    return DenseVectorReader(parent, step, added_row_bytes)


def _expanded_row_bytes(vectors: list[SelectedColumn], source: BaseSource) -> float:
    total = 0.0
    for vector in vectors:
        field, per_row = vector.field, 1.0
        if field.is_list:
            kinds = parts_of(vector)[0]
            counts = np.asarray(source.sizes(kinds.path, kinds.field).values)
            per_row = float(np.max(counts / np.maximum(source.partition_rows, 1), initial=0))
        total += per_row * field.shape[0] * (field.dtype.itemsize + vector.is_masked)
    with error_context(source.describe()):
        require_row_size(total, max(vectors, key=lambda each: each.field.shape).field.name)
    return total


class DenseVectorReader(MappedReader):
    """Its size follows from the vectors' shapes. A sample cannot tell how many rows are sparse."""

    def __init__(self, parent: Reader, step: TransformStep, added_row_bytes: float) -> None:
        super().__init__(parent, step)
        self._added_row_bytes, self.held_share = added_row_bytes, 1
        added = np.multiply(parent.partition_rows, added_row_bytes)
        self._set_partitions(parent.partition_rows, parent.partition_bytes + added)

    def selected_columns(self) -> list[SelectedColumn] | None:
        vectors = self._step.transform._vectors
        others = Reader.selected_columns(self) or []
        by_name = {column.batch_name: column for column in [*others, *vectors]}
        return [by_name[name] for name in self.schema if name in by_name]

    def bytes_among_many(self, slice_: Slice) -> float:
        added = (slice_.stop - slice_.start) * self._added_row_bytes
        return self.parents[0].bytes_among_many(slice_) + added

    def take(self, rows: Array) -> TensorTable:
        try:
            return super().take(rows)
        except DataError:
            Reader.take(self, rows)  # a partition at a time, so that the error names its file
            raise

    def project(self, names: Collection[str]) -> Reader:
        expand = self._step.transform.only(names)
        parent = self.parents[0].project({*names, *expand.inputs})
        if not expand.inputs:
            return parent
        step = TransformStep(expand, parent.schema, no_rows(parent.schema))
        return DenseVectorReader(parent, step, self._added_row_bytes)

    def _rebuilt(self, parents: Sequence[Reader]) -> Reader:
        return DenseVectorReader(parents[0], self._step, self._added_row_bytes)


class _Expand(Transform):
    """It turns the parts of the `vectors` into arrays, and gives the columns `names` in order."""

    def __init__(self, vectors: list[SelectedColumn], names: list[str]) -> None:
        self._vectors, self._names = vectors, names
        self._parts = [parts_of(vector) for vector in vectors]
        self.inputs = [
            field.name for parts in self._parts for part in parts for field in part.batch_fields()
        ]

    @property
    def _label(self) -> str:
        return "dense="

    def only(self, names: Collection[str]) -> _Expand:
        vectors = [
            vector
            for vector in self._vectors
            if any(field.name in names for field in vector.batch_fields())
        ]
        return _Expand(vectors, [name for name in self._names if name in names])

    def _fields(self, schema: Schema) -> Mapping[str, Field | None]:
        made = {field.name: field for vector in self._vectors for field in vector.batch_fields()}
        return dict.fromkeys(self.inputs) | made

    def _schema(self, given: Schema) -> Schema:
        fields: Any = {**given, **self._fields(given)}
        return Schema(fields[name] for name in self._names)

    def _cache_key_parts(self) -> Any:
        vectors = [(vector.batch_name, vector.field.shape, vector.fill) for vector in self._vectors]
        return "Spark vectors", vectors, self._names

    def _columns(self, table: TensorTable) -> Mapping[str, Column]:
        stored = select_columns(table, self.inputs)._on_host()
        columns: dict[str, Column] = {}
        for vector, parts in zip(self._vectors, self._parts, strict=True):
            kinds, outer_offsets = unnested(stored[parts[0].batch_name])
            array = _as_array(vector, *(stored[part.batch_name] for part in parts))
            made = [nested(array, outer_offsets)]
            if vector.is_masked:
                # The masks of any lists around the vectors are those of their `type`.
                made += [stored[field.name] for field in parts[0].batch_fields()[1:-1]]
                is_null = np.broadcast_to((kinds < 0)[:, None], array.shape).copy()
                made.append(nested(is_null, outer_offsets))
            names = (field.name for field in vector.batch_fields())
            columns.update(zip(names, made, strict=True))
        return columns


def _as_array(
    vector: SelectedColumn, kinds: Column, sizes: Column, indices: Column, values: Column
) -> Array:
    """`[vectors, size]`, from the four fields. Any lists around the vectors are ignored."""
    field, (size,) = vector.field, vector.field.shape
    kinds, sizes = unnested(kinds)[0], unnested(sizes)[0]
    indices, index_offsets = unnested(indices)
    values, value_offsets = unnested(values)
    index_counts, value_counts = np.diff(index_offsets[-1]), np.diff(value_offsets[-1])
    is_sparse, is_dense, is_null = kinds == SPARSE, kinds == DENSE, kinds < 0

    if is_null.any() and vector.fill is None:
        raise null_in_dense_column(field)
    sizes = vector_sizes(kinds, sizes, value_counts)
    if (sizes[~is_null] < 0).any():
        raise _malformed(field, "that is neither dense nor sparse with a size")
    if len(others := sizes[~is_null & (sizes != size)]):
        raise DataError(
            f"column {field.name!r} has a vector of size {others[0]} where the first has {size}; "
            "leave such rows out with filter=, or rewrite them"
        )
    if (index_counts != value_counts)[is_sparse].any():
        raise _malformed(field, "whose indices and values differ in number")
    if is_dense.all():
        return values.reshape(len(kinds), size)

    array = empty((len(kinds), size), field.dtype)
    array[:] = 0
    if is_null.any():
        array[is_null] = vector.fill
    if is_dense.any():
        array[is_dense] = values[is_dense.repeat(value_counts)].reshape(is_dense.sum(), size)
    indices = indices[is_sparse.repeat(index_counts)]
    if len(outside := indices[(indices < 0) | (indices >= size)]):
        raise _malformed(field, f"of size {size} with the index {outside[0]}")
    cells = (np.flatnonzero(is_sparse) * size).repeat(index_counts[is_sparse]) + indices
    # Spark writes indices in rising order, so sorting is seldom needed.
    if (np.diff(cells) <= 0).any() and not np.diff(np.sort(cells)).all():
        raise _malformed(field, "that has the same index twice")
    array.reshape(-1)[cells] = values[is_sparse.repeat(value_counts)]
    return array


def _malformed(field: Field, fault: str) -> DataError:
    return DataError(
        f"column {field.name!r} has a vector {fault}; rewrite such rows, or leave them out with "
        "filter="
    )
