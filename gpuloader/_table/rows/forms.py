"""From one form of a table to another."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from gpuloader._base.memory import addresses_of, empty, round_up
from gpuloader._kernels import compiled_kernels
from gpuloader._kernels.records import GROUP, MAX_RECORD_BYTES, TILE
from gpuloader._table import Array, Ragged, Schema, TensorTable
from gpuloader._table.arena import layout_of_table
from gpuloader._table.row_major import RowMajorTable, like, records_of
from gpuloader._table.rows.gathering import Gatherer
from gpuloader._table.text import as_python


def interleave_columns(columns: Sequence[Array]) -> Array:
    """Scalar columns of one dtype as one `[rows, columns]` array on the host."""
    rows, first = len(columns[0]), columns[0]
    kernels = compiled_kernels(first.nbytes * len(columns))
    most = MAX_RECORD_BYTES // first.itemsize
    if kernels and len(columns) > most:
        parts = [interleave_columns(columns[at : at + most]) for at in range(0, len(columns), most)]
        return np.concatenate(parts, 1, out=empty((rows, len(columns)), first.dtype))
    records = empty((round_up(rows, TILE), len(columns)), first.dtype)[:rows]
    if kernels is None:
        return np.stack(columns, 1, out=records)
    group = np.array([(first.itemsize, 0, len(columns))], GROUP)
    kernels.interleave(group, addresses_of(columns), rows, addresses_of([records]))
    return records


def to_row_major(table: TensorTable) -> TensorTable:
    """With the scalar columns of each dtype as records. It may share memory with `table`."""
    if isinstance(table, RowMajorTable):
        return table
    by_dtype = defaultdict(list)
    for name, column in table.items():
        if isinstance(column, np.ndarray) and column.ndim == 1:
            by_dtype[column.dtype].append(name)
    records = {}
    for dtype, names in by_dtype.items():
        most = MAX_RECORD_BYTES // dtype.itemsize
        for first in range(0, len(names), most):
            if len(group := tuple(names[first : first + most])) > 1:
                records[group] = interleave_columns([table[name] for name in group])
    return RowMajorTable(table, records, table.num_rows)


def to_plain(table: TensorTable) -> TensorTable:
    """As an ordinary `TensorTable`, which may share memory with `table`."""
    if type(table) is TensorTable:
        return table
    columns = dict(table._columns)
    if not isinstance(table, RowMajorTable):
        return TensorTable._unchecked(columns, table.num_rows)
    for names, records in table.records.items():
        columns.update(_deinterleaved(names, records))
    for name, column in table.items():
        if isinstance(column, Ragged) and isinstance(column.values, np.ndarray):
            first, last = column.offsets[0], column.offsets[-1]
            offsets = column.offsets - first if first else column.offsets
            columns[name] = Ragged._unchecked(column.values[first:last], offsets)
    return TensorTable._unchecked(columns, table.num_rows)


def _deinterleaved(names: tuple[str, ...], records: Array) -> Mapping[str, Array]:
    kernels = compiled_kernels(records.nbytes)
    if kernels is None or not len(records):
        return dict(zip(names, map(np.array, records.T), strict=True))
    table = RowMajorTable({}, {names: records}, len(records))
    gatherer = Gatherer.of(kernels, layout_of_table(table), table, stages=False)
    return gatherer.concatenate([table], [0], [len(records)])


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
    return TensorTable._unchecked({**table, **text}, table.num_rows) if text else table
