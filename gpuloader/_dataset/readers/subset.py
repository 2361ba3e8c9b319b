"""Some of another reader's rows, or all of them in another order."""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Iterator, Sequence

import numpy as np

from gpuloader._base.workers import Background
from gpuloader._dataset.readers.base import Reader
from gpuloader._dataset.readers.digests import short_digest
from gpuloader._dataset.readers.mapped import MappedReader
from gpuloader._dataset.readers.pass_settings import PassSettings
from gpuloader._dataset.readers.pieces import piece_bounds, take_from_pieces, trim_pieces
from gpuloader._dataset.readers.selection_vector import SelectionVector
from gpuloader._dataset.readers.take_based import TakeBasedReader
from gpuloader._dataset.steps import TransformStep
from gpuloader._plan import Permutation, Slice
from gpuloader._plan.random import derive_keys
from gpuloader._table import AnyTable, Array, TensorTable
from gpuloader._table.rows import take
from gpuloader._table.rows.order import permutation_rows


def subset_of(parent: Reader, rows: SelectionVector | range | Array) -> Reader:
    """Return a view of these rows of `parent`, in the order given."""
    if isinstance(parent, ReorderedReader):
        # The two views become one, so that a shuffle can still sort the rows.
        if isinstance(rows, SelectionVector):
            numbers = rows[np.arange(len(rows))]
        else:
            numbers = np.asarray(rows, np.int64)
        return subset_of(parent.parents[0], parent.order[numbers])
    if isinstance(rows, SelectionVector):
        return SubsetReader(parent, rows)
    if isinstance(rows, range) and rows.step < 0:
        rows = np.arange(rows.start, rows.stop, rows.step)
    if isinstance(rows, np.ndarray) and (rows[1:] < rows[:-1]).any():
        return ReorderedReader(parent, rows)
    return SubsetReader(parent, SelectionVector.of(rows))


def _push_beneath_maps(parent: Reader, selection: SelectionVector) -> Reader | None:
    """Return the same subset, taken before any maps, or None if no reordering is beneath them."""
    if isinstance(parent, ReorderedReader):
        return subset_of(parent, selection)
    if isinstance(parent, MappedReader):
        subset = _push_beneath_maps(parent.parents[0], selection)
        if subset is not None:
            return parent._rebuild_on([subset])
    return None


