"""The `Backend` in plain array-API code: slow, short, and what the kernels are tested against."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from gpuloader._devices.base import Grids, Order, Restarted
from gpuloader._plan import Permutation
from gpuloader._table import Array, Column, Ragged, TensorTable


class ReferenceBackend:
    def __init__(self, xp: Any) -> None:
        self._xp = xp

    def concatenate(self, pieces: Sequence[TensorTable], start: int, rows: int) -> TensorTable:
        return self._take(self._joined(pieces), self._range(start, start + rows))

    def stage(self, piece: TensorTable) -> TensorTable:
        return piece

    def join(self, staged: Sequence[TensorTable], skip: int) -> TensorTable:
        return self.concatenate(staged, skip, sum(piece.num_rows for piece in staged) - skip)

    def gather(self, window: TensorTable, order: Order, start: int, rows: int) -> TensorTable:
        if isinstance(order, Permutation):
            return self._take(window, order.at(self._range(start, start + rows), self._xp))
        return self._take(window, self._xp.asarray(order[start : start + rows].astype("int64")))

    def end_to_end(self, arrays: Sequence[Array]) -> Array:
        return self._xp.concat(arrays)

    def restart_offsets(self, offsets: Sequence[Array], borders: Array) -> list[Restarted]:
        return [self._restarted(each, borders) for each in offsets]

    def pad(self, columns: Sequence[Grids], borders: Array) -> list[Array]:
        return [self._padded(column, borders) for column in columns]

    def _restarted(self, offsets: Array, borders: Array) -> Restarted:
        xp = self._xp
        batches = [offsets[a : b + 1] - offsets[a] for a, b in pairwise(borders.tolist())]
        return Restarted(
            xp.concat(batches),
            [int(batch[-1]) for batch in batches],
            [int(xp.min(_lengths(batch))) if batch.shape[0] > 1 else 0 for batch in batches],
            [int(xp.max(_lengths(batch))) if batch.shape[0] > 1 else 0 for batch in batches],
        )

    def _padded(self, grids: Grids, borders: Array) -> Array:
        lists, widths, starts, is_left, value = grids
        xp, item_shape = self._xp, lists.values.shape[1:]
        blank = xp.astype(xp.full((1, *item_shape), value), lists.values.dtype)
        values = xp.concat([blank, lists.values])
        padded = xp.repeat(blank, int(starts[-1]), axis=0)
        for batch, (a, b) in enumerate(pairwise(borders.tolist())):
            first, stop = lists.offsets[a:b, None], lists.offsets[a + 1 : b + 1, None]
            width = int(widths[batch])
            cells = (stop - width if is_left else first) + self._range(0, width)
            is_item = xp.astype((cells >= first) & (cells < stop), xp.int64)
            cells = xp.reshape((cells + 1) * is_item, (-1,))
            start = int(starts[batch])
            padded[start : start + cells.shape[0], ...] = xp.take(values, cells, axis=0)
        return padded

    def _range(self, start: int, stop: int) -> Array:
        return self._xp.arange(start, stop, dtype=self._xp.int64)

    def _offsets(self, lengths: Array) -> Array:
        return self._xp.cumulative_sum(lengths, include_initial=True)

    def _joined(self, pieces: Sequence[TensorTable]) -> TensorTable:
        xp = self._xp
        columns: dict[str, Column] = {}
        for name in pieces[0]:
            parts = [piece[name] for piece in pieces]
            if isinstance(parts[0], Ragged):
                offsets = self._offsets(xp.concat([_lengths(part.offsets) for part in parts]))
                columns[name] = Ragged._unchecked(
                    xp.concat([part.values for part in parts]), offsets
                )
            else:
                columns[name] = xp.concat(parts)
        return TensorTable._unchecked(columns, sum(piece.num_rows for piece in pieces))

    def _take(self, table: TensorTable, rows: Array) -> TensorTable:
        columns = {name: self._take_column(column, rows) for name, column in table.items()}
        return TensorTable._unchecked(columns, rows.shape[0])

    def _take_column(self, column: Column, rows: Array) -> Column:
        xp = self._xp
        if not isinstance(column, Ragged):
            return xp.take(column, rows, axis=0)
        lengths = xp.take(_lengths(column.offsets), rows)
        offsets = self._offsets(lengths)
        shifts = xp.repeat(xp.take(column.offsets, rows) - offsets[:-1], lengths)
        items = self._range(0, shifts.shape[0]) + shifts
        return Ragged._unchecked(xp.take(column.values, items, axis=0), offsets)


def _lengths(offsets: Array) -> Array:
    return offsets[1:] - offsets[:-1]
