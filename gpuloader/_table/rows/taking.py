"""Copies chosen rows to new memory, in any order and with repeats."""

from __future__ import annotations

from collections.abc import Sequence
from typing import cast

import numpy as np
import pyarrow as pa

from gpuloader._base.memory import empty
from gpuloader._kernels import compiled_kernels
from gpuloader._kernels.records import MAX_SPAN
from gpuloader._table import Array, Column, Ragged, TensorTable, unnest
from gpuloader._table.arena import ArenaTable, layout_of_table
from gpuloader._table.devices import is_on_gpu, namespace_of, to_device
from gpuloader._table.row_major import AnyTable, RowMajorTable, TableT, records_of, table_like
from gpuloader._table.rows.gathering import Gatherer
from gpuloader._table.rows.slicing import concat


def take(table: TableT, rows: Array) -> TableT:
    """Copy the given rows of one table."""
    return take_from([table], np.zeros(len(rows), np.uint32), rows)


def take_from(tables: Sequence[TableT], table_indices: Array, rows: Array) -> TableT:
    """Copy row `rows[i]` of `tables[table_indices[i]]`, for each `i`.

    The tables must all have one form, which the result has too.
    """
    first = tables[0]
    if not isinstance(first, RowMajorTable):
        return cast("TableT", take_plain_from(tables, table_indices, rows))
    taken = take_plain_from(list(map(_with_records_as_columns, tables)), table_indices, rows)
    records = {names: taken[names[0]] for names in first.records}
    return table_like(first, {name: taken.get(name) for name in first}, records, len(rows))


def take_plain_from(tables: Sequence[AnyTable], table_indices: Array, rows: Array) -> TensorTable:
    """Copy the rows that `take_from` would to a plain table, even from row-major ones."""
    first = tables[0]
    kernels = None
    if len(rows) and _is_on_host(first):
        expected_bytes = first.nbytes * len(rows) / max(first.num_rows, 1)
        kernels = compiled_kernels(expected_bytes)
    if kernels is None or max(table.nbytes for table in tables) >= MAX_SPAN:
        return _take_from_without_kernels(tables, table_indices, rows)
    gatherer = Gatherer.for_table(kernels, layout_of_table(first), first, makes_records=False)
    window = gatherer.join(list(map(gatherer.stage, tables)))
    table_indices = np.require(table_indices, np.uint32, ["C_CONTIGUOUS", "WRITEABLE"])
    rows = np.require(rows, np.uint32, ["C_CONTIGUOUS", "WRITEABLE"])
    return gatherer.gather(window, table_indices, rows)


def _take_from_without_kernels(
    tables: Sequence[AnyTable], table_indices: Array, rows: Array
) -> TensorTable:
    """Do the work of `take_from` in NumPy or CuPy, and in Arrow for text. The result is plain."""
    if len(tables) == 1 or not len(rows):
        return take_without_kernels(tables[0], rows)
    # Each table's rows are taken together, and then put back in the order that was asked for.
    by_table = np.argsort(table_indices, kind="stable")
    split_points = np.searchsorted(table_indices[by_table], range(1, len(tables)))
    rows_by_table = np.split(rows[by_table], split_points)
    parts = [
        take_without_kernels(table, table_rows)
        for table, table_rows in zip(tables, rows_by_table, strict=True)
        if len(table_rows)
    ]
    inverse = np.empty_like(by_table)
    inverse[by_table] = np.arange(len(by_table))
    return take_without_kernels(concat(parts), inverse)


def take_without_kernels(table: AnyTable, rows: Array) -> TensorTable:
    """Copy the given rows of one table, column by column. The result is plain."""
    rows = rows.astype(np.int64, copy=False)
    columns = {name: _take_column(column, rows) for name, column in table.items()}
    return TensorTable._unchecked(columns, len(rows))


def take_spans(values: Column, starts: Array, lengths: Array) -> Ragged:
    """Copy lists out of `values`. List `i` has the `lengths[i]` values from `starts[i]`."""
    suits_kernels = isinstance(values, np.ndarray) and values.nbytes < MAX_SPAN and len(starts) > 0
    if not (suits_kernels and compiled_kernels(values.nbytes)):
        return _take_spans_with_arrays(values, starts, lengths)
    # The kernels take rows, so the wanted lists become the even rows of a table, and the gaps
    # between them the odd rows.
    offsets = np.stack([starts, starts + lengths], axis=1).reshape(-1)
    lists = Ragged._unchecked(values, offsets)
    table = TensorTable._unchecked({"lists": lists}, len(offsets) - 1)
    return take(table, np.arange(0, len(offsets), 2))["lists"]


def _take_spans_with_arrays(values: Column, starts: Array, lengths: Array) -> Ragged:
    xp = namespace_of(starts)
    offsets = offsets_of(lengths)
    shifts = starts - offsets[:-1]  # for each list, from its new start to its old one
    indices = xp.arange(int(offsets[-1]))  # on a GPU, this waits
    if xp is np:
        indices += np.repeat(shifts, lengths)
    else:
        list_of_each_value = xp.searchsorted(offsets[1:], indices, "right")
        indices = indices + shifts[list_of_each_value]
    return Ragged._unchecked(_take_column(values, indices), offsets)


def offsets_of(lengths: Array) -> Array:
    """Return the int64 offsets, from 0, of lists with these lengths."""
    xp = namespace_of(lengths)
    offsets = xp.zeros(len(lengths) + 1, np.int64)
    offsets[1:] = xp.cumsum(lengths)
    return offsets


def _take_column(column: Column, rows: Array) -> Column:
    if not isinstance(column, np.ndarray):
        values, _ = unnest(column)
        if is_on_gpu(values):
            rows = to_device(rows, values.device.id)
    if isinstance(column, Ragged):
        starts = column.offsets[rows]
        stops = column.offsets[1:][rows]
        return _take_spans_with_arrays(column.values, starts, stops - starts)
    if isinstance(column, pa.Array):
        return column.take(_arrow_indices(rows))
    if not isinstance(column, np.ndarray):  # CuPy's
        return column[rows]
    taken = empty((len(rows), *column.shape[1:]), column.dtype)
    if column.flags.c_contiguous:
        # In its default mode, `take` would go through a buffer of its own.
        return column.take(rows, axis=0, out=taken, mode="clip")
    taken[...] = column[rows]  # `take` would first copy the whole column
    return taken


def _arrow_indices(rows: Array) -> pa.Array:
    data = pa.py_buffer(np.ascontiguousarray(rows))
    return pa.Array.from_buffers(pa.int64(), len(rows), [None, data])


def _is_on_host(table: AnyTable) -> bool:
    if isinstance(table, ArenaTable | RowMajorTable):
        return True
    return not any(is_on_gpu(values) for values, _ in map(unnest, table.values()))


def _with_records_as_columns(table: AnyTable) -> TensorTable:
    """Replace the columns of each array of records by that array, under the first one's name."""
    columns = dict(table._columns)
    for names, records in records_of(table).items():
        for name in names[1:]:
            del columns[name]
        columns[names[0]] = records
    return TensorTable._unchecked(columns, table.num_rows)
