"""A backend in plain array-API code. It is slow and short, and the kernels are tested on it."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

from gpuloader._devices.base import BatchOffsets, Grids, Order, ShufflingBackend
from gpuloader._plan import Permutation
from gpuloader._table import AnyTable, Array, Column, Ragged, TensorTable
from gpuloader._table.rows import to_plain


class ReferenceBackend(ShufflingBackend[AnyTable, TensorTable]):
    """Copies numbers and flat lists of them with the array namespace `xp`."""

    def __init__(self, xp: Any) -> None:
        self._xp = xp

    def concatenate(self, pieces: Sequence[AnyTable], start: int, rows: int) -> TensorTable:
        whole = self._concat_tables(list(map(to_plain, pieces)))
        return self._take(whole, self._arange(start, start + rows))

    def stage(self, piece: AnyTable) -> AnyTable:
        return piece

    def join(self, staged: Sequence[AnyTable], skip: int) -> TensorTable:
        rows = sum(piece.num_rows for piece in staged) - skip
        return self.concatenate(staged, skip, rows)

    def gather(self, window: TensorTable, order: Order, start: int, rows: int) -> TensorTable:
        if isinstance(order, Permutation):
            chosen = order.at(self._arange(start, start + rows), self._xp)
        else:
            chosen = self._xp.asarray(order[start : start + rows].astype("int64"))
        return self._take(window, chosen)

    def concatenate_arrays(self, arrays: Sequence[Array]) -> Array:
        return self._xp.concat(arrays)

    def restart_offsets(self, offsets: Sequence[Array], borders: Array) -> list[BatchOffsets]:
        return [self._restart_column(column, borders) for column in offsets]

    def pad(self, columns: Sequence[Grids], borders: Array) -> list[Array]:
        return [self._pad_column(column, borders) for column in columns]

    def _restart_column(self, offsets: Array, borders: Array) -> BatchOffsets:
        xp = self._xp
        batches, items, shortest, longest = [], [], [], []
        for start, stop in pairwise(borders.tolist()):
            batch = offsets[start : stop + 1] - offsets[start]
            has_rows = stop > start
            batches.append(batch)
            items.append(int(batch[-1]))
            shortest.append(int(xp.min(_lengths(batch))) if has_rows else 0)
            longest.append(int(xp.max(_lengths(batch))) if has_rows else 0)
        return BatchOffsets(xp.concat(batches), items, shortest, longest)

    def _pad_column(self, grids: Grids, borders: Array) -> Array:
        xp = self._xp
        lists = grids.lists
        item_shape = lists.values.shape[1:]
        blank = xp.astype(xp.full((1, *item_shape), grids.value), lists.values.dtype)
        values = xp.concat([blank, lists.values])  # index 0 is the padding
        result = xp.repeat(blank, int(grids.starts[-1]), axis=0)
        for batch, (first_row, stop_row) in enumerate(pairwise(borders.tolist())):
            width = int(grids.widths[batch])
            list_starts = lists.offsets[first_row:stop_row, None]
            list_stops = lists.offsets[first_row + 1 : stop_row + 1, None]
            first_items = list_stops - width if grids.is_left else list_starts
            items = first_items + self._arange(0, width)  # for each cell of the batch's grid
            is_in_list = (items >= list_starts) & (items < list_stops)
            indices = xp.reshape(xp.where(is_in_list, items + 1, xp.zeros_like(items)), (-1,))
            start = int(grids.starts[batch])
            result[start : start + indices.shape[0], ...] = xp.take(values, indices, axis=0)
        return result

    def _arange(self, start: int, stop: int) -> Array:
        return self._xp.arange(start, stop, dtype=self._xp.int64)

    def _offsets_of(self, lengths: Array) -> Array:
        return self._xp.cumulative_sum(lengths, include_initial=True)

    def _concat_tables(self, pieces: Sequence[TensorTable]) -> TensorTable:
        xp = self._xp
        columns: dict[str, Column] = {}
        for name in pieces[0]:
            parts = [piece[name] for piece in pieces]
            if isinstance(parts[0], Ragged):
                values = xp.concat([part.values for part in parts])
                lengths = xp.concat([_lengths(part.offsets) for part in parts])
                columns[name] = Ragged._unchecked(values, self._offsets_of(lengths))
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
        offsets = self._offsets_of(lengths)
        old_starts = xp.take(column.offsets, rows)
        shifts = xp.repeat(old_starts - offsets[:-1], lengths)
        items = self._arange(0, shifts.shape[0]) + shifts
        return Ragged._unchecked(xp.take(column.values, items, axis=0), offsets)


def _lengths(offsets: Array) -> Array:
    return offsets[1:] - offsets[:-1]
