"""Measures the size of single rows, and enforces the limit on it."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from gpuloader._base import limits
from gpuloader._base.errors import DataError
from gpuloader._table.devices import to_device
from gpuloader._table.ragged import Array, Column, unnest
from gpuloader._table.tensor_table import TensorTable


def require_row_size(nbytes: float, column: str | None = None) -> None:
    """Raise a `DataError` if a row of `nbytes` is too large. `column` is its largest column."""
    if nbytes > limits.MAX_ROW_BYTES:
        where = f", most of them in column {column!r}" if column else ""
        raise DataError(
            f"a row takes {nbytes:,.0f} bytes{where}, over the limit of "
            f"{limits.MAX_ROW_BYTES:,}; split such rows, or leave columns out with columns="
        )


def row_bytes(table: TensorTable) -> Array:
    """Return the size of each row's values, in bytes."""
    return sum(map(_row_bytes, table.values()), np.zeros(table.num_rows))


def require_loadable_rows(piece: TensorTable) -> None:
    """Refuse a decoded piece that has one huge row among many, which metadata cannot show."""
    if piece.nbytes <= limits.MAX_ROW_BYTES:
        return
    sizes_by_column = {name: _row_bytes(column) for name, column in piece.items()}
    row_sizes = np.sum(list(sizes_by_column.values()), axis=0)
    largest_row = row_sizes.argmax()
    largest_column = max(sizes_by_column, key=lambda name: sizes_by_column[name][largest_row])
    require_row_size(row_sizes[largest_row], largest_column)


def _row_bytes(column: Column) -> Array:
    values, levels = unnest(column)
    row_borders = np.arange(len(column) + 1)  # followed through each level, to the values
    for offsets in levels:
        row_borders = to_device(offsets, None)[row_borders]
    if isinstance(values, pa.Array):
        import pyarrow.compute as pc

        text_lengths = pc.binary_length(values).fill_null(0)
        byte_offsets = np.cumsum(np.append(0, text_lengths))
        return np.diff(byte_offsets[row_borders])
    item_bytes = values.nbytes // max(len(values), 1)
    return np.diff(row_borders) * item_bytes
