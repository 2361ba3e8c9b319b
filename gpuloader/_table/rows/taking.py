"""Chosen rows, in any order and with repeats, copied to fresh memory."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from gpuloader._base.memory import empty
from gpuloader._kernels import compiled_kernels
from gpuloader._kernels.records import MAX_SPAN
from gpuloader._table import Array, Column, Ragged, TensorTable, unnested
from gpuloader._table.arena import ArenaTable, layout_of_table
from gpuloader._table.devices import is_on_gpu, namespace_of, to_device
from gpuloader._table.row_major import RowMajorTable, records_of
from gpuloader._table.rows.gathering import Gatherer
from gpuloader._table.rows.slicing import concat


def take(table: TensorTable, rows: Array) -> TensorTable:
    return take_from([table], np.zeros(len(rows), np.uint32), rows)


def take_from(
    tables: Sequence[TensorTable], which: Array, rows: Array, as_plain: bool = False
) -> TensorTable:
    """Row `rows[i]` of `tables[which[i]]`, for each `i`.

    The tables are of one form. If that is `RowMajorTable`, so is the result, unless it is asked for
    `as_plain`.
    """
    first = tables[0]
    if isinstance(first, RowMajorTable) and not as_plain:
        taken = take_from(list(map(_with_records_as_columns, tables)), which, rows)
        records = {names: taken[names[0]] for names in first.records}
        return RowMajorTable({name: taken.get(name) for name in first}, records, len(rows))

    kernels = None
    if len(rows) and _is_on_host(first):
        kernels = compiled_kernels(first.nbytes * len(rows) / max(first.num_rows, 1))
    if kernels is None or max(table.nbytes for table in tables) >= MAX_SPAN:
        return take_with_arrays(tables, which, rows)
    gatherer = Gatherer.of(kernels, layout_of_table(first), first, stages=False)
    joined = gatherer.join(list(map(gatherer.stage, tables)))
    which, rows = (np.require(each, np.uint32, ["C", "W"]) for each in (which, rows))
    return gatherer.gather(joined, which, rows)


def take_with_arrays(tables: Sequence[TensorTable], which: Array, rows: Array) -> TensorTable:
    """`take_from` in NumPy or CuPy, and Arrow for text. The result is plain."""
    if len(tables) == 1 or not len(rows):
        rows = rows.astype(np.int64, copy=False)
        columns = {name: _take_column(column, rows) for name, column in tables[0].items()}
        return TensorTable._unchecked(columns, len(rows))
    order = np.argsort(which, kind="stable")
    rows_by_table = np.split(rows[order], np.searchsorted(which[order], range(1, len(tables))))
    parts = [
        take_with_arrays([table], which, chosen)
        for table, chosen in zip(tables, rows_by_table, strict=True)
        if len(chosen)
    ]
    places = np.empty_like(order)
    places[order] = np.arange(len(order))
    return take_with_arrays([concat(parts)], which, places)


def take_spans(values: Column, starts: Array, lengths: Array) -> Ragged:
    """List `i` has `lengths[i]` of the `values`, from `starts[i]`."""
    if (
        len(starts)
        and isinstance(values, np.ndarray)
        and values.nbytes < MAX_SPAN
        and compiled_kernels(values.nbytes)
    ):
        # As rows of a table: each wanted list, with the gap before the next as a row between.
        borders = np.stack([starts, starts + lengths], axis=1).reshape(-1)
        lists = TensorTable._unchecked({"": Ragged._unchecked(values, borders)}, len(borders) - 1)
        return take(lists, np.arange(0, len(borders), 2))[""]
    return _take_spans_with_arrays(values, starts, lengths)


def _take_spans_with_arrays(values: Column, starts: Array, lengths: Array) -> Ragged:
    xp, offsets = namespace_of(starts), offsets_of(lengths)
    places, shifts = xp.arange(int(offsets[-1])), starts - offsets[:-1]  # on a GPU, this waits
    if xp is np:
        places += np.repeat(shifts, lengths)
    else:
        places = places + shifts[xp.searchsorted(offsets[1:], places, "right")]
    return Ragged._unchecked(_take_column(values, places), offsets)


def offsets_of(lengths: Array) -> Array:
    xp = namespace_of(lengths)
    offsets = xp.zeros(len(lengths) + 1, np.int64)
    offsets[1:] = xp.cumsum(lengths)
    return offsets


def _take_column(column: Column, rows: Array) -> Column:
    if not isinstance(column, np.ndarray) and is_on_gpu(values := unnested(column)[0]):
        rows = to_device(rows, values.device.id)
    if isinstance(column, Ragged):
        starts = column.offsets[rows]
        return _take_spans_with_arrays(column.values, starts, column.offsets[1:][rows] - starts)
    if isinstance(column, pa.Array):
        return column.take(_arrow_indices(rows))
    if not isinstance(column, np.ndarray):
        return column[rows]
    taken = empty((len(rows), *column.shape[1:]), column.dtype)
    if column.flags.c_contiguous:
        # In its default mode, `take` would go through a buffer of its own.
        return column.take(rows, 0, taken, "clip")
    taken[...] = column[rows]  # `take` would first copy the whole column
    return taken


def _arrow_indices(rows: Array) -> pa.Array:
    return pa.Array.from_buffers(
        pa.int64(), len(rows), [None, pa.py_buffer(np.ascontiguousarray(rows))]
    )


def _is_on_host(table: TensorTable) -> bool:
    if isinstance(table, ArenaTable | RowMajorTable):
        return True
    return not any(is_on_gpu(unnested(column)[0]) for column in table.values())


def _with_records_as_columns(table: TensorTable) -> TensorTable:
    """Each array of records takes the place of its columns, under the name of the first."""
    columns = dict(table._columns)
    for names, records in records_of(table).items():
        for name in names[1:]:
            del columns[name]
        columns[names[0]] = records
    return TensorTable._unchecked(columns, table.num_rows)
