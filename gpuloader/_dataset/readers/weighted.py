"""Another reader's rows, each with the weight that corrects for how often it is drawn."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np

from gpuloader._base.workers import Background
from gpuloader._dataset.readers.base import Reader
from gpuloader._dataset.readers.digests import short_digest
from gpuloader._dataset.readers.pieces import piece_row_numbers
from gpuloader._dataset.readers.subset import ReorderedReader
from gpuloader._plan import Slice
from gpuloader._table import AnyTable, Array, Field, Schema, TensorTable
from gpuloader._table.devices import to_device
from gpuloader._table.rows import to_plain


def with_weights(parent: Reader, name: str, weights: Array) -> Reader:
    """Add the column `name`. `weights` has a float32 for each row, or is one scalar for all."""
    if name in parent.schema:
        raise ValueError(f"weight_column: there is a column {name!r} already; choose another name")
    if isinstance(parent, ReorderedReader) and len(np.unique(parent.order)) == parent.rows:
        # No row repeats, so the weights can go beneath the reordering, which a shuffle may undo.
        original = parent.parents[0]
        if weights.ndim:
            in_original_order = np.zeros(original.rows, np.float32)
            in_original_order[parent.order] = weights
            weights = in_original_order
        return ReorderedReader(WeightedReader(original, name, weights), parent.order)
    return WeightedReader(parent, name, weights)


class WeightedReader(Reader):
    """A view that adds a column of weights to its parent's rows, and has the same partitions."""

    def __init__(self, parent: Reader, name: str, weights: Array) -> None:
        super().__init__(Schema([*parent.schema.values(), Field(name, weights.dtype)]), parent)
        self._name = name
        self._weights = weights
        self.is_in_memory = parent.is_in_memory
        added_bytes = weights.itemsize * np.array(parent.partition_rows, np.int64)
        self._set_partitions(parent.partition_rows, parent.partition_bytes + added_bytes)

    def read(self, slice_: Slice, piece_rows: int, background: Background) -> Iterator[TensorTable]:
        pieces = self.parents[0].read(slice_, piece_rows, background)
        row_arrays = piece_row_numbers(slice_, piece_rows, self.first_rows[slice_.partition])
        return map(self._add_weights, pieces, row_arrays)

    def read_many_bytes(self, slice_: Slice) -> float:
        return self.parents[0].read_many_bytes(slice_)

    def read_many(self, slices: Sequence[Slice], background: Background) -> Iterator[TensorTable]:
        def add_weights(table: AnyTable) -> TensorTable:
            row_arrays = [
                self.first_rows[partition] + np.arange(start, stop)
                for partition, start, stop in slices
            ]
            return self._add_weights(table, np.concatenate(row_arrays))

        return map(add_weights, self.parents[0].read_many(slices, background))

    def take(self, rows: Array) -> TensorTable:
        return self._add_weights(self.parents[0].take(rows), rows)

    def describe(self, partition: int) -> str:
        return self.parents[0].describe(partition)

    def repartition(self, rows: int, any_order: bool = False) -> Reader:
        # The weights go by row number, so the parent must keep its order.
        return self._rebuild_on([self.parents[0].repartition(rows)])

    def project(self, names: Collection[str]) -> Reader:
        if self._name not in names:
            return self.parents[0].project(names)
        other_names = [name for name in names if name != self._name]
        if not other_names:  # the parent must read some column
            other_names = list(self.schema)[:1]
        return self._rebuild_on([self.parents[0].project(other_names)])

    def state_fingerprint(self) -> Iterable[bytes]:
        return [b"weighted", self._name.encode(), short_digest([self._weights]).encode()]

    def _rebuild_on(self, parents: Sequence[Reader]) -> Reader:
        return WeightedReader(parents[0], self._name, self._weights)

    def _add_weights(self, table: AnyTable, rows: Array) -> TensorTable:
        weights = self._weights[rows] if self._weights.ndim else np.full(len(rows), self._weights)
        columns = {**to_plain(table), self._name: to_device(weights, self.device)}
        return TensorTable._unchecked(columns, len(rows))
