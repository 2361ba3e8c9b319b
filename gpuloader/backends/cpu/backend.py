"""The CPU backend: it allocates, and points the compiled kernels at the right memory."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuloader.backends.base import Grids, Order, Restarted
from gpuloader.backends.cpu import kernels
from gpuloader.backends.cpu.records import (
    address,
    addresses,
    deinterleaved,
    gathered,
    grouped,
    interleaved,
)
from gpuloader.errors import DataError
from gpuloader.plan import Permutation
from gpuloader.table import Array, Column, Field, Ragged, Schema, TensorTable
from gpuloader.table.memory import empty
from gpuloader.table.stored import records_of


class _Piece(NamedTuple):
    rows: int
    groups: list[list[Field]]
    arrays: list[Array]  # each group's records, each dense column, each list's values
    addresses: Array


class _Window(NamedTuple):
    pieces: Sequence[_Piece]  # keeps what `addresses` points at alive
    addresses: Array  # [array, piece]
    starts: Array  # each piece's first row, then the end
    guesses: Array
    shift: int


class CpuBackend:
    """Scalar columns of one width, and the spans of lists, are staged row by row, as records.

    A shuffled row then costs a few cache misses, not one for each column.
    """

    def __init__(self, schema: Schema) -> None:
        self._schema = schema
        self._lists = [field for field in schema.values() if field.is_list]
        self._dense = [field for field in schema.values() if field.shape and not field.is_list]
        self._groupings: dict[Any, list[list[Field]]] = {}

    def concatenate(self, pieces: Sequence[TensorTable], start: int, rows: int) -> TensorTable:
        runs, stop = [], start + rows
        for piece in pieces:
            if max(start, 0) < min(stop, piece.num_rows):
                runs.append((piece, max(start, 0), min(stop, piece.num_rows)))
            start, stop = start - piece.num_rows, stop - piece.num_rows
        columns: dict[str, Column] = dict.fromkeys(self._schema)
        for names in records_of(pieces[0]):
            records = [records_of(piece)[names][a:b] for piece, a, b in runs]
            columns.update(zip(names, deinterleaved(records), strict=True))
        for name, field in self._schema.items():
            if columns[name] is not None:
                continue
            if not field.is_list:
                columns[name] = _joined([piece[name][a:b] for piece, a, b in runs], field)
                continue
            offsets, values, row, total = empty((rows + 1,), np.int64), [], 0, 0
            for piece, a, b in runs:
                own = piece[name].offsets[a : b + 1]
                np.add(own, total - own[0], out=offsets[row : row + len(own)])
                values.append(piece[name].values[own[0] : own[-1]])
                row, total = row + b - a, total + len(values[-1])
            columns[name] = Ragged._trusted(_joined(values, field), offsets)
        return TensorTable._trusted(columns, rows)

    def stage(self, piece: TensorTable) -> _Piece:
        groups = self._groups(tuple(records_of(piece)))
        arrays = [_records(piece, group) for group in groups]
        arrays += [piece[field.name] for field in self._dense]
        arrays += [piece[field.name].values for field in self._lists]
        return _Piece(piece.num_rows, groups, arrays, addresses(arrays))

    def join(self, staged: Sequence[_Piece], skip: int) -> _Window:
        table = np.array([piece.addresses for piece in staged], np.int64).T.copy()
        starts = np.cumsum([-skip, *(piece.rows for piece in staged)], dtype=np.int64)
        # A coarse table finds nearly every row's piece in one step, where a search takes several.
        shift = (int(starts[-1]) // (64 * len(staged))).bit_length()
        guesses = np.searchsorted(starts, np.arange(0, starts[-1], 1 << shift), "right") - 1
        return _Window(staged, table, starts, guesses, shift)

    def gather(self, window: _Window, order: Order, start: int, rows: int) -> TensorTable:
        pieces, places = chosen = empty((2, rows), np.uint32)
        if isinstance(order, Permutation):
            permuted(order, start, places)
        else:
            places[:] = order[start : start + rows]
        kernels.locate(window.starts, window.guesses, window.shift, places, pieces)

        columns: dict[str, Column] = dict.fromkeys(self._schema)
        bases = iter(window.addresses)
        for group in window.pieces[0].groups:
            outs = gathered(next(bases), pieces, places, [field.dtype for field in group])
            columns.update((field.name, out) for field, out in zip(group, outs, strict=True))
        for field in self._dense:
            out = columns[field.name] = empty((rows, *field.shape), field.dtype)
            kernels.gather_dense(next(bases), *chosen, _item_bytes(field), address(out))
        for field in self._lists:
            spans, offsets = columns[field.name], empty((rows + 1,), np.int64)
            values = empty((kernels.count_items(spans), *field.shape), field.dtype)
            size = _item_bytes(field)
            kernels.gather_lists(next(bases), pieces, spans, size, address(values), offsets)
            columns[field.name] = Ragged._trusted(values, offsets)
        return TensorTable._trusted(columns, rows)

    def end_to_end(self, arrays: Sequence[Array]) -> Array:
        return _joined(list(arrays), Field("", arrays[0].dtype))

    def restart_offsets(self, offsets: Sequence[Array], borders: Array) -> list[Restarted]:
        restarted, batches = [], len(borders) - 1
        for each in offsets:
            out, summary = (
                empty((len(each) - 1 + batches,), np.int64),
                np.empty((3, batches), np.int64),
            )
            kernels.restart_offsets(each, borders, out, summary)
            restarted.append(Restarted(out, *summary.tolist()))
        return restarted

    def pad(self, columns: Sequence[Grids], borders: Array) -> list[Array]:
        return [padded_grids(column, borders) for column in columns]

    def _groups(self, kept: tuple[tuple[str, ...], ...]) -> list[list[Field]]:
        """The records that pieces come with, which are the same all pass, and those to make."""
        if kept not in self._groupings:
            by_width, taken = defaultdict(list), {name for names in kept for name in names}
            for field in self._schema.values():
                if field.is_list:
                    by_width[np.dtype("u8")].append(Field(field.name, np.dtype(np.int64)))
                elif not field.shape and field.name not in taken:
                    by_width[np.dtype(f"u{field.dtype.itemsize}")].append(field)
            given = [[self._schema[name] for name in names] for names in kept]
            self._groupings[kept] = given + grouped(by_width)
        return self._groupings[kept]


def permuted(order: Permutation, start: int, out: Array) -> Array:
    """Fill a uint32 array with what `order` has from position `start` on."""
    kernels.permute(order.size, np.array(order.keys, np.uint32), *order.grid, start, out)
    return out


def padded_grids(grids: Grids, borders: Array) -> Array:
    (values, offsets), widths, starts = (grids.lists.values, grids.lists.offsets), *grids[1:3]
    out = empty((int(starts[-1]), *values.shape[1:]), values.dtype)
    out.fill(grids.value)
    size = math.prod(values.shape[1:]) * values.itemsize
    where = borders, widths, starts, grids.is_left
    kernels.pad(address(values), offsets, size, *where, address(out))
    return out


def _joined(parts: list[Array], field: Field) -> Array:
    return np.concatenate(parts, out=empty((sum(map(len, parts)), *field.shape), field.dtype))


def _spans(name: str, lists: Ragged) -> Array:
    if len(lists.values) >= 1 << 31:
        raise DataError(
            f"column {name!r} has over 2**31 items in {len(lists)} rows, too many to shuffle "
            "at once; lower buffer_bytes"
        )
    spans = empty((len(lists),), np.int64)
    kernels.offsets_to_spans(lists.offsets, spans)
    return spans


def _records(piece: TensorTable, group: list[Field]) -> Array:
    if (kept := records_of(piece).get(tuple(field.name for field in group))) is not None:
        return kept
    columns = [
        _spans(name, piece[name]) if isinstance(piece[name], Ragged) else piece[name]
        for name in (field.name for field in group)
    ]
    return columns[0] if len(columns) == 1 else interleaved(columns)


def _item_bytes(field: Field) -> int:
    return math.prod(field.shape) * field.dtype.itemsize
