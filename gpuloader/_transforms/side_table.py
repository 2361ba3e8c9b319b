"""The side tables in which a `Join` keeps its features: its own memory, or a dataset's cache."""

from __future__ import annotations

from typing import Any, Protocol

import numpy as np

from gpuloader._dataset.readers import Reader
from gpuloader._table import Array, Column, Schema, TensorTable
from gpuloader._table.devices import using_device
from gpuloader._table.rows import (
    concat,
    copy_column,
    empty_table,
    select_columns,
    take_plain_from,
    to_plain,
    to_row_major,
)


class SideTable(Protocol):
    """The features of a `Join`, with a row for each of its keys."""

    schema: Schema

    def take(self, rows: Array) -> TensorTable:
        """Copy the given rows to a table that is not row-major."""

    def all_columns(self) -> dict[str, Column]:
        """Return all the features on the host, to be saved in a pipeline."""

    def cache_key_parts(self) -> Any:
        """Return everything that the features depend on, for a cache's key."""


class InMemorySideTable:
    """Features in host memory. Scalars lie row by row, so that a lookup costs few cache misses."""

    def __init__(self, table: TensorTable, schema: Schema) -> None:
        self.schema = schema
        self._table = to_row_major(table)

    def __reduce__(self) -> tuple[Any, ...]:
        return InMemorySideTable, (to_plain(self._table), self.schema)

    def take(self, rows: Array) -> TensorTable:
        return take_plain_from([self._table], np.zeros(len(rows), np.uint32), rows)

    def all_columns(self) -> dict[str, Column]:
        return dict(to_plain(self._table))

    def cache_key_parts(self) -> Any:
        return self.schema, self.all_columns()


class CachedSideTable:
    """Features in a cache or on a GPU, which are read where they are."""

    def __init__(self, reader: Reader, schema: Schema) -> None:
        self.schema = schema
        self._reader = reader

    def take(self, rows: Array) -> TensorTable:
        if self._reader.can_take_block:
            return self._reader.take_block(rows)
        with using_device(self._reader.device):
            return to_plain(self._reader.take(rows))

    def all_columns(self) -> dict[str, Column]:
        return dict(_copy_to_host(self._reader, self.schema))

    def cache_key_parts(self) -> Any:
        return self.schema, list(self._reader.cache_key_parts())


def open_side_table(reader: Reader, schema: Schema) -> SideTable:
    """Return the columns of `reader` that `schema` has. They are copied unless they are cached."""
    reader = reader.project(list(schema))
    reader.require_fills()
    is_on_gpu = reader.is_in_memory and reader.device is not None
    if reader.can_take_block or is_on_gpu:
        return CachedSideTable(reader, schema)
    return InMemorySideTable(_copy_to_host(reader, schema), schema)


def _copy_to_host(reader: Reader, schema: Schema) -> TensorTable:
    """Read all the rows into new memory, which does not change if the user's arrays do."""
    with using_device(reader.device):
        pieces = [
            select_columns(to_plain(piece), schema)._on_host()
            for piece in reader.for_full_scan().read_range(0, reader.rows)
        ]
    if not pieces:
        return empty_table(schema)
    if len(pieces) > 1:
        return concat(pieces)
    # `concat` would return a single table without copying it.
    columns = {name: copy_column(column) for name, column in pieces[0].items()}
    return TensorTable._unchecked(columns, reader.rows)
