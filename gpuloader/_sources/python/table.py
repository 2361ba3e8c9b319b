"""The source for a table that is already in memory."""

from __future__ import annotations

from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from gpuloader._sources.base import BaseSource, Sizes, equal_partitions
from gpuloader._sources.pieces import measure_leaf, take_rows, to_ipc_buffer
from gpuloader._table import Array, Field, Path
from gpuloader._table.device_table import DeviceColumn, DeviceTable

_NUM_SAMPLES = 16
_ROWS_PER_SAMPLE = 64
# If the wanted rows lie closer together than this on average, our kernels beat Arrow's `take`.
_MIN_SPACING_FOR_TAKE = 8
_ROWS_HASHED_AT_ONCE = 1 << 14


class TableSource(BaseSource):
    """A source over one table on the host or on a GPU. By default it is one partition.

    `device_table` is the table if it is on a GPU, where a reader can use it without a copy.
    """

    is_seekable = True
    is_in_memory = True

    def __init__(
        self, table: pa.Table | DeviceTable, rows_per_partition: int | None = None
    ) -> None:
        self._table = table
        self._rows_per_partition = rows_per_partition or max(table.num_rows, 1)
        self.device = table.device if isinstance(table, DeviceTable) else None
        self.device_table = table if isinstance(table, DeviceTable) else None
        self.schema = table.schema
        self.partition_rows = equal_partitions(table.num_rows, self._rows_per_partition)

    def read(self, partition: int, columns: list[str]) -> pa.Table:
        return self._table.slice(partition * self._rows_per_partition, self._rows_per_partition)

    def sizes(self, path: Path, field: Field) -> Sizes:
        column = self._table[path[0]]
        starts = range(0, self._table.num_rows, self._rows_per_partition)
        if isinstance(column, DeviceColumn):
            return Sizes(column.count_values_between([*starts, len(column)]), [0] * len(starts))
        sizes = [
            measure_leaf(column.slice(start, self._rows_per_partition), path) for start in starts
        ]
        return Sizes([values for values, _ in sizes], [text_bytes for _, text_bytes in sizes])

    def take(self, rows: Array, columns: list[str]) -> pa.Table | None:
        if isinstance(self._table, DeviceTable):
            return None
        if np.ptp(rows) < _MIN_SPACING_FOR_TAKE * len(rows):
            return None

        # Take from each chunk on its own, since Arrow would concatenate a column's chunks first.
        chunks = self._table.select(columns).to_batches()
        chunk_starts = np.cumsum([0, *map(len, chunks)])[:-1]
        order = np.argsort(rows, kind="stable")
        sorted_rows = rows[order]
        rows_by_chunk = np.split(sorted_rows, np.searchsorted(sorted_rows, chunk_starts[1:]))
        tables = [
            take_rows(pa.table(chunk), chunk_rows - start)
            for chunk, chunk_rows, start in zip(chunks, rows_by_chunk, chunk_starts, strict=False)
            if len(chunk_rows)
        ]
        inverse_order = np.argsort(order)
        return take_rows(pa.concat_tables(tables), inverse_order)

    def fingerprint(self) -> Iterable[pa.Buffer] | None:
        if isinstance(self._table, DeviceTable):
            return None
        return map(to_ipc_buffer, self._table.to_batches(_ROWS_HASHED_AT_ONCE))

    def sample(self) -> Iterable[pa.Table | DeviceTable]:
        """Return a few small tables of rows, whose values enter the hash in a stored state."""
        num_rows = self._table.num_rows
        step = max(num_rows // _NUM_SAMPLES, _ROWS_PER_SAMPLE)
        return (self._table.slice(start, _ROWS_PER_SAMPLE) for start in range(0, num_rows, step))

    def describe(self, partition: int | None = None) -> str:
        return "the table in memory"

    def with_partition_rows(self, rows: int) -> BaseSource:
        return self if rows >= self._table.num_rows else TableSource(self._table, rows)