class SubsetReader(Reader):
    """A view of selected rows, in their parent's order.

    A partition is the rows that are selected from one of the parent's. Repeats can make that far
    larger than the parent's. With `any_order` it is then split into several, which take its
    entries in turn, so that a shuffle can spread the repeats over the epoch.

    Row `i` of partition `p` is the selection's entry `_first_entries[p] + i * _strides[p]`, which
    lies in the parent's partition `_parent_partitions[p]`.
    """

    def __init__(self, parent: Reader, selection: SelectionVector, any_order: bool = False) -> None:
        super().__init__(parent.schema, parent)
        self._selection_vector = selection
        self.is_in_memory = parent.is_in_memory
        self.is_row_major = parent.is_row_major
        self.can_take_block = parent.can_take_block
        self.decoded_share = parent.decoded_share
        self.held_share = parent.held_share

        # These have an item for each of the parent's partitions.
        entries_before = selection.count_below(parent.first_rows)
        entries = np.diff(entries_before)
        parent_rows = np.maximum(parent.partition_rows, 1)
        row_bytes = parent.partition_bytes / parent_rows
        if any_order:
            nearest_multiples = (entries + parent_rows // 2) // parent_rows
            splits = np.maximum(nearest_multiples, 1)
        else:
            splits = np.ones(len(entries), np.int64)
        splits_before = np.cumsum(splits) - splits

        # These have an item for each of this reader's.
        origins = np.repeat(np.arange(len(splits)), splits)
        turns = np.arange(len(origins)) - splits_before[origins]
        strides = splits[origins]
        rows = (entries[origins] - turns + strides - 1) // strides
        self._parent_partitions = origins
        self._first_entries = entries_before[origins] + turns
        self._strides = strides
        self._set_partitions(rows, rows * row_bytes[origins])

    def read(self, slice_: Slice, piece_rows: int, background: Background) -> Iterator[AnyTable]:
        parent = self.parents[0]
        widened = self._widen_if_random(slice_, piece_rows)
        row_arrays = (
            self._parent_rows(slice_.partition, np.arange(start, stop))
            for start, stop in piece_bounds(widened, piece_rows)
        )
        if self.is_seekable:
            return trim_pieces(map(parent.take, row_arrays), widened, slice_)
        parent_slice = self._tight_parent_slice(widened)
        first_row = parent.first_rows[parent_slice.partition] + parent_slice.start
        parent_pieces = parent.read(parent_slice, piece_rows, background)
        return trim_pieces(take_from_pieces(parent_pieces, first_row, row_arrays), widened, slice_)

    def best_piece_rows(self, partition: int, allowed: int) -> int:
        return self.parents[0].best_piece_rows(int(self._parent_partitions[partition]), allowed)

    def read_many_bytes(self, slice_: Slice) -> float:
        parent = self.parents[0]
        parent_partition = int(self._parent_partitions[slice_.partition])
        parent_rows = parent.partition_rows[parent_partition]
        selected_rows = self.partition_rows[slice_.partition]
        # Without lanes, assume that all of the parent's partition is decoded.
        share = (slice_.stop - slice_.start) / selected_rows if self._demand else 1
        similar_slice = Slice(parent_partition, 0, math.ceil(share * parent_rows))
        growth_by_repeats = max(selected_rows / parent_rows, 1)
        return parent.read_many_bytes(similar_slice) * growth_by_repeats

    def read_many(self, slices: Sequence[Slice], background: Background) -> Iterator[AnyTable]:
        parent = self.parents[0]
        parent_slices = list(map(self._quick_parent_slice, slices))

        def take_selected(table: AnyTable) -> AnyTable:
            row_arrays = []
            table_start = 0  # where the table has this parent slice
            for (partition, start, stop), parent_slice in zip(slices, parent_slices, strict=True):
                rows = self._parent_rows(partition, np.arange(start, stop))
                first_row = parent.first_rows[parent_slice.partition] + parent_slice.start
                row_arrays.append(rows - first_row + table_start)
                table_start += parent_slice.stop - parent_slice.start
            return take(table, np.concatenate(row_arrays))

        return map(take_selected, parent.read_many(parent_slices, background))

    def _quick_parent_slice(self, slice_: Slice) -> Slice:
        """Return a slice of the parent that has these rows, and perhaps more at either end.

        This runs on the training thread, which should not have to draw every row.
        """
        partition, start, stop = slice_
        if self._selection_vector.is_lazy and stop - start == self.partition_rows[partition]:
            parent_partition = int(self._parent_partitions[partition])
            return Slice(parent_partition, 0, self.parents[0].partition_rows[parent_partition])
        return self._tight_parent_slice(slice_)

    def _tight_parent_slice(self, slice_: Slice) -> Slice:
        """Return the slice of the parent from the first of these rows to the last."""
        partition, start, stop = slice_
        parent_partition = int(self._parent_partitions[partition])
        ends = self._parent_rows(partition, np.array([start, stop - 1]))
        first, last = (ends - self.parents[0].first_rows[parent_partition]).tolist()
        return Slice(parent_partition, first, last + 1)

    def _parent_rows(self, partition: int, rows: Array) -> Array:
        """Return the parent's numbers for these rows of one of this reader's partitions."""
        return self._selection_vector[
            self._first_entries[partition] + self._strides[partition] * rows
        ]

    def fuse(self, step: TransformStep) -> Reader | None:
        # A value that has no id must not be an error in a row that is left out.
        if step.id_map is None or step.id_map.may_fail:
            return None
        parent = self.parents[0].fuse(step)
        if parent is None:
            return None
        reader = self._with_parents([parent])
        reader.schema = parent.schema
        reader.decoded_share = parent.decoded_share
        return reader

    def take(self, rows: Array) -> AnyTable:
        return self.parents[0].take(self._selection_vector[rows])

    def take_block(self, rows: Array) -> TensorTable:
        return self.parents[0].take_block(self._selection_vector[rows])

    def describe(self, partition: int) -> str:
        return self.parents[0].describe(int(self._parent_partitions[partition]))

    def repartition(self, rows: int, any_order: bool = False) -> Reader:
        parent = self.parents[0]
        parent_rows_per_row = max(parent.rows // max(self.rows, 1), 1)
        return SubsetReader(
            parent.repartition(rows * parent_rows_per_row), self._selection_vector, any_order
        )

    def in_source_order(self) -> Reader:
        reader = _push_beneath_maps(self.parents[0], self._selection_vector)
        return self if reader is None else reader.in_source_order()

    def project(self, names: Collection[str]) -> Reader:
        reader = self._with_parents([self.parents[0].project(names)])
        reader.schema = reader.parents[0].schema
        return reader

    def state_fingerprint(self) -> Iterable[bytes]:
        return [b"subset", self._selection_vector.digest]

    def quick_fingerprint(self) -> Iterable[bytes]:
        return [b"subset", self._selection_vector.quick_digest]

    def _rebuild_on(self, parents: Sequence[Reader]) -> Reader:
        return SubsetReader(parents[0], self._selection_vector)


class ReorderedReader(TakeBasedReader):
    """A view of the parent's rows `order`, which are not sorted and may repeat."""

    def __init__(self, parent: Reader, order: Array) -> None:
        super().__init__(parent.schema, len(order), parent.row_bytes, parent)
        self.order = order

    def take(self, rows: Array) -> AnyTable:
        return self.parents[0].take(self.order[rows])

    def repartition(self, rows: int, any_order: bool = False) -> Reader:
        if any_order:
            return self._sorted_subset().repartition(rows, any_order=True)
        return super().repartition(rows)

    def in_source_order(self) -> Reader:
        return self._sorted_subset().in_source_order()

    def _sorted_subset(self) -> Reader:
        return SubsetReader(self.parents[0], SelectionVector.of(np.sort(self.order)))

    def state_fingerprint(self) -> Iterable[bytes]:
        return [b"reordered", short_digest([self.order]).encode()]


class PermutedReader(TakeBasedReader):
    """The view behind `shuffle="global"`: a permutation of all the rows, new for each pass."""

    _permutation: Permutation  # set by `for_pass`

    def __init__(self, parent: Reader) -> None:
        super().__init__(parent.schema, parent.rows, parent.row_bytes, parent)
        self.is_in_memory = parent.is_in_memory
        self.is_row_major = parent.is_row_major
        self.can_take_ranges = parent.can_take_block

    def for_pass(self, settings: PassSettings) -> Reader:
        reader = self._with_parents([self.parents[0].for_pass(settings)])
        keys = derive_keys(settings.seed, settings.epoch, "global")
        reader._permutation = Permutation(self.rows, keys)
        return reader

    def _rebuild_on(self, parents: Sequence[Reader]) -> Reader:
        return PermutedReader(parents[0])

    def take(self, rows: Array) -> AnyTable:
        """Return these rows, which must be consecutive. Only `read` calls this."""
        parent_rows = self._parent_rows(range(rows[0], rows[-1] + 1))
        return self.parents[0].take(parent_rows.astype(np.int64))

    def take_ranges(self, ranges: Iterable[range]) -> TensorTable:
        parent_rows = np.concatenate(list(map(self._parent_rows, ranges)))
        return self.parents[0].take_block(parent_rows)

    def _parent_rows(self, rows: range) -> Array:
        return permutation_rows(self._permutation, rows.start, len(rows))

    def state_fingerprint(self) -> Iterable[bytes]:
        return [b"permuted"]
