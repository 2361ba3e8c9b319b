"""`Reader`: rows in partitions of known size, which is all that the plan needs to know."""

from __future__ import annotations

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Self

import numpy as np

from gpuloader._base.errors import DataError
from gpuloader._base.workers import Background, no_background
from gpuloader._dataset.readers.digests import column_types, short_digest
from gpuloader._dataset.readers.pass_settings import LaneDemand, PassSettings
from gpuloader._dataset.readers.pieces import take_from_pieces
from gpuloader._dataset.steps import TransformStep
from gpuloader._plan import Slice
from gpuloader._sources.columns.selection import SelectedColumn
from gpuloader._table import AnyTable, Array, Schema, TensorTable
from gpuloader._table.rows import concat, empty_table, take

# The size of a piece where no loader's buffer sets one.
PIECE_BYTES = 32 << 20


class Reader(ABC):
    """A sequence of rows, in partitions whose sizes are known before any is read.

    Readers form a tree. A leaf reads a source or a cache; a **view**, such as a subset, a mix or
    a map, reads its `parents`. A subclass calls `_set_partitions` when it is made, and implements
    `read` and `state_fingerprint`. The other methods are hooks whose defaults are always correct
    for a leaf. No method changes a reader's rows: it returns another reader.

    The tables that come out hold text as Arrow arrays, and may share a source's memory.

    Attributes:
        schema: The columns of its tables.
        parents: The readers that a view gets its rows from.
        partition_rows: The number of rows in each partition.
        first_rows: The number of each partition's first row, followed by the total.
        partition_bytes: An estimate of each partition's size once decoded, as batches have it.
        device: The GPU that holds the rows, or None for the host.
        is_seekable: Whether any row can be read without reading those around it.
        is_in_memory: Whether reading is only a copy, with nothing to fetch or decode.
        is_random: Whether a random transform applies, so that a row's values depend on the pass
            and on the rows that are read with it.
        changes_each_epoch: Whether it has different rows in each epoch. See `for_epoch`.
        has_unaligned_partitions: Whether its partitions begin anywhere within those of a source
            that cannot seek, which makes each one costly to enter.
        is_row_major: Whether its tables are `RowMajorTable`s.
        can_take_block: Whether it implements `take_block`.
        can_take_ranges: Whether it implements `take_ranges`, which a loader then uses in the place
            of `read`.
        decoded_share: The fraction of `partition_bytes` that decoding really produces. It is
            below 1 where text is turned into ids as it is read.
        held_share: The fraction of `partition_bytes` that a window holds. It is below 1 for text,
            which becomes Python strings only in blocks.
    """

    partition_rows: list[int]
    first_rows: Array
    partition_bytes: Array
    is_in_memory = False
    is_row_major = False
    can_take_block = False
    can_take_ranges = False
    decoded_share = 1.0
    held_share = 1.0
    _demand: LaneDemand | None = None  # set by `for_pass`

    def __init__(self, schema: Schema, *parents: Reader) -> None:
        self.schema = schema
        self.parents = parents
        self.device: int | None = parents[0].device if parents else None
        self.is_seekable: bool = all(parent.is_seekable for parent in parents)
        self.is_random: bool = any(parent.is_random for parent in parents)
        self.changes_each_epoch: bool = any(parent.changes_each_epoch for parent in parents)
        self.has_unaligned_partitions: bool = any(
            parent.has_unaligned_partitions for parent in parents
        )

    # Sizes

    @property
    def rows(self) -> int:
        return int(self.first_rows[-1])

    @property
    def row_bytes(self) -> float:
        """The estimated size of an average row, which is at least 1."""
        return max(float(self.partition_bytes.sum()) / max(self.rows, 1), 1)

    def bytes_before(self, rows: Array) -> Array:
        """Estimate the total size of the rows that come before each of these."""
        return np.interp(rows, self.first_rows, np.cumsum([0, *self.partition_bytes]))

    def work_bytes(self) -> int:
        """Estimate the cost of a pass in bytes of data. A parent that cannot seek counts whole."""
        scanned = [parent.work_bytes() for parent in self.parents if not parent.is_seekable]
        return max([int(self.partition_bytes.sum()), *scanned])

    def piece_rows(self, partition: int) -> int:
        """Return how many of a partition's rows to decode at once when there is no loader."""
        partition_bytes = max(int(self.partition_bytes[partition]), 1)
        return max(self.partition_rows[partition] * 2 * PIECE_BYTES // partition_bytes, 1)

    def best_piece_rows(self, partition: int, allowed: int) -> int:
        """Return the fastest number of rows for a loader's pieces of this partition.

        `allowed` is how many fit the loader's budget, going by `partition_bytes`. The result may
        be higher if the rows decode to less than that.
        """
        return allowed

    def max_lanes(self, demand: LaneDemand) -> float:
        """Return how many lanes can read it in turn without decoding its data many times over."""
        return min((parent.max_lanes(demand) for parent in self.parents), default=math.inf)

    # Reading

    @abstractmethod
    def read(self, slice_: Slice, piece_rows: int, background: Background) -> Iterator[AnyTable]:
        """Return a slice's rows as pieces, cut at multiples of `piece_rows` within the partition.

        The call may start downloads through `background`, but all other work must wait until a
        piece is asked for.
        """

    def read_many_bytes(self, slice_: Slice) -> float:
        """Estimate what `read_many` would decode for a slice. Infinity says to use `read`."""
        return math.inf

    def read_many(self, slices: Sequence[Slice], background: Background) -> Iterator[AnyTable]:
        """Return one piece that holds all the slices, end to end. It is as lazy as `read`.

        Each slice must have a finite `read_many_bytes`.
        """
        raise NotImplementedError

    def read_range(
        self, start: int, stop: int, background: Background = no_background
    ) -> Iterator[AnyTable]:
        """Yield rows `start` to `stop` in pieces, from as many partitions as they cover."""
        first_partition = int(np.searchsorted(self.first_rows, start, "right")) - 1
        stop_partition = int(np.searchsorted(self.first_rows, stop))
        for partition in range(first_partition, stop_partition):
            begin, end = self.first_rows[partition : partition + 2].tolist()
            if begin < end:
                slice_ = Slice(partition, max(start, begin) - begin, min(stop, end) - begin)
                yield from self.read(slice_, self.piece_rows(partition), background)

    def take(self, rows: Array) -> AnyTable:
        """Return these rows in the order given, in memory of their own. `rows` is not changed."""
        is_sorted = (rows[1:] >= rows[:-1]).all()
        if is_sorted:
            return self._take_sorted(rows)
        order = np.argsort(rows, kind="stable")
        inverse_order = np.empty_like(order)
        inverse_order[order] = np.arange(len(order))
        return take(self._take_sorted(rows[order]), inverse_order)

    def _take_sorted(self, rows: Array) -> AnyTable:
        """Read each partition from its first wanted row to its last, and keep the wanted ones."""
        cuts: Array = np.searchsorted(rows, self.first_rows)
        tables: list[AnyTable] = []
        for partition in np.flatnonzero(np.diff(cuts)).tolist():
            local_rows = rows[cuts[partition] : cuts[partition + 1]] - self.first_rows[partition]
            slice_ = Slice(partition, int(local_rows[0]), int(local_rows[-1]) + 1)
            pieces = self.read(slice_, min(slice_.stop, self.piece_rows(partition)), no_background)
            tables += take_from_pieces(pieces, slice_.start, [local_rows])
        return concat(tables) if tables else empty_table(self.schema)

    def take_block(self, rows: Array) -> TensorTable:
        """Return these rows ready to be handed over: on the host, column by column, and aligned."""
        raise NotImplementedError

    def take_ranges(self, ranges: Iterable[range]) -> TensorTable:
        """Return these ranges of rows in the form that `take_block` gives.

        It copies each row once. Reading pieces and then gathering from them would copy it twice.
        """
        raise NotImplementedError

    @property
    def gpu_table(self) -> TensorTable | None:
        """All the rows, if they already lie on a GPU as one table. Offsets need not start at 0."""
        return None

    def describe(self, partition: int) -> str:
        """Name a partition for an error message."""
        return f"rows {self.first_rows[partition]:,} to {self.first_rows[partition + 1]:,}"

    def require_fills(self) -> None:
        """Raise now, not an hour into training, if metadata shows nulls that need `fill_null`."""
        errors = []
        for parent in self.parents:
            try:
                parent.require_fills()
            except DataError as error:
                errors.append(error)
        if len(errors) > 1:
            messages = "".join(f"\n  {error}" for error in errors)
            raise DataError(f"{len(errors)} datasets cannot be loaded as they are:{messages}")
        if errors:
            raise errors[0]

    # Deriving other readers

    def project(self, names: Collection[str]) -> Reader:
        """Return a reader of the same partitions, with these columns and perhaps some others."""
        return self

    def repartition(self, rows: int, any_order: bool = False) -> Reader:
        """Return a reader with partitions of about `rows` rows, if this one can be cut anywhere.

        With `any_order`, the rows may also be put in an order that is cheaper to read or mixes
        better.
        """
        return self

    def for_full_scan(self, size: int = PIECE_BYTES) -> Reader:
        """Repartition for a scan of all the rows, into partitions of about `size` bytes."""
        return self.repartition(max(int(size / self.row_bytes), 1))

    def in_source_order(self) -> Reader:
        """Return a reader of the same rows, with any reordering of a source's rows undone."""
        return self

    def for_epoch(self, epoch: int) -> Reader:
        """Return the reader of that epoch's rows: this one, unless it `changes_each_epoch`."""
        if not self.changes_each_epoch:
            return self
        return self._rebuild_on([parent.for_epoch(epoch) for parent in self.parents])

    def for_pass(self, settings: PassSettings) -> Reader:
        """Return the reader that one pass uses. It may keep data between reads while it lives."""
        reader = self._with_parents(parent.for_pass(settings) for parent in self.parents)
        reader._demand = settings.demand
        return reader

    def fuse(self, step: TransformStep) -> Reader | None:
        """Return a reader that applies `step` as it decodes, or None if that would save nothing.

        The result is fit only to be read from: `MappedReader` answers everything else.
        """
        return None

    # Identity

    @abstractmethod
    def state_fingerprint(self) -> Iterable[bytes]:
        """Return bytes that tell this reader's rows from other rows over the same parents.

        Stored states hold a digest of them, so they must be the same in every release.
        """

    def quick_fingerprint(self) -> Iterable[bytes]:
        """Return a fingerprint that costs nothing per row. States from version 2 on use it."""
        return self.state_fingerprint()

    def digest_of_data(self, quick: bool = False) -> str:
        """Hash the fingerprints of the whole tree. Moving the data does not change the result."""
        fingerprint = self.quick_fingerprint() if quick else self.state_fingerprint()
        parent_digests = (parent.digest_of_data(quick).encode() for parent in self.parents)
        return short_digest([*fingerprint, *parent_digests])

    def digest_of_columns(self) -> str:
        """Hash the columns' names and types throughout the tree, for a stored state."""
        parent_digests = [parent.digest_of_columns() for parent in self.parents]
        return short_digest([repr((column_types(self.schema), parent_digests)).encode()])

    def cache_key_parts(self) -> Iterator[object]:
        """Yield everything that the rows depend on, for `cache/key.py` to hash."""
        yield from self.state_fingerprint()
        for parent in self.parents:
            yield from parent.cache_key_parts()

    def selected_columns(self) -> list[SelectedColumn] | None:
        """Return how the columns are loaded from the source, or None if they change after that."""
        if not self.parents:
            return None
        first, *others = [parent.selected_columns() for parent in self.parents]
        # They are compared by repr because a fill may be NaN, which does not equal itself.
        if first is None or any(repr(other) != repr(first) for other in others):
            return None
        return [column for column in first if column.batch_name in self.schema]

    def table_versions(self) -> list[tuple[str, int]]:
        """Return the format and version of each Delta or Iceberg table that the rows come from."""
        return [version for parent in self.parents for version in parent.table_versions()]

    # For subclasses

    def _set_partitions(self, rows: Sequence[int] | Array, sizes: Array) -> None:
        """Record each partition's number of rows and its estimated size in bytes."""
        self.partition_rows = np.asarray(rows, np.int64).tolist()
        self.first_rows = np.cumsum([0, *self.partition_rows], dtype=np.int64)
        self.partition_bytes = np.ceil(sizes).astype(np.int64)

    def _with_parents(self, parents: Iterable[Reader]) -> Self:
        """Return a shallow copy that has other parents, and keeps its own partitions."""
        reader = copy.copy(self)
        reader.parents = tuple(parents)
        return reader

    def _rebuild_on(self, parents: Sequence[Reader]) -> Reader:
        """Return the same view of new parents, whose partitions may differ from the old ones'.

        A view whose partitions follow from its parents' must override this.
        """
        return self._with_parents(parents)

    def _widen_if_random(self, slice_: Slice, piece_rows: int) -> Slice:
        """Return the slice to read for `slice_`: widened to whole pieces, if the rows are random.

        A random transform repeats its results only for the same piece, and a resumed pass may
        begin inside one. Lanes give the same slices after any resume, so those need no widening.
        """
        if not self.is_random or self._demand:
            return slice_
        partition, start, stop = slice_
        rounded_start = start // piece_rows * piece_rows
        rounded_stop = (stop + piece_rows - 1) // piece_rows * piece_rows
        return Slice(partition, rounded_start, min(rounded_stop, self.partition_rows[partition]))
