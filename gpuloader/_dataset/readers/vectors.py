"""Spark ML vectors as arrays. Their fields are decoded like any others, and then expanded.

Spark stores a vector as a struct of `type` (dense or sparse), `size`, `indices` and `values`.
"""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import numpy as np

from gpuloader._base.errors import DataError, error_context
from gpuloader._base.memory import empty
from gpuloader._dataset.readers.base import Reader
from gpuloader._dataset.readers.mapped import MappedReader
from gpuloader._dataset.readers.parquet_slices import make_source_reader
from gpuloader._dataset.steps import Rng, Transform, TransformStep
from gpuloader._plan import Slice
from gpuloader._sources import BaseSource
from gpuloader._sources.columns.dense import vector_leaves, vector_sizes, with_dense_shapes
from gpuloader._sources.columns.selection import SelectedColumn
from gpuloader._sources.columns.spark import DENSE, SPARSE
from gpuloader._table import Array, Column, Field, Schema, TensorTable, nest, unnest
from gpuloader._table.arrow import null_in_dense_column
from gpuloader._table.rows import empty_table, select_columns
from gpuloader._table.weights import require_row_size


def make_dense_reader(
    source: BaseSource, selected: list[SelectedColumn], row_index: str | None
) -> Reader:
    """Return a reader of the selected columns, in which those that `dense=` names are arrays."""
    selected = with_dense_shapes(selected, source)
    vectors = [column for column in selected if column.is_vector]
    if not vectors:
        return make_source_reader(source, selected, row_index)
    leaves = []
    for column in selected:
        leaves += vector_leaves(column) if column.is_vector else [column]
    parent = make_source_reader(source, leaves, row_index)
    names = [field.name for column in selected for field in column.batch_fields()]
    if row_index is not None:
        names.append(row_index)
    added_row_bytes = _expanded_row_bytes(vectors, source)
    step = TransformStep(_ExpandVectors(vectors, names), parent.schema, empty_table(parent.schema))
    return DenseVectorReader(parent, step, added_row_bytes)


def _expanded_row_bytes(vectors: list[SelectedColumn], source: BaseSource) -> float:
    """Estimate the size of a row's vectors as arrays, and raise if that is too large."""
    total = 0.0
    for vector in vectors:
        field = vector.field
        vectors_per_row = 1.0
        if field.is_list:
            type_leaf, *_ = vector_leaves(vector)
            counts = np.asarray(source.sizes(type_leaf.path, type_leaf.field).values)
            averages = counts / np.maximum(source.partition_rows, 1)
            vectors_per_row = float(np.max(averages, initial=0))
        value_bytes = field.dtype.itemsize
        if vector.is_masked:
            value_bytes += 1
        total += vectors_per_row * field.shape[0] * value_bytes
    longest = max(vectors, key=lambda vector: vector.field.shape)
    with error_context(source.describe()):
        require_row_size(total, longest.field.name)
    return total


class DenseVectorReader(MappedReader):
    """A view that expands Spark vectors.

    Its size follows from the vectors' shapes, since a sample cannot tell how many rows are sparse.
    """

    def __init__(self, parent: Reader, step: TransformStep, added_row_bytes: float) -> None:
        super().__init__(parent, step)
        self._added_row_bytes = added_row_bytes
        self.held_share = 1
        added_bytes = np.multiply(parent.partition_rows, added_row_bytes)
        self._set_partitions(parent.partition_rows, parent.partition_bytes + added_bytes)

    def selected_columns(self) -> list[SelectedColumn] | None:
        vectors = self._step.transform.vectors
        others = Reader.selected_columns(self) or []
        by_name = {column.batch_name: column for column in [*others, *vectors]}
        return [by_name[name] for name in self.schema if name in by_name]

    def read_many_bytes(self, slice_: Slice) -> float:
        added_bytes = (slice_.stop - slice_.start) * self._added_row_bytes
        return self.parents[0].read_many_bytes(slice_) + added_bytes

    def take(self, rows: Array) -> TensorTable:
        try:
            return super().take(rows)
        except DataError:
            Reader.take(self, rows)  # again, a partition at a time, so the error names its file
            raise

    def project(self, names: Collection[str]) -> Reader:
        expansion: _ExpandVectors = self._step.transform.project(names)
        parent = self.parents[0].project({*names, *expansion.input_names})
        if not expansion.input_names:
            return parent
        step = TransformStep(expansion, parent.schema, empty_table(parent.schema))
        return DenseVectorReader(parent, step, self._added_row_bytes)

    def _rebuild_on(self, parents: Sequence[Reader]) -> Reader:
        return DenseVectorReader(parents[0], self._step, self._added_row_bytes)


