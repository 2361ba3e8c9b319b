"""The host's backends: one on the compiled kernels, and one on NumPy for small jobs."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from gpuloader._base.memory import addresses_of, allocate_together, empty
from gpuloader._devices.base import Grids, Order, Restarted
from gpuloader._devices.cpu.copying import copy_runs
from gpuloader._kernels import compiled_kernels
from gpuloader._plan import Permutation
from gpuloader._table import Array, Schema, TensorTable
from gpuloader._table.arena import layout_of_schema
from gpuloader._table.rows import concat, copy_column, slice_rows, to_plain
from gpuloader._table.rows.gathering import Gatherer, GatherSource, GatherSources
from gpuloader._table.rows.order import Locator, permuted
from gpuloader._table.rows.padding import pad_grids
from gpuloader._table.rows.taking import take_with_arrays


class HostCutter:
    """The kernels are in use wherever there is an arena on the host."""

    allocate_together = staticmethod(allocate_together)
    copy_runs = staticmethod(copy_runs)

    def restart(self, offsets: Array, borders: Array, outs: Array) -> Array:
        kernels: Any = compiled_kernels()
        summary = np.empty((3, len(borders), borders.shape[1] - 1), np.int64)
        kernels.restart_offsets(offsets, borders, outs, summary)
        return summary

    def pad_into(self, paddings: Array, borders: Array, widths: Array, starts: Array) -> None:
        kernels: Any = compiled_kernels()
        kernels.pad(paddings, borders, widths, starts)


class _HostBackend:
    def end_to_end(self, arrays: Sequence[Array]) -> Array:
        return np.concatenate(arrays, out=empty((sum(map(len, arrays)),), arrays[0].dtype))

    def pad(self, columns: Sequence[Grids], borders: Array) -> list[Array]:
        return pad_grids(columns, borders)


class _KernelPiece(NamedTuple):
    gatherer: Gatherer
    piece: GatherSource


class _KernelWindow(NamedTuple):
    gatherer: Gatherer
    pieces: GatherSources
    locator: Locator


class KernelBackend(_HostBackend):
    """Its tables are arenas. The columns in `kept_apart` share none with the others."""

    def __init__(
        self, kernels: ModuleType, schema: Schema, kept_apart: Collection[str] = ()
    ) -> None:
        self._kernels = kernels
        self._layout = layout_of_schema(schema)
        self._arenas = self._layout.arenas_apart(
            tuple(name for name in kept_apart if name in schema)
        )

    def concatenate(self, pieces: Sequence[TensorTable], start: int, rows: int) -> TensorTable:
        tables, starts, stops = map(list, zip(*_slices(pieces, start, rows), strict=True))
        return self._gatherer(tables[0]).concatenate(tables, starts, stops, self._arenas)

    def stage(self, piece: TensorTable) -> _KernelPiece:
        gatherer = self._gatherer(piece)
        return _KernelPiece(gatherer, gatherer.stage(piece))

    def join(self, staged: Sequence[_KernelPiece], skip: int) -> _KernelWindow:
        gatherer, pieces = staged[0].gatherer, [each.piece for each in staged]
        starts = np.cumsum([-skip, *(piece.rows for piece in pieces)], dtype=np.int64)
        return _KernelWindow(gatherer, gatherer.join(pieces), Locator(starts))

    def gather(self, window: _KernelWindow, order: Order, start: int, rows: int) -> TensorTable:
        which, places = window.locator.locate(_rows_at(order, start, rows))
        return window.gatherer.gather(window.pieces, which, places, self._arenas)

    def restart_offsets(self, offsets: Sequence[Array], borders: Array) -> list[Restarted]:
        batches = len(borders) - 1
        outs = [empty((len(each) - 1 + batches,), np.int64) for each in offsets]
        summary = np.empty((3, len(outs), batches), np.int64)
        all_borders = np.tile(borders, (len(outs), 1))
        self._kernels.restart_offsets(
            addresses_of(offsets), all_borders, addresses_of(outs), summary
        )
        return list(map(Restarted, outs, *summary.tolist()))

    def _gatherer(self, piece: TensorTable) -> Gatherer:
        return Gatherer.of(self._kernels, self._layout, piece, stages=True)


class _NumpyWindow(NamedTuple):
    table: TensorTable
    skip: int


class NumpyBackend(_HostBackend):
    def concatenate(self, pieces: Sequence[TensorTable], start: int, rows: int) -> TensorTable:
        parts = [to_plain(slice_rows(*each)) for each in _slices(pieces, start, rows)]
        if len(parts) > 1:
            return concat(parts)
        return TensorTable._unchecked(
            {name: copy_column(column) for name, column in parts[0].items()}, rows
        )

    def stage(self, piece: TensorTable) -> TensorTable:
        return piece

    def join(self, staged: Sequence[TensorTable], skip: int) -> _NumpyWindow:
        return _NumpyWindow(concat(list(map(to_plain, staged))), skip)

    def gather(self, window: _NumpyWindow, order: Order, start: int, rows: int) -> TensorTable:
        places = _rows_at(order, start, rows).astype(np.int64) + window.skip
        return take_with_arrays([window.table], places, places)

    def restart_offsets(self, offsets: Sequence[Array], borders: Array) -> list[Restarted]:
        return [_restart_with_numpy(each, borders) for each in offsets]


def _slices(
    pieces: Sequence[TensorTable], start: int, rows: int
) -> list[tuple[TensorTable, int, int]]:
    """The pieces that have some of those rows, each with where they start and stop in it."""
    slices, stop = [], start + rows
    for piece in pieces:
        if max(start, 0) < min(stop, piece.num_rows):
            slices.append((piece, max(start, 0), min(stop, piece.num_rows)))
        start, stop = start - piece.num_rows, stop - piece.num_rows
    return slices


def _rows_at(order: Order, start: int, rows: int) -> Array:
    if isinstance(order, Permutation):
        return permuted(order, start, rows)
    return order[start : start + rows].copy()


def _restart_with_numpy(offsets: Array, borders: Array) -> Restarted:
    sizes, origins = np.diff(borders), offsets[borders]
    batches = np.repeat(np.arange(len(sizes)), sizes + 1)
    restarted = empty(batches.shape, np.int64)
    np.subtract(offsets[np.arange(len(batches)) - batches], origins[batches], out=restarted)

    extremes, has_rows = np.zeros((2, len(sizes)), np.int64), sizes > 0
    if has_rows.any():
        lengths, firsts = np.diff(offsets), borders[:-1][has_rows]
        extremes[0, has_rows] = np.minimum.reduceat(lengths, firsts)
        extremes[1, has_rows] = np.maximum.reduceat(lengths, firsts)
    return Restarted(restarted, np.diff(origins).tolist(), *extremes.tolist())
