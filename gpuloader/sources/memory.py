"""A table that is already in memory, on the host or on a GPU."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from gpuloader.sources.base import Sizes, Source
from gpuloader.table import Field, Path
from gpuloader.table.device_table import DeviceColumn, DeviceTable
from gpuloader.table.leaves import LISTS
from gpuloader.table.nesting import descend

_SAMPLES, _SAMPLE_ROWS = 16, 64


class TableSource(Source):
    def __init__(self, table: pa.Table | DeviceTable, rows_each: int | None = None) -> None:
        self._table = table
        self._rows_each = rows_each or max(table.num_rows, 1)
        self._device = table.device if isinstance(table, DeviceTable) else None
        self.schema = table.schema
        self.partition_rows = [
            min(self._rows_each, table.num_rows - start)
            for start in range(0, table.num_rows, self._rows_each)
        ]

    def read(self, partition: int, columns: list[str]) -> pa.Table:
        return self._table.slice(partition * self._rows_each, self._rows_each)

    def _sizes(self, path: Path, field: Field) -> Sizes:
        column, starts = self._table[path[0]], range(0, self._table.num_rows, self._rows_each)
        sizes = [measure(column.slice(start, self._rows_each), path) for start in starts]
        return Sizes([values for values, _ in sizes], [text_bytes for _, text_bytes in sizes])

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
