"""Converts between the forms of a table: plain, row-major, and with text as Python objects."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from gpuloader._base.memory import addresses_of, empty, round_up
from gpuloader._kernels import compiled_kernels
from gpuloader._kernels.records import GROUP, MAX_RECORD_BYTES, TILE_ROWS
from gpuloader._table import Array, Ragged, Schema, TensorTable
from gpuloader._table.arena import layout_of_table
from gpuloader._table.row_major import AnyTable, RowMajorTable, TableT, records_of, table_like
from gpuloader._table.rows.gathering import Gatherer
from gpuloader._table.text import as_python


def interleave_columns(columns: Sequence[Array]) -> Array:
    """Copy scalar columns of one dtype into one `[rows, columns]` array on the host."""
    first = columns[0]
    rows = len(first)
    kernels = compiled_kernels(first.nbytes * len(columns))
    max_columns = MAX_RECORD_BYTES // first.itemsize  # for one kernel call
    if kernels and len(columns) > max_columns:
        parts = [
            interleave_columns(columns[start : start + max_columns])
            for start in range(0, len(columns), max_columns)
        ]
        return np.concatenate(parts, axis=1, out=empty((rows, len(columns)), first.dtype))
    # The kernel writes whole tiles of rows.
    records = empty((round_up(rows, TILE_ROWS), len(columns)), first.dtype)[:rows]
    if kernels is None:
        return np.stack(columns, axis=1, out=records)
    group = np.array([(first.itemsize, 0, len(columns))], GROUP)
    kernels.interleave(group, addresses_of(columns), rows, addresses_of([records]))
    return records


def to_row_major(table: AnyTable) -> RowMajorTable:
    """Store the scalar columns of each dtype as records. Other columns are not copied."""
    if isinstance(table, RowMajorTable):
        return table
    names_by_dtype = defaultdict(list)
    for name, column in table.items():
        if isinstance(column, np.ndarray) and column.ndim == 1:
            names_by_dtype[column.dtype].append(name)
    records = {}
    for dtype, names in names_by_dtype.items():
        max_columns = MAX_RECORD_BYTES // dtype.itemsize
        for start in range(0, len(names), max_columns):
            group = tuple(names[start : start + max_columns])
            if len(group) > 1:
                records[group] = interleave_columns([table[name] for name in group])
    return RowMajorTable(table, records, table.num_rows)


def to_plain(table: AnyTable) -> TensorTable:
    """Convert to an ordinary `TensorTable`, which may share memory with `table`."""
    if type(table) is TensorTable:
        return table
    columns = dict(table._columns)
    if not isinstance(table, RowMajorTable):
        return TensorTable._unchecked(columns, table.num_rows)
    for names, records in table.records.items():
        columns.update(_deinterleave(names, records))
    for name, column in table.items():
        if isinstance(column, Ragged) and isinstance(column.values, np.ndarray):
            # In a row-major table, the offsets may span just a part of the values.
            start, stop = column.offsets[0], column.offsets[-1]
            offsets = column.offsets - start if start else column.offsets
            columns[name] = Ragged._unchecked(column.values[start:stop], offsets)
    return TensorTable._unchecked(columns, table.num_rows)


def _deinterleave(names: tuple[str, ...], records: Array) -> Mapping[str, Array]:
    """Copy each column of `records` to a contiguous array."""
    kernels = compiled_kernels(records.nbytes)
    if kernels is None or not len(records):
        return dict(zip(names, map(np.array, records.T), strict=True))
    table = RowMajorTable({}, {names: records}, len(records))
    gatherer = Gatherer.for_table(kernels, layout_of_table(table), table, makes_records=False)
    return gatherer.concatenate([table], starts=[0], stops=[len(records)])


def select_columns(table: TableT, names: Collection[str]) -> TableT:
    """Return the named columns, in that order. A row-major table stays row-major."""
    if list(table) == list(names):
        return table
    columns = {name: table[name] for name in names}
    records = {}
    for group, array in records_of(table).items():
        if all(name in columns for name in group):
            records[group] = array
        else:
            # A column that is not part of a record must be contiguous.
            columns.update((name, table[name].copy()) for name in group if name in columns)
    return table_like(table, columns, records, table.num_rows)


def with_python_text(table: TensorTable, schema: Schema) -> TensorTable:
    """Return the table with its text columns converted from Arrow to Python objects."""
    text = {name: as_python(table[name], field) for name, field in schema.items() if field.is_text}
    if not text:
        return table
    return TensorTable._unchecked({**table, **text}, table.num_rows)
