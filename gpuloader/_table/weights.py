"""What single rows weigh, and the limit on that."""

from __future__ import annotations

import numpy as np
import pyarrow as pa

from gpuloader._base import limits
from gpuloader._base.errors import DataError
from gpuloader._table.devices import to_device
from gpuloader._table.ragged import Array, Column, unnested
from gpuloader._table.tensor_table import TensorTable


def require_row_size(nbytes: float, column: str | None = None) -> None:
    if nbytes > limits.MAX_ROW_BYTES:
        where = f", most of them in column {column!r}" if column else ""
        raise DataError(
            f"a row takes {nbytes:,.0f} bytes{where}, over the limit of "
            f"{limits.MAX_ROW_BYTES:,}; split such rows, or leave columns out with columns="
        )


def row_bytes(table: TensorTable) -> Array:
    """What each row weighs."""
    return sum(map(_row_bytes, table.values()), np.zeros(table.num_rows))


def require_loadable_rows(piece: TensorTable) -> None:
    """For what metadata cannot show: one huge row among many."""
    if piece.nbytes <= limits.MAX_ROW_BYTES:
        return
    weights = {name: _row_bytes(column) for name, column in piece.items()}
    totals = np.sum(list(weights.values()), axis=0)
    row = totals.argmax()
    require_row_size(totals[row], max(weights, key=lambda name: weights[name][row]))


def _row_bytes(column: Column) -> Array:
    values, levels = unnested(column)
    starts = np.arange(len(column) + 1)
    for offsets in levels:
        starts = to_device(offsets, None)[starts]
    if isinstance(values, pa.Array):
        import pyarrow.compute as pc

        return np.diff(np.cumsum(np.append(0, pc.binary_length(values).fill_null(0)))[starts])
    return np.diff(starts) * (values.nbytes // max(len(values), 1))
