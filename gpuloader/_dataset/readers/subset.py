"""Some of another reader's rows, or all of them in another order."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np

from gpuloader._base.workers import Background
from gpuloader._dataset.readers.base import (
    PassSettings,
    Reader,
    TakingReader,
    digest,
    picked,
    piece_bounds,
    trim_pieces,
    whole_pieces,
)
from gpuloader._dataset.readers.mapped import MappedReader
from gpuloader._dataset.readers.picks import Picks
from gpuloader._dataset.steps import TransformStep
from gpuloader._plan import Permutation, Slice
from gpuloader._plan.random import derive_keys
from gpuloader._table import Array, TensorTable
from gpuloader._table.rows import take
from gpuloader._table.rows.order import permuted


def subset_of(parent: Reader, rows: Picks | range | Array) -> Reader:
    if isinstance(parent, ReorderedReader):  # so that a shuffle can still sort the rows
        ranks = np.arange(len(rows))
        rows = rows[ranks] if isinstance(rows, Picks) else np.asarray(rows, np.int64)
        return subset_of(parent.parents[0], parent.order[rows])
    if isinstance(rows, range) and rows.step < 0:
        rows = np.arange(rows.start, rows.stop, rows.step)
    if isinstance(rows, np.ndarray) and (rows[1:] < rows[:-1]).any():
        return ReorderedReader(parent, rows)
    return SubsetReader(parent, rows if isinstance(rows, Picks) else Picks.of(rows))


def _beneath_maps(parent: Reader, picks: Picks) -> Reader | None:
    """The same subset, taken before the maps, if an order lies beneath those."""
    if isinstance(parent, MappedReader):
        inner = _beneath_maps(parent.parents[0], picks)
        return inner and parent._rebuilt([inner])
    return subset_of(parent, picks) if isinstance(parent, ReorderedReader) else None


class SubsetReader(Reader):
    """Rows in their parent's order. A partition is what is picked from one of the parent's.

    With `any_order`, repeats that would swell a partition are dealt over several instead, so that
    a shuffle can spread them over the epoch.
    """

    def __init__(self, parent: Reader, picks: Picks, any_order: bool = False) -> None:
        super().__init__(parent.schema, parent)
        self.is_row_major, self._picks = parent.is_row_major, picks
        self.fills_blocks, self.is_in_memory = parent.fills_blocks, parent.is_in_memory
        self.decoded_share, self.held_share = parent.decoded_share, parent.held_share
        below = picks.count_below(parent.first_rows)
        counts, sizes = np.diff(below), np.maximum(parent.partition_rows, 1)
        hands = np.maximum((counts + sizes // 2) // sizes * any_order, 1)
        self._sources = np.repeat(np.arange(len(hands)), hands)
        turns = np.arange(len(self._sources)) - np.repeat(np.cumsum(hands) - hands, hands)
        self._first_ranks, self._steps = below[self._sources] + turns, hands[self._sources]
        rows = -(-(counts[self._sources] - turns) // self._steps)
        self._set_partitions(rows, rows * (parent.partition_bytes / sizes)[self._sources])

    def read(self, slice_: Slice, piece_rows: int, background: Background) -> Iterator[TensorTable]:
        parent, partition = self.parents[0], int(self._sources[slice_.partition])
        first, step = self._first_ranks[slice_.partition], self._steps[slice_.partition]
        wider = whole_pieces(self, slice_, piece_rows)
        wanted = (
            self._picks[first + step * np.arange(*cut)] for cut in piece_bounds(wider, piece_rows)
        )
        if self.is_seekable:
            return trim_pieces(map(parent.take, wanted), wider, slice_)
        begins = parent.first_rows[partition]
        start, last = self._picks[first + step * np.array([wider.start, wider.stop - 1])] - begins
        pieces = parent.read(Slice(partition, int(start), int(last) + 1), piece_rows, background)
        return trim_pieces(picked(pieces, begins + start, wanted), wider, slice_)

    def best_piece_rows(self, partition: int, allowed: int) -> int:
        return self.parents[0].best_piece_rows(int(self._sources[partition]), allowed)

    def bytes_among_many(self, slice_: Slice) -> float:
        parent, partition = self.parents[0], int(self._sources[slice_.partition])
        own_rows, rows = self.partition_rows[slice_.partition], parent.partition_rows[partition]
        share = (slice_.stop - slice_.start) / own_rows if self._demand else 1
        alike = Slice(partition, 0, math.ceil(share * rows))
        return parent.bytes_among_many(alike) * max(own_rows / rows, 1)

    def read_many(self, slices: Sequence[Slice], background: Background) -> Iterator[TensorTable]:
        inner = list(map(self._around, slices))

        def pick(table: TensorTable) -> TensorTable:
            wanted, rows_before = [], 0
            for (partition, start, stop), around in zip(slices, inner, strict=True):
                rows = self._rows_at(partition, np.arange(start, stop))
                wanted.append(rows - around.start + rows_before)
                rows_before += around.stop - around.start
            return take(table, np.concatenate(wanted))

        return map(pick, self.parents[0].read_many(inner, background))

    def _around(self, slice_: Slice) -> Slice:
        """A slice of the parent that has these rows."""
        partition, start, stop = slice_
        source = int(self._sources[partition])
        # This runs on the training thread, which should not have to draw every row.
        if self._picks.is_drawn and stop - start == self.partition_rows[partition]:
            return Slice(source, 0, self.parents[0].partition_rows[source])
        first, last = self._rows_at(partition, np.array([start, stop - 1])).tolist()
        return Slice(source, first, last + 1)

    def _rows_at(self, partition: int, places: Array) -> Array:
        """Counted from the start of the parent's partition."""
        ranks = self._first_ranks[partition] + self._steps[partition] * places
        return self._picks[ranks] - self.parents[0].first_rows[self._sources[partition]]

    def fuse(self, step: TransformStep) -> Reader | None:
        # A value that has no id must not be an error in a row that is left out.
        parent = self.parents[0].fuse(step) if step.id_map and not step.id_map.may_fail else None
        if parent is None:
            return None
        reader = self._over([parent])
        reader.schema, reader.decoded_share = parent.schema, parent.decoded_share
        return reader

    def take(self, rows: Array) -> TensorTable:
        return self.parents[0].take(self._picks[rows])

    def take_block(self, rows: Array) -> TensorTable:
        return self.parents[0].take_block(self._picks[rows])

    def describe(self, partition: int) -> str:
        return self.parents[0].describe(int(self._sources[partition]))

    def repartition(self, rows: int, any_order: bool = False) -> Reader:
        parent = self.parents[0]
        inner = parent.repartition(rows * max(parent.rows // max(self.rows, 1), 1))
        return SubsetReader(inner, self._picks, any_order)

    def in_source_order(self) -> Reader:
        reader = _beneath_maps(self.parents[0], self._picks)
        return reader.in_source_order() if reader else self

    def project(self, names: Collection[str]) -> Reader:
        reader = self._over([self.parents[0].project(names)])
        reader.schema = reader.parents[0].schema
        return reader

    def state_fingerprint(self) -> Iterable[bytes]:
        return [b"subset", self._picks.digest]

    def quick_fingerprint(self) -> Iterable[bytes]:
        return [b"subset", self._picks.quick_digest]

    def _rebuilt(self, parents: Sequence[Reader]) -> Reader:
        return SubsetReader(parents[0], self._picks)


class ReorderedReader(TakingReader):
    def __init__(self, parent: Reader, order: Array) -> None:
        super().__init__(parent.schema, len(order), parent.row_bytes, parent)
        self.order = order

    def take(self, rows: Array) -> TensorTable:
        return self.parents[0].take(self.order[rows])

    def repartition(self, rows: int, any_order: bool = False) -> Reader:
        if any_order:
            return self._sorted().repartition(rows, True)
        return super().repartition(rows)

    def in_source_order(self) -> Reader:
        return self._sorted().in_source_order()

    def _sorted(self) -> Reader:
        return SubsetReader(self.parents[0], Picks.of(np.sort(self.order)))

    def state_fingerprint(self) -> Iterable[bytes]:
        return [b"reordered", digest([self.order]).encode()]


class PermutedReader(TakingReader):
    """A true permutation, drawn anew for each pass."""

    _order: Permutation

    def __init__(self, parent: Reader) -> None:
        super().__init__(parent.schema, parent.rows, parent.row_bytes, parent)
        self.is_row_major, self.fills_blocks = parent.is_row_major, parent.fills_blocks
        self.is_in_memory = parent.is_in_memory

    def for_pass(self, reading: PassSettings) -> Reader:
        reader = self._over([self.parents[0].for_pass(reading)])
        reader._order = Permutation(self.rows, derive_keys(reading.seed, reading.epoch, "global"))
        return reader

    def _rebuilt(self, parents: Sequence[Reader]) -> Reader:
        return PermutedReader(parents[0])

    def take(self, rows: Array) -> TensorTable:
        """Only `read` calls it, and so the rows are consecutive."""
        return self.parents[0].take(self._at(range(rows[0], rows[-1] + 1)).astype(np.int64))

    def block(self, stretches: Iterable[range]) -> TensorTable:
        """If it `fills_blocks`: those positions, in one copy where reading pieces takes two."""
        return self.parents[0].take_block(np.concatenate(list(map(self._at, stretches))))

    def _at(self, positions: range) -> Array:
        return permuted(self._order, positions.start, len(positions))

    def state_fingerprint(self) -> Iterable[bytes]:
        return [b"permuted"]
