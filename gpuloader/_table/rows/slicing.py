"""Stretches of rows."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa

from gpuloader._base.memory import empty
from gpuloader._table import Array, Column, Ragged, Schema, TensorTable, nested, unnested
from gpuloader._table.devices import namespace_of
from gpuloader._table.row_major import RowMajorTable, like, records_of
from gpuloader._table.rows.forms import to_plain, to_row_major
from gpuloader._table.text import text_type


def no_rows(schema: Schema) -> TensorTable:
    columns = {}
    for name, field in schema.items():
        shape = (0, *field.shape)
        values = pa.array([], text_type(field)) if field.is_text else np.zeros(shape, field.dtype)
        columns[name] = nested(values, [np.zeros(1, np.int64)] * field.depth)
    return TensorTable._unchecked(columns, 0)


def slice_rows(table: TensorTable, start: int, stop: int) -> TensorTable:
    """It shares memory with `table`."""
    if (start, stop) == (0, table.num_rows):
        return table
    is_loose = isinstance(table, RowMajorTable)
    columns = {name: _sliced(column, start, stop, is_loose) for name, column in table.items()}
    records = {names: array[start:stop] for names, array in records_of(table).items()}
    return like(table, columns, records, stop - start)


def concat(tables: Sequence[TensorTable]) -> TensorTable:
    """Tables end to end, in the form of the first. One table is returned as it is."""
    if len(tables) == 1:
        return tables[0]
    plains = list(map(to_plain, tables))
    columns = {name: _joined([table[name] for table in plains]) for name in tables[0]}
    whole = TensorTable._unchecked(columns, sum(table.num_rows for table in tables))
    return to_row_major(whole) if isinstance(tables[0], RowMajorTable) else whole


def copy_column(column: Column) -> Column:
    """Contiguous, writable, and no larger than its rows need."""
    return _joined([column])


def rows_as_dicts(table: TensorTable) -> Iterator[dict[str, Any]]:
    def values_of(column: Column) -> Iterable[Any]:
        if not isinstance(column, Ragged):
            return (column[row] for row in range(len(column)))
        return (_sliced(column.values, *ends) for ends in pairwise(column.offsets.tolist()))

    rows = zip(*map(values_of, table.values()), strict=True)
    return (dict(zip(table, row, strict=True)) for row in rows)


def _sliced(column: Column, start: int, stop: int, is_loose: bool = False) -> Column:
    if not isinstance(column, Ragged):
        return column[start:stop]
    offsets = column.offsets[start : stop + 1]
    if is_loose and isinstance(column.values, np.ndarray):
        return Ragged._unchecked(column.values, offsets)
    values = _sliced(column.values, int(offsets[0]), int(offsets[-1]))  # on a GPU, this waits
    return Ragged._unchecked(values, offsets - offsets[:1])


def _joined(columns: list[Column]) -> Column:
    values, levels = zip(*map(unnested, columns), strict=True)
    offsets = []
    for level in zip(*levels, strict=True):
        shifted = [level[0]]
        for each in level[1:]:
            shifted += [each[1:] + shifted[-1][-1:]] if len(each) > 1 else []
        offsets.append(_concatenated(shifted))
    return nested(_concatenated(values), offsets)


def _concatenated(arrays: Sequence[Array]) -> Array:
    first = arrays[0]
    if isinstance(first, pa.Array):
        return pa.concat_arrays(arrays)
    if isinstance(first, np.ndarray):
        out = empty((sum(map(len, arrays)), *first.shape[1:]), first.dtype)
        return np.concatenate(arrays, out=out)
    return namespace_of(first).concatenate(arrays)
