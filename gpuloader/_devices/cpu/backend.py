"""The CPU backend: it allocates, and points the compiled kernels at the right memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuloader._base.errors import DataError
from gpuloader._base.memory import empty
from gpuloader._devices.base import Grids, Order, Restarted
from gpuloader._kernels import gather as kernels
from gpuloader._plan import Permutation
from gpuloader._table import Array, Column, Field, Ragged, Schema, TensorTable, nested
from gpuloader._table.records import (
    Locator,
    addresses,
    deinterleaved,
    gathered,
    gathered_dense,
    gathered_lists,
    grouped,
    interleaved,
)
from gpuloader._table.rows.padding import padded_grids
from gpuloader._table.stored import records_of


class _Piece(NamedTuple):
    """`lengths` has, for each list column, the length of all its lists, or -1 if they differ."""

    rows: int
    lengths: tuple[int, ...]
    groups: list[list[Field]]
    scalars: list[Array]  # records
    spans: list[Array]  # records, for the lists of uneven length
    others: list[Array]  # each dense column, then each list's values
    addresses: Array


class _Window(NamedTuple):
    pieces: Sequence[_Piece]  # keeps what `addresses` points at alive
    addresses: Array  # [array, piece]
    locator: Locator


class CpuBackend:
    """Scalar columns of one width, and the spans of lists, are staged row by row, as records.

    A shuffled row then costs a few cache misses, not one for each column. Lists that are all
    equally long, as embeddings are, need no spans.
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
        groups, lists = self._groups(tuple(records_of(piece))), [piece[f.name] for f in self._lists]
        lengths = np.full(len(lists), -1)
        if lists and piece.num_rows:
            kernels.even_lengths(addresses(own.offsets for own in lists), piece.num_rows, lengths)
        others, spans = [piece[field.name] for field in self._dense], []
        for field, own, length in zip(self._lists, lists, lengths.tolist(), strict=True):
            others.append(own.values if length < 0 else own.values[own.offsets[0] :])
            spans += [_spans(field.name, own)] if length < 0 else []
        scalars = [_records(piece, group) for group in groups]
        return _staged(piece.num_rows, tuple(lengths.tolist()), groups, scalars, spans, others)

    def join(self, staged: Sequence[_Piece], skip: int) -> _Window:
        by_column = zip(*(piece.lengths for piece in staged), strict=True)
        lengths = tuple(each[0] if len(set(each)) == 1 else -1 for each in by_column)
        staged = [self._with_lengths(piece, lengths) for piece in staged]
        table = np.array([piece.addresses for piece in staged], np.int64).T.copy()
        starts = np.cumsum([-skip, *(piece.rows for piece in staged)], dtype=np.int64)
        return _Window(staged, table, Locator.of(starts))

    def gather(self, window: _Window, order: Order, start: int, rows: int) -> TensorTable:
        places, first = empty((rows,), np.uint32), window.pieces[0]
        if isinstance(order, Permutation):
            permuted(order, start, places)
        else:
            places[:] = order[start : start + rows]
        pieces = window.locator.locate(places)

        columns: dict[str, Column] = dict.fromkeys(self._schema)
        bases, spans = iter(window.addresses), list[Array]()
        for group in first.groups:
            outs = gathered(next(bases), pieces, places, [field.dtype for field in group])
            columns.update((field.name, out) for field, out in zip(group, outs, strict=True))
        for records in first.spans:
            spans += gathered(next(bases), pieces, places, [np.int64] * records[0].size)

        lengths = dict(zip((field.name for field in self._lists), first.lengths, strict=True))
        even = {}
        for field, own in zip(self._dense + self._lists, bases, strict=True):
            if lengths.get(field.name, 1) >= 0:
                even[field] = own
                continue
            columns[field.name] = gathered_lists(
                own, pieces, spans.pop(0), field.shape, field.dtype
            )
        likes = [((lengths.get(field.name, 1), *field.shape), field.dtype) for field in even]
        outs = gathered_dense(np.array(list(even.values())), pieces, places, likes)
        offsets = {length: np.arange(rows + 1) * length for length in set(first.lengths) - {-1}}
        for field, out in zip(even, outs, strict=True):
            values = out.reshape(rows * out.shape[1], *field.shape)
            columns[field.name] = nested(values, [offsets[out.shape[1]]] if field.is_list else [])
        return TensorTable._trusted(columns, rows)

    def end_to_end(self, arrays: Sequence[Array]) -> Array:
        return _joined(list(arrays), Field("", arrays[0].dtype))

    def restart_offsets(self, offsets: Sequence[Array], borders: Array) -> list[Restarted]:
        batches = len(borders) - 1
        outs = [empty((len(each) - 1 + batches,), np.int64) for each in offsets]
        summary = np.empty((len(outs), 3, batches), np.int64)
        kernels.restart_offsets(addresses(offsets), borders, addresses(outs), summary)
        return [Restarted(out, *own) for out, own in zip(outs, summary.tolist(), strict=True)]

    def pad(self, columns: Sequence[Grids], borders: Array) -> list[Array]:
        return [padded_grids(column, borders) for column in columns]

    def _with_lengths(self, piece: _Piece, lengths: tuple[int, ...]) -> _Piece:
        """With spans for the lists that are even here, but not in the whole window."""
        if piece.lengths == lengths:
            return piece
        known = (column for each in piece.spans for column in each.reshape(piece.rows, -1).T)
        spans = [
            next(known).copy() if own < 0 else _even_spans(field.name, piece.rows, own)
            for field, own, length in zip(self._lists, piece.lengths, lengths, strict=True)
            if length < 0
        ]
        return _staged(piece.rows, lengths, piece.groups, piece.scalars, spans, piece.others)

    def _groups(self, kept: tuple[tuple[str, ...], ...]) -> list[list[Field]]:
        """The records that pieces come with, which are the same all pass, and those to make."""
        if kept not in self._groupings:
            by_width, taken = defaultdict(list), {name for names in kept for name in names}
            for field in self._schema.values():
                if not (field.is_list or field.shape or field.name in taken):
                    by_width[np.dtype(f"u{field.dtype.itemsize}")].append(field)
            given = [[self._schema[name] for name in names] for names in kept]
            self._groupings[kept] = given + grouped(by_width)
        return self._groupings[kept]


def _staged(
    rows: int,
    lengths: tuple[int, ...],
    groups: list[list[Field]],
    scalars: list[Array],
    spans: list[Array],
    others: list[Array],
) -> _Piece:
    spans = list(map(_as_records, grouped({np.dtype(np.int64): spans})))
    return _Piece(
        rows, lengths, groups, scalars, spans, others, addresses(scalars + spans + others)
    )


def permuted(order: Permutation, start: int, out: Array) -> Array:
    """Fill a uint32 array with what `order` has from position `start` on."""
    kernels.permute(order.size, np.array(order.keys, np.uint32), *order.grid, start, out)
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


def _even_spans(name: str, rows: int, length: int) -> Array:
    return _spans(name, Ragged._trusted(range(rows * length), np.arange(rows + 1) * length))


def _records(piece: TensorTable, group: list[Field]) -> Array:
    kept = records_of(piece).get(tuple(field.name for field in group))
    return _as_records([piece[field.name] for field in group]) if kept is None else kept


def _as_records(columns: list[Array]) -> Array:
    return columns[0] if len(columns) == 1 else interleaved(columns)
