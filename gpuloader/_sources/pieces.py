"""Cutting, taking from and measuring Arrow tables."""

from __future__ import annotations

from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa

from gpuloader._table import Array, Path
from gpuloader._table.device_table import DeviceColumn
from gpuloader._table.leaves import LISTS
from gpuloader._table.nesting import descend


def in_pieces(tables: Iterable[pa.Table], rows: int) -> Iterator[pa.Table]:
    """Yield the rows of `tables` in tables of exactly `rows` rows, except for the last.

    The generator keeps no reference to a piece that it has yielded.
    """
    pending: list[pa.Table] = []
    pending_rows = 0

    # A function of its own, so that its variables do not live on in the suspended generator.
    def pop_piece() -> pa.Table:
        nonlocal pending_rows
        whole = pending[0] if len(pending) == 1 else pa.concat_tables(pending)
        pending.clear()
        pending_rows = max(pending_rows - rows, 0)
        if not pending_rows:
            return whole
        pending.append(whole.slice(rows))
        return whole.slice(0, rows)

    for table in tables:
        if table.num_rows:
            pending.append(table)
            pending_rows += table.num_rows
        del table
        while pending_rows >= rows:
            yield pop_piece()
    if pending_rows:
        yield pop_piece()


def take_rows(table: pa.Table, positions: Array) -> pa.Table:
    """Return the rows at `positions`, even for types that Arrow's `take` does not support."""
    try:
        return table.take(positions)
    except pa.ArrowNotImplementedError:  # for string views, among others
        if not len(positions):
            return table.slice(0, 0)
        run_starts = np.flatnonzero(np.diff(positions) != 1) + 1
        runs = np.split(positions, run_starts)
        return pa.concat_tables(table.slice(run[0], len(run)) for run in runs)


def to_ipc_buffer(table: pa.Table | pa.RecordBatch) -> pa.Buffer:
    """Return the table in the Arrow IPC stream format."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write(table)
    return sink.getvalue()


def has_null_values(array: pa.Array, path: Path, depth: int) -> bool:
    """Tell whether a leaf has nulls, other than null lists at its `depth` outermost levels."""
    array, inner_path = descend(array, path[1:])
    while depth > 0 or not array.null_count:
        if not isinstance(array.type, LISTS):
            return False
        array, inner_path = descend(array.flatten(), inner_path)
        depth -= 1
    return True


def measure_leaf(column: pa.ChunkedArray | DeviceColumn, path: Path) -> tuple[int, int]:
    """Return how many values a leaf has, and how many bytes they take if they are text."""
    if isinstance(column, DeviceColumn):
        items = column if column.offsets is None else column.items()
        return items.values.size, 0
    values = text_bytes = 0
    for chunk in column.chunks:
        array, inner_path = descend(chunk, path[1:])
        while isinstance(array.type, LISTS):
            array, inner_path = descend(array.flatten(), inner_path)
        values += len(array)
        if not pa.types.is_primitive(array.type):
            text_bytes += array.nbytes
    return values, text_bytes
