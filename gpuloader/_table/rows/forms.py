"""From one form of a table to another."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection

import numpy as np

from gpuloader._table import Ragged, Schema, TensorTable
from gpuloader._table.stored import Stored, like, records_of
from gpuloader._table.text import as_python


def stored(table: TensorTable) -> TensorTable:
    """With the scalar columns of each dtype as records. It may share memory with `table`."""
    from gpuloader._table.records import grouped, interleaved

    if isinstance(table, Stored):
        return table
    by_dtype = defaultdict(list)
    for name, column in table.items():
        if isinstance(column, np.ndarray) and column.ndim == 1:
            by_dtype[column.dtype].append(name)
    groups = (tuple(names) for names in grouped(by_dtype) if len(names) > 1)
    records = {names: interleaved([table[name] for name in names]) for names in groups}
    return Stored(table, records, table.num_rows)


def plain(table: TensorTable) -> TensorTable:
    if not isinstance(table, Stored):
        return table
    from gpuloader._table.records import deinterleaved

    columns = dict(table)
    for names, array in table.records.items():
        columns.update(zip(names, deinterleaved([array]), strict=True))
    for name, column in table.items():
        if isinstance(column, Ragged) and isinstance(column.values, np.ndarray):
            first, last = column.offsets[0], column.offsets[-1]
            offsets = column.offsets - first if first else column.offsets
            columns[name] = Ragged._trusted(column.values[first:last], offsets)
    return TensorTable._trusted(columns, table.num_rows)


def select_columns(table: TensorTable, names: Collection[str]) -> TensorTable:
    if list(table) == list(names):
        return table
    columns, records = {name: table[name] for name in names}, {}
    for group, array in records_of(table).items():
        if all(name in columns for name in group):
            records[group] = array
        else:
            columns.update((name, table[name].copy()) for name in group if name in columns)
    return like(table, columns, records, table.num_rows)


def with_python_text(table: TensorTable, schema: Schema) -> TensorTable:
    text = {name: as_python(table[name], each) for name, each in schema.items() if each.is_text}
    return TensorTable._trusted({**table, **text}, table.num_rows) if text else table
