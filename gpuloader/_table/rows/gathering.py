"""Copying chosen rows of many tables into one, with a few kernel calls however wide they are.

For a shuffle, each table is first **staged**: its scalar columns, and the spans of its lists, are
rewritten row by row as records. Lists that are all equally long, as embeddings are, need no spans.
"""

from __future__ import annotations

from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gpuloader._base.errors import DataError
from gpuloader._base.memory import Arenas, addresses_of, allocate_together, round_up
from gpuloader._kernels.records import GROUP, MAX_RECORD_BYTES, MAX_SPAN, TILE
from gpuloader._table.arena import ArenaTable, ArrayLayout, as_arena
from gpuloader._table.ragged import Array
from gpuloader._table.row_major import records_of
from gpuloader._table.tensor_table import TensorTable

_SPAN_BYTES = 8
_TURN_BYTES = 16 << 20


class GatherSource(NamedTuple):
    """A table as the kernels read it. Its arrays have addresses."""

    rows: int
    arrays: Array
    records: Array  # by group
    span_records: Array | None
    even_lengths: Array  # for each column of lists, the length that all have, or -1
    owners: tuple[object, ...]


class GatherSources(NamedTuple):
    """Several pieces. Each matrix of addresses has a column for each of them."""

    pieces: Sequence[GatherSource]  # keeps what the addresses point at alive
    arrays: Array
    records: Array
    span_records: Array | None
    even_lengths: Array  # by array


