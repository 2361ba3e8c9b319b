"""Where a `Join` keeps its features: in memory of its own, or in a dataset's cache."""

from __future__ import annotations

from typing import Any

import numpy as np

from gpuloader._dataset.readers import Reader
from gpuloader._table import Array, Column, Schema, TensorTable
from gpuloader._table.devices import using_device
from gpuloader._table.rows import (
    concat,
    copy_column,
    no_rows,
    select_columns,
    take_from,
    to_plain,
    to_row_major,
)


class HeldRows:
    """Features in host memory. Scalars lie row by row, so that a lookup costs few cache misses."""

    def __init__(self, table: TensorTable, schema: Schema) -> None:
        self.schema, self._table = schema, to_row_major(table)

    def __reduce__(self) -> tuple[Any, ...]:
        return HeldRows, (to_plain(self._table), self.schema)

    def take(self, rows: Array) -> TensorTable:
        return take_from([self._table], np.zeros(len(rows), np.uint32), rows, as_plain=True)

    def whole(self) -> dict[str, Column]:
        return dict(to_plain(self._table))

    def cache_key_parts(self) -> Any:
        return self.schema, self.whole()


class CachedRows:
    """Features in a cache or on a GPU, which are read where they are."""

    def __init__(self, reader: Reader, schema: Schema) -> None:
        self.schema, self._reader = schema, reader

    def take(self, rows: Array) -> TensorTable:
        if self._reader.fills_blocks:
            return self._reader.take_block(rows)
        with using_device(self._reader.device):
            return to_plain(self._reader.take(rows))

    def whole(self) -> dict[str, Column]:
        return dict(_read_whole(self._reader, self.schema))

    def cache_key_parts(self) -> Any:
        return self.schema, list(self._reader.cache_key_parts())


def side_table_of(reader: Reader, schema: Schema) -> HeldRows | CachedRows:
    """The columns of `reader` that `schema` has."""
    reader = reader.project(list(schema))
    reader.require_fills()
    if reader.fills_blocks or (reader.is_in_memory and reader.device is not None):
        return CachedRows(reader, schema)
    return HeldRows(_read_whole(reader, schema), schema)


def _read_whole(reader: Reader, schema: Schema) -> TensorTable:
    """A copy on the host, which does not change if the user's arrays do."""
    with using_device(reader.device):
        pieces = [
            select_columns(to_plain(piece), schema)._on_host()
            for piece in reader.in_pieces().span(0, reader.rows)
        ]
    if len(pieces) != 1:
        return concat(pieces) if pieces else no_rows(schema)
    columns = {name: copy_column(column) for name, column in pieces[0].items()}
    return TensorTable._unchecked(columns, reader.rows)
