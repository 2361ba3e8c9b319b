"""A table that is already in memory, on the host or on a GPU."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np
import pyarrow as pa

from gpuloader._sources.base import Sizes, Source, partitions_of
from gpuloader._sources.pieces import serialised, taken
from gpuloader._table import Array, Field, Path
from gpuloader._table.device_table import DeviceColumn, DeviceTable
from gpuloader._table.leaves import LISTS
from gpuloader._table.nesting import descend

_SAMPLES, _SAMPLE_ROWS = 16, 64
_SPARSE = 8  # among fewer rows than this for each that is taken, our kernels beat Arrow's
_HASHED = 1 << 14  # rows at a time


class TableSource(Source):
    _is_seekable = True

    def __init__(self, table: pa.Table | DeviceTable, rows_each: int | None = None) -> None:
        self._table = table
        self._rows_each = rows_each or max(table.num_rows, 1)
        self._device = table.device if isinstance(table, DeviceTable) else None
        self.schema = table.schema
        self.partition_rows = partitions_of(table.num_rows, self._rows_each)

    def read(self, partition: int, columns: list[str]) -> pa.Table:
        return self._table.slice(partition * self._rows_each, self._rows_each)

    def _sizes(self, path: Path, field: Field) -> Sizes:
        column, starts = self._table[path[0]], range(0, self._table.num_rows, self._rows_each)
        sizes = [measure(column.slice(start, self._rows_each), path) for start in starts]
        return Sizes([values for values, _ in sizes], [text_bytes for _, text_bytes in sizes])

    def _take(self, rows: Array, columns: list[str]) -> pa.Table | None:
        if isinstance(self._table, DeviceTable) or np.ptp(rows) < _SPARSE * len(rows):
            return None
        # Batch by batch, since Arrow would join a column's chunks first.
        batches = self._table.select(columns).to_batches()
        starts = np.cumsum([0, *map(len, batches)])
        order = np.argsort(rows, kind="stable")
        cuts = np.split(rows[order], np.searchsorted(rows[order], starts[1:-1]))
        parts = zip(batches, cuts, starts, strict=False)
        tables = [taken(pa.table(batch), own - start) for batch, own, start in parts if len(own)]
        return taken(pa.concat_tables(tables), np.argsort(order))

    def _fingerprint(self) -> Iterable[Any] | None:
        if isinstance(self._table, DeviceTable):
            return None
        return map(serialised, self._table.to_batches(_HASHED))

    def _sample(self) -> Iterable[Any]:
        rows = self._table.num_rows
        return (
            self._table.slice(start, _SAMPLE_ROWS)
            for start in range(0, rows, max(rows // _SAMPLES, _SAMPLE_ROWS))
        )

    def describe(self, partition: int | None = None) -> str:
        return "the table in memory"

    def _repartitioned(self, rows: int) -> Source:
        return self if rows >= self._table.num_rows else TableSource(self._table, rows)


def measure(column: pa.ChunkedArray | DeviceColumn, path: Path) -> tuple[int, int]:
    """How many values a leaf has, and their bytes if they are text."""
    if isinstance(column, DeviceColumn):
        return (column if column.offsets is None else column.items()).values.size, 0
    values = text_bytes = 0
    for chunk in column.chunks:
        array, rest = descend(chunk, path[1:])
        while isinstance(array.type, LISTS):
            array, rest = descend(array.flatten(), rest)
        values += len(array)
        text_bytes += 0 if pa.types.is_primitive(array.type) else array.nbytes
    return values, text_bytes