class Gatherer:
    """For tables of one layout, which come with the same `stored_records`.

    Unless it `stages` them, their other scalar columns are read one by one where they lie.
    """

    def __init__(
        self,
        kernels: ModuleType,
        layout: ArrayLayout,
        stored_records: tuple[tuple[str, ...], ...],
        stages: bool,
    ) -> None:
        self._kernels, self._layout, self._stages = kernels, layout, stages
        self._stored_names = {name for names in stored_records for name in names}
        stored = [layout.indices_of(names) for names in stored_records]
        self._stored_members = np.concatenate([np.zeros(0, np.int64), *stored])
        is_loose = layout.is_scalar.copy()
        is_loose[self._stored_members] = False
        loose = np.flatnonzero(is_loose)

        made = []
        for width in np.unique(layout.item_bytes[loose]).tolist():
            made += _in_groups(
                loose[layout.item_bytes[loose] == width], width if stages else MAX_RECORD_BYTES
            )
        single = [members for members in made if len(members) == 1]
        made = [members for members in made if len(members) > 1]
        groups = [*stored, *single, *made]
        self._groups = _described(groups, [layout.item_bytes[members[0]] for members in groups])
        self._members = np.concatenate([np.zeros(0, np.int64), *groups])
        self._stored_groups, self._made_groups = (
            self._groups[: len(stored)],
            self._groups[len(stored) + len(single) :],
        )
        self._record_bytes = int(self._made_groups["width"] @ self._made_groups["count"])
        self._singles = np.array([members[0] for members in single], np.int64)

        self._others = np.flatnonzero(~layout.is_scalar)
        self._offsets = np.flatnonzero(layout.is_offsets)
        self._span_bytes = np.full(len(self._offsets), _SPAN_BYTES)
        self._lists = np.flatnonzero(layout.is_offsets & layout.is_outermost)
        span_groups = _in_groups(self._lists, _SPAN_BYTES)
        self._span_groups = _described(span_groups, [_SPAN_BYTES] * len(span_groups))
        self._kept = np.concatenate([self._singles, np.setdiff1d(self._others, self._lists)])
        self._unstored = np.setdiff1d(np.arange(len(layout.arrays)), self._stored_members)

    @classmethod
    def of(
        cls, kernels: ModuleType, layout: ArrayLayout, table: TensorTable, stages: bool
    ) -> Gatherer:
        """The one for tables like this one. It is made once."""
        key = cls, tuple(records_of(table)), stages
        if key not in layout.plans:
            layout.plans[key] = cls(kernels, layout, key[1], stages)
        return layout.plans[key]

    def describe(self, table: TensorTable) -> ArenaTable:
        return as_arena(table, self._layout, self._stored_names)

    def stage(self, table: TensorTable) -> GatherSource:
        """The piece keeps alive only what it needs of the table, which must have rows.

        If it `stages`, an arena is used up: its columns are freed as they become records.
        """
        arena, rows, stored = (
            self.describe(table),
            table.num_rows,
            tuple(records_of(table).values()),
        )
        self._require_spans_fit(arena)
        records = [addresses_of(stored), arena.addresses[self._singles]]
        owners: tuple[object, ...] = stored, arena.owners[self._kept]
        for groups in self._in_turns(rows):
            made, buffer = self._interleave(groups, arena.addresses[self._members], rows)
            records.append(made)
            owners += (buffer,)
            stop = groups["first"][-1] + groups["count"][-1]
            arena.owners[self._members[groups["first"][0] : stop]] = None

        even_lengths = np.full(len(self._lists), -1)
        piece = GatherSource(
            rows, arena.addresses, np.concatenate(records), None, even_lengths, owners
        )
        if self._stages and len(self._lists):
            self._kernels.find_even_lengths(arena.addresses[self._lists], rows, even_lengths)
            if len(self._lists) > 1 and even_lengths.min() < 0:
                return self._with_spans(piece)
        return piece._replace(owners=(*owners, arena.owners[self._lists]))

    def join(self, pieces: Sequence[GatherSource]) -> GatherSources:
        span_records, even_lengths = None, np.full(len(self._layout.arrays), -1)
        if self._stages and len(self._lists):
            lengths = np.array([piece.even_lengths for piece in pieces])
            common = np.where((lengths == lengths[0]).all(axis=0), lengths[0], -1)
            even_lengths[self._lists] = common
            if len(self._lists) > 1 and common.min() < 0:
                pieces = list(map(self._with_spans, pieces))
                span_records = _by_piece([piece.span_records for piece in pieces])
        arrays = _by_piece([piece.arrays for piece in pieces])
        records = _by_piece([piece.records for piece in pieces])
        return GatherSources(pieces, arrays, records, span_records, even_lengths)

    def gather(
        self, joined: GatherSources, which: Array, rows: Array, arenas: Arenas | None = None
    ) -> ArenaTable:
        """Row `rows[i]` of piece `which[i]`, for each `i`. Both are uint32, and not empty."""
        kernels, layout, count = self._kernels, self._layout, len(rows)
        lengths, spans = np.zeros((2, len(layout.arrays)), np.int64)
        lengths += count
        if len(self._offsets):
            spans[self._offsets], _scratch = _room(self._span_bytes, count)
            has_spans = joined.span_records is not None
            if has_spans:
                kernels.gather_records(
                    self._span_groups, joined.span_records, which, rows, spans[self._lists]
                )
            kernels.measure_rows(
                layout.arrays,
                joined.arrays,
                joined.even_lengths,
                has_spans,
                which,
                rows,
                spans,
                lengths,
            )
        table = layout.allocate(lengths, count, arenas)
        if len(self._groups):
            kernels.gather_records(
                self._groups, joined.records, which, rows, table.addresses[self._members]
            )
        if len(self._others):
            kernels.gather_arrays(
                layout.arrays, self._others, joined.arrays, which, rows, spans, table.addresses
            )
        return table

    def concatenate(
        self,
        tables: Sequence[TensorTable],
        starts: list[int],
        stops: list[int],
        arenas: Arenas | None = None,
    ) -> ArenaTable:
        """Rows `starts[i]` to `stops[i]` of each table, end to end. None of those may be empty."""
        kernels, layout = self._kernels, self._layout
        described = list(map(self.describe, tables))
        bases = _by_piece([table.addresses for table in described])
        array_starts, array_stops = np.empty((2, *bases.shape), np.int64)
        array_starts[:], array_stops[:] = starts, stops
        lengths = np.empty(len(layout.arrays), np.int64)
        kernels.measure_slices(layout.arrays, bases, array_starts, array_stops, lengths)
        table = layout.allocate(lengths, sum(stops) - sum(starts), arenas)
        kernels.copy_slices(
            layout.arrays, self._unstored, bases, array_starts, array_stops, table.addresses
        )
        if len(self._stored_groups):
            records = _by_piece([addresses_of(records_of(each).values()) for each in tables])
            which = np.repeat(np.arange(len(tables), dtype=np.uint32), np.subtract(stops, starts))
            rows = np.concatenate(
                [np.arange(*ends, dtype=np.uint32) for ends in zip(starts, stops, strict=True)]
            )
            kernels.gather_records(
                self._stored_groups, records, which, rows, table.addresses[self._members]
            )
        return table

    def _in_turns(self, rows: int) -> list[Array]:
        """The groups to make, a few at a time if they are large."""
        turns = min(self._record_bytes * rows // _TURN_BYTES + 1, len(self._made_groups))
        return (
            np.array_split(self._made_groups, turns) if turns > 1 else [self._made_groups] * turns
        )

    def _interleave(self, groups: Array, columns: Array, rows: int) -> tuple[Array, pa.Buffer]:
        records, buffer = _room(groups["width"] * groups["count"], rows)
        self._kernels.interleave(groups, columns, rows, records)
        return records, buffer

    def _with_spans(self, piece: GatherSource) -> GatherSource:
        if piece.span_records is not None:
            return piece
        spans, _scratch = _room(np.full(len(self._lists), _SPAN_BYTES), piece.rows)
        self._kernels.offsets_to_spans(piece.arrays[self._lists], piece.rows, spans)
        records, buffer = self._interleave(self._span_groups, spans, piece.rows)
        return piece._replace(span_records=records, owners=(*piece.owners, buffer))

    def _require_spans_fit(self, table: ArenaTable) -> None:
        if table.lengths.max() >= MAX_SPAN:
            longest = int(table.lengths.argmax())
            name = next(
                name for name, (_, indices) in self._layout.columns.items() if longest in indices
            )
            raise DataError(
                f"column {name!r} has over 2**31 items in {table.num_rows} rows, too many to "
                "shuffle at once; lower buffer_bytes"
            )


def _in_groups(members: Array, width: int) -> list[Array]:
    """Equal groups that are narrow enough for the kernels."""
    return (
        np.array_split(members, -(-len(members) * width // MAX_RECORD_BYTES))
        if len(members)
        else []
    )


def _described(groups: list[Array], widths: list[int]) -> Array:
    described = np.zeros(len(groups), GROUP)
    described["width"], described["count"] = widths, list(map(len, groups))
    described["first"] = described["count"].cumsum() - described["count"]
    return described


def _room(row_bytes: Array, rows: int) -> tuple[Array, pa.Buffer]:
    """The addresses of arrays with whole tiles of rows, and the buffer that they lie in."""
    return allocate_together(row_bytes * round_up(rows, TILE))


def _by_piece(addresses: list[Array]) -> Array:
    return np.array(addresses).T.copy()
