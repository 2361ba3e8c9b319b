"""Another reader's rows, each with the weight that corrects for how often it is drawn."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np

from gpuloader._base.workers import Background
from gpuloader._dataset.readers.base import Reader, digest, piece_bounds
from gpuloader._dataset.readers.subset import ReorderedReader
from gpuloader._plan import Slice
from gpuloader._table import Array, Field, Schema, TensorTable
from gpuloader._table.devices import to_device
from gpuloader._table.rows import to_plain


def with_weights(parent: Reader, name: str, weights: Array) -> Reader:
    """`weights` has a float32 for each row, or is one that they all share."""
    if name in parent.schema:
        raise ValueError(f"weight_column: there is a column {name!r} already; choose another name")
    if isinstance(parent, ReorderedReader) and len(np.unique(parent.order)) == parent.rows:
        # Beneath the order, so that a shuffle can still sort the rows.
        (source,), order = parent.parents, parent.order
        if weights.ndim:
            weights, given = np.zeros(source.rows, np.float32), weights
            weights[order] = given
        return ReorderedReader(WeightedReader(source, name, weights), order)
    return WeightedReader(parent, name, weights)


class WeightedReader(Reader):
    def __init__(self, parent: Reader, name: str, weights: Array) -> None:
        super().__init__(Schema([*parent.schema.values(), Field(name, weights.dtype)]), parent)
        self._name, self._weights = name, weights
        self.is_in_memory = parent.is_in_memory
        added_bytes = weights.itemsize * np.array(parent.partition_rows, np.int64)
        self._set_partitions(parent.partition_rows, parent.partition_bytes + added_bytes)

    def read(self, slice_: Slice, piece_rows: int, background: Background) -> Iterator[TensorTable]:
        first = self.first_rows[slice_.partition]
        rows = (first + np.arange(*cut) for cut in piece_bounds(slice_, piece_rows))
        return map(self._add, self.parents[0].read(slice_, piece_rows, background), rows)

    def bytes_among_many(self, slice_: Slice) -> float:
        return self.parents[0].bytes_among_many(slice_)

    def read_many(self, slices: Sequence[Slice], background: Background) -> Iterator[TensorTable]:
        def add(table: TensorTable) -> TensorTable:
            rows = [self.first_rows[at] + np.arange(start, stop) for at, start, stop in slices]
            return self._add(table, np.concatenate(rows))

        return map(add, self.parents[0].read_many(slices, background))

    def take(self, rows: Array) -> TensorTable:
        return self._add(self.parents[0].take(rows), rows)

    def describe(self, partition: int) -> str:
        return self.parents[0].describe(partition)

    def repartition(self, rows: int, any_order: bool = False) -> Reader:
        return self._rebuilt([self.parents[0].repartition(rows)])

    def project(self, names: Collection[str]) -> Reader:
        if self._name not in names:
            return self.parents[0].project(names)
        others = [name for name in names if name != self._name] or list(self.schema)[:1]
        return self._rebuilt([self.parents[0].project(others)])

    def state_fingerprint(self) -> Iterable[bytes]:
        return [b"weighted", self._name.encode(), digest([self._weights]).encode()]

    def _rebuilt(self, parents: Sequence[Reader]) -> Reader:
        return WeightedReader(parents[0], self._name, self._weights)

    def _add(self, table: TensorTable, rows: Array) -> TensorTable:
        weights = self._weights[rows] if self._weights.ndim else np.full(len(rows), self._weights)
        columns = {**to_plain(table), self._name: to_device(weights, self.device)}
        return TensorTable._unchecked(columns, len(rows))
