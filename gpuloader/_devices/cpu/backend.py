"""The host's backends: one on the compiled kernels, and one on NumPy for small jobs."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from types import ModuleType
from typing import NamedTuple

import numpy as np

from gpuloader._base.memory import addresses_of, allocate_together, empty
from gpuloader._devices.base import BatchOffsets, Grids, Order, ShufflingBackend
from gpuloader._devices.cpu.copying import copy_runs
from gpuloader._kernels import compiled_kernels
from gpuloader._plan import Permutation
from gpuloader._table import AnyTable, Array, Schema, TensorTable
from gpuloader._table.arena import layout_of_schema
from gpuloader._table.rows import concat, copy_column, slice_rows, to_plain
from gpuloader._table.rows.gathering import Gatherer, GatherPiece, GatherWindow
from gpuloader._table.rows.order import Locator, permutation_rows
from gpuloader._table.rows.padding import pad_grids
from gpuloader._table.rows.taking import take_without_kernels


class HostCutter:
    """The host's `Cutter`. Wherever the host has an arena, the kernels are in use."""

    allocate_together = staticmethod(allocate_together)
    copy_runs = staticmethod(copy_runs)

    def restart(self, offsets: Array, borders: Array, outs: Array) -> Array:
        kernels = compiled_kernels()
        assert kernels is not None
        columns = len(borders)
        batches = borders.shape[1] - 1
        summary = np.empty((3, columns, batches), np.int64)
        kernels.restart_offsets(offsets, borders, outs, summary)
        return summary

    def pad_into(self, paddings: Array, borders: Array, widths: Array, starts: Array) -> None:
        kernels = compiled_kernels()
        assert kernels is not None
        kernels.pad(paddings, borders, widths, starts)


class _HostBackend:
    """The methods that the host's two backends share."""

    def concatenate_arrays(self, arrays: Sequence[Array]) -> Array:
        length = sum(map(len, arrays))
        return np.concatenate(arrays, out=empty((length,), arrays[0].dtype))

    def pad(self, columns: Sequence[Grids], borders: Array) -> list[Array]:
        return pad_grids(columns, borders)


class _KernelPiece(NamedTuple):
    """A staged piece, and the gatherer that staged it."""

    gatherer: Gatherer
    piece: GatherPiece


class _KernelWindow(NamedTuple):
    """Joined pieces, and what finds the piece of each of the window's rows."""

    gatherer: Gatherer
    pieces: GatherWindow
    locator: Locator


class KernelBackend(_HostBackend, ShufflingBackend[_KernelPiece, _KernelWindow]):
    """The backend on the compiled kernels. Its results are `ArenaTable`s.

    The `separate_columns` share no buffer with the others.
    """

    def __init__(
        self, kernels: ModuleType, schema: Schema, separate_columns: Collection[str] = ()
    ) -> None:
        self._kernels = kernels
        self._layout = layout_of_schema(schema)
        separate_names = tuple(name for name in separate_columns if name in schema)
        self._arenas = self._layout.arenas_separating(separate_names)

    def concatenate(self, pieces: Sequence[AnyTable], start: int, rows: int) -> TensorTable:
        tables, starts, stops = _ranges_in_pieces(pieces, start, rows)
        return self._gatherer_for(tables[0]).concatenate(tables, starts, stops, self._arenas)

    def stage(self, piece: AnyTable) -> _KernelPiece:
        gatherer = self._gatherer_for(piece)
        return _KernelPiece(gatherer, gatherer.stage(piece))

    def join(self, staged: Sequence[_KernelPiece], skip: int) -> _KernelWindow:
        gatherer = staged[0].gatherer
        pieces = [staged_piece.piece for staged_piece in staged]
        # The first piece starts before row 0 of the window, by the rows that are skipped.
        starts = np.cumsum([-skip, *(piece.rows for piece in pieces)], dtype=np.int64)
        return _KernelWindow(gatherer, gatherer.join(pieces), Locator(starts))

    def gather(self, window: _KernelWindow, order: Order, start: int, rows: int) -> TensorTable:
        pieces, rows_in_piece = window.locator.locate(_rows_at(order, start, rows))
        return window.gatherer.gather(window.pieces, pieces, rows_in_piece, self._arenas)

    def restart_offsets(self, offsets: Sequence[Array], borders: Array) -> list[BatchOffsets]:
        batches = len(borders) - 1
        # Each batch has an offset for each of its rows, and one more.
        results = [empty((len(column) - 1 + batches,), np.int64) for column in offsets]
        summary = np.empty((3, len(results), batches), np.int64)
        borders_by_column = np.tile(borders, (len(results), 1))
        self._kernels.restart_offsets(
            addresses_of(offsets), borders_by_column, addresses_of(results), summary
        )
        items, shortest, longest = summary.tolist()
        return list(map(BatchOffsets, results, items, shortest, longest))

    def _gatherer_for(self, piece: AnyTable) -> Gatherer:
        return Gatherer.for_table(self._kernels, self._layout, piece, makes_records=True)