class _ExpandVectors(Transform):
    """A transform that turns the leaves of `vectors` into arrays, and gives the columns `names`."""

    _name_in_cache_key = "_Expand"

    def __init__(self, vectors: list[SelectedColumn], names: list[str]) -> None:
        self.vectors = vectors
        self._names = names
        self._leaves_by_vector = [vector_leaves(vector) for vector in vectors]
        self.input_names: list[str] = []
        for leaves in self._leaves_by_vector:
            for leaf in leaves:
                self.input_names += [field.name for field in leaf.batch_fields()]

    @property
    def _label(self) -> str:
        return "dense="

    def project(self, names: Collection[str]) -> _ExpandVectors:
        """Return the transform that gives only those of its columns that are among `names`."""
        vectors = [
            vector
            for vector in self.vectors
            if any(field.name in names for field in vector.batch_fields())
        ]
        return _ExpandVectors(vectors, [name for name in self._names if name in names])

    def _fields(self, schema: Schema) -> Mapping[str, Field | None]:
        dropped = dict.fromkeys(self.input_names)
        added = {field.name: field for vector in self.vectors for field in vector.batch_fields()}
        return dropped | added

    def _schema(self, given: Schema) -> Schema:
        fields: Any = {**given, **self._fields(given)}
        return Schema(fields[name] for name in self._names)

    def _cache_key_parts(self) -> Any:
        vectors = [(vector.batch_name, vector.field.shape, vector.fill) for vector in self.vectors]
        return "Spark vectors", vectors, self._names

    def _new_columns(self, table: TensorTable, rng: Rng) -> Mapping[str, Column]:
        stored = select_columns(table, self.input_names)._on_host()
        columns: dict[str, Column] = {}
        for vector, leaves in zip(self.vectors, self._leaves_by_vector, strict=True):
            type_leaf = leaves[0]
            types, outer_offsets = unnest(stored[type_leaf.batch_name])
            array = _to_dense_array(vector, *(stored[leaf.batch_name] for leaf in leaves))
            outputs = [nest(array, outer_offsets)]
            if vector.is_masked:
                # Any lists around the vectors have the same null masks as those around `type`.
                _values, *list_masks, _value_mask = type_leaf.batch_fields()
                outputs += [stored[mask.name] for mask in list_masks]
                is_null = np.broadcast_to((types < 0)[:, None], array.shape).copy()
                outputs.append(nest(is_null, outer_offsets))
            names = (field.name for field in vector.batch_fields())
            columns.update(zip(names, outputs, strict=True))
        return columns


def _to_dense_array(
    vector: SelectedColumn, types: Column, sizes: Column, indices: Column, values: Column
) -> Array:
    """Build the `[vectors, size]` array from the four fields, ignoring any lists around them."""
    field = vector.field
    (size,) = field.shape
    types, _ = unnest(types)
    sizes, _ = unnest(sizes)
    indices, index_offsets = unnest(indices)
    values, value_offsets = unnest(values)
    index_counts = np.diff(index_offsets[-1])
    value_counts = np.diff(value_offsets[-1])
    is_sparse = types == SPARSE
    is_dense = types == DENSE
    is_null = types < 0

    if is_null.any() and vector.fill is None:
        raise null_in_dense_column(field)
    _require_equal_sizes(field, vector_sizes(types, sizes, value_counts)[~is_null])
    if (index_counts != value_counts)[is_sparse].any():
        raise _malformed_error(field, "whose indices and values differ in number")
    if is_dense.all():
        return values.reshape(len(types), size)

    array = empty((len(types), size), field.dtype)
    array[:] = 0
    if is_null.any():
        array[is_null] = vector.fill
    if is_dense.any():
        array[is_dense] = values[is_dense.repeat(value_counts)].reshape(is_dense.sum(), size)
    row_of_entry = np.flatnonzero(is_sparse).repeat(index_counts[is_sparse])
    cells = _flat_cells(field, row_of_entry, indices[is_sparse.repeat(index_counts)])
    array.reshape(-1)[cells] = values[is_sparse.repeat(value_counts)]
    return array


def _require_equal_sizes(field: Field, sizes: Array) -> None:
    (expected,) = field.shape
    if (sizes < 0).any():
        raise _malformed_error(field, "that is neither dense nor sparse with a size")
    wrong = sizes[sizes != expected]
    if len(wrong):
        raise DataError(
            f"column {field.name!r} has a vector of size {wrong[0]} where the first has "
            f"{expected}; leave such rows out with filter=, or rewrite them"
        )


def _flat_cells(field: Field, rows: Array, indices: Array) -> Array:
    """Check the indices of sparse entries, and return their places in the flattened array."""
    (size,) = field.shape
    outside = indices[(indices < 0) | (indices >= size)]
    if len(outside):
        raise _malformed_error(field, f"of size {size} with the index {outside[0]}")
    cells = rows * size + indices
    # Spark writes indices in ascending order, so sorting is seldom needed.
    is_ascending = (np.diff(cells) > 0).all()
    if not is_ascending and (np.diff(np.sort(cells)) == 0).any():
        raise _malformed_error(field, "that has the same index twice")
    return cells


def _malformed_error(field: Field, fault: str) -> DataError:
    return DataError(
        f"column {field.name!r} has a vector {fault}; rewrite such rows, or leave them out with "
        "filter="
    )
