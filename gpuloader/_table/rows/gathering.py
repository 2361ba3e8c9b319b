"""Copies chosen rows of many tables into one, with a few kernel calls however wide they are.

For a shuffle, each table is first **staged**: its scalar columns are rewritten row by row as
**records**, so that a random row costs few cache misses. A **group** is the columns of one width
that share an array of records.

A **span** is the start and the length of a list, in one word. The spans of a table's list columns
become records too. Lists that are all equally long, as embeddings are, need no spans.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from types import ModuleType
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gpuloader._base.errors import DataError
from gpuloader._base.memory import Arenas, addresses_of, allocate_together, round_up
from gpuloader._kernels.records import GROUP, MAX_RECORD_BYTES, MAX_SPAN, TILE_ROWS
from gpuloader._table.arena import ArenaTable, ArrayLayout, as_arena
from gpuloader._table.ragged import Array
from gpuloader._table.row_major import AnyTable, records_of

_SPAN_BYTES = 8
_UNEVEN = -1  # in the place of the one length that all of a column's lists have
# Staging makes about this many bytes of records, and frees their columns, before it makes more.
_STAGING_ROUND_BYTES = 16 << 20


class GatherPiece(NamedTuple):
    """A staged table, as the addresses that the kernels read."""

    rows: int
    arrays: Array  # the address of each flat array
    records: Array  # the address of each group's records
    span_records: Array | None  # the address of each group of spans, once those are made
    even_lengths: Array  # for each list column, the length that all its lists have, or `_UNEVEN`
    owners: tuple[object, ...]  # keeps what the addresses point at alive


class GatherWindow(NamedTuple):
    """The addresses of several staged pieces, as matrices with a column for each piece."""

    pieces: Sequence[GatherPiece]  # keeps what the addresses point at alive
    arrays: Array
    records: Array
    span_records: Array | None
    even_lengths: Array  # for each flat array, the length that all pieces share, or `_UNEVEN`


class Gatherer:
    """Stages, joins and gathers tables of one layout.

    Args:
        stored_records: The columns of each array of records that the tables already have.
        makes_records: Whether `stage` rewrites the other scalar columns as records. If not, they
            are read one by one where they lie.
    """

    def __init__(
        self,
        kernels: ModuleType,
        layout: ArrayLayout,
        stored_records: tuple[tuple[str, ...], ...],
        makes_records: bool,
    ) -> None:
        self._kernels = kernels
        self._layout = layout
        self._makes_records = makes_records
        self._stored_names = {name for names in stored_records for name in names}

        # The groups of scalars come in this order: stored ones, single columns, and new ones.
        stored = [layout.indices_of(names) for names in stored_records]
        stored_arrays = _concat_indices(stored)
        others = _group_other_scalars(layout, stored_arrays, makes_records)
        single = [group for group in others if len(group) == 1]
        new = [group for group in others if len(group) > 1]
        groups = [*stored, *single, *new]
        widths = [layout.item_bytes[group[0]] for group in groups]
        self._groups = _describe_groups(groups, widths)
        self._stored_groups = self._groups[: len(stored)]
        self._new_groups = self._groups[len(stored) + len(single) :]
        self._new_record_bytes = int(self._new_groups["width"] @ self._new_groups["count"])

        # These are indices of flat arrays in the layout.
        self._grouped_arrays = _concat_indices(groups)
        self._single_scalars = _concat_indices(single)
        self._non_scalars = np.flatnonzero(~layout.is_scalar)
        self._all_offsets = np.flatnonzero(layout.is_offsets)
        self._outer_offsets = np.flatnonzero(layout.is_offsets & layout.is_outermost)
        self._not_stored = np.setdiff1d(np.arange(len(layout.arrays)), stored_arrays)
        never_in_spans = np.setdiff1d(self._non_scalars, self._outer_offsets)
        self._read_in_place = np.concatenate([self._single_scalars, never_in_spans])

        self._span_widths = np.full(len(self._all_offsets), _SPAN_BYTES)
        span_groups = _split_into_groups(self._outer_offsets, _SPAN_BYTES)
        self._span_groups = _describe_groups(span_groups, [_SPAN_BYTES] * len(span_groups))

    @classmethod
    def for_table(
        cls, kernels: ModuleType, layout: ArrayLayout, table: AnyTable, makes_records: bool
    ) -> Gatherer:
        """Return the gatherer for tables that have the form of `table`. It is made only once."""
        stored_records = tuple(records_of(table))
        cache_key = "gatherer", stored_records, makes_records
        if cache_key not in layout.derived:
            layout.derived[cache_key] = cls(kernels, layout, stored_records, makes_records)
        return layout.derived[cache_key]

    def stage(self, table: AnyTable) -> GatherPiece:
        """Prepare a table, which must have rows, for `join`. The result keeps only what it needs.

        With `makes_records`, an `ArenaTable` is used up: columns are freed as they become records.
        """
        arena = self._as_arena(table)
        self._require_spans_fit(arena)
        rows = table.num_rows
        stored = tuple(records_of(table).values())
        # A single column is its own array of records.
        records = [addresses_of(stored), arena.addresses[self._single_scalars]]
        owners: tuple[object, ...] = (stored, arena.owners[self._read_in_place])
        for groups in self._new_groups_by_round(rows):
            addresses, buffer = self._interleave(
                groups, arena.addresses[self._grouped_arrays], rows
            )
            records.append(addresses)
            owners += (buffer,)
            start = groups["first"][0]
            stop = groups["first"][-1] + groups["count"][-1]
            arena.owners[self._grouped_arrays[start:stop]] = None  # frees those columns

        even_lengths = np.full(len(self._outer_offsets), _UNEVEN)
        piece = GatherPiece(
            rows=rows,
            arrays=arena.addresses,
            records=np.concatenate(records),
            span_records=None,
            even_lengths=even_lengths,
            owners=owners,
        )
        if self._makes_records and len(self._outer_offsets):
            offsets = arena.addresses[self._outer_offsets]
            self._kernels.find_uniform_lengths(offsets, rows, even_lengths)
            if _need_span_records(even_lengths):
                return self._with_span_records(piece)
        return piece._replace(owners=(*owners, arena.owners[self._outer_offsets]))

    def join(self, pieces: Sequence[GatherPiece]) -> GatherWindow:
        """Collect the addresses of staged pieces, so that `gather` can read from any of them."""
        span_records = None
        even_lengths = np.full(len(self._layout.arrays), _UNEVEN)
        if self._makes_records and len(self._outer_offsets):
            lengths = np.array([piece.even_lengths for piece in pieces])
            all_pieces_agree = (lengths == lengths[0]).all(axis=0)
            common_lengths = np.where(all_pieces_agree, lengths[0], _UNEVEN)
            even_lengths[self._outer_offsets] = common_lengths
            if _need_span_records(common_lengths):
                pieces = list(map(self._with_span_records, pieces))
                span_records = _address_matrix([piece.span_records for piece in pieces])
        arrays = _address_matrix([piece.arrays for piece in pieces])
        records = _address_matrix([piece.records for piece in pieces])
        return GatherWindow(pieces, arrays, records, span_records, even_lengths)

    def gather(
        self, window: GatherWindow, pieces: Array, rows: Array, arenas: Arenas | None = None
    ) -> ArenaTable:
        """Copy row `rows[i]` of piece `pieces[i]`, for each `i`. Both are uint32, and not empty."""
        kernels, layout = self._kernels, self._layout
        # For each flat array: its length in the result, and the address of the chosen rows' spans.
        lengths = np.full(len(layout.arrays), len(rows), np.int64)
        spans = np.zeros(len(layout.arrays), np.int64)
        if len(self._all_offsets):
            # `_spans_buffer` keeps the spans alive until this method returns.
            span_addresses, _spans_buffer = _allocate_tiles(self._span_widths, len(rows))
            spans[self._all_offsets] = span_addresses
            has_span_records = window.span_records is not None
            if has_span_records:
                kernels.gather_records(
                    self._span_groups, window.span_records, pieces, rows, spans[self._outer_offsets]
                )
            kernels.measure_rows(
                layout.arrays,
                window.arrays,
                window.even_lengths,
                has_span_records,
                pieces,
                rows,
                spans,
                lengths,
            )
        result = layout.allocate(lengths, len(rows), arenas)
        if len(self._groups):
            targets = result.addresses[self._grouped_arrays]
            kernels.gather_records(self._groups, window.records, pieces, rows, targets)
        if len(self._non_scalars):
            kernels.gather_arrays(
                layout.arrays,
                self._non_scalars,
                window.arrays,
                pieces,
                rows,
                spans,
                result.addresses,
            )
        return result

    def concatenate(
        self,
        tables: Sequence[AnyTable],
        starts: list[int],
        stops: list[int],
        arenas: Arenas | None = None,
    ) -> ArenaTable:
        """Copy rows `starts[i]` to `stops[i]` of each table, end to end. No range may be empty."""
        kernels, layout = self._kernels, self._layout
        arena_tables = list(map(self._as_arena, tables))  # they keep `sources` valid
        sources = _address_matrix([table.addresses for table in arena_tables])
        # The kernel turns these ranges of rows into each flat array's range of items.
        array_starts, array_stops = np.empty((2, *sources.shape), np.int64)
        array_starts[:] = starts
        array_stops[:] = stops
        lengths = np.empty(len(layout.arrays), np.int64)
        kernels.measure_slices(layout.arrays, sources, array_starts, array_stops, lengths)
        result = layout.allocate(lengths, sum(stops) - sum(starts), arenas)
        kernels.copy_slices(
            layout.arrays, self._not_stored, sources, array_starts, array_stops, result.addresses
        )
        if len(self._stored_groups):
            self._copy_stored_records(tables, starts, stops, result)
        return result

    def _copy_stored_records(
        self, tables: Sequence[AnyTable], starts: list[int], stops: list[int], result: ArenaTable
    ) -> None:
        """Fill the columns of `result` that the tables hold as records, for `concatenate`."""
        records = _address_matrix([addresses_of(records_of(table).values()) for table in tables])
        pieces = np.repeat(np.arange(len(tables), dtype=np.uint32), np.subtract(stops, starts))
        ranges = zip(starts, stops, strict=True)
        rows = np.concatenate([np.arange(start, stop, dtype=np.uint32) for start, stop in ranges])
        targets = result.addresses[self._grouped_arrays]
        self._kernels.gather_records(self._stored_groups, records, pieces, rows, targets)

    def _as_arena(self, table: AnyTable) -> ArenaTable:
        return as_arena(table, self._layout, without=self._stored_names)

    def _new_groups_by_round(self, rows: int) -> list[Array]:
        """Split the groups that `stage` must make into rounds, to limit its peak memory."""
        if not len(self._new_groups):
            return []
        rounds = self._new_record_bytes * rows // _STAGING_ROUND_BYTES + 1
        rounds = min(rounds, len(self._new_groups))
        if rounds == 1:
            return [self._new_groups]
        return np.array_split(self._new_groups, rounds)

    def _interleave(self, groups: Array, columns: Array, rows: int) -> tuple[Array, pa.Buffer]:
        """Rewrite the columns at these addresses as records. Return their addresses and buffer."""
        records, buffer = _allocate_tiles(groups["width"] * groups["count"], rows)
        self._kernels.interleave(groups, columns, rows, records)
        return records, buffer

    def _with_span_records(self, piece: GatherPiece) -> GatherPiece:
        """Return the piece with the spans of its outermost lists as records."""
        if piece.span_records is not None:
            return piece
        widths = np.full(len(self._outer_offsets), _SPAN_BYTES)
        spans, _spans_buffer = _allocate_tiles(widths, piece.rows)
        self._kernels.offsets_to_spans(piece.arrays[self._outer_offsets], piece.rows, spans)
        records, buffer = self._interleave(self._span_groups, spans, piece.rows)
        return piece._replace(span_records=records, owners=(*piece.owners, buffer))

    def _require_spans_fit(self, table: ArenaTable) -> None:
        if table.lengths.max() < MAX_SPAN:
            return
        longest = int(table.lengths.argmax())
        columns = self._layout.columns
        name = next(name for name in columns if longest in columns[name].indices)
        raise DataError(
            f"column {name!r} has over 2**31 items in {table.num_rows} rows, too many to "
            "shuffle at once; lower buffer_bytes"
        )


def _need_span_records(even_lengths: Array) -> bool:
    """Return whether there are several list columns, and at least one of them is uneven."""
    return len(even_lengths) > 1 and even_lengths.min() == _UNEVEN


def _group_other_scalars(layout: ArrayLayout, stored: Array, makes_records: bool) -> list[Array]:
    """Group by width the scalar arrays that are not `stored`. Without records, each is alone."""
    is_other = layout.is_scalar.copy()
    is_other[stored] = False
    scalars = np.flatnonzero(is_other)
    widths = layout.item_bytes[scalars]
    groups = []
    for width in np.unique(widths).tolist():
        same_width = scalars[widths == width]
        if makes_records:
            groups += _split_into_groups(same_width, width)
        else:
            groups += np.split(same_width, len(same_width))
    return groups


def _split_into_groups(arrays: Array, width: int) -> list[Array]:
    """Split arrays of one `width` into equal groups whose records the kernels can handle."""
    if not len(arrays):
        return []
    group_count = math.ceil(len(arrays) * width / MAX_RECORD_BYTES)
    return np.array_split(arrays, group_count)


def _describe_groups(groups: list[Array], widths: list[int]) -> Array:
    """Return the `GROUP` records of groups whose arrays are listed one group after another."""
    counts = np.array([len(group) for group in groups], np.int64)
    records = np.zeros(len(groups), GROUP)
    records["width"] = widths
    records["count"] = counts
    records["first"] = counts.cumsum() - counts
    return records


def _concat_indices(indices: list[Array]) -> Array:
    return np.concatenate(indices) if indices else np.zeros(0, np.int64)


def _allocate_tiles(row_bytes: Array, rows: int) -> tuple[Array, pa.Buffer]:
    """Allocate arrays with room for whole tiles of rows. Return their addresses and buffer."""
    return allocate_together(row_bytes * round_up(rows, TILE_ROWS))


def _address_matrix(addresses_by_piece: list[Array]) -> Array:
    """Stack the pieces' addresses into a contiguous matrix with a column for each piece."""
    return np.array(addresses_by_piece).T.copy()