class _NumpyWindow(NamedTuple):
    """Concatenated pieces. The window is their rows from `skip` on."""

    table: TensorTable
    skip: int


class NumpyBackend(_HostBackend, ShufflingBackend[AnyTable, _NumpyWindow]):
    """The backend on NumPy, for jobs that are too small to be worth loading the kernels."""

    def concatenate(self, pieces: Sequence[AnyTable], start: int, rows: int) -> TensorTable:
        tables, starts, stops = _ranges_in_pieces(pieces, start, rows)
        parts = [to_plain(part) for part in map(slice_rows, tables, starts, stops)]
        if len(parts) > 1:
            return concat(parts)
        # `concat` would return a single table without copying it.
        columns = {name: copy_column(column) for name, column in parts[0].items()}
        return TensorTable._unchecked(columns, rows)

    def stage(self, piece: AnyTable) -> AnyTable:
        return piece

    def join(self, staged: Sequence[AnyTable], skip: int) -> _NumpyWindow:
        return _NumpyWindow(concat(list(map(to_plain, staged))), skip)

    def gather(self, window: _NumpyWindow, order: Order, start: int, rows: int) -> TensorTable:
        table_rows = _rows_at(order, start, rows).astype(np.int64) + window.skip
        return take_without_kernels(window.table, table_rows)

    def restart_offsets(self, offsets: Sequence[Array], borders: Array) -> list[BatchOffsets]:
        return [_restart_with_numpy(column, borders) for column in offsets]


def _ranges_in_pieces(
    pieces: Sequence[AnyTable], start: int, rows: int
) -> tuple[list[AnyTable], list[int], list[int]]:
    """Find `rows` rows from `start` in the pieces laid end to end.

    Returns the pieces that have some of them, and where those start and stop in each.
    """
    tables, starts, stops = [], [], []
    first_row = 0  # of the current piece
    for piece in pieces:
        start_in_piece = max(start - first_row, 0)
        stop_in_piece = min(start + rows - first_row, piece.num_rows)
        if start_in_piece < stop_in_piece:
            tables.append(piece)
            starts.append(start_in_piece)
            stops.append(stop_in_piece)
        first_row += piece.num_rows
    return tables, starts, stops


def _rows_at(order: Order, start: int, rows: int) -> Array:
    """Return a new array of the rows that `order` has at positions `start` to `start + rows`."""
    if isinstance(order, Permutation):
        return permutation_rows(order, start, rows)
    return order[start : start + rows].copy()


def _restart_with_numpy(offsets: Array, borders: Array) -> BatchOffsets:
    batch_rows = np.diff(borders)
    batch_count = len(batch_rows)
    border_offsets = offsets[borders]

    # Two neighbouring batches both repeat the offset between them. So the result's entry `i`, in
    # batch `b`, comes from `offsets[i - b]`.
    batches = np.repeat(np.arange(batch_count), batch_rows + 1)
    sources = np.arange(len(batches)) - batches
    restarted = empty(batches.shape, np.int64)
    np.subtract(offsets[sources], border_offsets[batches], out=restarted)

    shortest = np.zeros(batch_count, np.int64)
    longest = np.zeros(batch_count, np.int64)
    has_rows = batch_rows > 0
    if has_rows.any():
        lengths = np.diff(offsets)
        first_rows = borders[:-1][has_rows]
        shortest[has_rows] = np.minimum.reduceat(lengths, first_rows)
        longest[has_rows] = np.maximum.reduceat(lengths, first_rows)
    items = np.diff(border_offsets)
    return BatchOffsets(restarted, items.tolist(), shortest.tolist(), longest.tolist())
