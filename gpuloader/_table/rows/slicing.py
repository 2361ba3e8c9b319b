"""Slices and concatenates tables."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any, cast

import numpy as np
import pyarrow as pa

from gpuloader._base.memory import empty
from gpuloader._table import Array, Column, Ragged, Schema, TensorTable, nest, unnest
from gpuloader._table.devices import namespace_of
from gpuloader._table.row_major import RowMajorTable, TableT, records_of, table_like
from gpuloader._table.rows.forms import to_plain, to_row_major
from gpuloader._table.text import text_type


def empty_table(schema: Schema) -> TensorTable:
    """Return an empty table with the columns of `schema`."""
    columns = {}
    for name, field in schema.items():
        shape = (0, *field.shape)
        values = pa.array([], text_type(field)) if field.is_text else np.zeros(shape, field.dtype)
        levels = [np.zeros(1, np.int64) for _ in range(field.depth)]
        columns[name] = nest(values, levels)
    return TensorTable._unchecked(columns, 0)


def slice_rows(table: TableT, start: int, stop: int) -> TableT:
    """Return rows `start` to `stop`, which share memory with `table`."""
    if (start, stop) == (0, table.num_rows):
        return table
    is_row_major = isinstance(table, RowMajorTable)
    columns = {
        name: _slice_column(column, start, stop, is_row_major) for name, column in table.items()
    }
    records = {names: array[start:stop] for names, array in records_of(table).items()}
    return table_like(table, columns, records, stop - start)


def concat(tables: Sequence[TableT]) -> TableT:
    """Concatenate tables, in the form of the first. A single table is returned as it is."""
    if len(tables) == 1:
        return tables[0]
    plain_tables = list(map(to_plain, tables))
    columns = {name: _concat_columns([table[name] for table in plain_tables]) for name in tables[0]}
    result = TensorTable._unchecked(columns, sum(table.num_rows for table in tables))
    is_row_major = isinstance(tables[0], RowMajorTable)
    return cast("TableT", to_row_major(result) if is_row_major else result)


def copy_column(column: Column) -> Column:
    """Return a copy that is contiguous, writable, and no larger than its rows need."""
    return _concat_columns([column])


def rows_as_dicts(table: TensorTable) -> Iterator[dict[str, Any]]:
    """Iterate over the rows, each as a dict by column name."""
    rows = zip(*map(_iterate_column, table.values()), strict=True)
    return (dict(zip(table, row, strict=True)) for row in rows)


def _iterate_column(column: Column) -> Iterable[Any]:
    if not isinstance(column, Ragged):
        return (column[row] for row in range(len(column)))
    ranges = pairwise(column.offsets.tolist())
    return (_slice_column(column.values, start, stop) for start, stop in ranges)


def _slice_column(column: Column, start: int, stop: int, is_row_major: bool = False) -> Column:
    if not isinstance(column, Ragged):
        return column[start:stop]
    offsets = column.offsets[start : stop + 1]
    if is_row_major and isinstance(column.values, np.ndarray):
        return Ragged._unchecked(column.values, offsets)  # its offsets need not start at 0
    values = _slice_column(column.values, int(offsets[0]), int(offsets[-1]))  # on a GPU, this waits
    return Ragged._unchecked(values, offsets - offsets[:1])


def _concat_columns(columns: list[Column]) -> Column:
    values_by_column, levels_by_column = zip(*map(unnest, columns), strict=True)
    levels = []
    for first_offsets, *other_offsets in zip(*levels_by_column, strict=True):
        parts = [first_offsets]
        for offsets in other_offsets:
            if len(offsets) > 1:
                end_so_far = parts[-1][-1:]  # as an array, so that a GPU need not be waited for
                parts.append(offsets[1:] + end_so_far)
        levels.append(_concat_arrays(parts))
    return nest(_concat_arrays(values_by_column), levels)


def _concat_arrays(arrays: Sequence[Array]) -> Array:
    """Concatenate Arrow, NumPy or CuPy arrays into new memory."""
    first = arrays[0]
    if isinstance(first, pa.Array):
        return pa.concat_arrays(arrays)
    if isinstance(first, np.ndarray):
        shape = (sum(map(len, arrays)), *first.shape[1:])
        return np.concatenate(arrays, out=empty(shape, first.dtype))
    return namespace_of(first).concatenate(arrays)
